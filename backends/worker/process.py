"""What every worker process does around its task: heartbeats, reporting failure, and dying with the daemon.

Nothing here imports torch. That import can hang, so heartbeats must already be flowing when it begins.
"""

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

_PR_SET_PDEATHSIG = 1


class HeartbeatSender:
    """Reports phase, progress and memory from a thread that runs even if the task is stuck."""

    def __init__(self, send: Callable[[Heartbeat], None]) -> None:
        self.phase = WorkerPhase.PROCESS_START
        self.uuid: str | None = None
        self.read_memory_bytes: Callable[[], int | None] = lambda: None
        self.times = ShardTimes()
        self._send = send
        self._ticks = self._done = 0
        self._memory_bytes: int | None = None
        self._peak_memory_bytes: int | None = None
        self._reporting = threading.Lock()  # keeps an older heartbeat from following a newer one
        threading.Thread(target=self._beat, daemon=True).start()

    def enter(self, phase: WorkerPhase) -> None:
        self.phase, self._done = phase, 0
        self.tick()
        self._read_memory()
        self.report()

    def tick(self) -> None:
        """Shows that the task is not stalled."""
        self._ticks += 1

    def advance(self, amount: int = 1) -> None:
        """Counts progress in the phase's own unit: pairs probed, bytes read or steps run."""
        self._done += amount
        self.tick()

    def report(self) -> None:
        with self._reporting:
            self._send(
                Heartbeat(
                    self.phase,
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


def run_worker(command_type: Any, task: Callable[[ThreadChannel[Any], HeartbeatSender], None]) -> None:
    # A worker dies with the daemon in two ways. The signal works even if the worker is frozen, and the closed
    # socket works even if the daemon died before this line.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A service manager signals every process. The daemon ends its workers itself, after draining.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    channel: ThreadChannel[Any] = ThreadChannel(
        parent_connection(), command_type, on_close=lambda: os._exit(0)
    )
    heartbeat = HeartbeatSender(channel.send)
    try:
        task(channel, heartbeat)
    except Exception as error:
        heartbeat.report()
        channel.send(WorkerFailed(heartbeat.phase, _explain(error)))
    # Exiting now would break the peers' collectives, and their errors would hide the cause.
    threading.Event().wait()


def _explain(error: Exception) -> str:
    if isinstance(error, GpuloomError):
        return str(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
