"""Limits on request bodies: the depth and size of their JSON, and the memory that they use together."""

from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endpoints.http.compression import inflating
from endpoints.http.context import http_context
from endpoints.http.errors import ApiError, over_limit
from loaders.settings.limits import LimitSettings

_BUDGET_IN_BODIES = 16
_UNCOUNTED_BYTES = 2**16  # Free for each body, so that large requests cannot lock out small ones.
_SLICE_BYTES = 2**16
# The time to read an integer grows with the square of its digits. No float needs this many.
_MAX_DIGITS = 500

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ALL_BUT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[{]}")


class JsonSize(NamedTuple):
    depth: int
    values: int


def check_json_size(utf8: bytes, limits: LimitSettings, subject: str = "The body") -> JsonSize:
    """Checks JSON against the limits before it is decoded. Syntax errors are left to the decoder.

    A decoder holds the GIL throughout, and 32 MiB of `[],` would take it seconds and a gigabyte. This scans a
    slice at a time and stops at the first limit exceeded. An empty container counts as two values.
    """
    depth, deepest, values, tail = 0, 0, 1, b""
    for bare in _without_strings(utf8):
        steps = bare.translate(_BRACKETS_AS_STEPS, _ALL_BUT_BRACKETS)
        depths = list(accumulate(array("b", steps), initial=depth))
        if (deepest := max(deepest, max(depths))) > limits.max_json_depth:
            raise over_limit(f"{subject} is nested too deeply", limits, "max_json_depth")
        values += bare.count(b",") + bare.count(b":") + steps.count(1)
        if values > limits.max_json_values:
            raise over_limit(f"{subject} has too many keys and values", limits, "max_json_values")
        tail = tail[-_MAX_DIGITS:] + bare.translate(_DIGITS_AS_ZEROS)
        if b"0" * (_MAX_DIGITS + 1) in tail:
            raise ApiError(f"{subject} holds a number of more than {_MAX_DIGITS} digits.")
        if (depth := depths[-1]) < 0:
            break  # The decoder will fail at this bracket.
    return JsonSize(deepest, values)


def _without_strings(utf8: bytes) -> Iterator[bytes]:
    in_string, open_escape = False, b""
    for start in range(0, len(utf8), _SLICE_BYTES):
        piece = open_escape + utf8[start : start + _SLICE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        yield b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0


class BodyBudgetMiddleware:
    """A body counts until its request is answered, because its prompt is kept in memory that long."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        receive = inflating(scope, receive)
        received_bytes = counted_bytes = 0

        async def receive_within_budget() -> Message:
            nonlocal received_bytes, counted_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if (more_bytes := received_bytes - _UNCOUNTED_BYTES - counted_bytes) > 0:
                budget_mib = _BUDGET_IN_BODIES * http_context(scope).options.limits.max_body_mib
                if self._held_bytes + more_bytes > budget_mib * 2**20:
                    problem = (
                        f"The bodies of unanswered requests come to {budget_mib:g} MiB, "
                        f"which is {_BUDGET_IN_BODIES} times limits.max_body_mib."
                    )
                    raise ApiError(problem, status=429, code="queue_full", headers={"Retry-After": "1"})
                self._held_bytes += more_bytes
                counted_bytes += more_bytes
            return message

        try:
            await self._app(scope, receive_within_budget, send)
        finally:
            self._held_bytes -= counted_bytes
