"""Starts failed workers again, after a pause that doubles while they keep failing."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from backends.errors import WorkerError

_FIRST_BACK_OFF_S = 0.5
_LONGEST_BACK_OFF_S = 60.0  # workers that stayed up for this long start again from the first

log = logging.getLogger(__name__)


async def keep_running(
    name: Callable[[], str],
    serve: Callable[[], Awaitable[WorkerError]],
    shut_down: Callable[[str, bool], Awaitable[None]],
    restart: Callable[[], Awaitable[None]],
) -> None:
    """For workers that are up, until it is cancelled. `serve` returns the failure that ends them.

    `shut_down` is given the reason, and whether they had been up. If not, it was a restart that failed.
    """
    back_off_s = _FIRST_BACK_OFF_S
    while True:
        up_since_s = time.monotonic()
        problem, was_up = str(await serve()), True
        if time.monotonic() - up_since_s > _LONGEST_BACK_OFF_S:
            back_off_s = _FIRST_BACK_OFF_S
        while True:
            log.error("%s: %s. Restarting in %g s.", name(), problem.rstrip("."), back_off_s)
            await shut_down(f"{name()}: {problem}", was_up)
            await asyncio.sleep(back_off_s)
            back_off_s = min(2 * back_off_s, _LONGEST_BACK_OFF_S)
            try:
                await restart()
                break
            except (WorkerError, OSError) as error:  # the host may be short of descriptors or disk
                problem, was_up = str(error), False
        log.info("%s serves again.", name())
