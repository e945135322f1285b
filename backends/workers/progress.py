"""A worker's account of itself, sent from a thread so that it goes on while the work is stuck."""

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from backends.bottleneck.counters import ShardTimes
from backends.workers.messages import HEARTBEAT_S, Heartbeat, Stage


class Progress:
    def __init__(self, send: Callable[[Heartbeat], None]) -> None:
        self.stage = Stage.PROCESS_START
        self.uuid: str | None = None
        self.read_memory_bytes: Callable[[], int | None] = lambda: None
        self.times = ShardTimes()
        self._send = send
        self._ticks = self._done = 0
        self._memory_bytes: int | None = None
        self._peak_memory_bytes: int | None = None
        self._reporting = threading.Lock()  # or an older account could be sent after a newer one
        threading.Thread(target=self._beat, daemon=True).start()

    def enter(self, stage: Stage) -> None:
        self.stage, self._done = stage, 0
        self.tick()
        self._read_memory()
        self.report()

    def tick(self) -> None:
        self._ticks += 1

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        self.tick()

    def report(self) -> None:
        with self._reporting:
            self._send(
                Heartbeat(
                    self.stage,
                    self._ticks,
                    self._done,
                    self.uuid,
                    self._memory_bytes,
                    self._peak_memory_bytes,
                    replace(self.times, clock_s=time.monotonic()),
                )
            )

    def _read_memory(self) -> None:
        with self._reporting:
            self._memory_bytes = self.read_memory_bytes()
            if self._memory_bytes is not None:
                self._peak_memory_bytes = max(self._memory_bytes, self._peak_memory_bytes or 0)

    def _beat(self) -> None:
        while True:
            self._read_memory()
            self.report()
            time.sleep(HEARTBEAT_S)
