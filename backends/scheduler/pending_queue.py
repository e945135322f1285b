"""Holds new requests until their constraints are compiled, and then adds them to the scheduler."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from backends.protocol.lora_ids import resolve_lora_id
from backends.protocol.messages import SequenceFailure
from backends.protocol.requests import Request
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Sequence
from backends.structured_output.constraint import (
    Constraint,
    ConstraintError,
    IsolatedConstraint,
    call_isolated,
)
from backends.structured_output.text_constraint import CompiledConstraint, ConstraintFactory
from loaders.models.lora import LoraAdapter
from loaders.process.fair_executor import FairExecutor

_TOO_LARGE = "The cache is too small for this request with its negative prompt. Set use_cfg: true."


@dataclass
class _Compilation:
    """All the sequences of a request share one."""

    future: Future[CompiledConstraint]
    num_sequences: int = 0  # that are not cancelled

    def create(self, request: Request) -> Constraint:
        return IsolatedConstraint(lambda: self.future.result().create(request.max_tokens))


class PendingQueue:
    """Constraints compile in background threads, so that no stream stalls. Each calls `on_ready` when done.

    Callers take turns for the threads that compile grammars, and a constraint without one has its own.
    """

    def __init__(
        self, scheduler: Scheduler, folder: Path, vocab_size: int, on_ready: Callable[[], None]
    ) -> None:
        self._scheduler = scheduler
        self._on_ready = on_ready
        self._grammar_threads = FairExecutor("grammars", num_threads=3, max_per_caller=2)
        self._other_thread = FairExecutor("constraints", num_threads=1, max_per_caller=1)
        self._factory = self._other_thread.submit("", ConstraintFactory, folder, vocab_size)
        self._pending: dict[int, tuple[Request, _Compilation | None]] = {}

    def add(self, sequence_id: int, request: Request) -> None:
        compilation = None
        if request.constraint and request.max_tokens:
            compilation = self._sibling_compilation(request) or self._start_compilation(request)
            compilation.num_sequences += 1
        self._pending[sequence_id] = request, compilation

    def cancel(self, sequence_id: int) -> None:
        """Cancels a sequence, whether it is still here or already in the scheduler."""
        self._scheduler.finish(sequence_id)
        _, compilation = self._pending.pop(sequence_id, (None, None))
        if compilation:
            compilation.num_sequences -= 1
            if not compilation.num_sequences:
                compilation.future.cancel()

    def submit_ready(self, adapters: tuple[LoraAdapter, ...]) -> list[SequenceFailure]:
        failures = []
        for sequence_id, (request, compilation) in list(self._pending.items()):
            if compilation and not compilation.future.done():
                continue
            del self._pending[sequence_id]
            if (lora_id := resolve_lora_id(request.lora_name, adapters)) is None:
                reason = f"The adapter {request.lora_name!r} is no longer loaded."
                failures.append(SequenceFailure(sequence_id, reason))
            elif not self._scheduler.fits(request):
                failures.append(SequenceFailure(sequence_id, _TOO_LARGE))
            else:
                try:
                    constraint = compilation.create(request) if compilation else None
                    self._scheduler.add(Sequence(sequence_id, request, lora_id, constraint))
                except ConstraintError as error:
                    failures.append(SequenceFailure(sequence_id, str(error), error.unsatisfiable))
        return failures

    def abort_oversized(self) -> list[SequenceFailure]:
        """A KV cache that has shrunk still holds any one context, but perhaps not the two of guidance."""
        waiting, fits = self._scheduler.waiting.values(), self._scheduler.fits
        return self._abort([sequence.id for sequence in waiting if not fits(sequence.request)], _TOO_LARGE)

    def abort_unencodable(self) -> list[SequenceFailure]:
        """Fails the sequences for whose images the encoder raised an error."""
        failures = []
        for sequence in list(self._scheduler.running.values()):
            if sequence.images and (error := sequence.images.error):
                failures += self._abort([sequence.id], f"An image could not be encoded: {error!s:.400}")
        return failures

    def abort_all(self, reason: str) -> list[SequenceFailure]:
        return self._abort([*self._scheduler.running, *self._scheduler.waiting, *self._pending], reason)

    def _sibling_compilation(self, request: Request) -> _Compilation | None:
        """The sequences of a request arrive one after another."""
        previous, compilation = next(reversed(self._pending.values()), (request, None))
        is_sibling = previous.group_id == request.group_id and previous.constraint == request.constraint
        return compilation if is_sibling else None

    def _start_compilation(self, request: Request) -> _Compilation:
        has_grammar = request.constraint and request.constraint.grammar
        threads = self._grammar_threads if has_grammar else self._other_thread
        future = threads.submit(request.caller, self._compile, request)
        future.add_done_callback(lambda _: self._on_ready())
        return _Compilation(future)

    def _compile(self, request: Request) -> CompiledConstraint:
        return call_isolated(lambda: self._factory.result().compile(request))

    def _abort(self, sequence_ids: list[int], reason: str) -> list[SequenceFailure]:
        for sequence_id in sequence_ids:
            self.cancel(sequence_id)
        return [SequenceFailure(sequence_id, reason) for sequence_id in sequence_ids]
