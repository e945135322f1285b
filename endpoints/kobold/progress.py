"""Running generations by their `genkey`, for the calls that look at one or stop it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from backends.generation import Generation


@dataclass
class Progress:
    texts: list[str] = field(default_factory=list)
    is_aborted: bool = False
    _generation: Generation | None = None

    def follow(self, generation: Generation) -> None:
        self._generation = generation
        if self.is_aborted:  # while it waited for its model
            self.abort()

    def abort(self) -> None:
        self.is_aborted = True
        if self._generation:
            self._generation.cancel(0)


class ProgressBoard:
    """Clients choose short keys, so a caller sees only those that came with its own API key."""

    def __init__(self) -> None:
        self._running: dict[tuple[bytes, str], Progress] = {}

    def find(self, caller: bytes, genkey: str) -> Progress | None:
        return self._running.get((caller, genkey))

    @contextmanager
    def posting(self, caller: bytes, genkey: str) -> Iterator[Progress]:
        """Of two with one name, the later is found. One with no name never is."""
        progress = Progress()
        if genkey:
            self._running[caller, genkey] = progress
        try:
            yield progress
        finally:
            if self.find(caller, genkey) is progress:
                del self._running[caller, genkey]
