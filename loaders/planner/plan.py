"""The planner's result: which shard of which model goes on which device, and the bytes it takes there."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import msgspec

from loaders.devices.device import MIB, Device
from loaders.devices.host_memory import HostMemory
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec
from loaders.sources.encoder import EncoderSpec

BLOCK_TOKENS = 16  # tokens in a block of the KV cache
FLOAT32_BYTES = 4
HOST_INDEX = -1  # stands for the host's memory where bytes are counted by device index
HOST_COPY_STAGING_BYTES = 64 * MIB  # on each device, half for copies to a host cache and half for those back
_MAX_VERIFY_TOKENS = 128  # up to about here a step is memory-bound, so further tokens add little time

Dtype = Literal["bfloat16", "float16", "float32"]
Strategy = Literal["single", "replicas", "tensor", "layers", "compact"]


class EngineLimits(msgspec.Struct, frozen=True):
    """The largest load that an engine admits. Scratch memory is planned for exactly this load."""

    max_seq_len: int
    max_batch_size: int
    chunk_size: int
    draft_tokens: int = 0  # the most that are proposed for one sequence in one step
    # Sliding-window layers have their own pool, of this many tokens but no more than the KV cache.
    # With 0 they keep the whole context, in the blocks of the other layers.
    window_tokens: int = 0
    state_slots: int = 0  # recurrent states, for running sequences, their draft tokens, and snapshots
    image_tokens: int = 0  # of the largest image, if a prefill may exceed its budget to keep one in one chunk

    def window_blocks(self, num_blocks: int) -> int:
        return min(num_blocks, blocks_for(self.window_tokens))

    def prefill_tokens(self, decode_tokens: int) -> int:
        """Decode tokens count against chunk_size, to keep matmul sizes round, but prefill keeps half."""
        return max(self.chunk_size - decode_tokens, (self.chunk_size + 1) // 2)

    @property
    def max_verify_tokens(self) -> int:
        """A step that verifies drafts runs every draft token, and one more token for each sequence."""
        tokens = self.max_batch_size * (self.draft_tokens + 1) if self.draft_tokens else 0
        return min(tokens, max(_MAX_VERIFY_TOKENS, self.draft_tokens + 1))

    @property
    def max_decode_tokens(self) -> int:
        return max(self.max_batch_size, self.max_verify_tokens)

    @property
    def max_step_tokens(self) -> int:
        prefill_tokens = self.prefill_tokens(self.max_batch_size) + self.image_tokens
        return max(self.max_batch_size + prefill_tokens, self.max_verify_tokens)


class Offload(msgspec.Struct, frozen=True):
    """The weights that a shard keeps in host memory."""

    layers: tuple[int, ...] = ()  # The matrices of these layers' routed experts are all on the host.
    # One cache on the device serves those layers. A slot holds the largest of their experts, and there are
    # enough for a whole layer. With enough for two, prefill overlaps its copies with compute.
    expert_slots: int = 0
    tables: tuple[str, ...] = ()  # the roles of the look-up tables, among the outer weights


NO_OFFLOAD = Offload()


class HostCache(msgspec.Struct, frozen=True):
    """The room in host memory for what a replica's pools evict. Every shard holds its part of each unit."""

    blocks: int = 0  # of the full pool, each with all that the shard caches for its tokens
    window_blocks: int = 0  # 0 unless the sliding-window layers have their own pool
    state_slots: int = 0


NO_HOST_CACHE = HostCache()


class ShardPlan(msgspec.Struct, frozen=True):
    device: Device
    shard: Shard
    weights_bytes: int  # on the device, including its cache of offloaded experts
    cache_bytes: int
    overhead_bytes: int
    offload: Offload = NO_OFFLOAD
    host_weights_bytes: int = 0
    host_cache_bytes: int = 0
    expert_cache_bytes: int = 0

    @property
    def loaded_bytes(self) -> int:
        """The weights that its worker loads, wherever it keeps them."""
        return self.weights_bytes - self.expert_cache_bytes + self.host_weights_bytes

    @property
    def host_bytes(self) -> int:
        return self.host_weights_bytes + self.host_cache_bytes

    @property
    def planned_bytes(self) -> int:
        return self.weights_bytes + self.cache_bytes + self.overhead_bytes


