"""Two ways to run a transition's steps side by side."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any


async def all_or_none(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first error ends the rest, and is raised once they have ended."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in work:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def to_the_end(work: Iterable[Awaitable[None]]) -> None:
    """A cancellation waits for these, since half of a stop or a resize would leave the ledger wrong."""
    together = asyncio.gather(*work)
    try:
        await asyncio.shield(together)
    except asyncio.CancelledError:
        await asyncio.wait([together])
        raise
