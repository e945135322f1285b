"""Inflates a compressed request body a slice at a time, so that the limits on bodies see its real size."""

import asyncio
import zlib

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope

from endpoints.http.context import http_context
from endpoints.http.errors import ApiError, over_limit, quoted

_SUPPORTED = ("gzip", "x-gzip", "deflate")
# Any other value is no compression. Some clients put their character set in this header.
_UNSUPPORTED = ("br", "zstd", "compress", "x-compress", "dcb", "dcz")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_SLICE_BYTES = 2**18
_MAX_MEMBERS = 1024  # A gzip file may be several in a row, and the end of each copies the pending bytes.


def inflating(scope: Scope, receive: Receive) -> Receive:
    header = ",".join(Headers(scope=scope).getlist("content-encoding")) if scope["type"] == "http" else ""
    codings = [
        name for name in map(str.strip, header.lower().split(",")) if name in _SUPPORTED + _UNSUPPORTED
    ]
    return _Inflater(scope, receive, codings) if codings else receive


class _Inflater:
    def __init__(self, scope: Scope, receive: Receive, codings: list[str]) -> None:
        self._limits = http_context(scope).options.limits
        self._receive = receive
        self._codings = codings
        self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._members = 1
        self._received_bytes = 0
        self._pending = b""
        self._more_to_receive = True
        self._more_to_inflate = False

    async def __call__(self) -> Message:
        if self._more_to_inflate:
            await asyncio.sleep(0)  # Streams run between the slices.
        else:
            message = await self._receive()
            if message["type"] != "http.request":
                return message
            self._pending, self._more_to_receive = message.get("body", b""), message.get("more_body", False)
            self._received_bytes += len(self._pending)
            if not self._received_bytes:
                return message
            self._check_received()
        body = self._inflate_slice()
        more_body = self._more_to_inflate or self._more_to_receive
        if not (more_body or self._stream.eof):
            raise ApiError(f"The body ends before its {self._codings[0]} data does.")
        return {"type": "http.request", "body": body, "more_body": more_body}

    def _check_received(self) -> None:
        if len(self._codings) > 1 or self._codings[0] not in _SUPPORTED:
            message = f"Content-Encoding is {quoted(', '.join(self._codings))}. Send gzip, deflate or none."
            raise ApiError(message, status=415, headers={"Accept-Encoding": "gzip, deflate"})
        if self._received_bytes > self._limits.max_body_mib * 2**20:  # It may inflate to nothing.
            raise over_limit("The body is too large", self._limits, "max_body_mib", status=413)

    def _inflate_slice(self) -> bytes:
        if self._stream.eof and self._pending:
            self._members += 1
            if self._members > _MAX_MEMBERS:
                raise ApiError(f"The body has more than {_MAX_MEMBERS} gzip members. Compress it as one.")
            self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            body = self._stream.decompress(self._pending, _SLICE_BYTES)
        except zlib.error as error:
            raise ApiError(
                f"The body is not {self._codings[0]}, as Content-Encoding says: {error}."
            ) from None
        self._pending = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
        self._more_to_inflate = bool(self._pending) or len(body) == _SLICE_BYTES
        return body
