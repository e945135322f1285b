"""Shows a download on standard error: a warning before it begins, and its progress."""

import asyncio
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from daemon.cli.console.terminal import show
from loaders.planner.explain.phrases import format_bytes
from loaders.sources.download import DownloadError

_LINE_INTERVAL_S = 5
_ANSWER_TIMEOUT_S = 20


async def warn_and_ask(warning: str) -> None:
    """Raises if a person declines. A script may run at a terminal too, so silence means yes."""
    show(f"warning: {warning}", sys.stderr)
    if not _is_in_foreground():
        return
    show(f"Download it anyway? It begins in {_ANSWER_TIMEOUT_S} s. [Y/n] ", sys.stderr, end="")
    loop, has_answer = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, has_answer.set)
    try:
        await asyncio.wait_for(has_answer.wait(), _ANSWER_TIMEOUT_S)
    except TimeoutError:
        show("", sys.stderr)
        return
    finally:
        loop.remove_reader(sys.stdin)
    if sys.stdin.buffer.readline().strip().lower().startswith(b"n"):
        raise DownloadError("Nothing was downloaded.")


def _is_in_foreground() -> bool:
    """A background job that read from its terminal would be stopped."""
    with suppress(OSError, AttributeError):  # Standard input is no terminal, or is closed.
        return sys.stderr.isatty() and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return False


@contextmanager
def progress_display() -> Iterator[Callable[[int, int | None], None]]:
    """A terminal gets a bar, which appears with the first bytes so that it cannot hide a question."""
    if sys.stderr.isatty():
        columns = (
            BarColumn(),
            DownloadColumn(binary_units=True),
            TransferSpeedColumn(),
            TimeRemainingColumn(),
        )
        bar = Progress(*columns, console=Console(stderr=True))
        task = bar.add_task("", total=None)

        def update_bar(done_bytes: int, total_bytes: int | None) -> None:
            bar.update(task, completed=done_bytes, total=total_bytes)
            if done_bytes or total_bytes:
                bar.start()

        try:
            yield update_bar
        finally:
            bar.stop()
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
