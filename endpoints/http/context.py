"""The settings that the HTTP layer acts on."""

from dataclasses import dataclass, field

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
    sse_ping_interval_s: float = 15.0  # 0 sends no pings
    host: str = "127.0.0.1"
    allowed_origins: tuple[str, ...] = ()  # spelled as browsers send them, or "*"
    limits: LimitSettings = field(default_factory=LimitSettings)
