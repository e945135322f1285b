"""The host tier in the scheduler's simulation, where a transfer takes several steps."""

import random
from collections import Counter, deque
from copy import copy

import pytest
from msgspec.structs import replace

from backends.protocol.requests import Request
from backends.protocol.transfers import PoolKind
from backends.scheduler.scheduler import Scheduler
from loaders.planner.plan import EngineLimits, HostCache
from tests.backends.scheduler.test_scheduler import PIPELINES, run_workload
from tests.support.scheduler_simulation import Simulation, _check_pool, _slots, expected_output

MODELS = {
    "full": ({}, 0),
    "windowed": ({"window_tokens": 96}, 16),
    "recurrent": ({"state_slots": 6}, 0),
    "both": ({"window_tokens": 96, "state_slots": 6}, 16),
}
ROOMY = HostCache(400, 100, 40)


class HostSimulation(Simulation):
    """A transfer's copies happen at a random time between its start and its end, or else at its end."""

    def __init__(
        self, limits, num_blocks, host_cache, block_tokens=4, stages=1, depth=2, chance=None, window=0
    ):
        super().__init__(limits, num_blocks, block_tokens, stages, depth, chance, window)
        self.scheduler = Scheduler(limits, num_blocks, stages, block_tokens, None, window, host_cache)
        self.host, self.transfers, self.num_copied = {}, deque(), 0
        self.holds_transfers, self.events = False, Counter()

    @property
    def busy(self):
        return bool(self.in_flight or self.scheduler.running or self.scheduler.waiting or self.tier.busy)

    @property
    def tier(self):
        return self.scheduler.kv_cache.host

    def advance(self):
        while self.num_copied < len(self.transfers) and self.chance and self.chance.random() < 0.4:
            self.copy_next()
        while self.transfers and not self.holds_transfers and (not self.chance or self.chance.random() < 0.4):
            if not self.num_copied:
                self.copy_next()
            self.transfers.popleft()
            self.num_copied -= 1
            self.scheduler.kv_cache.finish_transfer()
        self.launch_steps()
        self.transfers += self.tier.take_transfers()
        assert self.in_flight or self.transfers or not self.busy, "there is work, but nothing was scheduled"
        self.collect_step()

    def copy_next(self):
        transfer, device = self.transfers[self.num_copied], self.device
        pools = dict(zip(PoolKind, (device.full.blocks, device.window.blocks, device.states), strict=True))
        for kind, blocks in transfer.saves.items():
            self.host |= {(kind, at): copy(pools[kind][block]) for at, block in blocks.items()}
        for kind, blocks in transfer.loads.items():
            for at, block in blocks.items():
                pools[kind][block] = copy(self.host[kind, at])
            self.events[kind] += len(blocks)
        self.num_copied += 1

    def reset(self, num_blocks):
        self.host, self.transfers, self.num_copied = {}, deque(), 0
        super().reset(num_blocks)

    def check_ref_counts(self):
        branches = [branch for sequence in self.scheduler.running.values() for branch in sequence.branches]
        tables = {
            PoolKind.FULL: [branch.block_table for branch in branches],
            PoolKind.WINDOW: [branch.window_table for branch in branches],
            PoolKind.STATE: [_slots(branch.state) for branch in branches],
        }
        for kind, pool in self.tier.pools.items():
            _check_pool(
                pool, tables[kind] + [each.held.get(kind, {}).values() for each in self.tier._pending]
            )
            _check_pool(pool.host, [each.transfer.loads.get(kind, {}) for each in self.tier._pending])


def simulate(model, host_cache=ROOMY, num_blocks=40):
    changes, window = MODELS[model]
    return HostSimulation(EngineLimits(160, 2, 32, **changes), num_blocks, host_cache, window=window)


def text(seed, length):
    return random.Random(seed).choices(range(10, 1000), k=length)


def complete(simulation, prompt, lora_id=0, **fields):
    """Returns how many of the prompt's tokens were computed."""
    number, request = len(simulation.outputs), Request(prompt, 1, **fields)
    simulation.add(number, request, lora_id)
    simulation.drain()
    assert simulation.outputs[number] == expected_output(request, lora_id)
    return simulation.computed[number]


def evicted(simulation, length=120):
    """Returns a prompt that was computed, and of which no pool on the device has anything left."""
    complete(simulation, prompt := text("first", length))
    for seed in range(7):
        complete(simulation, text(seed, 40))
    return prompt


