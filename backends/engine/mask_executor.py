"""Computes token masks in other threads, while the device runs the forward pass that they are for."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import chain

from backends.scheduler.sequence import Sequence, Step
from backends.structured_output.constraint import ConstraintError
from loaders.process.fair_executor import FairExecutor

_MAX_THREADS = 4  # llguidance releases the GIL, but about a quarter of a mask's time needs it.
_NEWEST_WEIGHT = 1 / 8  # in a sequence's average mask time
_POLL_S = 0.002  # how long an engine that has only masks to wait for leaves new commands unread


class MaskExecutor:
    """A mask is started as soon as the token before it has been reviewed.

    A slow mask that no step waits for yet is computed by background threads, so it delays no other. One
    thread takes all of a request's masks, because its sequences share a lexer that has a lock.
    """

    def __init__(self) -> None:
        self._num_threads = min(_MAX_THREADS, max(2, len(os.sched_getaffinity(0)) // 2))
        self._threads = ThreadPoolExecutor(self._num_threads, "masks")
        self._background = FairExecutor("slow masks", self._num_threads, self._num_threads - 1)

    def start(self, step: Step) -> None:
        """Starts the masks that the step's sampling sequences lack for their next tokens."""
        urgent: defaultdict[int, list[Sequence]] = defaultdict(list)  # Both are by request.
        slow: defaultdict[int, list[Sequence]] = defaultdict(list)
        for chunk in step.sampling_chunks:
            sequence = chunk.sequence
            if sequence.constraint and not sequence.mask_job and not sequence.finished:
                queue = slow if sequence.has_slow_masks and not sequence.num_pending else urgent
                queue[sequence.request.group_id].append(sequence)
        groups = list(urgent.values())
        for thread in range(min(self._num_threads, len(groups))):
            sequences = list(chain.from_iterable(groups[thread :: self._num_threads]))
            _assign(self._threads.submit(_compute_masks, sequences), sequences)
        for sequences in slow.values():
            caller = sequences[0].request.caller
            _assign(self._background.submit(caller, _compute_masks, sequences), sequences)


def wait_for_a_mask(sequences: Iterable[Sequence]) -> None:
    """Returns once one of these sequences gets its mask, or after a moment."""
    jobs = {job for sequence in sequences if (job := sequence.mask_job) and not job.done()}
    wait(jobs, _POLL_S, FIRST_COMPLETED)


def _assign(job: Future[None], sequences: list[Sequence]) -> None:
    for sequence in sequences:
        sequence.mask_job = job


def _compute_masks(sequences: list[Sequence]) -> None:
    start_s = time.thread_time()
    for sequence in sequences:
        if sequence.finished or not sequence.constraint:
            continue
        try:
            sequence.mask = sequence.constraint.token_mask(sequence.constrained_output)
        except ConstraintError as error:
            sequence.mask = error
        end_s = time.thread_time()
        sequence.mask_s += _NEWEST_WEIGHT * (end_s - start_s - sequence.mask_s)
        start_s = end_s
