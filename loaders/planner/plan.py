"""A plan: which ranges of which model lie on which device, and the bytes that they take there."""

import math
from typing import Literal

import msgspec

from loaders.devices.device import Device
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec

BLOCK_TOKENS = 16
HOST_INDEX = -1
_MOST_DRAFTED_ROWS = 128  # up to about here, further rows add little to the time that weights take to read

Dtype = Literal["bfloat16", "float16", "float32"]
Strategy = Literal["single", "replicas", "tensor", "layers", "compact"]


class EngineLimits(msgspec.Struct, frozen=True):
    """The largest load that an engine admits. Scratch memory is planned for exactly this."""

    max_seq_len: int
    max_batch_size: int
    chunk_size: int
    draft_tokens: int = 0  # the most that are guessed for a sequence in one step

    def prefill_tokens(self, decode_tokens: int) -> int:
        """Decoding shares a step's chunk with prompts, to keep matrix sizes round, but never starves them."""
        return max(self.chunk_size - decode_tokens, (self.chunk_size + 1) // 2)

    @property
    def max_verify_tokens(self) -> int:
        """Of a step that checks guesses: a row for each, and one more for each sequence."""
        rows = self.max_batch_size * (self.draft_tokens + 1) if self.draft_tokens else 0
        return min(rows, max(_MOST_DRAFTED_ROWS, self.draft_tokens + 1))

    @property
    def max_decode_tokens(self) -> int:
        return max(self.max_batch_size, self.max_verify_tokens)

    @property
    def max_step_tokens(self) -> int:
        return max(self.max_batch_size + self.prefill_tokens(self.max_batch_size), self.max_verify_tokens)


class ShardPlan(msgspec.Struct, frozen=True):
    device: Device
    shard: Shard
    weights_bytes: int
    cache_bytes: int
    overhead_bytes: int

    @property
    def planned_bytes(self) -> int:
        return self.weights_bytes + self.cache_bytes + self.overhead_bytes


class ReplicaPlan(msgspec.Struct, frozen=True):
    """One copy of a model: a pipeline of stages, each cut into `tensor_size` shards.

    Shards are listed stage by stage, and a shard's place in the list is its rank. The shards of a stage
    have the same layers; their other spans ascend with rank.
    """

    shards: tuple[ShardPlan, ...]
    tp_size: int
    cache_tokens: int  # a multiple of PAGE_TOKENS, and at least max_seq_len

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
    def leader_rank(self) -> int:
        """The rank that schedules and samples: the first of the last stage, where the logits appear."""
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


class DevicePlan(msgspec.Struct, frozen=True):
    device: Device
    budget_bytes: int  # both with the embedding model's share
    planned_bytes: int


class EmbeddingPlan(msgspec.Struct, frozen=True):
    id: str
    device: Device  # one of the plan's, or the host beside them, whose index is HOST_INDEX
    planned_bytes: int
    weights_bytes: int = 0  # among those

    @property
    def replicas(self) -> tuple[ReplicaPlan, ...]:
        """It runs as one replica of one shard, which has no KV cache."""
        overhead_bytes = self.planned_bytes - self.weights_bytes
        shard = ShardPlan(self.device, Shard.empty(), self.weights_bytes, 0, overhead_bytes)
        return (ReplicaPlan((shard,), tp_size=1, cache_tokens=0),)

    def bytes_on(self, device: Device) -> int:
        return self.planned_bytes if device.index == self.device.index else 0


class Plan(msgspec.Struct, frozen=True):
    devices: tuple[DevicePlan, ...]
    models: tuple[ModelPlan, ...]
    problems: tuple[str, ...] = ()  # what is short, by how much, and changes that fit
    embedding: EmbeddingPlan | None = None

    @property
    def fits(self) -> bool:
        return not self.problems

    @property
    def replicas(self) -> list[ReplicaPlan]:
        """The replicas of every model, including the embedding model."""
        replicas = [replica for model in self.models for replica in model.replicas]
        return [*replicas, *(self.embedding.replicas if self.embedding else ())]

    def budget_bytes(self, device_index: int) -> float:
        """The host's memory is not planned on a machine with GPUs, so its budget is infinite."""
        budgets = {entry.device.index: entry.budget_bytes for entry in self.devices}
        return math.inf if device_index == HOST_INDEX else budgets[device_index]

    def has_device(self, device: Device) -> bool:
        """False for a device of an earlier plan that has since been removed or redefined."""
        known = {device_identity(entry.device) for entry in self.devices}
        return device.index == HOST_INDEX or device_identity(device) in known


def device_identity(device: Device) -> tuple[object, ...]:
    """What must stay the same for a plan's device to be the same one in the next plan."""
    return device.index, device.kind, device.uuid, device.virtual, device.total_bytes


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
