"""A worker's account of itself, sent from a thread so that it goes on while the work is stuck."""

import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from backends.protocol.counters import ShardTimes
from backends.protocol.messages import HEARTBEAT_S, Heartbeat, WorkerFailed, WorkerPhase
from loaders.errors import GpuloomError
from loaders.process.channel import ThreadChannel
from loaders.process.child import parent_connection


class HeartbeatSender:
    def __init__(self, send: Callable[[Heartbeat], None]) -> None:
        self.stage = WorkerPhase.PROCESS_START
        self.uuid: str | None = None
        self.read_memory_bytes: Callable[[], int | None] = lambda: None
        self.times = ShardTimes()
        self._send = send
        self._ticks = self._done = 0
        self._memory_bytes: int | None = None
        self._peak_memory_bytes: int | None = None
        self._reporting = threading.Lock()  # or an older account could be sent after a newer one
        threading.Thread(target=self._beat, daemon=True).start()

    def enter(self, stage: WorkerPhase) -> None:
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


_PR_SET_PDEATHSIG = 1


def run_worker(order_type: Any, work: Callable[[ThreadChannel[Any], HeartbeatSender], None]) -> None:
    """The process's first argument is the descriptor of its socket."""
    # The signal reaches a worker that is frozen; the closed socket, one whose parent died before this line.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A service manager signals every process. The daemon ends its workers itself, after draining.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    channel: ThreadChannel[Any] = ThreadChannel(parent_connection(), order_type, on_close=lambda: os._exit(0))
    progress = HeartbeatSender(channel.send)
    try:
        work(channel, progress)
    except Exception as error:
        progress.report()
        channel.send(WorkerFailed(progress.stage, _explain(error)))
    # Leaving now would break the peers' links, and their errors would hide the cause.
    threading.Event().wait()


def _explain(error: Exception) -> str:
    if isinstance(error, GpuloomError):
        return str(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
