"""One request at a time to a running daemon. It blocks, so that Ctrl-C ends a request where it stands."""

import http.client
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TypeVar
from urllib.parse import quote, urlsplit

import msgspec

from daemon.bench.stream import quote_reply
from daemon.target import Target
from loaders.errors import GpuloomError

Answer = TypeVar("Answer")

_LONGEST_REPLY_BYTES = 16 << 20


class ServerError(GpuloomError):
    """The server cannot be reached, refuses, or answers as gpuloom does not."""


class KeyRefusedError(ServerError):
    """The server wants a key, or another one."""


def fetch(target: Target, path: str, kind: type[Answer], timeout_s: float) -> Answer:
    with _request(target, path, None, timeout_s) as response:
        return decode(response.read(_LONGEST_REPLY_BYTES), kind)


def stream(target: Target, path: str, body: object, kind: type[Answer], timeout_s: float) -> Iterator[Answer]:
    """Server-sent events. Closing the iterator closes the connection, which ends the server's work."""
    with _request(target, path, msgspec.json.encode(body), timeout_s) as response:
        while line := response.readline(_LONGEST_REPLY_BYTES):
            if line.startswith(b"data:") and (data := line[5:].strip()):
                if data == b"[DONE]":
                    return
                yield decode(data, kind)
    raise ServerError("the stream ended before the answer did")


def decode(data: bytes, kind: type[Answer]) -> Answer:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ServerError(
            f"the server does not answer as gpuloom does ({error}): {quote_reply(data)}"
        ) from None


@contextmanager
def _request(
    target: Target, path: str, body: bytes | None, timeout_s: float
) -> Iterator[http.client.HTTPResponse]:
    url = target.base_url + path
    parts = urlsplit(url)
    headers = {"Content-Type": "application/json"}
    if target.api_key:
        headers["Authorization"] = f"Bearer {target.api_key}".encode().decode("latin-1")
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    try:
        with closing(connect(parts.netloc, timeout=timeout_s)) as connection:
            connection.request("POST" if body else "GET", quote(parts.path, safe="/%"), body, headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    reply = quote_reply(response.read(_LONGEST_REPLY_BYTES))
                    problem = f"{url} answered {response.status}: {reply}"
                    if response.status in (401, 403):
                        raise KeyRefusedError(f"{problem}; give a key with --api-key")
                    raise ServerError(problem)
                yield response
    except TimeoutError:
        raise ServerError(f"{url} sent nothing for {timeout_s:g} s") from None
    except ConnectionRefusedError:
        raise ServerError(f"nothing listens at {url}. Start `gpuloom serve`, or give --url.") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ServerError(f"the request to {url} failed: {str(error)[:400]}") from None
