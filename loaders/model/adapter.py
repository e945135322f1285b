"""A LoRA adapter, as the planner counts it and a worker reads it."""

import msgspec

from loaders.model.place import Place


class LoraPair(msgspec.Struct, frozen=True, array_like=True):
    """Adds `scale * up @ down` to one of the model's matrices."""

    layer: int
    target: str  # as `model_tensors` names it
    down: Place  # [rank, columns]
    up: Place  # [rows, rank]
    scale: float  # the adapter's own; the operator's scaling comes on top


class Adapter(msgspec.Struct, frozen=True):
    name: str
    scaling: float
    active: bool  # it applies to requests that name no adapter
    modified_ns: int  # of its file, so that a retrained adapter is a different one
    pairs: tuple[LoraPair, ...]
