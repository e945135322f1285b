"""The figures that a verdict rests on, and the verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from loaders.devices.readings import CardReading

WINDOW_S = 5.0  # a verdict rests on this much load

Cause = Literal[
    "too_few_requests",
    "max_batch_size",
    "cache_full",
    "prefill",
    "host",
    "link",
    "host_link",
    "uneven_stage",
    "throttled",
    "hardware_limit",
]


class Advice(NamedTuple):
    text: str
    settings: Mapping[str, int | str] = {}  # the model's config keys that the text says to set


class Verdict(NamedTuple):
    cause: Cause | Literal["none"]  # "none" while there is too little load to judge
    evidence: str
    advice: Advice


class HostLink(NamedTuple):
    device: int
    bytes_per_s: float  # while the engine was busy
    peak_bytes_per_s: float
    hit_rate: float  # of its expert cache

    @property
    def fraction(self) -> float:
        return min(self.bytes_per_s / self.peak_bytes_per_s, 1.0)


@dataclass(frozen=True, kw_only=True)
class ReplicaConfig:
    """How the replica is set up, which is where the advice starts from."""

    on_gpu: bool
    max_batch_size: int
    chunk_size: int
    cache_tokens: int
    max_cache_tokens: int  # the most that its memory budget would hold
    window_tokens: int = 0  # the size of the sliding-window pool, if there is one
    max_fitting_batch: int | None = None  # set if each sequence takes memory for a recurrent state
    cache_mode: str = "FP16"
    cache_size_is_set: bool = False
    replicas: int = 1
    tp_size: int = 1
    stage_devices: tuple[int, ...] = (0,)  # the first device of each pipeline stage
    transport: str | None = None
    peak_bytes_per_s: float | None = None  # the sum over its cards, if all are known
    peak_flops_per_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Window:
    """One replica's last seconds. Fractions and means are over `busy_s`, the time spent in steps."""

    config: ReplicaConfig
    seconds: float = 0.0
    busy_s: float = 0.0
    requests: int = 0  # in flight at the window's end

    prefill_fraction: float = 0.0
    host_fraction: float = 0.0
    link_fraction: float = 0.0
    stage_fractions: tuple[float, ...] = ()  # how long each pipeline stage computed
    is_estimated: bool = False  # link_fraction and stage_fractions come from the cost model
    host_link: HostLink | None = None  # of the device that spent the longest fetching offloaded experts
    api_fraction: float = 0.0  # the API process's use of one core, over the whole window

    running: float = 0.0
    waiting: float = 0.0
    peak_requests: int = 0  # running and waiting at once
    batch_full_fraction: float = 0.0
    cache_full_fraction: float = 0.0
    preemptions: int = 0
    peak_cache_usage: float = 0.0  # as a fraction of the KV cache, or of the sliding-window pool if fuller
    context_tokens: float = 0.0  # the lengths of the running sequences, added up
    request_tokens: int = 0  # the KV cache that one request is expected to need

    bytes_per_s: float = 0.0
    cache_read_fraction: float = 0.0  # of those bytes; the rest are weights and recurrent states
    state_fraction: float = 0.0
    flops_per_s: float = 0.0
    cards: Mapping[int, CardReading] = field(default_factory=dict)  # by device index

    @property
    def lacks_windows(self) -> bool:
        """If requests wait for cache while their contexts leave much of it free, the window pool is full."""
        return 0 < self.config.window_tokens < self.config.cache_tokens and (
            self.context_tokens < 0.6 * self.config.cache_tokens
        )
