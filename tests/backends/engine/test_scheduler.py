"""Random workloads on a pretend device, whose cache holds a digest of each token's whole prefix."""

import random
from collections import Counter, deque

import pytest
from msgspec.structs import replace

from backends.engine.scheduler import Scheduler
from backends.requests import Guidance, Request
from loaders.planning.plan import EngineLimits

VOCABULARY = 4


def digests(tokens, mix):
    state = 1 + mix
    return [state := (state * 1000003 + token + 1) % (2**61 - 1) for token in tokens]


def next_token(digest):
    return digest // 7 % VOCABULARY


def expected_output(request, mix=0):
    prompts, output = [request.prompt, *([request.guidance.negative_prompt] if request.guidance else [])], []
    for _ in range(max(request.max_tokens, 1)):
        output.append(next_token(sum(digests(prompt + output, mix)[-1] for prompt in prompts)))
        if output[-1] in request.stop_token_ids:
            break
    return output


class Simulation:
    def __init__(self, limits, pages, page_tokens, stages=1, depth=1, chance=None):
        """With `chance`, it guesses, often rightly, and now and then takes tokens back."""
        self.chance = chance
        self.scheduler = Scheduler(limits, pages, stages, page_tokens)
        self.limits, self.page_tokens, self.stages, self.depth = limits, page_tokens, stages, depth
        self.cache, self.last_draws, self.flights = {}, [], deque()
        self.outputs, self.scored, self.finished, self.steps = {}, {}, {}, []

    def add(self, number, request, mix=0):
        self.outputs[number], self.scored[number] = [], []
        self.scheduler.add(number, request, mix)

    @property
    def busy(self):
        return bool(self.flights or self.scheduler.running or self.scheduler.waiting)

    def advance(self):
        while (
            len(self.flights) < self.depth and not self.awaits_guesses and (step := self.scheduler.schedule())
        ):
            step = self.guess(step)
            self.flights.append((step, self.execute(step)))
            self.check_accounts()
        assert self.flights or not self.busy, "there is work, but nothing was scheduled"
        if self.flights:
            step, draws = self.flights.popleft()
            for chunk in step.chunks:
                chunk.sequence.scores_read += len(chunk.scored)
            for chunk, token in zip(step.draws, draws, strict=True):
                if self.scheduler.take(chunk, token):
                    self.receive(chunk.sequence, token, may_take_back=not step.has_guesses)
        self.check_accounts()

    @property
    def awaits_guesses(self):
        return self.stages == 1 and self.flights and self.flights[0][0].has_guesses

    def guess(self, step):
        knows_tokens = self.stages > 1 or not self.flights
        if not (self.chance and knows_tokens and step.decode_rows == len(step.chunks)):
            return step
        guesses = {}
        for sequence in (chunk.sequence for chunk in step.draws):
            if not (sequence.shadow or sequence.is_shadow) and self.chance.random() < 0.5:
                tokens = list(sequence.tokens)
                for _ in range(self.scheduler.room_for_guesses(sequence, self.chance.randint(1, 4))):
                    right = next_token(digests(tokens, sequence.mix)[-1])
                    tokens.append(right if self.chance.random() < 0.7 else self.chance.randrange(VOCABULARY))
                guesses[sequence.id] = tokens[len(sequence.tokens) :]
        return self.scheduler.with_guesses(step, guesses) if guesses else step

    def receive(self, sequence, token, may_take_back):
        output = self.outputs[sequence.id]
        output.append(token)
        if self.chance and may_take_back and self.chance.random() < 0.05:
            del output[max(0, len(output) - self.chance.randint(1, 3)) :]
            self.scheduler.take_back(sequence, len(output))
        elif reason := self.scheduler.settle(sequence):
            self.finished[sequence.id] = reason

    def start_over(self, pages):
        for step, _ in self.flights:
            for chunk in step.chunks:
                del self.scored[chunk.sequence.id][len(self.scored[chunk.sequence.id]) - len(chunk.scored) :]
        self.flights.clear()
        self.cache.clear()
        self.scheduler.start_over(pages)

    def drain(self):
        for _ in range(20_000):
            if not self.busy:
                return
            self.advance()
        raise AssertionError("the requests never ended")

    def execute(self, step):
        self.steps.append([(chunk.sequence.id, chunk.start, chunk.stop) for chunk in step.chunks])
        rows = sum(chunk.stop - chunk.start for chunk in step.chunks if not chunk.guesses)
        assert rows <= self.limits.step_tokens + any(chunk.sequence.shadow for chunk in step.chunks)
        assert [c.stop - c.start == 1 for c in step.chunks] == [
            n < step.decode_rows for n in range(len(step.chunks))
        ]
        contexts, draws = [], []
        for chunk in step.chunks:
            tokens = [*chunk.sequence.tokens[: chunk.stop], *chunk.guesses]
            if chunk.source_row >= 0:
                assert self.stages == 1
                tokens.append(self.last_draws[chunk.source_row])
            assert len(tokens) == chunk.stop
            slots = [
                (chunk.sequence.pages[at // self.page_tokens], at % self.page_tokens)
                for at in range(chunk.stop)
            ]
            contexts.append((slots, digests(tokens, chunk.sequence.mix)))
            self.cache.update(list(zip(*contexts[-1], strict=True))[chunk.start :])
            self.scored[chunk.sequence.id] += chunk.scored
            assert all(chunk.start <= position < chunk.stop for position in chunk.scored)
        for chunk, (slots, wanted) in zip(step.chunks, contexts, strict=True):
            assert [self.cache.get(slot) for slot in slots] == wanted, "a sequence read another's cache"
            if chunk.draws:
                draws.append(wanted[-1])
        for row, chunk in enumerate(step.draws):
            if chunk.sequence.shadow:
                assert row % 2 == 0 and step.draws[row + 1].sequence is chunk.sequence.shadow
                draws[row] += draws[row + 1]
        draws = [next_token(digest) for digest in draws]
        self.last_draws = draws
        return draws

    def check_accounts(self):
        scheduler, pool = self.scheduler, self.scheduler.pool
        parts = [part for sequence in scheduler.running.values() for part in sequence.parts]
        held = Counter(page for part in parts for page in part.pages)
        assert pool.holders == [held[page] for page in range(pool.total)]
        assert pool.available == pool.total - len(held)
        assert not any(part.pages for sequence in scheduler.waiting.values() for part in sequence.parts)
        assert len(parts) <= self.limits.max_batch_size or len(scheduler.running) == 1


def random_request(generator, max_seq_len, stems):
    prompt = generator.choice(stems) + generator.choices(range(VOCABULARY), k=generator.randrange(8))
    prompt = prompt[: generator.randint(1, max_seq_len)]
    return Request(
        prompt,
        max_tokens=generator.randint(0, max_seq_len - len(prompt)),
        stop_token_ids=frozenset(generator.choice([[], [], [0]])),
        score_prompt=generator.random() < 0.2,
    )


@pytest.mark.parametrize("varied", [False, True], ids=["plain", "guesses, guidance, adapters and rewinding"])
@pytest.mark.parametrize(("stages", "depth"), [(1, 1), (1, 2), (2, 2), (3, 3)])
def test_every_request_ends_with_its_own_tokens_and_no_page_leaks(stages, depth, varied):
    totals = Counter()
    for seed in range(120):
        generator = random.Random(seed)
        limits = EngineLimits(generator.randint(2, 30), generator.randint(1, 8), generator.randint(1, 12))
        page_tokens = generator.choice([1, 2, 4])
        pages = -(-limits.max_seq_len // page_tokens) + generator.choice([0, 1, 5, 120])
        simulation = Simulation(limits, pages, page_tokens, stages, depth, generator if varied else None)
        stems = [generator.choices(range(VOCABULARY), k=generator.randint(1, 16)) for _ in range(3)]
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
            simulation.add(number, requests[-1], mix=varied * number % 2)
            for _ in range(generator.randrange(4)):
                simulation.advance()
            if generator.random() < 0.2:
                cancelled.add(victim := generator.randint(0, number))
                simulation.scheduler.end(victim)
            if generator.random() < 0.05:
                simulation.start_over(pages := pages + generator.randrange(3))
        simulation.drain()

        assert simulation.scheduler.pool.available == pages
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
    assert totals["preemptions"] > 100 and totals["reused_tokens"] > 1000, "the workloads are too tame"


def test_a_long_prompt_is_read_in_chunks_beside_running_streams():
    simulation = Simulation(EngineLimits(64, 4, 8), pages=64, page_tokens=2)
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
    simulation = Simulation(EngineLimits(64, 4, 64), pages=64, page_tokens=4)
    for number in range(3):
        simulation.add(number, Request([1] * 16 + [number, 0], max_tokens=1))
    simulation.drain()
    assert simulation.steps == [[(0, 0, 18), (1, 16, 18), (2, 16, 18)]]


def test_a_full_cache_gives_up_the_tail_of_an_old_prefix_first():
    simulation = Simulation(EngineLimits(16, 1, 16), pages=8, page_tokens=2)
    for number, prompt in enumerate([[1] * 12, [2] * 8, [1] * 12]):
        simulation.add(number, Request(prompt, max_tokens=1))
    simulation.drain()
    assert simulation.steps[-1] == [(2, 8, 12)]


def test_a_pipeline_has_a_batch_in_flight_for_each_stage():
    simulation = Simulation(EngineLimits(32, 6, 32), pages=96, page_tokens=2, stages=3, depth=3)
    for number in range(6):
        simulation.add(number, Request([number % 4, number // 4], max_tokens=20))
    for _ in range(10):
        simulation.advance()
    assert len(simulation.flights) == 2  # the third has just been read back
    assert sorted(number for step in simulation.steps[-3:] for number, _, _ in step) == list(range(6))
    assert [len(step) for step in simulation.steps[-3:]] == [2, 2, 2]
