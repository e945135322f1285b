"""What a daemon names as its bottleneck while something else runs."""

import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.daemon import Daemon

_INTERVAL_S = 0.5


@contextmanager
def watching_verdicts(daemon: Daemon) -> Iterator[Counter[str]]:
    """Counts the first model's causes, at the moments when it runs requests."""
    causes, done = Counter[str](), threading.Event()

    def watch() -> None:
        while not done.wait(_INTERVAL_S):
            model = daemon.status()["models"][0]
            if model["bottleneck"] and any(replica["running"] for replica in model["replicas"]):
                causes[model["bottleneck"]["cause"]] += 1

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield causes
        finally:
            done.set()
        watching.result()
