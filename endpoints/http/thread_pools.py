"""Thread pools for parsing, templating and tokenization. On the event loop these would stall every stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

_INLINE_BYTES = 4096  # This much text is tokenized in about a millisecond.
_LARGE_BYTES = 2**18

Args = TypeVarTuple("Args")
Result = TypeVar("Result")


class ThreadPools:
    """Large tasks have their own pool, so that ordinary ones never queue behind them.

    The pools are small because every Python thread makes the event loop wait longer for the GIL, and because
    a tokenizer needs about 100 times its input in memory. asyncio's default pool is left for loading models.
    """

    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(3, "request")
        self._large = ThreadPoolExecutor(1, "large-request")
        self._blocking = ThreadPoolExecutor(3, "grammar")

    async def run(
        self, size_bytes: int, function: Callable[[*Args], Result], *args: *Args, may_block: bool = False
    ) -> Result:
        """`size_bytes` estimates the text that the call handles. Cancelling drops a call that is queued.

        Calls that `may_block` on another process, such as a grammar check, use a third pool.
        """
        if size_bytes <= _INLINE_BYTES and not may_block:
            return function(*args)
        usual_pool = self._blocking if may_block else self._ordinary
        pool = self._large if size_bytes > _LARGE_BYTES else usual_pool
        return await asyncio.get_running_loop().run_in_executor(pool, function, *args)
