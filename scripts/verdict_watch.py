"""What a daemon names as its bottleneck while something else runs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from scripts.repeating import repeating
from tests.support.daemon import Daemon

_VERDICT_INTERVAL_S = 0.5


@contextmanager
def watching_verdicts(daemon: Daemon) -> Iterator[Counter[str]]:
    """Counts the first model's bottleneck causes, at the moments when it has running requests."""
    causes = Counter[str]()

    def count() -> None:
        model = daemon.status()["models"][0]
        if model["bottleneck"] and any(replica["running"] for replica in model["replicas"]):
            causes[model["bottleneck"]["cause"]] += 1

    with repeating(count, _VERDICT_INTERVAL_S):
        yield causes
