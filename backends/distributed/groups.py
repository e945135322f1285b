"""A replica's process groups and their collectives. No group is used before it has carried known data."""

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
from backends.protocol.transport import stage_pairs

# The API process enforces the deadlines, because only it can tell which worker the others are waiting for.
_NO_DEADLINE = timedelta(days=30)
# NCCL changes protocol with the message size. Each size is checked twice, to catch stale data.
_CHECK_ELEMENTS = (64, 2**15, 2**21) * 2
# torch 2.13 renamed this function. The variant that takes a list would cost one more copy with NCCL.
_all_gather_flat = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


class Stopwatch:
    """Accumulates the time that is spent in its `with` blocks."""

    def __init__(self) -> None:
        self.total_s = self._started_s = 0.0

    def __enter__(self) -> None:
        self._started_s = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.total_s += time.perf_counter() - self._started_s


@dataclass(frozen=True)
class GroupCoordinator:
    """A group of one needs no process group, and its collectives do nothing."""

    ranks: tuple[int, ...] = (0,)  # the members' ranks in the replica
    rank: int = 0  # this worker's index in `ranks`
    process_group: distributed.ProcessGroup | None = None
    through_host: bool = False
    stopwatch: Stopwatch = field(default_factory=Stopwatch, compare=False)  # times the collectives

    @property
    def size(self) -> int:
        return len(self.ranks)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self._in_place(tensor, lambda staged: distributed.all_reduce(staged, group=self.process_group))
        return tensor

    def broadcast(self, tensor: Tensor, sender: int = 0) -> None:
        source = self.ranks[sender]
        self._in_place(tensor, lambda staged: distributed.broadcast(staged, source, self.process_group))

    def all_gather(self, part: Tensor, widths: list[int]) -> Tensor | None:
        """Concatenates all ranks' columns. Rank 0 gets the result, and the others get None."""
        if self.size == 1:
            return part
        device = part.device
        part = pad(self._staged(part), (0, max(widths) - part.shape[1]))
        parts = part.new_empty(self.size, *part.shape)
        with self.stopwatch:
            _all_gather_flat(parts.flatten(0, 1), part, self.process_group)
        if self.rank > 0:
            return None
        del part
        return torch.cat([parts[rank, :, :width] for rank, width in enumerate(widths)], dim=1).to(device)

    def _in_place(self, tensor: Tensor, collective: Callable[[Tensor], object]) -> None:
        if self.size > 1:
            staged = self._staged(tensor)
            with self.stopwatch:
                collective(staged)
            if staged is not tensor:
                tensor.copy_(staged)

    def _staged(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", copy=True) if self.through_host else tensor


@dataclass(frozen=True)
class ProcessGroups:
    """A worker's groups. A pipeline stage sends its output by a broadcast within a pair, rank i to rank i."""

    tp: GroupCoordinator = GroupCoordinator()
    prev_stage: GroupCoordinator | None = None
    next_stage: GroupCoordinator | None = None


def init_process_groups(command: LoadShard, device: torch.device, dtype: torch.dtype) -> ProcessGroups:
    plan, rank, transport = command.replica, command.rank, command.transport
    if transport is None:
        return ProcessGroups()
    store = distributed.FileStore(command.store_path, len(plan.shards))  # type: ignore[attr-defined]
    store.set_timeout(_NO_DEADLINE)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=len(plan.shards), timeout=_NO_DEADLINE
    )

    def create_group(ranks: tuple[int, ...]) -> GroupCoordinator | None:
        """Every rank must call this for every group, in the same order, even if it is not a member."""
        process_group = distributed.new_group(list(ranks), _NO_DEADLINE, transport.backend)
        if rank not in ranks:
            return None
        group = GroupCoordinator(ranks, ranks.index(rank), process_group, transport.through_host)
        verify_collectives(group, command.check_seed, device, dtype)
        return group

    stages = [create_group(ranks) for ranks in plan.tp_groups if len(ranks) > 1]
    pairs = [pair for ranks in stage_pairs(plan) if (pair := create_group(ranks))]
    return ProcessGroups(
        tp=next(filter(None, stages), GroupCoordinator()),
        prev_stage=next((pair for pair in pairs if pair.rank == 1), None),
        next_stage=next((pair for pair in pairs if pair.rank == 0), None),
    )


def verify_collectives(group: GroupCoordinator, seed: int, device: torch.device, dtype: torch.dtype) -> None:
    """Runs each collective on data that every rank can compute, and compares the results on the host."""
    generator = torch.Generator().manual_seed(seed)
    for elements in _CHECK_ELEMENTS:
        # Sums of up to 256 are exact in every dtype, in any order.
        shape, bound = (group.size, 1, elements), max(2, 256 // group.size + 1)
        data = torch.randint(bound, shape, generator=generator, dtype=torch.int16).to(dtype)

        def local_data(data: Tensor = data) -> Tensor:
            return data[group.rank].to(device, copy=True)

        _require_equal("an all-reduce", group.all_reduce(local_data()), data.sum(dim=0))
        for sender in (0, group.size - 1):
            group.broadcast(received := local_data(), sender)
            _require_equal("a broadcast", received, data[sender])
        if (gathered := group.all_gather(local_data(), [elements] * group.size)) is not None:
            _require_equal("an all-gather", gathered, data.view(1, -1))


def _require_equal(collective: str, received: Tensor, expected: Tensor) -> None:
    if wrong := int((received.cpu() != expected).sum()):
        raise WorkerError(f"{collective} delivered {wrong} wrong values of {expected.numel()}")
