"""The collectives that a forward pass needs, over some of a replica's workers."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.nn.functional import pad

from backends.errors import WorkerError
from backends.protocol.messages import LoadShard
from backends.protocol.transport import stage_pairs, tensor_groups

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
class GroupCoordinator:
    """A group of one needs no process group, and its collectives do nothing."""

    members: tuple[int, ...] = (0,)  # ranks in the replica
    rank: int = 0  # our place among them
    process_group: distributed.ProcessGroup | None = None
    through_host: bool = False
    stopwatch: Stopwatch = field(default_factory=Stopwatch, compare=False)  # of the collectives

    @property
    def size(self) -> int:
        return len(self.members)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self._in_place(tensor, lambda carried: distributed.all_reduce(carried, group=self.process_group))
        return tensor

    def broadcast(self, tensor: Tensor, sender: int = 0) -> None:
        source = self.members[sender]
        self._in_place(tensor, lambda carried: distributed.broadcast(carried, source, self.process_group))

    def all_gather(self, part: Tensor, widths: list[int]) -> Tensor | None:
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
class ProcessGroups:
    """A worker's groups. A stage hands its output on by a broadcast within a pair, rank i to rank i."""

    tp: GroupCoordinator = GroupCoordinator()
    prev_stage: GroupCoordinator | None = None
    next_stage: GroupCoordinator | None = None


# The API process keeps the deadlines, since only it can tell which worker the others wait for.
_NO_DEADLINE = timedelta(days=30)
# NCCL changes protocol with the size of a message. Each size comes twice, to catch stale bytes.
_CHECK_ELEMENTS = (64, 2**15, 2**21) * 2


def init_process_groups(assignment: LoadShard, device: torch.device, dtype: torch.dtype) -> ProcessGroups:
    plan, rank, route = assignment.replica, assignment.rank, assignment.transport
    if route is None:
        return ProcessGroups()
    store = distributed.FileStore(assignment.store_path, len(plan.shards))  # type: ignore[attr-defined]
    store.set_timeout(_NO_DEADLINE)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=len(plan.shards), timeout=_NO_DEADLINE
    )

    def join(members: tuple[int, ...]) -> GroupCoordinator | None:
        """Every rank has to see every group made, in the same order."""
        process_group = distributed.new_group(list(members), _NO_DEADLINE, route.backend)
        if rank not in members:
            return None
        group = GroupCoordinator(members, members.index(rank), process_group, route.through_host)
        verify_collectives(group, assignment.check_seed, device, dtype)
        return group

    stages = [join(members) for members in tensor_groups(plan) if len(members) > 1]
    pairs = [pair for members in stage_pairs(plan) if (pair := join(members))]
    return ProcessGroups(
        tp=next(filter(None, stages), GroupCoordinator()),
        prev_stage=next((pair for pair in pairs if pair.rank == 1), None),
        next_stage=next((pair for pair in pairs if pair.rank == 0), None),
    )


def verify_collectives(group: GroupCoordinator, seed: int, device: torch.device, dtype: torch.dtype) -> None:
    """Runs each collective on data that every member can work out, and compares on the host."""
    generator = torch.Generator().manual_seed(seed)
    for elements in _CHECK_ELEMENTS:
        # Sums of up to 256 are exact in every dtype, in any order.
        shape, bound = (group.size, 1, elements), max(2, 256 // group.size + 1)
        data = torch.randint(bound, shape, generator=generator, dtype=torch.int16).to(dtype)

        def own(data: Tensor = data) -> Tensor:
            return data[group.rank].to(device, copy=True)

        _require_equal("an all-reduce", group.all_reduce(own()), data.sum(dim=0))
        for sender in (0, group.size - 1):
            group.broadcast(received := own(), sender)
            _require_equal("a broadcast", received, data[sender])
        if (joined := group.all_gather(own(), [elements] * group.size)) is not None:
            _require_equal("an all-gather", joined, data.view(1, -1))


def _require_equal(collective: str, received: Tensor, expected: Tensor) -> None:
    if wrong := int((received.cpu() != expected).sum()):
        raise WorkerError(f"{collective} delivered {wrong} wrong values of {expected.numel()}")
