"""Everything that the API process and its workers say to each other."""

import enum
from typing import NamedTuple

import msgspec

from backends.protocol.counters import ShardTimes
from backends.protocol.requests import EngineStats, Output, Request
from backends.protocol.transport import Transport
from loaders.checkpoint import Checkpoint
from loaders.devices.device import Device
from loaders.models.lora import LoraAdapter
from loaders.models.spec import ModelSpec
from loaders.planner.plan import Dtype, EngineLimits, ReplicaPlan

HEARTBEAT_S = 0.25


class WorkerPhase(enum.IntEnum):
    """In the order that a worker passes them."""

    PROCESS_START = enum.auto()
    LINK_PROBE = enum.auto()
    GROUP_SET_UP = enum.auto()
    WEIGHT_READING = enum.auto()
    WARM_UP = enum.auto()
    SERVING = enum.auto()

    def __str__(self) -> str:
        return self.name.lower().replace("_up", "-up").replace("_", " ")


class SpeculativeConfig(msgspec.Struct, frozen=True):
    draft_checkpoint: Checkpoint | None  # None guesses by n-grams
    ngram_match_min: int
    dynamic: bool


class LoadShard(msgspec.Struct, frozen=True, tag=True):
    """A worker's first order: which shard to load, and how to reach its peers."""

    spec: ModelSpec
    checkpoint: Checkpoint
    dtype: Dtype
    limits: EngineLimits
    replica: ReplicaPlan
    rank: int
    min_blocks: int  # a cache trimmed to less would break a promise of the plan
    spare_bytes: int  # unplanned room within the budget, to be used only to keep `least_pages`
    transport: Transport | None  # None for a replica of one device
    store_path: str
    check_seed: int
    step_sockets: list[int]  # descriptors: the leader's to each follower, or a follower's to the leader
    folder: str  # for the tokenizer
    speculation: SpeculativeConfig | None


class ProbeLinks(msgspec.Struct, frozen=True, tag=True):
    """The first and only order of a process that probes instead of serving."""

    devices: list[Device]
    pairs: list[tuple[int, int]]  # places in `devices`


class LoraUpdate(msgspec.Struct, frozen=True):
    """Other adapters for a replica that runs, and its plan with them. Sequences that still run fail."""

    adapters: tuple[LoraAdapter, ...]
    replica: ReplicaPlan


class AllocateCache(msgspec.Struct, frozen=True, tag=True):
    """To each worker as it loads. Later, for a new size, to the leader, who passes it on between steps."""

    num_blocks: int
    lora_update: LoraUpdate | None = None


class Submit(msgspec.Struct, frozen=True, tag=True):
    requests: list[tuple[int, Request]]  # with their sequence ids


class Cancel(msgspec.Struct, frozen=True, tag=True):
    sequence_id: int


class Wakeup(msgspec.Struct, frozen=True, tag=True):
    """From one of a worker's own threads, which has made something ready."""


class Heartbeat(msgspec.Struct, frozen=True, tag=True):
    phase: WorkerPhase = WorkerPhase.PROCESS_START
    ticks: int = 0  # rises with any progress
    done: int = 0  # within the stage: pairs probed, bytes read, or steps run
    uuid: str | None = None  # of the card that CUDA gave the worker
    memory_bytes: int | None = None  # by NVML; on a CPU, the resident set
    peak_memory_bytes: int | None = None
    times: ShardTimes = ShardTimes()  # as of its last step


class ProbeResult(msgspec.Struct, frozen=True, tag=True):
    without_direct_copies: tuple[int, int] | None  # a pair for which the driver offers none


class ProfileResult(msgspec.Struct, frozen=True, tag=True):
    """The pages that fit in the worker's plan beside its overhead as measured."""

    num_blocks: int
    overhead_bytes: int


class Ready(msgspec.Struct, frozen=True, tag=True):
    num_cuda_graphs: int


class WorkerFailed(msgspec.Struct, frozen=True, tag=True):
    phase: WorkerPhase
    reason: str


class SequenceFailure(NamedTuple):
    """A sequence that was ended without an answer."""

    sequence_id: int
    reason: str
    unsatisfiable: bool = False


class StepReport(msgspec.Struct, frozen=True, tag=True):
    outputs: list[Output]
    failures: list[SequenceFailure]
    stats: EngineStats


Command = LoadShard | ProbeLinks | AllocateCache | Submit | Cancel | Wakeup
Reply = ProbeResult | ProfileResult | Ready
Event = Heartbeat | Reply | WorkerFailed | StepReport


class LoadEncoder(msgspec.Struct, frozen=True, tag=True):
    folder: str
    dtype: str
    max_tokens: int
    batch_tokens: int
    weights_bytes: int
    planned_bytes: int
    device: Device


class Embed(msgspec.Struct, frozen=True, tag=True):
    texts: list[str]


class Embedding(msgspec.Struct, frozen=True, array_like=True):
    vector: bytes  # float32
    tokens: int  # that were read
    truncated: bool = False


class EmbedResult(msgspec.Struct, frozen=True, tag=True):
    embeddings: list[Embedding]


class EncoderReady(msgspec.Struct, frozen=True, tag=True):
    dimensions: int


EncoderCommand = LoadEncoder | Embed
EmbeddingNews = Event | EncoderReady | EmbedResult
