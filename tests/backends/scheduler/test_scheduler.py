"""Random workloads on a simulated device, which checks every read of every cache group."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from backends.protocol.requests import ConstraintSpec, Guidance, Request
from loaders.planner.plan import EngineLimits
from tests.support.scheduler_simulation import VOCAB_SIZE, Simulation, expected_output

PIPELINES = [(1, 1), (1, 2), (2, 2), (3, 3)]


def random_request(generator, max_seq_len, stems):
    prompt = generator.choice(stems) + generator.choices(range(VOCAB_SIZE), k=generator.randrange(8))
    prompt = prompt[: generator.randint(1, max_seq_len)]
    return Request(
        prompt,
        max_tokens=generator.randint(0, max_seq_len - len(prompt)),
        stop_token_ids=frozenset(generator.choice([[], [], [0]])),
        score_prompt=generator.random() < 0.2,
    )


def run_workload(generator, simulation, varied):
    """Checks every request's output, and returns counts of what happened."""
    scheduler, max_seq_len = simulation.scheduler, simulation.limits.max_seq_len
    stem_length = max(16, max_seq_len * 2 // 3)
    stems = [generator.choices(range(VOCAB_SIZE), k=generator.randint(1, stem_length)) for _ in range(3)]
    requests, cancelled, num_blocks = [], set(), scheduler.pool.num_blocks
    callers, group_ids = "abc"[: generator.randint(1, 3)], range(generator.choice([1, 2, 4, 100]))
    for number in range(20):
        caller, request = generator.choice(callers), random_request(generator, max_seq_len, stems)
        namespace = caller.encode() if caller == "c" else b""
        requests.append(
            replace(request, caller=caller, group_id=generator.choice(group_ids), cache_namespace=namespace)
        )
        if varied and generator.random() < 0.3:
            requests[-1] = replace(requests[-1], constraint=ConstraintSpec(banned_strings=["a"]))
        guided = replace(requests[-1], guidance=Guidance(2, generator.choice(stems)))
        if varied and guided.max_tokens and generator.random() < 0.3 and scheduler.fits(guided):
            requests[-1] = guided
        simulation.add(number, requests[-1], lora_id=varied * number % 2)
        for _ in range(generator.randrange(4)):
            simulation.advance()
        if generator.random() < 0.2:
            cancelled.add(victim := generator.randint(0, number))
            scheduler.finish(victim)
        if generator.random() < 0.05:
            simulation.reset(num_blocks := num_blocks + generator.randrange(3))
        if generator.random() < 0.1:
            earlier = generator.randint(0, number)
            stems.append(requests[earlier].prompt + simulation.outputs[earlier])  # as a chat's next turn does
    simulation.drain()

    stats = scheduler.stats
    assert scheduler.pool.num_available == num_blocks and stats.used_blocks == stats.projected_blocks == 0
    for number, request in enumerate(requests):
        output, expected = simulation.outputs[number], expected_output(request, varied * number % 2)
        if number in cancelled:
            output = output[: simulation.banned_from.get(number)]
        assert output == (expected[: len(output)] if number in cancelled else expected)
        if number not in cancelled:
            stopped = request.max_tokens and output[-1] in request.stop_token_ids
            assert simulation.finished[number] == ("stop" if stopped else "length")
            assert simulation.scored[number] == list(
                range(len(request.prompt) - 1) if request.score_prompt else []
            )
    return Counter(
        preemptions=stats.preemptions,
        reused_tokens=stats.reused_tokens,
        accepted=stats.accepted_tokens,
        rejected=stats.drafted_tokens - stats.accepted_tokens,
        guided=sum(request.guidance is not None for request in requests),
    )


@pytest.mark.parametrize("varied", [False, True], ids=["plain", "drafts, guidance, LoRA and rollback"])
@pytest.mark.parametrize(("stages", "depth"), PIPELINES)
def test_every_request_ends_with_its_own_tokens_and_no_block_leaks(stages, depth, varied):
    totals = Counter()
    for seed in range(120):
        generator = random.Random(seed)
        limits = EngineLimits(generator.randint(2, 30), generator.randint(1, 8), generator.randint(1, 12))
        block_tokens = generator.choice([1, 2, 4])
        num_blocks = -(-limits.max_seq_len // block_tokens) + generator.choice([0, 1, 5, 120])
        simulation = Simulation(
            limits, num_blocks, block_tokens, stages, depth, generator if varied else None
        )
        totals += run_workload(generator, simulation, varied)
    assert not varied or min(totals["accepted"], totals["rejected"], totals["guided"]) > 50
    assert totals["preemptions"] > 100 and totals["reused_tokens"] > 1000, "the workloads are too easy"


def run_with_cache_groups(seed, stages, depth):
    """The models have windows, recurrent state, or both. Most of their pools are scarce."""
    generator = random.Random(f"{seed} {stages} {depth}")
    limits = EngineLimits(generator.randint(8, 40), generator.randint(1, 8), generator.randint(1, 16))
    block_tokens, window = generator.choice([1, 2, 4]), generator.randint(1, 12) if seed % 3 else 0
    if window:
        spare_blocks = generator.choice([2, 2, 8, 60])
        limits = replace(limits, window_tokens=window + limits.max_step_tokens + spare_blocks * block_tokens)
    if seed % 3 != 1:
        limits = replace(limits, state_slots=max(2, limits.max_batch_size) + generator.choice([2, 2, 5, 30]))
    num_blocks = -(-limits.max_seq_len // block_tokens) + generator.choice([0, 5, 120, 120])
    simulation = Simulation(limits, num_blocks, block_tokens, stages, depth, generator, window)
    return run_workload(generator, simulation, varied=True)


@pytest.mark.parametrize(("stages", "depth"), PIPELINES)
def test_windows_and_recurrent_states_are_exact_and_do_not_leak(stages, depth):
    totals = sum((run_with_cache_groups(seed, stages, depth) for seed in range(36)), Counter())
    assert min(totals["accepted"], totals["rejected"], totals["guided"]) > 30
    assert totals["preemptions"] > 50 and totals["reused_tokens"] > 500, "the workloads are too easy"


def test_a_preemption_that_empties_a_microbatch_leaves_no_stage_idle():
    """In this workload, a request with guidance preempts a step's only decode, and still does not fit."""
    assert run_with_cache_groups(1165, stages=3, depth=3)["preemptions"]


def test_a_long_prompt_is_prefilled_in_chunks_beside_decodes():
    simulation = Simulation(EngineLimits(64, 4, 8), num_blocks=64, block_tokens=2)
    simulation.add(0, Request([1, 2], max_tokens=10))
    simulation.advance()
    simulation.add(1, Request([3] * 20, max_tokens=1))
    simulation.drain()
    assert simulation.steps[1:4] == [
        [(0, 2, 3), (1, 0, 7)],
        [(0, 3, 4), (1, 7, 14)],
        [(0, 4, 5), (1, 14, 20)],
    ]


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    simulation = Simulation(EngineLimits(64, 4, 64), num_blocks=64, block_tokens=4)
    for number in range(3):
        simulation.add(number, Request([1] * 16 + [number, 0], max_tokens=1))
    simulation.drain()
    assert simulation.steps == [[(0, 0, 18), (1, 16, 18), (2, 16, 18)]]


def test_a_full_cache_evicts_the_tail_of_an_old_prefix_first():
    simulation = Simulation(EngineLimits(16, 1, 16), num_blocks=8, block_tokens=2)
    for number, prompt in enumerate([[1] * 12, [2] * 8, [1] * 12]):
        simulation.add(number, Request(prompt, max_tokens=1))
    simulation.drain()
    assert simulation.steps[-1] == [(2, 8, 12)]


def test_a_pipeline_has_a_batch_in_flight_for_each_stage():
    simulation = Simulation(EngineLimits(32, 6, 32), num_blocks=96, block_tokens=2, stages=3, depth=3)
    for number in range(6):
        simulation.add(number, Request([number % 4, number // 4], max_tokens=20))
    for _ in range(10):
        simulation.advance()
    assert len(simulation.in_flight) == 2  # the third has just been collected
    assert sorted(number for step in simulation.steps[-3:] for number, _, _ in step) == list(range(6))
    assert [len(step) for step in simulation.steps[-3:]] == [2, 2, 2]
