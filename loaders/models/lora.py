"""Describes a LoRA adapter, so that the planner can count its bytes and a worker can read them."""

from collections.abc import Mapping
from functools import cached_property

import msgspec

from loaders.models.tensor_info import TensorInfo

MAX_LORAS = 32  # per model
MAX_TOTAL_RANK = 2048  # the sum over a model's adapters, on any one matrix


class LoraPair(msgspec.Struct, frozen=True, array_like=True):
    """Adds `scale * lora_b @ lora_a` to one of the model's matrices."""

    layer: int
    target: str  # a name from `model_tensors`
    lora_a: TensorInfo  # [rank, columns]
    lora_b: TensorInfo  # [rows, rank]
    scale: float  # from adapter_config.json; `LoraAdapter.scaling` multiplies it


class LoraAdapter(msgspec.Struct, frozen=True, dict=True, cache_hash=True):
    name: str
    scaling: float
    active: bool  # applies to requests that name no adapter
    pairs: tuple[LoraPair, ...]  # with their file's version, so a retrained adapter is a different one

    @cached_property
    def ranks(self) -> Mapping[str, list[int]]:
        """Maps each target, by its `Part.module`, to its rank in every layer up to the adapter's last."""
        layers = 1 + max((pair.layer for pair in self.pairs), default=0)
        ranks: dict[str, list[int]] = {}
        for pair in self.pairs:
            module = pair.target.partition(f".{pair.layer}.")[2].removesuffix(".weight")
            ranks.setdefault(module, [0] * layers)[pair.layer] += pair.lora_a.shape[0]
        return ranks
