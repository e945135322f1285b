"""Decides when to draft, for which sequences, and how many tokens."""

from collections import Counter, defaultdict
from collections.abc import Callable

from torch import Tensor

from backends.engine.pending_drafts import PendingDrafts
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Sequence, Step
from backends.speculative.proposers import MtpProposer, Proposer

_BASELINE_STEPS = 3  # plain steps whose median duration is the baseline
_REFRESH_STEPS = 128  # The baseline is measured again this often, since it grows with the contexts.
_MAX_CREDIT_STEPS = 8  # bounds both credit and debt, in baseline durations
_MIN_PAUSE_STEPS, _MAX_PAUSE_STEPS = 32, 1024


class BackoffPolicy:
    """Counts the time that drafting saves as credit, and pauses drafting at too much debt.

    Each pause is twice as long as the last, so retrying costs under 1% where drafting never pays.
    """

    def __init__(self) -> None:
        self._plain_s: list[float] = []
        self._plain_steps_due = _BASELINE_STEPS
        self._drafted_steps = 0
        self._credit_steps = 0.0
        self._pause_steps = _MIN_PAUSE_STEPS

    @property
    def wants_drafts(self) -> bool:
        return self._plain_steps_due == 0

    def record_plain(self, duration_s: float) -> None:
        self._plain_s = [*self._plain_s[1 - _BASELINE_STEPS :], duration_s]
        self._plain_steps_due = max(0, self._plain_steps_due - 1)

    def record_drafted(self, duration_s: float, tokens_per_sequence: float) -> None:
        if not self._plain_s:
            return
        cost_steps = duration_s / sorted(self._plain_s)[len(self._plain_s) // 2]
        self._credit_steps = min(self._credit_steps + tokens_per_sequence - cost_steps, _MAX_CREDIT_STEPS)
        self._drafted_steps += 1
        if self._credit_steps == _MAX_CREDIT_STEPS:
            self._pause_steps = _MIN_PAUSE_STEPS
        if self._credit_steps < -_MAX_CREDIT_STEPS:
            self._credit_steps, self._plain_steps_due = 0.0, self._pause_steps
            self._pause_steps = min(2 * self._pause_steps, _MAX_PAUSE_STEPS)
        elif self._drafted_steps % _REFRESH_STEPS == 0:
            self._plain_steps_due = _BASELINE_STEPS


class Speculator:
    """The engine's `SpeculativeDecoder`: a proposer, and a policy for each power of two of batch size."""

    def __init__(
        self,
        scheduler: Scheduler,
        proposer: Proposer,
        dynamic: bool,
        new_policy: Callable[[], BackoffPolicy] = BackoffPolicy,
    ) -> None:
        self._scheduler = scheduler
        self._proposer = proposer
        self._dynamic = dynamic
        self._policies: defaultdict[int, BackoffPolicy] = defaultdict(new_policy)

    def should_draft(self) -> bool:
        """A prefill or a large batch is compute-bound, so verifying drafts beside it saves nothing."""
        running, limits = self._scheduler.running.values(), self._scheduler.limits
        if not (2 * len(running) <= limits.max_verify_tokens and self._policy.wants_drafts):
            return False
        if any(sequence.length - sequence.num_computed > 1 for sequence in running):
            return False
        return any(_is_eligible(sequence) and self._proposer.can_propose(sequence) for sequence in running)

    def add_drafts(self, step: Step) -> tuple[Step, bool, PendingDrafts | None]:
        """Extends a decode-only step. Also returns whether its duration will be typical."""
        scheduler, wanted = self._scheduler, []
        for chunk in step.sampling_chunks:
            sequence = chunk.sequence
            if _is_eligible(sequence) and (
                count := scheduler.allocate_draft_slots(
                    sequence, self._max_drafts(sequence, len(step.chunks))
                )
            ):
                wanted.append((chunk, count))
        drafts, is_typical, device_tokens = self._proposer.propose(wanted) if wanted else ({}, False, None)
        if drafts:
            step = scheduler.add_drafts(step, drafts)
        return step, is_typical, None if device_tokens is None else PendingDrafts(step, device_tokens)

    def draft_ahead(self, step: Step, token_ids: Tensor, samples: Tensor) -> None:
        """Gives the device work for the time in which the host collects this step and schedules the next.

        Call it for every step, so that the proposer drops what an earlier one began.
        """
        if not isinstance(self._proposer, MtpProposer):
            return
        rows: defaultdict[Sequence, list[int]] = defaultdict(list)
        all_rows_sample = len(step.chunks) == len(samples)  # Then a row indexes both inputs and samples.
        if step.has_drafts and self._policy.wants_drafts and all_rows_sample:
            for row, chunk in enumerate(step.chunks):
                rows[chunk.sequence].append(row)
        wanted = []
        for sequence in filter(_is_eligible, rows):
            verified = len(rows[sequence]) - 1
            needed = verified + self._max_drafts(sequence, len(rows))
            if (count := self._scheduler.allocate_draft_blocks(sequence, needed) - verified) > 0:
                wanted.append((rows[sequence], count))
        self._proposer.draft_ahead(step, wanted, token_ids, samples)

    def record(self, step: Step, duration_s: float | None) -> None:
        """Learns from a step whose outputs have been processed. An atypical step has no duration."""
        if not step.has_drafts:
            if duration_s:
                self._policy.record_plain(duration_s)
            return
        chunks = step.sampling_chunks
        last_chunks = {chunk.sequence: chunk for chunk in chunks if not chunk.sequence.is_negative}
        gained = Counter(chunk.sequence for chunk in chunks if len(chunk.sequence.tokens) > chunk.stop)
        if duration_s and not any(sequence.finished for sequence in last_chunks):
            mean_gain = sum(gained[sequence] for sequence in last_chunks) / len(last_chunks)
            self._policy.record_drafted(duration_s, mean_gain)
        if self._dynamic:
            for sequence, chunk in last_chunks.items():
                if count := len(chunk.draft_tokens):
                    sequence.max_drafts = count + 1 if gained[sequence] > count else max(1, count - 1)

    def _max_drafts(self, sequence: Sequence, batch_size: int) -> int:
        limits = self._scheduler.limits
        limit = min(limits.draft_tokens, limits.max_verify_tokens // batch_size - 1)
        return min(limit, sequence.max_drafts or limit)

    @property
    def _policy(self) -> BackoffPolicy:
        return self._policies[len(self._scheduler.running).bit_length()]


def _is_eligible(sequence: Sequence) -> bool:
    return not (sequence.constraint or sequence.negative or sequence.is_negative)
