"""Polls a GPU's memory or a daemon's bottleneck verdict in a thread, while a benchmark runs."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pynvml

from backends.protocol.messages import HEARTBEAT_S
from tests.support.daemon import Daemon


def settled_status(daemon: Daemon) -> Any:
    """Returns the first model's status, once the workers' heartbeats have brought their latest readings."""
    time.sleep(3 * HEARTBEAT_S)
    return daemon.status()["models"][0]


@contextmanager
def repeating(read: Callable[[], None], interval_s: float) -> Iterator[None]:
    """Calls `read` at every interval and once more on exit, where any exception from it is raised."""
    done = threading.Event()

    def repeat() -> None:
        finished = False
        while not finished:
            finished = done.wait(interval_s)
            read()

    with ThreadPoolExecutor(1) as pool:
        readings = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        readings.result()


_MEMORY_INTERVAL_S = 0.02


@dataclass
class Peak:
    used_bytes: int = 0


@contextmanager
def card_memory(uuid: str) -> Iterator[Callable[[], int]]:
    """Yields a function that reads the card's used bytes. NVML needs no CUDA context, so it adds none."""
    pynvml.nvmlInit()
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        yield lambda: int(pynvml.nvmlDeviceGetMemoryInfo(handle).used)
    finally:
        pynvml.nvmlShutdown()


@contextmanager
def watching_peak(read_used_bytes: Callable[[], int]) -> Iterator[Peak]:
    """The peak is counted above what was in use on entry. A failed reading is raised on exit."""
    baseline_bytes, peak = read_used_bytes(), Peak()

    def sample() -> None:
        peak.used_bytes = max(peak.used_bytes, read_used_bytes() - baseline_bytes)

    with repeating(sample, _MEMORY_INTERVAL_S):
        yield peak


_VERDICT_INTERVAL_S = 0.5


@contextmanager
def watching_verdicts(daemon: Daemon) -> Iterator[Counter[str]]:
    """Counts the first model's bottleneck causes, at the moments when it has running requests."""
    causes = Counter[str]()

    def count() -> None:
        model = daemon.status()["models"][0]
        cause = model["bottleneck"]["cause"] if model["bottleneck"] else "none"
        if cause != "none" and any(replica["running"] for replica in model["replicas"]):
            causes[cause] += 1

    with repeating(count, _VERDICT_INTERVAL_S):
        yield causes
