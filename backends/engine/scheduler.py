"""Decides what each step computes. Integers only: it knows no tensor, device or clock.

A step may be scheduled before earlier ones are read back. That is safe because every device runs
steps in order: a page that is handed on, or published before it is written, is touched in that order too.
"""

from collections import OrderedDict
from typing import Literal

from msgspec.structs import replace

from backends.bottleneck.counters import Work
from backends.engine.pages import PagePool
from backends.engine.sequence import Chunk, Sequence, Step
from backends.engine.tenancy import Tenancy
from backends.guides.interface import Guide
from backends.requests import EngineStats, FinishReason, Request
from loaders.model.rope import Rope
from loaders.planning.plan import PAGE_TOKENS, EngineLimits


class Scheduler:
    """First come, first served; when the cache is full, the newest sequence gives way and is recomputed.

    With one stage, a sequence goes on from a token that is still on the device, so at most one step may be
    unread when the next is scheduled. With several, it waits for its token to come round, and sequences
    are spread over as many steps as there are stages.
    """

    def __init__(
        self,
        limits: EngineLimits,
        pages: int,
        stages: int = 1,
        page_tokens: int = PAGE_TOKENS,
        rope: Rope | None = None,
    ) -> None:
        self.limits = limits
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.lacking: Literal["rows", "pages"] | None = None  # why the last schedule left a request waiting
        self.work = Work()  # the engine counts it; it is kept here to outlast a resized cache
        self._promised_pages = 0
        self._tenancy = Tenancy(pages, page_tokens)
        self._stages = stages
        self._rope = rope if rope and rope.depends_on_length else None
        self._preemptions = self._reused_tokens = self._drafted_tokens = self._accepted_tokens = 0

    @property
    def pool(self) -> PagePool:
        return self._tenancy.pool

    @property
    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self.running),
            waiting=len(self.waiting),
            used_pages=self.pool.total - self.pool.available,
            promised_pages=self._promised_pages,
            preemptions=self._preemptions,
            reused_tokens=self._reused_tokens,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
            work=replace(self.work),
        )

    def fits(self, request: Request) -> bool:
        prompts = [request.prompt, *([request.guidance.negative_prompt] if request.guidance else [])]
        lengths = [len(prompt) + request.max_tokens for prompt in prompts]
        pages = sum(map(self._tenancy.pages_for, lengths))
        return all(prompts) and max(lengths) <= self.limits.max_seq_len and pages <= self.pool.total

    def add(self, sequence_id: int, request: Request, mix: int = 0, guide: Guide | None = None) -> None:
        assert self.fits(request)
        self.waiting[sequence_id] = sequence = Sequence(sequence_id, request, mix, guide)
        self._promised_pages += self._final_pages(sequence)

    def end(self, sequence_id: int) -> None:
        """Frees a sequence, wherever it is. One that has already ended is left alone."""
        if sequence := self.running.pop(sequence_id, None) or self.waiting.pop(sequence_id, None):
            sequence.ended = True
            self._promised_pages -= self._final_pages(sequence)
            self._tenancy.move_out(sequence)

    def start_over(self, pages: int) -> None:
        """Forgets what is cached, and every step that was not committed. No sequence loses a token."""
        for sequence in reversed(self.running.values()):
            self._send_back(sequence)
        self.running.clear()
        for sequence in self.waiting.values():
            for part in sequence.parts:
                part.pending = part.stale = 0
            sequence.unscored = sequence.scored[sequence.scores_read :]
        self._tenancy = Tenancy(pages, self._tenancy.page_tokens)

    def schedule(self) -> Step | None:
        preemptions = self._preemptions
        chunks = self._schedule_decodes()
        self.lacking = None if preemptions == self._preemptions else "pages"
        budget = self.limits.prefill_tokens(len(chunks))
        for sequence in self.running.values():
            if budget and (sequence.shadow or sequence.length - sequence.computed > 1):
                budget = self._take_prompts(sequence, budget, chunks)
        # Room that was only just won is for those who run; a newcomer would be preempted at once.
        while budget > 0 and preemptions == self._preemptions and (admitted := self._admit()):
            if _is_decoding(admitted):
                chunks += [self._take_chunk(part, 1) for part in admitted.parts]
                budget -= len(admitted.parts)
            else:
                budget = self._take_prompts(admitted, budget, chunks)
        if not chunks:
            return None

        step = Step.of(chunks)
        for row, chunk in enumerate(step.draws):
            chunk.sequence.pending += 1
            chunk.sequence.pending_row = row - chunk.sequence.is_shadow
        return step

    def room_for_guesses(self, sequence: Sequence, wanted: int) -> int:
        """Call after scheduling its draw. Guesses take only pages that are free."""
        known = len(sequence.tokens)
        last = min(known + wanted, sequence.final_length - 1)
        if self._rope and self._rope.rope_type == "longrope" and not sequence.rope_tokens:
            # Beyond, all its keys are turned anew.
            last = min(last, self._rope.original_max_position_embeddings)
        return max(0, self._tenancy.extend(sequence, last) - known)

    def with_guesses(self, step: Step, guesses: dict[int, list[int]]) -> Step:
        """Each guess, by its sequence's id, gets a row that draws as if all before it were right."""
        chunks = []
        for chunk in step.chunks:
            own = tuple(guesses.get(chunk.sequence.id, ()))
            self._drafted_tokens += len(own)
            chunks.append(chunk)
            chunks += [
                Chunk(chunk.sequence, chunk.start + count, chunk.stop + count, True, guesses=own[:count])
                for count in range(1, len(own) + 1)
            ]
        return Step(chunks, len(chunks), [chunk for chunk in chunks if chunk.draws], has_guesses=True)

    def take(self, chunk: Chunk, token_id: int) -> bool:
        """Records a draw, unless nothing is to come of it. Draws must come back in the order scheduled.

        After one that was recorded, call `settle` or `take_back`.
        """
        sequence = chunk.sequence
        if sequence.ended or sequence.is_shadow:
            return False
        if chunk.guesses:
            if len(sequence.tokens) != chunk.stop or sequence.tokens[-1] != chunk.guesses[-1]:
                return False
            self._accepted_tokens += 1
            sequence.computed += bool(sequence.pages)  # unless it was preempted meanwhile
            sequence.tokens.append(token_id)
            return True
        is_stale = sequence.stale > 0
        sequence.stale -= is_stale
        for part in sequence.parts:
            part.pending -= 1
            if not is_stale:
                part.tokens.append(token_id)
        return not is_stale

    def settle(self, sequence: Sequence) -> FinishReason | None:
        if reason := sequence.finish_reason():
            self._tenancy.publish(sequence)
            self.end(sequence.id)
        return reason

    def take_back(self, sequence: Sequence, kept_tokens: int) -> None:
        """Cuts its output. Its pages may be shared by now, so it starts again from the prefix cache."""
        if self.running.pop(sequence.id, None):
            self._send_back(sequence)
        sequence.stale = sequence.pending
        for part in sequence.parts:
            del part.tokens[part.prompt_length + kept_tokens :]

    def _schedule_decodes(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        most = -(-len(self.running) // self._stages)
        for sequence in list(self.running.values()):
            if not most or sequence.id not in self.running:
                break  # victims are taken from the end, so all that follow one are gone too
            if not _is_decoding(sequence) or sequence.length == sequence.final_length:
                continue
            if sequence.pending and self._stages > 1:
                continue
            parts = sequence.parts
            if self._rope and any(part.rope_tokens != self._rope_tokens(part) for part in parts):
                self._send_back(self.running.pop(sequence.id))
            elif self._make_room(sequence):
                chunks += [self._take_chunk(part, 1) for part in parts]
                most -= 1
        return chunks

    def _take_prompts(self, sequence: Sequence, budget: int, chunks: list[Chunk]) -> int:
        """Returns what is left of the budget. A pair keeps its last tokens back, to draw side by side."""
        for part in sequence.parts:
            tokens = min(budget, part.length - part.computed - bool(sequence.shadow))
            if tokens > 0:
                chunks.append(self._take_chunk(part, tokens))
                budget -= tokens
        return budget

    def _rope_tokens(self, sequence: Sequence) -> int:
        """As in transformers, dynamic RoPE goes by the prompt's length, and longrope by that so far."""
        if self._rope is None:
            return 0
        original = self._rope.original_max_position_embeddings
        if self._rope.rope_type == "longrope":
            return original + 1 if sequence.length > original else 0
        return sequence.prompt_length if sequence.prompt_length > original else 0

    def _make_room(self, sequence: Sequence) -> bool:
        """For its next token, at the cost of newer sequences. False if this one had to give way itself."""
        for part in sequence.parts:
            length = part.length
            while self._tenancy.extend(part, length) < length:
                _, victim = self.running.popitem()
                self._send_back(victim)
                self._preemptions += 1
                if victim is sequence:
                    return False
        return True

    def _send_back(self, sequence: Sequence) -> None:
        self._tenancy.move_out(sequence)
        self.waiting[sequence.id] = sequence
        self.waiting.move_to_end(sequence.id, last=False)

    def _admit(self) -> Sequence | None:
        if not self.waiting:
            return None
        if len(self.running) >= self.limits.max_batch_size:
            self.lacking = "rows"
            return None
        sequence = next(iter(self.waiting.values()))
        rows = sum(len(each.parts) for each in (*self.running.values(), sequence))
        if sequence.pending:
            return None
        if self.running and rows > self.limits.max_batch_size:
            self.lacking = "rows"
            return None
        for part in sequence.parts:
            part.rope_tokens = self._rope_tokens(part)
        headroom_pages = min(len(self.running), self.pool.total // 100)  # for those who run to grow into
        if not self._tenancy.move_in(sequence.parts, headroom_pages):
            self.lacking = "pages"
            return None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self._reused_tokens += sequence.computed
        self.running[sequence.id] = self.waiting.pop(sequence.id)
        return sequence

    def _final_pages(self, sequence: Sequence) -> int:
        return sum(self._tenancy.pages_for(part.final_length) for part in sequence.parts)

    def _take_chunk(self, sequence: Sequence, tokens: int) -> Chunk:
        start = sequence.computed
        stop = sequence.computed = start + tokens
        scored = unscored = sequence.unscored
        if unscored:
            scored = range(unscored.start, min(stop, unscored.stop))
            sequence.unscored = unscored[len(scored) :]
        self._tenancy.publish(sequence)
        source_row = sequence.pending_row if sequence.pending else -1
        return Chunk(sequence, start, stop, stop == sequence.length, source_row, scored)


def _is_decoding(sequence: Sequence) -> bool:
    shadow = sequence.shadow
    return sequence.length - sequence.computed == 1 and (not shadow or shadow.length - shadow.computed == 1)
