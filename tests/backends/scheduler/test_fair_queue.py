"""Who waits for whom, counted in steps on the simulated device."""

import random
from itertools import count

import pytest

from backends.protocol.requests import Guidance, Request
from backends.scheduler.fair_queue import MAX_YIELDS
from loaders.planner.plan import EngineLimits, min_window_tokens
from tests.support.scheduler_simulation import Simulation, expected_output

CHUNK, WINDOW = 64, 32
FEW_STEPS = 3

each_model = pytest.mark.parametrize("model", ["full", "windowed", "recurrent"])
each_caller = pytest.mark.parametrize("caller", ["bo", "ann"], ids=["another key", "the same key"])


class Server(Simulation):
    def __init__(self, model="full", max_batch_size=8, cache_tokens=8192, stages=1):
        window = WINDOW if model == "windowed" else 0
        limits = EngineLimits(
            cache_tokens,
            max_batch_size,
            CHUNK,
            window_tokens=window and min_window_tokens(WINDOW, CHUNK) + 8 * WINDOW,
            state_slots=max_batch_size + 4 if model == "recurrent" else 0,
        )
        super().__init__(limits, cache_tokens // 16, stages=stages, depth=2, sliding_window=window)
        self.requests, self._group_ids, self._generator = {}, count(), random.Random(0)

    def text(self, length):
        return self._generator.choices(range(10, 1000), k=length)

    def send(self, caller, prompts, max_tokens, **fields):
        """Submits one HTTP request, whose prompts may be given as lengths. Returns its sequences' ids."""
        first, fields = len(self.requests), {"caller": caller, "group_id": next(self._group_ids), **fields}
        for number, prompt in enumerate(prompts, first):
            prompt = self.text(prompt) if isinstance(prompt, int) else prompt
            self.requests[number] = Request(prompt, max_tokens, **fields)
            self.add(number, self.requests[number])
        return range(first, len(self.requests))

    def run(self, steps):
        for _ in range(steps):
            self.advance()

    def steps_until(self, condition):
        first = len(self.steps)
        while not condition():
            assert len(self.steps) - first < 5000
            self.advance()
        return len(self.steps) - first

    def chat(self, caller, prompt=20, max_tokens=20, **fields):
        """Returns the number of the step that admitted it, and how many steps its answer took in all."""
        (number,) = self.send(caller, [prompt], max_tokens, **fields)
        admitted = self.steps_until(lambda: self.computed[number])
        total = admitted + self.steps_until(lambda: number in self.finished)
        assert self.outputs[number] == expected_output(self.requests[number])
        return admitted, total

    def count_running(self, numbers):
        return sum(number in self.scheduler.running for number in numbers)

    def check_outputs(self):
        self.drain()
        assert self.outputs == {number: expected_output(each) for number, each in self.requests.items()}


@each_model
@each_caller
@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize(
    ("options", "prompt_tokens", "limited_by"),
    [
        ({"max_batch_size": 4}, 8, "batch"),
        ({"max_batch_size": 1}, 8, "batch"),
        ({"max_batch_size": 64, "cache_tokens": 512}, 30, "cache"),
        ({"cache_tokens": 1024}, 790, "cache"),
        ({"cache_tokens": 16384}, 4000, None),
    ],
    ids=["the batch", "a batch of one", "the cache", "the cache, with one sequence", "the prefill budget"],
)
def test_a_chat_starts_within_a_few_steps_beside_256_prompts_that_have_filled(
    model, caller, stages, options, prompt_tokens, limited_by
):
    server = Server(model, stages=stages, **options)
    server.send("ann", [[number] * prompt_tokens for number in range(256)], 230)
    server.run(30)
    assert server.scheduler.limited_by == limited_by
    for _ in range(3):
        admitted, total = server.chat(caller)
        assert admitted <= FEW_STEPS and total <= stages * 20 + 2 * FEW_STEPS, "it was made to wait"
        server.run(5)


def test_a_chat_starts_beside_a_batch_job_that_has_filled_the_window_pool():
    server = Server("windowed", max_batch_size=64)
    server.send("ann", [50] * 256, 200)
    server.run(30)
    assert server.scheduler.limited_by == "cache" and server.scheduler.pool.num_available > 400
    admitted, total = server.chat("bo", 60)
    assert admitted <= FEW_STEPS and total <= 20 + 2 * FEW_STEPS


def test_a_chat_passes_another_keys_many_single_requests():
    server = Server()
    for _ in range(256):
        server.send("ann", [8], 200)
    server.run(10)
    assert server.chat("bo")[0] <= FEW_STEPS


def test_a_chat_passes_its_own_keys_batch_job_while_another_key_has_the_turn():
    server = Server(max_batch_size=9)
    server.send("ann", [8] * 100, 200)
    server.send("bo", [8] * 100, 200)
    server.run(10)
    assert server.chat("ann")[0] <= FEW_STEPS and server.chat("bo")[0] <= FEW_STEPS


def test_many_chats_start_together_and_leave_the_batch_job_its_share():
    server = Server(max_batch_size=24)
    batch = server.send("ann", [8] * 256, 200)
    server.run(10)
    chats = [number for _ in range(40) for number in server.send("bo", [4], 200)]
    server.run(FEW_STEPS)
    assert (server.count_running(chats), server.count_running(batch)) == (8, 16)
    server.run(200)
    assert (server.count_running(chats), server.count_running(batch)) == (12, 12)


def test_a_long_conversation_counts_only_its_new_tokens_against_a_long_prefill():
    server = Server(cache_tokens=16384)
    history = server.text(3000)
    server.chat("bo", history)
    server.send("ann", [4000] * 3, 1)
    server.run(5)
    assert server.chat("bo", history + server.text(20))[0] <= FEW_STEPS


def test_a_long_prefill_keeps_half_of_the_budget_beside_endless_short_prompts():
    server = Server(max_batch_size=64)
    (long,) = server.send("ann", [2000], 1)
    server.run(1)
    server.send("bo", [16] * 1000, 1)
    assert server.steps_until(lambda: long in server.finished) <= 2000 // (CHUNK // 2) + FEW_STEPS


@pytest.mark.parametrize("options", [{"max_batch_size": 1}, {"cache_tokens": 256}], ids=["batch", "cache"])
def test_endless_chats_do_not_starve_a_batch_job_that_needs_the_whole_engine(options):
    server = Server(**options)
    batch = server.send("ann", [230] * 3, 20)
    server.run(1)
    while batch[-1] not in server.finished:
        assert len(server.finished) <= len(batch) * (MAX_YIELDS + 3)
        while len(server.scheduler.waiting.keys() - batch) < 2:
            server.send(f"key {len(server.requests)}", [30], 4)
        server.advance()
    assert len(server.finished) > MAX_YIELDS
    server.check_outputs()


def test_a_large_prompt_is_not_passed_for_ever_by_small_ones():
    server = Server(cache_tokens=512)
    server.send("ann", [40] * 256, 20)
    server.run(10)
    assert server.chat("bo", 480)[0] <= 20 + 2 * FEW_STEPS
    assert not server.scheduler.stats.preemptions, "preempting could not have made room for it"


@each_model
@pytest.mark.parametrize(
    "callers", [["ann"], [f"key {number}" for number in range(40)]], ids=["one key", "40"]
)
@pytest.mark.parametrize("max_batch_size", [1, 6])
def test_equal_requests_run_in_order_and_never_preempt_each_other(model, callers, max_batch_size):
    server = Server(model, max_batch_size)
    for number in range(40):
        server.send(callers[number % len(callers)], [40], 6)
        server.run(number % 2)
    server.check_outputs()
    assert list(server.finished) == list(range(40)) and not server.scheduler.stats.preemptions
    assert set(server.computed.values()) == {45}


def test_a_full_cache_preempts_the_batch_job_and_not_the_newer_chat():
    server = Server(cache_tokens=512)
    server.send("ann", [16] * 6, 200)
    server.run(5)
    (chat,) = server.send("bo", [16], 100)
    server.check_outputs()
    assert server.scheduler.stats.preemptions and server.computed[chat] == 16 + 99


@each_model
def test_competing_batch_jobs_progress_alike_and_recompute_little(model):
    generator = random.Random(1)
    lengths = [generator.randint(20, 120) for _ in range(120)]
    alone, shared = (Server(model, max_batch_size=16, cache_tokens=1024) for _ in range(2))
    alone.send("ann", lengths, 40)
    alone.drain()
    jobs = [shared.send(caller, lengths[index::3], 40) for index, caller in enumerate(["ann", "ann", "bo"])]
    shared.steps_until(lambda: len(shared.finished) >= 60)
    finished = [sum(number in shared.finished for number in job) for job in jobs]
    assert finished == pytest.approx([15, 15, 30], abs=5)
    shared.check_outputs()
    assert shared.computed.total() < 1.1 * alone.computed.total()


@each_model
def test_a_prefix_is_reused_only_within_its_namespace(model):
    server, computed = Server(model), []
    prompt, negative = server.text(200), server.text(200)
    for namespace in (b"ann", b"bo", b"ann", b"bo"):
        (number,) = server.send("any", [prompt], 1, guidance=Guidance(2, negative), cache_namespace=namespace)
        server.check_outputs()
        computed.append(server.computed[number])
    assert computed[:2] == [400, 400] and max(computed[2:]) < 64
