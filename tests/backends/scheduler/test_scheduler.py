"""Random workloads on a simulated device, whose KV cache holds a digest of each token's whole prefix."""

import random
from collections import Counter, deque

import pytest
from msgspec.structs import replace

from backends.protocol.requests import Guidance, Request
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Sequence
from loaders.planner.plan import EngineLimits

VOCAB_SIZE = 4


def digests(tokens, lora_id):
    state = 1 + lora_id
    return [state := (state * 1000003 + token + 1) % (2**61 - 1) for token in tokens]


def next_token(digest):
    return digest // 7 % VOCAB_SIZE


def expected_output(request, lora_id=0):
    prompts, output = [request.prompt, *([request.guidance.negative_prompt] if request.guidance else [])], []
    for _ in range(max(request.max_tokens, 1)):
        output.append(next_token(sum(digests(prompt + output, lora_id)[-1] for prompt in prompts)))
        if output[-1] in request.stop_token_ids:
            break
    return output


class Simulation:
    def __init__(self, limits, num_blocks, block_tokens, stages=1, depth=1, chance=None):
        """With `chance`, it adds draft tokens, most of them right, and sometimes rolls an output back."""
        self.chance = chance
        self.scheduler = Scheduler(limits, num_blocks, stages, block_tokens)
        self.limits, self.block_tokens, self.stages, self.depth = limits, block_tokens, stages, depth
        self.cache, self.prev_samples, self.in_flight = {}, [], deque()
        self.outputs, self.scored, self.finished, self.steps = {}, {}, {}, []

    def add(self, number, request, lora_id=0):
        self.outputs[number], self.scored[number] = [], []
        self.scheduler.add(Sequence(number, request, lora_id))

    @property
    def busy(self):
        return bool(self.in_flight or self.scheduler.running or self.scheduler.waiting)

    def advance(self):
        while (
            len(self.in_flight) < self.depth
            and not self.awaits_drafts
            and (step := self.scheduler.schedule())
        ):
            step = self.add_drafts(step)
            self.in_flight.append((step, self.execute(step)))
            self.check_ref_counts()
        assert self.in_flight or not self.busy, "there is work, but nothing was scheduled"
        if self.in_flight:
            step, sampled = self.in_flight.popleft()
            for chunk in step.chunks:
                chunk.sequence.num_scores_collected += len(chunk.scored)
            for chunk, token in zip(step.sampling_chunks, sampled, strict=True):
                if self.scheduler.append_token(chunk, token):
                    self.receive(chunk.sequence, token, may_roll_back=not step.has_drafts)
        self.check_ref_counts()

    @property
    def awaits_drafts(self):
        return self.stages == 1 and self.in_flight and self.in_flight[0][0].has_drafts

    def add_drafts(self, step):
        knows_tokens = self.stages > 1 or not self.in_flight
        if not (self.chance and knows_tokens and step.num_decodes == len(step.chunks)):
            return step
        drafts = {}
        for sequence in (chunk.sequence for chunk in step.sampling_chunks):
            if not (sequence.negative or sequence.is_negative) and self.chance.random() < 0.5:
                tokens = list(sequence.tokens)
                for _ in range(self.scheduler.allocate_draft_slots(sequence, self.chance.randint(1, 4))):
                    right = next_token(digests(tokens, sequence.lora_id)[-1])
                    tokens.append(right if self.chance.random() < 0.7 else self.chance.randrange(VOCAB_SIZE))
                drafts[sequence.id] = tokens[len(sequence.tokens) :]
        return self.scheduler.add_drafts(step, drafts) if drafts else step

    def receive(self, sequence, token, may_roll_back):
        output = self.outputs[sequence.id]
        output.append(token)
        if self.chance and may_roll_back and self.chance.random() < 0.05:
            del output[max(0, len(output) - self.chance.randint(1, 3)) :]
            self.scheduler.rollback(sequence, len(output))
        elif reason := self.scheduler.check_stop(sequence):
            self.finished[sequence.id] = reason

    def reset(self, num_blocks):
        for step, _ in self.in_flight:
            for chunk in step.chunks:
                del self.scored[chunk.sequence.id][len(self.scored[chunk.sequence.id]) - len(chunk.scored) :]
        self.in_flight.clear()
        self.cache.clear()
        self.scheduler.reset(num_blocks)

    def drain(self):
        for _ in range(20_000):
            if not self.busy:
                return
            self.advance()
        raise AssertionError("the requests never ended")

    def execute(self, step):
        self.steps.append([(chunk.sequence.id, chunk.start, chunk.stop) for chunk in step.chunks])
        num_tokens = sum(chunk.stop - chunk.start for chunk in step.chunks if not chunk.draft_tokens)
        has_guidance = any(chunk.sequence.negative for chunk in step.chunks)
        assert num_tokens <= self.limits.max_step_tokens + has_guidance
        assert [c.stop - c.start == 1 for c in step.chunks] == [
            n < step.num_decodes for n in range(len(step.chunks))
        ]
        contexts, sampled = [], []
        for chunk in step.chunks:
            tokens = [*chunk.sequence.tokens[: chunk.stop], *chunk.draft_tokens]
            if chunk.prev_sample_index >= 0:
                assert self.stages == 1
                tokens.append(self.prev_samples[chunk.prev_sample_index])
            assert len(tokens) == chunk.stop
            slots = [
                (chunk.sequence.block_table[at // self.block_tokens], at % self.block_tokens)
                for at in range(chunk.stop)
            ]
            contexts.append((slots, digests(tokens, chunk.sequence.lora_id)))
            self.cache.update(list(zip(*contexts[-1], strict=True))[chunk.start :])
            self.scored[chunk.sequence.id] += chunk.scored
            assert all(chunk.start <= position < chunk.stop for position in chunk.scored)
        for chunk, (slots, wanted) in zip(step.chunks, contexts, strict=True):
            assert [self.cache.get(slot) for slot in slots] == wanted, "a sequence read another's cache"
            if chunk.samples:
                sampled.append(wanted[-1])
        for row, chunk in enumerate(step.sampling_chunks):
            if chunk.sequence.negative:
                assert row % 2 == 0 and step.sampling_chunks[row + 1].sequence is chunk.sequence.negative
                sampled[row] += sampled[row + 1]
        sampled = [next_token(digest) for digest in sampled]
        self.prev_samples = sampled
        return sampled

    def check_ref_counts(self):
        scheduler, pool = self.scheduler, self.scheduler.pool
        branches = [branch for sequence in scheduler.running.values() for branch in sequence.branches]
        held = Counter(block for branch in branches for block in branch.block_table)
        assert pool.ref_counts == [held[block] for block in range(pool.num_blocks)]
        assert pool.num_available == pool.num_blocks - len(held)
        waiting = [branch for sequence in scheduler.waiting.values() for branch in sequence.branches]
        assert not any(branch.block_table for branch in waiting)
        assert len(branches) <= self.limits.max_batch_size or len(scheduler.running) == 1


def random_request(generator, max_seq_len, stems):
    prompt = generator.choice(stems) + generator.choices(range(VOCAB_SIZE), k=generator.randrange(8))
    prompt = prompt[: generator.randint(1, max_seq_len)]
    return Request(
        prompt,
        max_tokens=generator.randint(0, max_seq_len - len(prompt)),
        stop_token_ids=frozenset(generator.choice([[], [], [0]])),
        score_prompt=generator.random() < 0.2,
    )


@pytest.mark.parametrize("varied", [False, True], ids=["plain", "drafts, guidance, LoRA and rollback"])
@pytest.mark.parametrize(("stages", "depth"), [(1, 1), (1, 2), (2, 2), (3, 3)])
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
        stems = [generator.choices(range(VOCAB_SIZE), k=generator.randint(1, 16)) for _ in range(3)]
        requests, cancelled = [], set()
        for number in range(20):
            requests.append(random_request(generator, limits.max_seq_len, stems))
            guided = replace(requests[-1], guidance=Guidance(2, generator.choice(stems)))
            if (
                varied
                and guided.max_tokens
                and generator.random() < 0.3
                and simulation.scheduler.fits(guided)
            ):
                requests[-1] = guided
            simulation.add(number, requests[-1], lora_id=varied * number % 2)
            for _ in range(generator.randrange(4)):
                simulation.advance()
            if generator.random() < 0.2:
                cancelled.add(victim := generator.randint(0, number))
                simulation.scheduler.finish(victim)
            if generator.random() < 0.05:
                simulation.reset(num_blocks := num_blocks + generator.randrange(3))
        simulation.drain()

        assert simulation.scheduler.pool.num_available == num_blocks
        for number, request in enumerate(requests):
            output, expected = simulation.outputs[number], expected_output(request, varied * number % 2)
            assert output == (expected[: len(output)] if number in cancelled else expected), seed
            if number not in cancelled:
                stopped = request.max_tokens and output[-1] in request.stop_token_ids
                assert simulation.finished[number] == ("stop" if stopped else "length")
                assert simulation.scored[number] == list(
                    range(len(request.prompt) - 1) if request.score_prompt else []
                )
        stats = simulation.scheduler.stats
        totals.update(preemptions=stats.preemptions, reused_tokens=stats.reused_tokens)
        totals.update(accepted=stats.accepted_tokens, rejected=stats.drafted_tokens - stats.accepted_tokens)
        totals.update(guided=sum(request.guidance is not None for request in requests))
    assert not varied or min(totals["accepted"], totals["rejected"], totals["guided"]) > 50
    assert totals["preemptions"] > 100 and totals["reused_tokens"] > 1000, "the workloads are too easy"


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
