"""Polls a GPU's memory or a daemon's bottleneck verdict in a thread, while a benchmark runs."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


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
