"""Everything that the API process and its workers say to each other."""

import enum
from typing import NamedTuple

import msgspec

from backends.bottleneck.counters import ShardTimes
from backends.links.routes import Route
from backends.requests import EngineStats, Output, Request
from loaders.checkpoint import Checkpoint
from loaders.devices.device import Device
from loaders.model.adapter import Adapter
from loaders.model.architecture import Architecture
from loaders.planning.plan import Dtype, EngineLimits, ReplicaPlan

HEARTBEAT_S = 0.25


class Stage(enum.IntEnum):
    """In the order that a worker passes them."""

    PROCESS_START = enum.auto()
    LINK_PROBE = enum.auto()
    GROUP_SET_UP = enum.auto()
    WEIGHT_READING = enum.auto()
    WARM_UP = enum.auto()
    SERVING = enum.auto()

    def __str__(self) -> str:
        return self.name.lower().replace("_up", "-up").replace("_", " ")


class Speculation(msgspec.Struct, frozen=True):
    draft_checkpoint: Checkpoint | None  # None guesses by n-grams
    ngram_match_min: int
    dynamic: bool


class Assignment(msgspec.Struct, frozen=True, tag=True):
    """A worker's first order: which shard to load, and how to reach its peers."""

    architecture: Architecture
    checkpoint: Checkpoint
    dtype: Dtype
    limits: EngineLimits
    replica: ReplicaPlan
    rank: int
    least_pages: int  # a cache trimmed to less would break a promise of the plan
    spare_bytes: int  # unplanned room within the budget, to be used only to keep `least_pages`
    route: Route | None  # None for a replica of one device
    store_path: str
    check_seed: int
    step_sockets: list[int]  # descriptors: the leader's to each follower, or a follower's to the leader
    folder: str  # for the tokenizer
    speculation: Speculation | None


class ProbeLinks(msgspec.Struct, frozen=True, tag=True):
    """The first and only order of a process that probes instead of serving."""

    devices: list[Device]
    pairs: list[tuple[int, int]]  # places in `devices`


class Refit(msgspec.Struct, frozen=True):
    """Other adapters for a replica that runs, and its plan with them. Sequences that still run fail."""

    adapters: tuple[Adapter, ...]
    replica: ReplicaPlan


class AllocateCache(msgspec.Struct, frozen=True, tag=True):
    """To each worker as it loads. Later, for a new size, to the leader, who passes it on between steps."""

    pages: int
    refit: Refit | None = None


class Submit(msgspec.Struct, frozen=True, tag=True):
    requests: list[tuple[int, Request]]  # with their sequence ids


class Cancel(msgspec.Struct, frozen=True, tag=True):
    sequence_id: int


class Wake(msgspec.Struct, frozen=True, tag=True):
    """From one of a worker's own threads, which has made something ready."""


class Heartbeat(msgspec.Struct, frozen=True, tag=True):
    stage: Stage = Stage.PROCESS_START
    ticks: int = 0  # rises with any progress
    done: int = 0  # within the stage: pairs probed, bytes read, or steps run
    uuid: str | None = None  # of the card that CUDA gave the worker
    memory_bytes: int | None = None  # by NVML; on a CPU, the resident set
    peak_memory_bytes: int | None = None
    times: ShardTimes = ShardTimes()  # as of its last step


class Probed(msgspec.Struct, frozen=True, tag=True):
    without_direct_copies: tuple[int, int] | None  # a pair for which the driver offers none


class Measured(msgspec.Struct, frozen=True, tag=True):
    """The pages that fit in the worker's plan beside its overhead as measured."""

    pages: int
    overhead_bytes: int


class Ready(msgspec.Struct, frozen=True, tag=True):
    graphs: int


class Failed(msgspec.Struct, frozen=True, tag=True):
    stage: Stage
    reason: str


class Failure(NamedTuple):
    """A sequence that was ended without an answer."""

    sequence_id: int
    reason: str
    by_own_rules: bool = False


class StepReport(msgspec.Struct, frozen=True, tag=True):
    outputs: list[Output]
    failures: list[Failure]
    stats: EngineStats


Order = Assignment | ProbeLinks | AllocateCache | Submit | Cancel | Wake
Reply = Probed | Measured | Ready
News = Heartbeat | Reply | Failed | StepReport
