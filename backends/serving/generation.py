"""Carries the outputs of one HTTP request's sequences from their replicas to the route that reads them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from backends.errors import GenerationError
from backends.protocol.requests import Output, Request

_MAX_ATTEMPTS = 3  # a request that crashes its workers must not do so forever


class Generation:
    """Collects the outputs of several sequences, each known by its index in the list of requests.

    Iterating yields everything that has arrived since the last time, so a reader that falls behind
    catches up in one go. It ends when every sequence has finished or was cancelled, and raises
    `GenerationError` if one failed. Leaving the `with` block cancels whatever still runs.
    """

    def __init__(self) -> None:
        self._cancels: dict[int, Callable[[], None]] = {}
        self._outputs: list[tuple[int, Output]] = []
        self._error: GenerationError | None = None
        self._changed = asyncio.Event()

    def track(self, index: int, cancel: Callable[[], None]) -> None:
        self._cancels[index] = cancel

    def deliver(self, index: int, output: Output) -> None:
        self._outputs.append((index, output))
        if output.finish_reason is not None:
            del self._cancels[index]
        self._changed.set()

    def fail(self, error: GenerationError) -> None:
        self._error = self._error or error
        self._changed.set()

    def cancel(self, index: int) -> None:
        """Stops one sequence. Its outputs that have already arrived may still be yielded."""
        if cancel := self._cancels.pop(index, None):
            cancel()
            self._changed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for index in list(self._cancels):
            self.cancel(index)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[tuple[int, Output]]:
        while not self._outputs:
            if self._error:
                raise self._error
            if not self._cancels:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        arrived, self._outputs = self._outputs, []
        return arrived


@dataclass(eq=False, slots=True)
class RequestHandle:
    """The API process's record of one sequence, which it keeps until the sequence ends."""

    generation: Generation
    index: int
    request: Request
    started: bool = False  # it has produced output, so another replica cannot start it over
    attempts: int = 0

    @property
    def can_retry(self) -> bool:
        return not self.started and self.attempts < _MAX_ATTEMPTS

    def fail(self, reason: str) -> None:
        self.generation.fail(GenerationError(reason))
