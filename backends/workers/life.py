"""What every worker process does around its work. It reports before that imports torch, which can hang."""

import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from backends.workers.messages import Failed
from backends.workers.progress import Progress
from loaders.errors import GpuloomError
from loaders.process.channel import ThreadChannel
from loaders.process.child import parent_connection

_PR_SET_PDEATHSIG = 1


def run_worker(order_type: Any, work: Callable[[ThreadChannel[Any], Progress], None]) -> None:
    """The process's first argument is the descriptor of its socket."""
    # The signal reaches a worker that is frozen; the closed socket, one whose parent died before this line.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A service manager signals every process. The daemon ends its workers itself, after draining.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    channel: ThreadChannel[Any] = ThreadChannel(parent_connection(), order_type, on_close=lambda: os._exit(0))
    progress = Progress(channel.send)
    try:
        work(channel, progress)
    except Exception as error:
        progress.report()
        channel.send(Failed(progress.stage, _explain(error)))
    # Leaving now would break the peers' links, and their errors would hide the cause.
    threading.Event().wait()


def _explain(error: Exception) -> str:
    if isinstance(error, GpuloomError):
        return str(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
