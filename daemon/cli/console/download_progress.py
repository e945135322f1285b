"""Shows a download's progress on standard error: as a bar on a terminal, or else as occasional lines."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from daemon.cli.console.terminal import show
from loaders.planner.explain.phrases import format_bytes

_LINE_INTERVAL_S = 5


@contextmanager
def progress_display() -> Iterator[Callable[[int, int | None], None]]:
    if sys.stderr.isatty():
        columns = (
            BarColumn(),
            DownloadColumn(binary_units=True),
            TransferSpeedColumn(),
            TimeRemainingColumn(),
        )
        with Progress(*columns, console=Console(stderr=True)) as bar:
            task = bar.add_task("", total=None)
            yield lambda done_bytes, total_bytes: bar.update(task, completed=done_bytes, total=total_bytes)
        return
    last_s = -math.inf

    def print_line(done_bytes: int, total_bytes: int | None) -> None:
        nonlocal last_s
        if done_bytes == total_bytes or (done_bytes and time.monotonic() - last_s > _LINE_INTERVAL_S):
            last_s = time.monotonic()
            of_total = (
                f" of {format_bytes(total_bytes)} ({done_bytes / total_bytes:.0%})" if total_bytes else ""
            )
            show(f"{format_bytes(done_bytes)}{of_total}", sys.stderr)

    yield print_line
