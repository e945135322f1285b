"""The HTTP client for every request that a command sends. It uses no proxy and follows no redirect."""

import asyncio
import errno
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Self, TypeVar

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError

from daemon.cli.console.address import ServerAddress
from loaders.errors import GpuloomError

Reply = TypeVar("Reply")

_MAX_REPLY_BYTES = 16 << 20


class ServerError(GpuloomError):
    """The server is unreachable, refused the request, or sent a reply that gpuloom would not."""


class KeyRefusedError(ServerError):
    """The server needs an API key, or a different one."""


class ModelEntry(msgspec.Struct):
    id: str


class ModelList(msgspec.Struct):
    data: list[ModelEntry]


class Client:
    def __init__(self, server: ServerAddress, timeout: aiohttp.ClientTimeout) -> None:
        self.base_url = server.base_url
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if server.api_key:
            headers["Authorization"] = f"Bearer {server.api_key}"
        self._session = aiohttp.ClientSession(
            # The default limit of 100 connections would queue a benchmark's requests. A kept-alive connection
            # could be closed by the server just as it is reused.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers=headers,
            timeout=timeout,
            read_bufsize=_MAX_REPLY_BYTES // 2,  # aiohttp reads lines of up to twice this size.
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def get(self, path: str) -> bytes:
        async with self.request(path) as response:
            return await _read_body(response)

    @asynccontextmanager
    async def request(self, path: str, body: bytes | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a GET, or a POST if there is a body. Leaving the block closes the connection."""
        url, method = self.base_url + path, "POST" if body else "GET"
        try:
            async with self._session.request(method, url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    problem = f"{url} answered {response.status}: {quote_reply(await _read_body(response))}"
                    if response.status in (401, 403):
                        raise KeyRefusedError(f"{problem}; give a key with --api-key")
                    raise ServerError(problem)
                yield response
        except (OSError, ValueError, aiohttp.ClientError, HttpProcessingError) as error:
            raise ServerError(self._explain(url, error)) from None

    def _explain(self, url: str, error: Exception) -> str:
        cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
        if isinstance(cause, TimeoutError):
            return f"{url} sent nothing for {self._session.timeout.sock_read:g} s"
        if isinstance(cause, OSError) and cause.errno == errno.ECONNREFUSED:
            return f"nothing listens at {url}. Start `gpuloom serve`, or give --url."
        return f"the request to {url} failed: {str(cause)[:400]}"


def fetch(server: ServerAddress, path: str, reply_type: type[Reply], idle_timeout_s: float) -> Reply:
    """Sends one GET and blocks until its reply is complete."""

    async def get() -> bytes:
        async with Client(server, _idle_timeout(idle_timeout_s)) as client:
            return await client.get(path)

    return decode(asyncio.run(get()), reply_type)


async def stream(
    server: ServerAddress, path: str, body: object, event_type: type[Reply], idle_timeout_s: float
) -> AsyncGenerator[Reply, None]:
    """Yields server-sent events. Closing the generator disconnects, which makes the server abort."""
    async with (
        Client(server, _idle_timeout(idle_timeout_s)) as client,
        client.request(path, msgspec.json.encode(body)) as response,
    ):
        async for line in response.content:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                if data == b"[DONE]":
                    return
                yield decode(data, event_type)
    raise ServerError("the stream ended before the answer did")


def decode(data: bytes, reply_type: type[Reply]) -> Reply:
    try:
        return msgspec.json.decode(data, type=reply_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        problem = f"the server does not answer as gpuloom does ({error})"
        raise ServerError(f"{problem}: {quote_reply(data)}") from None


def quote_reply(reply: bytes) -> str:
    """Returns an error body's message, or else the start of the body, escaped so that it is safe to print."""
    try:
        message = str(msgspec.json.decode(reply)["error"]["message"])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, KeyError, TypeError):
        message = reply.decode(errors="replace")
    return repr(message[:400])


def _idle_timeout(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(connect=seconds, sock_read=seconds)


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(_MAX_REPLY_BYTES)
    except asyncio.IncompleteReadError as end:
        return end.partial
