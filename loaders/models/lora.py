"""A LoRA adapter, as the planner counts it and a worker reads it."""

from collections.abc import Mapping
from functools import cached_property

import msgspec

from loaders.models.tensor_info import TensorInfo

MAX_LORAS = 32  # of one model
MAX_TOTAL_RANK = 2048  # of all its adapters, on any one matrix


class LoraPair(msgspec.Struct, frozen=True, array_like=True):
    """Adds `scale * up @ down` to one of the model's matrices."""

    layer: int
    target: str  # as `model_tensors` names it
    lora_a: TensorInfo  # [rank, columns]
    lora_b: TensorInfo  # [rows, rank]
    scale: float  # the adapter's own; the operator's scaling comes on top


class LoraAdapter(msgspec.Struct, frozen=True, dict=True, cache_hash=True):
    name: str
    scaling: float
    active: bool  # it applies to requests that name no adapter
    modified_ns: int  # of its file, so that a retrained adapter is a different one
    pairs: tuple[LoraPair, ...]

    @cached_property
    def ranks(self) -> Mapping[str, list[int]]:
        """Layer by layer, under the target's name in layer 0. Planning asks for it many times."""
        layers = 1 + max((pair.layer for pair in self.pairs), default=0)
        ranks: dict[str, list[int]] = {}
        for pair in self.pairs:
            name = pair.target.replace(f".{pair.layer}.", ".0.", 1)
            ranks.setdefault(name, [0] * layers)[pair.layer] += pair.lora_a.shape[0]
        return ranks
