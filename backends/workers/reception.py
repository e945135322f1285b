"""Where requests wait before the scheduler takes them: until their guides are made."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from backends.engine.scheduler import Scheduler
from backends.guides.contained import ContainedGuide
from backends.guides.guides import Guides
from backends.guides.interface import GuideError
from backends.model.mixes import choose_mix
from backends.requests import Request
from backends.workers.messages import Failure
from loaders.model.adapter import Adapter

_TOO_LARGE = "The cache has become too small for this request with its negative prompt. Set use_cfg: true."


class Reception:
    """Guides are made in other threads, so that compiling a grammar holds up no stream."""

    def __init__(self, scheduler: Scheduler, folder: Path, vocab_size: int, wake: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._wake = wake
        self._threads = ThreadPoolExecutor(2, "guides")
        self._guides = self._threads.submit(Guides, folder, vocab_size)
        self._waiting: dict[int, tuple[Request, Future[ContainedGuide] | None]] = {}

    def receive(self, sequence_id: int, request: Request) -> None:
        making = None
        if request.rules and request.max_tokens:
            making = self._threads.submit(ContainedGuide, lambda: self._guides.result().guide_for(request))
            making.add_done_callback(lambda _: self._wake())
        self._waiting[sequence_id] = request, making

    def cancel(self, sequence_id: int) -> None:
        self._scheduler.end(sequence_id)
        _, making = self._waiting.pop(sequence_id, (None, None))
        if making:
            making.cancel()

    def let_in(self, adapters: tuple[Adapter, ...]) -> list[Failure]:
        failures = []
        for sequence_id, (request, making) in list(self._waiting.items()):
            if making and not making.done():
                continue
            del self._waiting[sequence_id]
            if (mix := choose_mix(request.adapter, adapters)) is None:
                failures.append(Failure(sequence_id, f"The adapter {request.adapter!r} is no longer loaded."))
            elif not self._scheduler.fits(request):
                failures.append(Failure(sequence_id, _TOO_LARGE))
            else:
                try:
                    self._scheduler.add(sequence_id, request, mix, making.result() if making else None)
                except GuideError as error:
                    failures.append(Failure(sequence_id, str(error), error.by_own_rules))
        return failures

    def turn_out_misfits(self) -> list[Failure]:
        """A cache that has shrunk holds any one context, but perhaps not the two of guidance."""
        waiting = self._scheduler.waiting.values()
        return self._turn_out(
            [each.id for each in waiting if not self._scheduler.fits(each.request)], _TOO_LARGE
        )

    def turn_out_all(self, reason: str) -> list[Failure]:
        return self._turn_out([*self._scheduler.running, *self._scheduler.waiting, *self._waiting], reason)

    def _turn_out(self, sequence_ids: list[int], reason: str) -> list[Failure]:
        for sequence_id in sequence_ids:
            self.cancel(sequence_id)
        return [Failure(sequence_id, reason) for sequence_id in sequence_ids]
