"""Responses whose work is cancelled when the client disconnects or loses its key, and server-sent events."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from endpoints.http.callers import request_record
from endpoints.http.errors import ApiError, as_api_error
from endpoints.http.logs import log_unhandled_error
from loaders.errors import GpuloomError

PING = b": ping\n\n"

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx buffers the events.
)


def json_response(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def error_event(error: ApiError) -> bytes:
    return event(error.body())


class EventStream:
    """Nothing is sent before `open`, so until then an error can still set the HTTP status."""

    def __init__(
        self,
        ping_interval_s: float,
        keep_alive: Callable[[], bytes] = lambda: PING,
        encode_error: Callable[[ApiError], bytes] = error_event,
    ) -> None:
        self.ping_interval_s = ping_interval_s
        self.encode_error = encode_error
        self.is_open = False
        self.send: Send  # CancellableResponse sets this before the work starts.
        self._keep_alive = keep_alive
        self._is_idle = True
        self._opens_to_ping = False

    async def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            await self.send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})

    async def write(self, events: bytes) -> None:
        self._is_idle = False
        await self.send({"type": "http.response.body", "body": events, "more_body": True})

    @contextmanager
    def opening_to_ping(self) -> Iterator[None]:
        """For a wait that may be long. If it lasts until a ping is due, the stream opens early."""
        self._opens_to_ping = True
        try:
            yield
        finally:
            self._opens_to_ping = False

    async def ping_while_idle(self) -> None:
        """Pings keep proxies and clients from closing a stream that waits for its model or in the queue."""
        while True:
            await asyncio.sleep(self.ping_interval_s)
            if self._opens_to_ping:
                await self.open()
            if self.is_open and self._is_idle:
                await self.write(self._keep_alive())
            self._is_idle = True


class CancellableResponse(Response):
    """Runs `work`, and cancels it if the client disconnects or its key is revoked.

    `work` returns the last bytes to send: the final events if it opened `stream`, or else the JSON body.
    They are sent after it has released the model, since uvicorn reports a finished response as a disconnect.
    """

    def __init__(self, work: Coroutine[Any, Any, bytes], stream: EventStream | None = None) -> None:
        super().__init__()
        self._work = work
        self._stream = stream or EventStream(ping_interval_s=0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream, record = self._stream, request_record(scope)
        stream.send = send
        work = asyncio.create_task(self._work)
        tasks: list[asyncio.Task[Any]] = [work, asyncio.create_task(_wait_for_disconnect(receive))]
        if stream.ping_interval_s > 0:
            tasks.append(asyncio.create_task(stream.ping_while_idle()))
        try:
            await asyncio.wait([*tasks, record.revoked], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if not work.done():
            await asyncio.wait([work])
        try:
            if work.cancelled():
                record.check_key()
                record.is_cancelled = True
                return
            last = work.result()
        except Exception as error:
            if not stream.is_open:
                raise
            is_expected = isinstance(error, GpuloomError)
            api_error = as_api_error(error) if is_expected else log_unhandled_error(error, scope)
            api_error.record(scope)
            last = stream.encode_error(api_error)
        if not stream.is_open:
            await Response(last, media_type="application/json")(scope, receive, send)
            return
        await send({"type": "http.response.body", "body": last})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
