"""The figures that a verdict rests on, and the verdict."""

from dataclasses import dataclass
from typing import Literal

Cause = Literal[
    "too_few_requests",
    "max_batch_size",
    "cache_full",
    "prefill",
    "host",
    "link",
    "uneven_stage",
    "throttled",
    "hardware_limit",
]


@dataclass(frozen=True)
class Verdict:
    cause: Cause
    evidence: str
    advice: str


@dataclass(frozen=True, kw_only=True)
class Card:
    index: int
    utilization: float | None = None
    throttle_reasons: tuple[str, ...] = ()
    clock_share: float | None = None


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What the replica was given, for the advice to start from."""

    on_gpu: bool
    max_batch_size: int
    chunk_size: int
    cache_tokens: int
    most_cache_tokens: int  # that its memory budget has room for
    cache_mode: str = "FP16"
    cache_size_is_set: bool = False
    replicas: int = 1
    tp_size: int = 1
    stage_devices: tuple[int, ...] = (0,)  # the first device of each stage
    route: str | None = None
    peak_bytes_per_s: float | None = None  # of all its cards together, where known
    peak_flops_per_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Window:
    """One replica's last seconds. Shares are of the time in steps, and means are over that time."""

    setup: Setup
    seconds: float = 0.0
    busy_s: float = 0.0
    requests: int = 0  # in hand at the window's end

    prefill_share: float = 0.0
    host_share: float = 0.0
    link_share: float = 0.0
    stage_shares: tuple[float, ...] = ()  # how long each stage computed
    is_estimated: bool = False  # those two come from the cost model
    api_share: float = 0.0  # of one core, and of the whole window

    running: float = 0.0
    waiting: float = 0.0
    most_requests: int = 0  # running and waiting at once
    batch_full_share: float = 0.0
    cache_full_share: float = 0.0
    preemptions: int = 0
    used_cache_share: float = 0.0  # at its highest
    request_tokens: int = 0  # of cache that one request comes to need

    bytes_per_s: float = 0.0
    cache_read_share: float = 0.0  # of those bytes; the rest are weights
    flops_per_s: float = 0.0
    cards: tuple[Card, ...] = ()
