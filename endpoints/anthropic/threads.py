"""A thread is a conversation that the server stores. gpuloom stores none, and so has clients replay theirs.

The SDK's tool runner starts a thread by default, so a request that creates one must be answered.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from endpoints.http.errors import ApiError


class _ThreadNotFoundError(ApiError):
    def anthropic_body(self) -> bytes:
        """On this code, a client sends the whole conversation again."""
        body = msgspec.json.decode(super().anthropic_body())
        body["error"]["details"] = {"error_code": "thread_not_found"}
        return msgspec.json.encode(body)


def require_whole_conversation(body: Mapping[str, Any]) -> None:
    match body.get("thread"):
        case None | {"type": "create"}:
            return
    message = "thread cannot be continued, because gpuloom stores none. Send the whole conversation."
    raise _ThreadNotFoundError(message, status=404, param="thread")
