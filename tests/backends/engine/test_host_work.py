"""The engine's thread computes no masks, waits for no slow ones, and does nothing for each old token."""

import threading
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from backends.engine import mask_executor
from backends.kernels import batch
from backends.protocol.requests import Request
from backends.protocol.sampling_params import SamplingParams
from backends.sampling.sampler import Sampler
from backends.scheduler.sequence import Sequence
from backends.structured_output.constraint import Review
from loaders.planner.plan import EngineLimits
from tests.support.engine import GREEDY, generate, load, new_engine
from tests.support.families import save_model
from tests.support.oracle import Oracle


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), vocab_size=40, num_hidden_layers=1)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)[0]


@pytest.fixture
def engine(model):
    with torch.inference_mode():
        yield new_engine(model, EngineLimits(400, 64, 256), 128, [], overlap=True)


@pytest.fixture
def clock(monkeypatch):
    """Each thread's CPU time is what its masks add to `clock.spent_s`."""
    clock = threading.local()
    thread_time = lambda: getattr(clock, "spent_s", 0.0)  # noqa: E731
    monkeypatch.setattr(mask_executor, "time", SimpleNamespace(thread_time=thread_time))
    return clock


class AllowsAll:
    def __init__(self, on_mask):
        self._on_mask = on_mask

    def token_mask(self, output):
        self._on_mask(len(output))

    def review(self, output, finished):
        return Review(len(output), len(output))


def add(engine, number, max_tokens, on_mask=None):
    request = Request([3, 4], max_tokens, GREEDY, group_id=number)
    engine.scheduler.add(Sequence(number, request, constraint=on_mask and AllowsAll(on_mask)))


def run(engine, until=lambda outputs: False):
    outputs = []
    while engine.busy and not until(outputs):
        outputs += engine.advance().outputs
    return outputs


def tokens_of(outputs, number):
    return [output.token_id for output in outputs if output.sequence_id == number]


def test_masks_are_computed_in_parallel_after_their_forward_pass_is_queued(engine, clock, monkeypatch):
    forward, passes, seen, both = engine._runner.forward, [], [], threading.Barrier(2, timeout=30)
    monkeypatch.setattr(engine._runner, "forward", lambda step: passes.append(step) or forward(step))

    def on_mask(position):
        both.wait()
        seen.append((position, len(passes), threading.current_thread()))

    add(engine, 0, 6, on_mask)
    add(engine, 1, 6, on_mask)
    assert len(run(engine)) == 12 and len(passes) == 6 and len(seen) == 12
    assert all(num_passes == position + 1 for position, num_passes, _ in seen if position)
    assert threading.current_thread() not in {thread for *_, thread in seen}


def test_no_stream_waits_for_slow_masks(engine, clock):
    """The slow masks stop altogether until the other two requests have ended."""
    released = threading.Event()

    def slow_mask(position):
        clock.spent_s = getattr(clock, "spent_s", 0.0) + 0.05
        assert position < 3 or released.wait(30)

    for number in range(20):
        add(engine, number, 12, slow_mask)
    add(engine, 20, 12)
    add(engine, 21, 12, lambda position: None)
    try:
        outputs = run(
            engine, lambda outputs: len(tokens_of(outputs, 20)) == len(tokens_of(outputs, 21)) == 12
        )
        assert all(len(tokens_of(outputs, number)) <= 3 for number in range(20))
    finally:
        released.set()
    outputs += run(engine)
    assert [tokens_of(outputs, number) for number in range(22)] == [tokens_of(outputs, 20)] * 22


def test_no_stream_waits_for_the_slow_mask_that_follows_a_rollback(engine, clock):
    released, rolled_back = threading.Event(), []

    class RollsBackOnce(AllowsAll):
        def review(self, output, finished):
            if len(output) == 4 and not rolled_back:
                rolled_back.append(True)
                return Review(3, 3)
            return super().review(output, finished)

    def slow_mask(position):
        clock.spent_s = getattr(clock, "spent_s", 0.0) + 0.05
        assert not rolled_back or released.wait(30)

    add(engine, 0, 390)
    request = Request([3, 4], 6, GREEDY, group_id=1)
    engine.scheduler.add(Sequence(1, request, constraint=RollsBackOnce(slow_mask)))
    try:
        outputs = run(engine, lambda outputs: rolled_back)
        outputs += run(engine, lambda outputs: len(outputs) >= 10)
        assert len(tokens_of(outputs, 1)) == 3
    finally:
        released.set()
    engine.scheduler.finish(0)
    assert len(tokens_of(outputs + run(engine), 1)) == 6


def test_a_mask_that_is_shorter_than_a_step_is_overlapped_although_it_is_slow(engine, clock):
    def on_mask(position):
        clock.spent_s = getattr(clock, "spent_s", 0.0) + 0.002

    add(engine, 0, 30, on_mask)
    add(engine, 1, 30)
    assert len(run(engine)) == 60 and engine.scheduler.counters.steps == 30


def test_running_out_of_memory_while_sampling_behind_a_mask_fails_one_request(engine, monkeypatch):
    sample, calls = Sampler.sample, count()

    def fail_once(*arguments):
        if next(calls) == 3:
            raise torch.OutOfMemoryError
        sample(*arguments)

    monkeypatch.setattr(Sampler, "sample", fail_once)
    positions = []
    add(engine, 0, 8, positions.append)
    add(engine, 1, 8)
    outputs = run(engine)
    assert [len(tokens_of(outputs, number)) for number in range(2)] == [8, 3]
    assert positions == list(range(8))


def test_penalties_upload_no_more_for_a_longer_context(model, monkeypatch):
    uploaded, pinned_copy = [], batch.pinned_copy
    monkeypatch.setattr(
        batch, "pinned_copy", lambda *args: uploaded.append(args[0].nbytes) or pinned_copy(*args)
    )
    sampling = SamplingParams(temperature=0, repetition_penalty=1.2, presence_penalty=1, dry_multiplier=1)

    def uploaded_bytes(prompt_length):
        uploaded.clear()
        generate(model, [Request([3] * prompt_length, 4, sampling)], overlap=True)
        return sum(uploaded)

    assert 0 < uploaded_bytes(390) == uploaded_bytes(5)


@pytest.mark.parametrize("drafts", [False, True])
def test_penalties_see_a_prefix_that_another_request_cached(folder, model, drafts):
    """The first request has no penalty, and the others run side by side in a cache that is too small."""
    prompt, oracle = [*range(20, 36), 1, 2, 1, 2], Oracle(folder)
    sampling = SamplingParams(temperature=0, repetition_penalty=3.0, frequency_penalty=0.01)
    requests = [Request(prompt, 2, GREEDY), *[Request(prompt, 30, sampling)] * 3]
    outputs, stats = generate(model, requests, num_blocks=6, overlap=True, draft=model if drafts else None)

    tokens = list(prompt)
    for _ in range(30):
        logits = oracle.model(torch.tensor([tokens])).logits[0, -1].detach()
        seen = logits[tokens]
        logits[tokens] = torch.where(seen > 0, seen / 3, seen * 3)
        logits -= 0.01 * torch.tensor(tokens[len(prompt) :], dtype=torch.int64).bincount(minlength=40)
        tokens.append(int(logits.argmax()))
    assert [[output.token_id for output in row] for row in outputs[1:]] == [tokens[len(prompt) :]] * 3
    assert stats.reused_tokens and stats.preemptions and bool(stats.drafted_tokens) == drafts
