"""Holds new requests until their constraints are compiled, and then adds them to the scheduler."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from backends.protocol.lora_ids import resolve_lora_id
from backends.protocol.messages import SequenceFailure
from backends.protocol.requests import Request
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Sequence
from backends.structured_output.constraint import ConstraintError, IsolatedConstraint
from backends.structured_output.text_constraint import ConstraintFactory
from loaders.models.lora import LoraAdapter

_TOO_LARGE = "The cache is too small for this request with its negative prompt. Set use_cfg: true."


class PendingQueue:
    """Grammars compile in background threads, so that no stream stalls. Each calls `on_ready` when done."""

    def __init__(
        self, scheduler: Scheduler, folder: Path, vocab_size: int, on_ready: Callable[[], None]
    ) -> None:
        self._scheduler = scheduler
        self._on_ready = on_ready
        self._threads = ThreadPoolExecutor(2, "constraints")
        self._factory = self._threads.submit(ConstraintFactory, folder, vocab_size)
        self._pending: dict[int, tuple[Request, Future[IsolatedConstraint] | None]] = {}

    def add(self, sequence_id: int, request: Request) -> None:
        future = None
        if request.constraint and request.max_tokens:
            future = self._threads.submit(IsolatedConstraint, lambda: self._factory.result().create(request))
            future.add_done_callback(lambda _: self._on_ready())
        self._pending[sequence_id] = request, future

    def cancel(self, sequence_id: int) -> None:
        """Cancels a request, whether it is still here or already in the scheduler."""
        self._scheduler.finish(sequence_id)
        _, future = self._pending.pop(sequence_id, (None, None))
        if future:
            future.cancel()

    def submit_ready(self, adapters: tuple[LoraAdapter, ...]) -> list[SequenceFailure]:
        failures = []
        for sequence_id, (request, future) in list(self._pending.items()):
            if future and not future.done():
                continue
            del self._pending[sequence_id]
            if (lora_id := resolve_lora_id(request.lora_name, adapters)) is None:
                reason = f"The adapter {request.lora_name!r} is no longer loaded."
                failures.append(SequenceFailure(sequence_id, reason))
            elif not self._scheduler.fits(request):
                failures.append(SequenceFailure(sequence_id, _TOO_LARGE))
            else:
                try:
                    constraint = future.result() if future else None
                    self._scheduler.add(Sequence(sequence_id, request, lora_id, constraint))
                except ConstraintError as error:
                    failures.append(SequenceFailure(sequence_id, str(error), error.unsatisfiable))
        return failures

    def abort_oversized(self) -> list[SequenceFailure]:
        """A KV cache that has shrunk still holds any one context, but perhaps not the two of guidance."""
        waiting, fits = self._scheduler.waiting.values(), self._scheduler.fits
        return self._abort([sequence.id for sequence in waiting if not fits(sequence.request)], _TOO_LARGE)

    def abort_all(self, reason: str) -> list[SequenceFailure]:
        return self._abort([*self._scheduler.running, *self._scheduler.waiting, *self._pending], reason)

    def _abort(self, sequence_ids: list[int], reason: str) -> list[SequenceFailure]:
        for sequence_id in sequence_ids:
            self.cancel(sequence_id)
        return [SequenceFailure(sequence_id, reason) for sequence_id in sequence_ids]
