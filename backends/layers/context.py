"""What the layers of one forward pass share."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from backends.distributed.groups import GroupCoordinator
from backends.kernels.batch import Batch
from backends.kernels.interface import Kernels, LinearOps, Norm, RopeTable
from backends.layers.rope import RotaryEmbedding
from backends.layers.vision import ImageInputs


@dataclass(frozen=True, slots=True)
class ForwardContext:
    kernels: Kernels
    ops: LinearOps
    tp_group: GroupCoordinator
    batch: Batch
    window_batch: Batch  # what the sliding-window layers see, which differs if they have their own pool
    ropes: Mapping[RotaryEmbedding, RopeTable]
    images: ImageInputs | None = None

    def all_reduce(self, partial_sum: Tensor, norm: Norm | None = None) -> Tensor:
        """Sums the shards' outputs, and then normalizes the sum if `norm` is given."""
        total = self.tp_group.all_reduce(partial_sum)
        return self.kernels.add_and_norm(total, None, norm) if norm else total
