"""Snapshots of a replica's counters over the last seconds, for the bottleneck verdict."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from backends.bottleneck.window import WINDOW_S
from backends.protocol.counters import ShardTimes
from backends.protocol.requests import EngineStats

_SNAPSHOT_INTERVAL_S = 0.25
_IDLE_AFTER_S = 1.0


class Snapshot(NamedTuple):
    clock_s: float
    api_s: float  # CPU time of the thread that serves HTTP
    stats: EngineStats
    times: tuple[ShardTimes, ...]  # by rank


class History:
    """The replica's reports drive it, so it costs nothing while the replica is idle."""

    def __init__(self, take_snapshot: Callable[[], Snapshot]) -> None:
        self._take_snapshot = take_snapshot
        self._snapshots: deque[Snapshot] = deque()
        self._last_active_s = 0.0

    def clear(self) -> None:
        self._snapshots.clear()

    def mark_busy(self, now_s: float) -> None:
        """Call this when a request finds the replica idle, so that the idle time stays out of the window."""
        if now_s - self._last_active_s > _IDLE_AFTER_S:
            self.clear()
        self.record(now_s)

    def record(self, now_s: float) -> None:
        self._last_active_s, snapshots = now_s, self._snapshots
        if not snapshots or now_s - snapshots[-1].clock_s >= _SNAPSHOT_INTERVAL_S:
            snapshots.append(self._take_snapshot())
            # One snapshot from before the window stays, since a step may be longer than the window.
            while len(snapshots) > 1 and now_s - snapshots[1].clock_s >= WINDOW_S:
                snapshots.popleft()

    def snapshots(self, has_requests: bool) -> list[Snapshot]:
        """Returns the snapshots in order, ending with a new one. An idle replica has only the new one."""
        now = self._take_snapshot()
        is_idle = not has_requests and now.clock_s - self._last_active_s > _IDLE_AFTER_S
        return [now] if is_idle else [*self._snapshots, now]
