"""Thread pools for parsing, templating and tokenization. On the event loop these would stall every stream."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from loaders.process.fair_executor import FairExecutor

_INLINE_BYTES = 4096  # This much text is tokenized in about a millisecond.
_LARGE_BYTES = 2**18

Args = TypeVarTuple("Args")
Result = TypeVar("Result")


class ThreadPools:
    """Large calls and blocking calls have their own pools, so that ordinary ones never queue behind them.

    The pools are small because every Python thread makes the event loop wait longer for the GIL, and because
    a tokenizer needs about 100 times its input in memory. asyncio's default pool is left for loading models.
    """

    def __init__(self) -> None:
        self._ordinary = FairExecutor("request", num_threads=3, max_per_caller=3)
        self._large = FairExecutor("large-request", num_threads=1, max_per_caller=1)
        self._blocking = FairExecutor("grammar", num_threads=3, max_per_caller=2)
        self._large_blocking = FairExecutor("large-grammar", num_threads=2, max_per_caller=1)

    async def run(
        self,
        size_bytes: int,
        function: Callable[[*Args], Result],
        *args: *Args,
        caller: str = "",
        may_block: bool = False,
        may_grow: bool = False,
    ) -> Result:
        """`size_bytes` estimates the text that the call handles. Cancelling drops a call that is queued.

        Queued calls take turns by `caller`. One that `may_block` waits for another process, such as a grammar
        checker. One that `may_grow` can come to handle more than its estimate, so it never runs inline.
        """
        if size_bytes <= _INLINE_BYTES and not (may_block or may_grow):
            return function(*args)
        if size_bytes > _LARGE_BYTES:
            pool = self._large_blocking if may_block else self._large
        else:
            pool = self._blocking if may_block else self._ordinary
        return await asyncio.wrap_future(pool.submit(caller, function, *args))
