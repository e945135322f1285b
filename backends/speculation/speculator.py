"""Decides when to guess, for whom, and how far."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Protocol

from backends.engine.scheduler import Scheduler
from backends.engine.sequence import Sequence, Step
from backends.speculation.payoff import Payoff


class Guesser(Protocol):
    def is_promising(self, sequence: Sequence) -> bool:
        """Whether it is worth waiting for the sequence's newest token."""

    def guess(self, wanted: list[tuple[Sequence, int]]) -> tuple[dict[int, list[int]], bool]:
        """Up to that many tokens for each, by id, and whether this took as long as it usually does."""


class Speculator:
    def __init__(
        self, scheduler: Scheduler, guesser: Guesser, dynamic: bool, new_payoff: Callable[[], Payoff] = Payoff
    ) -> None:
        self._scheduler = scheduler
        self._guesser = guesser
        self._dynamic = dynamic
        self._payoffs: defaultdict[int, Payoff] = defaultdict(new_payoff)

    def wants_to_guess(self) -> bool:
        """Not beside a prompt, nor in a large batch: further rows then cost their full price."""
        running, limits = self._scheduler.running.values(), self._scheduler.limits
        if not (2 * len(running) <= limits.drafted_rows and self._payoff.wants_guesses):
            return False
        if any(sequence.length - sequence.computed > 1 for sequence in running):
            return False
        return any(_may_guess(sequence) and self._guesser.is_promising(sequence) for sequence in running)

    def add_guesses(self, step: Step) -> tuple[Step, bool]:
        """To a step that only decodes. Also says whether its time will be typical."""
        scheduler, limits = self._scheduler, self._scheduler.limits
        most = min(limits.draft_tokens, limits.drafted_rows // len(step.chunks) - 1)
        wanted = []
        for sequence in filter(_may_guess, (chunk.sequence for chunk in step.draws)):
            if count := scheduler.room_for_guesses(sequence, min(most, sequence.most_guesses or most)):
                wanted.append((sequence, count))
        guesses, is_typical = self._guesser.guess(wanted) if wanted else ({}, False)
        return (scheduler.with_guesses(step, guesses) if guesses else step), is_typical

    def learn(self, step: Step, duration_s: float | None) -> None:
        """Call once the step is committed."""
        if not step.has_guesses:
            if duration_s:
                self._payoff.record_plain(duration_s)
            return
        last_chunks = {chunk.sequence: chunk for chunk in step.draws if not chunk.sequence.is_shadow}
        gained = Counter(chunk.sequence for chunk in step.draws if len(chunk.sequence.tokens) > chunk.stop)
        if duration_s and not any(sequence.ended for sequence in last_chunks):
            self._payoff.record_guessing(
                duration_s, sum(map(gained.__getitem__, last_chunks)) / len(last_chunks)
            )
        if self._dynamic:
            for sequence, chunk in last_chunks.items():
                if count := len(chunk.guesses):
                    sequence.most_guesses = count + 1 if gained[sequence] > count else max(1, count - 1)

    @property
    def _payoff(self) -> Payoff:
        return self._payoffs[len(self._scheduler.running).bit_length()]


def _may_guess(sequence: Sequence) -> bool:
    return not (sequence.guide or sequence.shadow or sequence.is_shadow)
