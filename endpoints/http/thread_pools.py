"""Keeps parsing, templates and tokenizing off the event loop, where every stream would wait for them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_INLINE_BYTES = 4096  # tokenized in about a millisecond
_LARGE_BYTES = 2**18

Result = TypeVar("Result")


class Offload:
    """Large jobs have a lane of their own, so that ordinary ones never queue behind them.

    The lanes are narrow because each thread that runs Python makes the event loop wait longer for the GIL,
    and because a tokenizer needs about a hundred times its text in memory. They are apart from asyncio's
    own pool, which loads models.
    """

    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(3, "request")
        self._large = ThreadPoolExecutor(1, "large-request")
        self._waiting = ThreadPoolExecutor(3, "grammar")

    async def run(self, work: Callable[[], Result], size_bytes: int, may_wait: bool = False) -> Result:
        """`size_bytes` is about how much text `work` reads or writes. Cancelling drops work not yet begun.

        Work that `may_wait` for another process, as for the trial of a grammar, has a third lane.
        """
        if size_bytes <= _INLINE_BYTES and not may_wait:
            return work()
        usual_lane = self._waiting if may_wait else self._ordinary
        lane = self._large if size_bytes > _LARGE_BYTES else usual_lane
        return await asyncio.get_running_loop().run_in_executor(lane, work)
