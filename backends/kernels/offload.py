"""The operations on weights that stay in host memory, and their reference implementation."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from loaders.devices.device import Device

SCORE_DECAY = 63 / 64  # for each step, so a use counts half as much after 44 steps


class CacheState(NamedTuple):
    """Which experts the device holds. A key numbers an expert among those of all the offloaded layers."""

    scores: Tensor  # float32 [keys]: the decaying sum of the shares of steps' tokens that chose the expert
    slots: Tensor  # int32 [keys]: the expert's slot, or -1
    owners: Tensor  # int32 [slots]: the key of the slot's expert, or -1
    misses: Tensor  # int32 [2, experts of a layer]: the last misses, as indices in their layer, and slots
    num_misses: Tensor  # int32 [1]
    totals: Tensor  # int64 [3], in host memory: hits, misses and fetched bytes


class CachedLayer(NamedTuple):
    first_key: int
    first_expert: int  # in the model
    num_held: int
    expert_bytes: int


class OffloadOps(Protocol):
    def assign_slots(
        self,
        state: CacheState,
        layer: CachedLayer,
        topk_ids: Tensor | None,
        first_kept: int,
        is_counted: bool,
    ) -> None:
        """Gives a slot to each expert of the layer that `topk_ids` names, and lists those that had none.

        They take the slots of the experts with the lowest scores. Without `topk_ids`, every expert is needed
        and no score changes. The keys from `first_kept` up to the layer's own keep their slots too.
        """

    def copy_rows(
        self,
        source: Tensor,
        source_ids: Tensor,
        target: Tensor,
        target_ids: Tensor | None = None,
        count: Tensor | None = None,
    ) -> None:
        """Sets `target[target_ids] = source[source_ids]`, for 2D tensors of which one may be pinned.

        The ids are on the device, and by default the target's are 0, 1 and so on. `count` is an int32 on the
        device that limits how many are used.
        """


def choose_offload_ops(device: Device) -> OffloadOps:
    if not device.runs_triton:
        return ReferenceOffloadOps()
    from backends.kernels.triton.offload import TritonOffloadOps  # Only CUDA builds of torch have Triton.

    return TritonOffloadOps(device.generation.has_hopper_features)


class ReferenceOffloadOps:
    def assign_slots(
        self,
        state: CacheState,
        layer: CachedLayer,
        topk_ids: Tensor | None,
        first_kept: int,
        is_counted: bool,
    ) -> None:
        keys = slice(layer.first_key, layer.first_key + layer.num_held)
        is_needed = torch.ones_like(state.slots[keys], dtype=torch.bool)
        if topk_ids is not None:
            counts = topk_ids.flatten().bincount(minlength=layer.first_expert + layer.num_held)
            uses = counts[layer.first_expert :][: layer.num_held]
            state.scores[keys] = state.scores[keys] * SCORE_DECAY + uses / len(topk_ids)
            is_needed = uses > 0
        missing = (is_needed & (state.slots[keys] < 0)).nonzero()[:, 0]
        if count := len(missing):
            scores = state.scores.clone()
            scores[first_kept : layer.first_key] = scores[keys][is_needed] = torch.inf
            priorities = torch.where(state.owners >= 0, scores[state.owners], -1.0)
            victims = priorities.argsort(stable=True)[:count]
            evicted = state.owners[victims]
            state.slots[evicted[evicted >= 0]] = -1
            state.slots[keys][missing], state.owners[victims] = victims.int(), layer.first_key + missing.int()
            state.misses[:, :count] = torch.stack([missing, victims])
        state.num_misses.fill_(count)
        if is_counted:
            state.totals.add_(torch.tensor([int(is_needed.sum()) - count, count, count * layer.expert_bytes]))

    def copy_rows(
        self,
        source: Tensor,
        source_ids: Tensor,
        target: Tensor,
        target_ids: Tensor | None = None,
        count: Tensor | None = None,
    ) -> None:
        rows = source_ids[: None if count is None else int(count)].tolist()
        targets = range(len(rows)) if target_ids is None else target_ids.tolist()
        for source_row, target_row in zip(rows, targets, strict=False):
            target[target_row].copy_(source[source_row])