class ReplicaPlan(msgspec.Struct, frozen=True):
    """One copy of a model: a pipeline of `pp_size` stages, each split into `tp_size` shards.

    Shards are listed stage by stage, and a shard's index is its rank. The shards of a stage have the same
    layers, and their other spans ascend with rank.
    """

    shards: tuple[ShardPlan, ...]
    tp_size: int
    cache_tokens: int  # a multiple of BLOCK_TOKENS, and at least max_seq_len
    host_cache: HostCache = NO_HOST_CACHE  # fixed while the replica runs

    @property
    def pp_size(self) -> int:
        return len(self.shards) // self.tp_size

    @property
    def tp_groups(self) -> list[tuple[int, ...]]:
        """The ranks of each pipeline stage."""
        starts = range(0, len(self.shards), self.tp_size)
        return [tuple(range(start, start + self.tp_size)) for start in starts]

    @property
    def device_indices(self) -> set[int]:
        return {shard.device.index for shard in self.shards}

    @property
    def host_bytes(self) -> int:
        return sum(shard.host_bytes for shard in self.shards)

    @property
    def memory_indices(self) -> set[int]:
        """Its devices, and the host if it keeps weights or caches there."""
        return self.device_indices | {HOST_INDEX} if self.host_bytes else self.device_indices

    @property
    def leader_rank(self) -> int:
        """The leader schedules and samples. It is the first rank of the last stage, which has the logits."""
        return len(self.shards) - self.tp_size


class ModelPlan(msgspec.Struct, frozen=True):
    id: str
    spec: ModelSpec
    dtype: Dtype
    limits: EngineLimits
    strategy: Strategy
    reason: str
    replicas: tuple[ReplicaPlan, ...]
    notes: tuple[str, ...] = ()  # what the operator should know, such as a lowered max_seq_len
    warnings: tuple[str, ...] = ()  # those notes that name a key which the model is served without
    # The next plan reads these two, to give the model back what it gave up for others.
    neighbours: frozenset[str] = frozenset()  # the keys of the other models on its devices
    moved_from: "ModelPlan | None" = None
    leaves_room: bool = False  # Its context stops short for the sake of on-demand models.


class DevicePlan(msgspec.Struct, frozen=True):
    """The totals of all models on a device, including the encoders."""

    device: Device
    budget_bytes: int
    planned_bytes: int


class HostPlan(msgspec.Struct, frozen=True):
    """The host's memory, which holds offloaded weights, host caches, and encoders that run beside GPUs."""

    memory: HostMemory | None = None  # None for another machine, which is assumed to have enough
    budget_bytes: float = math.inf


class EncoderPlan(msgspec.Struct, frozen=True):
    """Where an embedding model or a reranker runs."""

    spec: EncoderSpec
    device: Device  # one of the plan's devices, or the host with HOST_INDEX
    planned_bytes: int

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def replicas(self) -> tuple[ReplicaPlan, ...]:
        """An encoder runs as one replica of one shard, which has no KV cache."""
        weights_bytes = self.spec.weights_bytes
        shard = ShardPlan(self.device, Shard.empty(), weights_bytes, 0, self.planned_bytes - weights_bytes)
        return (ReplicaPlan((shard,), tp_size=1, cache_tokens=0),)


class Plan(msgspec.Struct, frozen=True):
    devices: tuple[DevicePlan, ...]
    models: tuple[ModelPlan, ...]
    problems: tuple[str, ...] = ()  # what is short and by how much, followed by the changes that would fit
    encoders: tuple[EncoderPlan, ...] = ()
    host: HostPlan = HostPlan()

    @property
    def fits(self) -> bool:
        return not self.problems

    @property
    def replicas(self) -> list[ReplicaPlan]:
        """The replicas of every model, including the encoders."""
        plans: list[ModelPlan | EncoderPlan] = [*self.models, *self.encoders]
        return [replica for plan in plans for replica in plan.replicas]

    @property
    def host_bytes(self) -> int:
        return bytes_by_device(self.replicas)[HOST_INDEX]

    def budget_bytes(self, device_index: int) -> float:
        budgets = {entry.device.index: entry.budget_bytes for entry in self.devices}
        return self.host.budget_bytes if device_index == HOST_INDEX else budgets[device_index]

    def has_device(self, device: Device) -> bool:
        """Returns False for a device of an earlier plan that has since been removed or redefined."""
        known = {device_identity(entry.device) for entry in self.devices}
        return device.index == HOST_INDEX or device_identity(device) in known


def device_identity(device: Device) -> tuple[object, ...]:
    """Devices of two plans are the same if these fields are. Free memory varies between readings."""
    return device.index, device.kind, device.uuid, device.virtual, device.total_bytes


def bytes_by_device(replicas: Iterable[ReplicaPlan]) -> Counter[int]:
    """What the replicas keep in host memory counts under HOST_INDEX."""
    totals: Counter[int] = Counter()
    for replica in replicas:
        totals += Counter({shard.device.index: shard.planned_bytes for shard in replica.shards})
        totals += Counter({HOST_INDEX: replica.host_bytes})
    return totals


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def round_up_to_blocks(tokens: int) -> int:
    return blocks_for(tokens) * BLOCK_TOKENS


def min_window_tokens(sliding_window: int, max_step_tokens: int) -> int:
    """The sliding-window pool that lets one branch of a sequence run any step, however its blocks align."""
    return round_up_to_blocks(sliding_window + max_step_tokens) + 2 * BLOCK_TOKENS
