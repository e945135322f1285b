"""Guesses with a small model's likeliest tokens.

It has a page for each of the main model's, so it needs no accounts of its own. It reads a context only
once guesses are wanted: first tokens come no later for it, and it costs nothing during a pause.
"""

import torch
from torch import Tensor

from backends.engine.packing import pack_step
from backends.engine.pages import PagePool
from backends.engine.runner import Runner
from backends.engine.scheduler import Scheduler
from backends.engine.sequence import Chunk, Sequence, Step
from loaders.planning.plan import PAGE_TOKENS


class ModelGuesser:
    def __init__(self, runner: Runner, scheduler: Scheduler, vocab_size: int) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._vocab_size = vocab_size

    def is_promising(self, sequence: Sequence) -> bool:
        return True

    def guess(self, wanted: list[tuple[Sequence, int]]) -> tuple[dict[int, list[int]], bool]:
        counts = {sequence.id: count for sequence, count in wanted}
        step = self._catch_up([sequence for sequence, _ in wanted])
        is_usual = step.decode_rows == len(step.chunks)
        rounds: list[tuple[list[Chunk], Tensor]] = []
        draws = self._run(step, None)
        while draws is not None:  # each round takes its tokens from the device, so nothing waits
            rounds.append((step.draws, draws))
            step = Step.of(
                [
                    Chunk(chunk.sequence, chunk.stop, chunk.stop + 1, draws=True, source_row=row)
                    for row, chunk in enumerate(step.draws)
                    if counts[chunk.sequence.id] > len(rounds)
                ]
            )
            draws = self._run(step, draws) if step.chunks else None

        guesses: dict[int, list[int]] = {}
        for chunks, tokens in rounds:
            for chunk, token_id in zip(chunks, tokens.tolist(), strict=True):
                guesses.setdefault(chunk.sequence.id, []).append(token_id)
        return guesses, is_usual

    def _catch_up(self, sequences: list[Sequence]) -> Step:
        """One step's worth of what it has not read. A few tokens go as rows of their own, for the graphs."""
        limits, pool, chunks = self._scheduler.limits, self._scheduler.pool, []
        budget = limits.step_tokens
        for sequence in sorted(sequences, key=lambda sequence: len(sequence.tokens) - sequence.drafted):
            known = len(sequence.tokens)
            start = sequence.drafted or min(_tokens_read_for_others(sequence, pool), known - 1)
            stop = sequence.drafted = min(known, start + budget)
            budget -= stop - start
            size = 1 if stop - start <= limits.draft_tokens + 1 else stop - start
            chunks += [Chunk(sequence, at, at + size, at + size == known) for at in range(start, stop, size)]
            pool.drafted.update(sequence.pages[start // PAGE_TOKENS : stop // PAGE_TOKENS])
        return Step.of(chunks)

    def _run(self, step: Step, last_draws: Tensor | None) -> Tensor | None:
        blocks: list[Tensor] = []
        packed = pack_step(step, self._runner.graph_rows)
        self._runner.run(
            packed, last_draws, lambda _, logits: blocks.append(logits[:, : self._vocab_size].argmax(1))
        )
        return torch.cat(blocks) if blocks else None


def _tokens_read_for_others(sequence: Sequence, pool: PagePool) -> int:
    unread = (number for number, page in enumerate(sequence.pages) if page not in pool.drafted)
    return next(unread, len(sequence.pages)) * PAGE_TOKENS
