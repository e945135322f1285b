"""A replica's counters over the last seconds."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from backends.protocol.counters import ShardTimes
from backends.protocol.requests import EngineStats

WINDOW_S = 5.0
_SAMPLE_EVERY_S = 0.25
_IDLE_AFTER_S = 1.0


class Snapshot(NamedTuple):
    clock_s: float
    api_s: float  # CPU time of the thread that serves HTTP
    stats: EngineStats
    times: tuple[ShardTimes, ...]  # by rank


class History:
    """It is fed by the replica's reports, so it costs nothing while the replica is idle."""

    def __init__(self, take_sample: Callable[[], Snapshot]) -> None:
        self._take_sample = take_sample
        self._samples: deque[Snapshot] = deque()
        self._active_s = 0.0

    def clear(self) -> None:
        self._samples.clear()

    def mark_busy(self, now_s: float) -> None:
        """Call when a request finds the replica idle. A load is not judged by the quiet before it."""
        if now_s - self._active_s > _IDLE_AFTER_S:
            self.clear()
        self.record(now_s)

    def record(self, now_s: float) -> None:
        self._active_s, samples = now_s, self._samples
        if not samples or now_s - samples[-1].clock_s >= _SAMPLE_EVERY_S:
            samples.append(self._take_sample())
            # One sample from before the window stays, since a step may be longer than the window.
            while len(samples) > 1 and now_s - samples[1].clock_s >= WINDOW_S:
                samples.popleft()

    def samples(self, has_requests: bool) -> list[Snapshot]:
        """Oldest first, and the last is of this moment. That one is alone if the replica is idle."""
        now = self._take_sample()
        is_idle = not has_requests and now.clock_s - self._active_s > _IDLE_AFTER_S
        return [now] if is_idle else [*self._samples, now]
