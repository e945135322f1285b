"""Raises the daemon's priority. A real-time class would let a busy worker starve the whole machine."""

import logging
import os

_NICENESS = -10


def raise_priority() -> None:
    """Linux applies it to the calling thread and to what that starts later, so this comes first."""
    try:
        os.setpriority(os.PRIO_PROCESS, 0, min(_NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
    except PermissionError:
        logging.getLogger(__name__).warning(
            "developer.realtime_process_priority has no effect: it needs root or CAP_SYS_NICE."
        )
