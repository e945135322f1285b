"""The collectives that a forward pass needs, over some of a replica's workers."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.nn.functional import pad

# Renamed in torch 2.13. The form that takes a list makes NCCL gather into one more copy.
_all_gather_flat = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


class Stopwatch:
    """Adds up the time that is spent inside it."""

    def __init__(self) -> None:
        self.total_s = self._begun_s = 0.0

    def __enter__(self) -> None:
        self._begun_s = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.total_s += time.perf_counter() - self._begun_s


@dataclass(frozen=True)
class Group:
    """A group of one needs no process group, and its collectives do nothing."""

    members: tuple[int, ...] = (0,)  # ranks in the replica
    rank: int = 0  # our place among them
    process_group: distributed.ProcessGroup | None = None
    through_host: bool = False
    stopwatch: Stopwatch = field(default_factory=Stopwatch, compare=False)  # of the collectives

    @property
    def size(self) -> int:
        return len(self.members)

    def sum(self, tensor: Tensor) -> Tensor:
        self._in_place(tensor, lambda carried: distributed.all_reduce(carried, group=self.process_group))
        return tensor

    def broadcast(self, tensor: Tensor, sender: int = 0) -> None:
        source = self.members[sender]
        self._in_place(tensor, lambda carried: distributed.broadcast(carried, source, self.process_group))

    def join_columns(self, part: Tensor, widths: list[int]) -> Tensor | None:
        """Every member's columns side by side, on the first member."""
        if self.size == 1:
            return part
        device = part.device
        part = pad(self._carried(part), (0, max(widths) - part.shape[1]))
        parts = part.new_empty(self.size, *part.shape)
        with self.stopwatch:
            _all_gather_flat(parts.flatten(0, 1), part, self.process_group)
        if self.rank > 0:
            return None
        del part
        return torch.cat([parts[member, :, :width] for member, width in enumerate(widths)], dim=1).to(device)

    def _in_place(self, tensor: Tensor, collective: Callable[[Tensor], object]) -> None:
        if self.size > 1:
            carried = self._carried(tensor)
            with self.stopwatch:
                collective(carried)
            if carried is not tensor:
                tensor.copy_(carried)

    def _carried(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", copy=True) if self.through_host else tensor


@dataclass(frozen=True)
class Links:
    """A worker's groups. A stage hands its output on by a broadcast within a pair, rank i to rank i."""

    tensor: Group = Group()
    upstream: Group | None = None
    downstream: Group | None = None