@pytest.mark.parametrize(("stages", "depth"), PIPELINES)
def test_random_workloads_get_their_own_tokens_and_leak_nothing_in_either_tier(stages, depth):
    totals = Counter()
    for seed in range(24):
        rng = random.Random(f"host {seed} {stages} {depth}")
        limits = EngineLimits(rng.randint(16, 40), rng.randint(1, 6), rng.randint(2, 16))
        block_tokens, window = rng.choice([1, 1, 2]), rng.randint(1, 8) * (seed % 2)
        if window:
            limits = replace(limits, window_tokens=window + limits.max_step_tokens + rng.choice([4, 16]))
        if seed % 4 > 1:
            limits = replace(limits, state_slots=max(2, limits.max_batch_size) + rng.choice([2, 5]))
        num_blocks = -(-limits.max_seq_len // block_tokens) + rng.choice([0, 5, 30])
        host = HostCache(rng.choice([0, 3, 30, 300, 300]), rng.choice([0, 5, 200]), rng.choice([1, 50, 50]))
        simulation = HostSimulation(limits, num_blocks, host, block_tokens, stages, depth, rng, window)
        totals += run_workload(rng, simulation, varied=True) + simulation.events
        assert all(pool.host.num_used == 0 and not pool.saving for pool in simulation.tier.pools.values())
    assert min(totals[kind] for kind in PoolKind) > 5 and totals["preemptions"] > 30, totals


@pytest.mark.parametrize("model", MODELS)
def test_an_evicted_prompt_comes_back_from_the_host(model):
    simulation = simulate(model)
    prompt = evicted(simulation)
    assert complete(simulation, [*prompt, 1, 2]) <= 8
    assert simulation.scheduler.stats.host_reused_tokens >= 114
    no_host = simulate(model, HostCache(window_blocks=1))
    assert complete(no_host, [*evicted(no_host), 1, 2]) == 122


def test_a_prompt_that_evicts_a_whole_cache_at_once_loses_none_of_it():
    simulation = simulate("full", HostCache(60))
    complete(simulation, text(0, 157))
    complete(simulation, text(1, 157))
    assert complete(simulation, text(0, 157)) == 1


def test_a_host_smaller_than_the_device_keeps_what_the_device_has_evicted():
    simulation = simulate("full", HostCache(16), num_blocks=100)
    for seed in range(11):
        complete(simulation, text(seed, 41))
    assert complete(simulation, text(0, 41)) == 1 and simulation.scheduler.stats.host_reused_tokens == 40


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("other", [{"lora_id": 1}, {"cache_namespace": b"b"}])
def test_another_key_or_adapter_gets_nothing_from_the_host(model, other):
    simulation = simulate(model)
    assert complete(simulation, [*evicted(simulation), 1, 2], **other) == 122


@pytest.mark.parametrize("model", MODELS)
def test_streams_go_on_during_a_load_and_its_request_may_be_cancelled(model):
    simulation = simulate(model)
    prompt, stream = evicted(simulation, 80), Request(text("stream", 5), 30)
    simulation.add(20, stream)
    for _ in range(4):
        simulation.advance()
    simulation.holds_transfers = True
    simulation.add(21, Request([*prompt, 1], 1))
    before = len(simulation.outputs[20])
    for _ in range(10):
        simulation.advance()
    assert any(transfer.loads for transfer in simulation.transfers) and not simulation.computed[21]
    assert len(simulation.outputs[20]) == before + 10

    simulation.scheduler.finish(21)
    simulation.holds_transfers = False
    simulation.drain()
    assert simulation.outputs[20] == expected_output(stream) and not simulation.outputs[21]
    assert simulation.scheduler.stats.used_blocks == 0
    assert complete(simulation, [*prompt, 2]) <= 8


@pytest.mark.parametrize("model", MODELS)
def test_a_preempted_sequence_resumes_from_the_host(model):
    def recomputed(host_cache):
        simulation, requests = (
            simulate(model, host_cache),
            [Request(text(seed, 60), 100) for seed in range(2)],
        )
        for number, request in enumerate(requests):
            simulation.add(number, request)
        simulation.drain()
        assert list(simulation.outputs.values()) == list(map(expected_output, requests))
        assert simulation.scheduler.stats.preemptions
        return simulation.computed.total() - 2 * 159

    assert recomputed(ROOMY) <= 20 and recomputed(HostCache(window_blocks=1)) >= 70
