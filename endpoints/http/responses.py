"""A response that is worked on only for as long as its client is there."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from endpoints.http.errors import as_api_error
from endpoints.http.logs import report_failure
from loaders.errors import GpuloomError

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold events back
)


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


class EventStream:
    """Server-sent events. Until `open`, nothing has been sent and an error can still set the status."""

    def __init__(self, send: Send) -> None:
        self.is_open = False
        self._send = send
        self._is_idle = True

    async def open(self) -> None:
        self.is_open = True
        await self._send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})

    async def write(self, events: bytes) -> None:
        self._is_idle = False
        await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def ping_while_idle(self, interval_s: float) -> None:
        """Comment lines keep proxies from closing a stream that waits in the queue."""
        while True:
            await asyncio.sleep(interval_s)
            if self.is_open and self._is_idle:
                await self.write(b": ping\n\n")
            self._is_idle = True


class AttendedResponse(Response):
    """Runs `produce`, and cancels it when the client leaves.

    `produce` returns the last bytes of the reply: the closing events if it opened the stream, else the
    whole JSON body. They go out after it has let go of the model, since the server reports a finished
    reply as a disconnect too.
    """

    def __init__(self, produce: Callable[[EventStream], Coroutine[Any, Any, bytes]], ping_interval_s: float):
        super().__init__()
        self._produce = produce
        self._ping_interval_s = ping_interval_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = EventStream(send)
        work = asyncio.create_task(self._produce(stream))
        tasks: list[asyncio.Task[Any]] = [work, asyncio.create_task(_wait_for_disconnect(receive))]
        if self._ping_interval_s > 0:
            tasks.append(asyncio.create_task(stream.ping_while_idle(self._ping_interval_s)))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if not work.done():
            await asyncio.wait([work])
        if work.cancelled():
            return
        if not stream.is_open:
            await Response(work.result(), media_type="application/json")(scope, receive, send)
            return
        try:
            last = work.result()
        except GpuloomError as error:
            last = event(as_api_error(error).body())
        except Exception as error:
            last = event(report_failure(error, scope).body())
        await send({"type": "http.response.body", "body": last})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
