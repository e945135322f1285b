"""Takes a reading again and again, in a thread, while something else runs."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def repeating(read: Callable[[], None], interval_s: float) -> Iterator[None]:
    """The last reading is taken on exit, where a failed one is raised."""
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
