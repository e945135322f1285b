"""The state that the HTTP layer reads on every request."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from endpoints.http.callers import Callers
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
    fetches_image_urls: bool = False
    allowed_image_networks: tuple[str, ...] = ()
    limits: LimitSettings = field(default_factory=LimitSettings)


class HttpContext:
    """A reload may replace `options` and `keys` at any time, so each request reads them again."""

    def __init__(self, options: HttpOptions, keys: Keys | None = None) -> None:
        self.options = options
        self.callers = Callers()
        self.keys = keys
        self.threads = ThreadPools()
        self.request_counts: Counter[tuple[str, str]] = Counter()  # By route and status.
        self.error_counts: Counter[tuple[str, str]] = Counter()  # By route and error code.

    @property
    def keys(self) -> Keys | None:
        """None disables authentication, which makes every caller an admin.

        Assign it on the event loop. That ends the open requests of every key that is gone.
        """
        return self._keys

    @keys.setter
    def keys(self, keys: Keys | None) -> None:
        self._keys = keys
        self.callers.set_keys(keys)


def http_context(scope: Mapping[str, Any]) -> HttpContext:
    """Takes an ASGI scope or a request."""
    return cast(HttpContext, scope["app"].state.context)
