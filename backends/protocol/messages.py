"""The commands that the API process sends to its workers, and the events that they send back.

A language model's worker:    LoadShard -> ProfileResult, AllocateCache -> Ready, then Submit -> StepReport
An encoder's worker:          LoadEncoder -> EncoderReady, then Encode -> EncodeResult
A link probe:                 ProbeLinks -> ProbeResult

Every worker also sends a Heartbeat all the time, and WorkerFailed if it cannot go on.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from backends.protocol.counters import ShardTimes
from backends.protocol.images import Image
from backends.protocol.packed_step import PackedStep
from backends.protocol.requests import EngineStats, Output, Request
from backends.protocol.transport import Transport
from loaders.checkpoint import Checkpoint
from loaders.devices.device import Device
from loaders.models.lora import LoraAdapter
from loaders.models.spec import ModelSpec
from loaders.planner.plan import Dtype, EngineLimits, ReplicaPlan

HEARTBEAT_S = 0.25


class WorkerPhase(enum.IntEnum):
    """A worker passes through these in order. Their names appear in /v1/status, so they must not change."""

    PROCESS_START = enum.auto()
    LINK_PROBE = enum.auto()
    GROUP_SET_UP = enum.auto()
    WEIGHT_READING = enum.auto()
    WARM_UP = enum.auto()
    SERVING = enum.auto()

    def __str__(self) -> str:
        return self.name.lower().replace("_up", "-up").replace("_", " ")


class SpeculativeConfig(msgspec.Struct, frozen=True):
    draft_checkpoint: Checkpoint | None  # None drafts with the spec's MTP head, or else by n-gram lookup
    ngram_match_min: int
    dynamic: bool


class LoadShard(msgspec.Struct, frozen=True, tag=True):
    """Tells a worker which shard to load, and how to reach its peers."""

    spec: ModelSpec
    checkpoint: Checkpoint
    dtype: Dtype
    limits: EngineLimits
    replica: ReplicaPlan
    rank: int
    min_blocks: int  # a smaller KV cache would not hold the planned max_seq_len or cache_size
    spare_bytes: int  # budget that the plan leaves unused, to be taken only to reach `min_blocks`
    transport: Transport | None  # None for a replica on one device
    store_path: str  # of torch.distributed's FileStore
    check_seed: int  # for the data that verifies the transport
    step_sockets: list[int]  # descriptors: the leader's to each follower, or a follower's to the leader
    folder: str  # for the tokenizer
    speculation: SpeculativeConfig | None


class ProbeLinks(msgspec.Struct, frozen=True, tag=True):
    """Tells a process to test peer-to-peer copies instead of serving."""

    devices: list[Device]
    pairs: list[tuple[int, int]]  # indices into `devices`


class LoraUpdate(msgspec.Struct, frozen=True):
    """New LoRA adapters for a running replica, and its plan with them. Sequences that still run fail."""

    adapters: tuple[LoraAdapter, ...]
    replica: ReplicaPlan


class AllocateCache(msgspec.Struct, frozen=True, tag=True):
    """Every worker gets one as it loads. A resize goes to the leader, who forwards it between steps."""

    num_blocks: int
    lora_update: LoraUpdate | None = None


class DraftStep(msgspec.Struct, frozen=True, tag=True):
    """The leader sends this to its followers for a step of the MTP head, which the last stage shares."""

    step: PackedStep


class Submit(msgspec.Struct, frozen=True, tag=True):
    requests: list[tuple[int, Request]]  # each with its sequence id

    @classmethod
    def pack(cls, requests: list[tuple[int, Request]]) -> "Submit":
        """An image's pixels are sent once, however many sequences have it."""
        sent: set[bytes] = set()

        def once(image: Image) -> Image:
            is_first = image.content_hash not in sent
            sent.add(image.content_hash)
            return image if is_first else replace(image, pixels=b"")

        return cls(_map_images(requests, once))

    def unpack(self) -> list[tuple[int, Request]]:
        first: dict[bytes, Image] = {}
        return _map_images(self.requests, lambda image: first.setdefault(image.content_hash, image))


def _map_images(
    requests: list[tuple[int, Request]], change: Callable[[Image], Image]
) -> list[tuple[int, Request]]:
    def changed(request: Request) -> Request:
        return replace(
            request, images=tuple(replace(span, image=change(span.image)) for span in request.images)
        )

    return [
        (sequence_id, changed(request) if request.images else request) for sequence_id, request in requests
    ]


class Cancel(msgspec.Struct, frozen=True, tag=True):
    sequence_id: int


class Wakeup(msgspec.Struct, frozen=True, tag=True):
    """A worker's own thread sends this to its loop, when it has compiled a constraint or encoded an image."""


class LoadEncoder(msgspec.Struct, frozen=True, tag=True):
    is_reranker: bool
    folder: str
    dtype: str
    max_tokens: int
    batch_tokens: int
    weights_bytes: int
    planned_bytes: int
    device: Device


class EncoderInput(msgspec.Struct, frozen=True, array_like=True):
    text: str
    prompt: str | None = None  # None is the folder's default prompt
    query: str | None = None  # a reranker scores the text against it
    max_text_tokens: int | None = None


class Encode(msgspec.Struct, frozen=True, tag=True):
    inputs: list[EncoderInput]


class Heartbeat(msgspec.Struct, frozen=True, tag=True):
    phase: WorkerPhase = WorkerPhase.PROCESS_START
    ticks: int = 0  # rises with any progress
    done: int = 0  # within the phase: pairs probed, bytes read, or steps run
    uuid: str | None = None  # of the card that CUDA gave the worker
    memory_bytes: int | None = None  # as NVML reports it; on a CPU, the resident set
    peak_memory_bytes: int | None = None
    times: ShardTimes = ShardTimes()  # as of its last step


class WorkerFailed(msgspec.Struct, frozen=True, tag=True):
    phase: WorkerPhase
    reason: str


class ProbeResult(msgspec.Struct, frozen=True, tag=True):
    without_direct_copies: list[tuple[int, int]]  # the pairs for which the driver has no peer-to-peer access


class ProfileResult(msgspec.Struct, frozen=True, tag=True):
    """The KV cache blocks that fit in the worker's plan, beside the memory that it measured."""

    num_blocks: int
    overhead_bytes: int
    weights_bytes: int | None = None  # None on a CPU


class Ready(msgspec.Struct, frozen=True, tag=True):
    num_cuda_graphs: int


class SequenceFailure(NamedTuple):
    sequence_id: int
    reason: str
    unsatisfiable: bool = False  # its own constraints allowed no next token


class StepReport(msgspec.Struct, frozen=True, tag=True):
    outputs: list[Output]
    failures: list[SequenceFailure]
    stats: EngineStats


class EncoderReady(msgspec.Struct, frozen=True, tag=True):
    dimensions: int


class Embedding(msgspec.Struct, frozen=True, array_like=True):
    vector: bytes  # float32; a reranker's vector is its one score
    tokens: int  # after truncation
    truncated: bool = False


class EncodeResult(msgspec.Struct, frozen=True, tag=True):
    embeddings: list[Embedding]


Command = LoadShard | ProbeLinks | AllocateCache | Submit | Cancel | Wakeup
EncoderCommand = LoadEncoder | Encode
Event = (
    Heartbeat | WorkerFailed | ProbeResult | ProfileResult | Ready | StepReport | EncoderReady | EncodeResult
)
