"""The listening socket, and uvicorn with limits on slow clients. It relies on uvicorn's internals."""

import asyncio
import contextlib
import ipaddress
import resource
import socket
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from endpoints.http.context import HttpContext
from endpoints.http.errors import ApiError, over_limit
from loaders.errors import GpuloomError
from loaders.settings.limits import LimitSettings

_BACKLOG = 4096
# Clients keep idle connections for up to a minute, and a request fails if we close one as it is reused.
_KEEP_ALIVE_S = 75
_WANTED_OPEN_FILES = 2**20
_MAX_HEAD_BYTES = 2**16


def guarded_protocol(context: HttpContext) -> type[asyncio.Protocol]:
    """Returns the value for uvicorn's `http` option."""
    return type("GuardedProtocol", (_GuardedProtocol,), {"http_context": context})


class _GuardedProtocol(HttpToolsProtocol):
    """Closes connections that stall or send endless headers, which an ASGI app cannot see."""

    http_context: HttpContext

    _receive_timer: asyncio.TimerHandle | None = None
    _send_timer: asyncio.TimerHandle | None = None
    _awaits_head = True
    _head_bytes = 0

    @property
    def _limits(self) -> LimitSettings:
        return self.http_context.options.limits

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_receive_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._receive_timer)
        _cancel(self._send_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._awaits_head:
            self._head_bytes += len(data)
        if self._receive_timer is None:
            self._start_receive_timer()
        super().data_received(data)
        if self._head_bytes > _MAX_HEAD_BYTES:
            message = f"The URL and headers are over the limit of {_MAX_HEAD_BYTES // 1024} KiB."
            self._reject(ApiError(message, status=431, code="limit_exceeded"))

    def on_headers_complete(self) -> None:
        self._awaits_head, self._head_bytes = False, 0
        if not self.flow.write_paused:
            _cancel(self._send_timer)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        _cancel(self._receive_timer)
        self._awaits_head, self._receive_timer = True, None
        super().on_message_complete()
        if self.cycle is not None and self.cycle.response_complete:
            self._start_receive_timer()  # A rejected request's late body has stopped uvicorn's idle timer.

    def on_response_complete(self) -> None:
        self._watch_sending(unsent_before=None)  # The last bytes may be too few to pause writing.
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_sending(unsent_before=None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self.cycle is not None and not self.cycle.response_complete:
            _cancel(self._send_timer)

    def _watch_sending(self, unsent_before: int | None) -> None:
        _cancel(self._send_timer)
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:
            self.transport.abort()  # `close` would wait for the buffer to drain.
        elif unsent:
            self._send_timer = self.loop.call_later(self._limits.send_timeout_s, self._watch_sending, unsent)

    def _start_receive_timer(self) -> None:
        self._receive_timer = self.loop.call_later(self._limits.receive_timeout_s, self._on_receive_timeout)

    def _on_receive_timeout(self) -> None:
        if self.cycle is not None and not self.cycle.response_complete:
            self._start_receive_timer()  # A handler is running, and it times out a slow body itself.
        elif self._head_bytes:
            self._reject(
                over_limit("The headers came too slowly", self._limits, "receive_timeout_s", status=408)
            )
        else:
            self.transport.close()

    def _reject(self, error: ApiError) -> None:
        if not self.transport.is_closing() and (self.cycle is None or self.cycle.response_complete):
            body = error.body()
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI, context: HttpContext) -> None:
        config = uvicorn.Config(
            app,
            http=guarded_protocol(context),
            log_config=None,
            access_log=False,
            lifespan="off",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        super().__init__(config)

    def drop_connections(self) -> None:
        """Aborts the connections that remain. Their handlers see an ordinary disconnect."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The daemon handles signals itself. uvicorn would re-raise them before the workers have stopped."""
        yield


def open_port(host: str, port: int) -> socket.socket:
    try:
        choices = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        # On Linux "::" means every address, those of IPv4 too. Python turns that off unless it is asked.
        is_dual = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=is_dual)
    except (OSError, UnicodeError) as error:
        raise GpuloomError(
            f"Cannot listen on {host}, port {port}: {error}. "
            "Change network.host or network.port, or pass --host or --port."
        ) from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def raise_open_file_limit() -> None:
    """Each connection takes a file descriptor, and the default soft limit is often only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
