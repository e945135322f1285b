"""The state that the HTTP layer reads on every request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from endpoints.http.keys import Keys
from endpoints.http.thread_pools import ThreadPools
from loaders.settings.limits import LimitSettings


@dataclass(frozen=True)
class HttpOptions:
    log_prompt: bool = False
    log_generation_params: bool = False
    log_requests: bool = False
    log_chat_requests: bool = False
    send_tracebacks: bool = False
    serves_kobold: bool = False
    allows_streams: bool = True
    sse_ping_interval_s: float = 15.0  # 0 disables pings.
    host: str = "127.0.0.1"
    allowed_origins: tuple[str, ...] = ()  # Each is written as browsers send it, or is "*".
    limits: LimitSettings = field(default_factory=LimitSettings)


class HttpContext:
    """A reload may replace `options` and `keys` at any time, so each request reads them again."""

    def __init__(self, options: HttpOptions, keys: Keys | None = None) -> None:
        self.options = options
        self.keys = keys  # None disables authentication, which makes every caller an admin.
        self.threads = ThreadPools()


def http_context(scope: Mapping[str, Any]) -> HttpContext:
    """Takes an ASGI scope or a request."""
    return cast(HttpContext, scope["app"].state.context)
