"""A request that cannot be admitted costs a step no walk of its cached prefix."""

import random

import pytest

from backends.protocol.requests import Request
from backends.scheduler.kv_cache_manager import KVCacheManager
from loaders.planner.plan import EngineLimits
from tests.support.scheduler_simulation import VOCAB_SIZE, Simulation, expected_output

KINDS = {
    "full": ({}, 0),
    "window": ({"window_tokens": 200}, 8),
    "recurrent": ({"state_slots": 12}, 0),
}


@pytest.fixture
def walks(monkeypatch):
    walks, cached_blocks = [], KVCacheManager._cached_blocks
    monkeypatch.setattr(
        KVCacheManager,
        "_cached_blocks",
        lambda self, each: walks.append(each.id) or cached_blocks(self, each),
    )
    return walks


def simulate(kind, num_blocks, chunk_size):
    changes, window = KINDS[kind]
    return Simulation(
        EngineLimits(600, 4, chunk_size, **changes), num_blocks, 4, depth=2, sliding_window=window
    )


def prompt(seed, length):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


@pytest.mark.parametrize("kind", KINDS)
def test_a_request_that_waits_for_blocks_is_looked_up_a_few_times(kind, walks):
    simulation, blocked = simulate(kind, 100, 64), Request(prompt(0, 100) + prompt(1, 200), 2)
    simulation.add(0, Request(prompt(0, 100), 1))
    simulation.drain()
    simulation.add(1, Request(prompt(2, 120), 150))
    simulation.add(2, blocked)
    simulation.drain()
    assert len(simulation.steps) > 150 and walks.count(2) <= 4
    assert simulation.outputs[2] == expected_output(blocked)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_prompt_behind_a_long_prefill_is_looked_up_a_few_times(kind, walks):
    simulation = simulate(kind, 300, 8)
    simulation.add(0, Request(prompt(0, 400), 1))
    simulation.add(1, Request(prompt(1, 400), 1))
    simulation.drain()
    assert len(simulation.steps) >= 100 and walks.count(1) <= 4


@pytest.mark.parametrize("seed", range(20))
def test_remembered_lookups_change_no_step(seed, monkeypatch):
    def steps():
        rng, simulation = random.Random(seed), simulate("full", 40, 16)
        for number in range(12):
            tokens = prompt(rng.randrange(2), rng.choice([8, 60, 100])) + prompt(number, rng.choice([1, 30]))
            simulation.add(
                number, Request(tokens, rng.choice([1, 25]), caller=rng.choice("ab"), group_id=number)
            )
            for _ in range(rng.randrange(6)):
                simulation.advance()
        simulation.drain()
        return simulation.steps

    remembering = steps()
    monkeypatch.setattr(
        KVCacheManager, "_lookups", property(lambda self: {}, lambda self, _: None), raising=False
    )
    assert steps() == remembering
