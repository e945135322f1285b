"""Carries out transfers between a rank's caches and host memory, on CUDA streams of their own."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from backends.kernels.batch import upload
from backends.layers.cache import PoolTensors
from backends.protocol.transfers import PoolKind, Transfer
from loaders.planner.plan import HOST_COPY_STAGING_BYTES, HostCache

_WORD = torch.int32  # Every part of a block is a whole number of these, and larger elements copy faster.


class _Mirror(NamedTuple):
    """Both are [blocks, layers, words]. Only in `host` is a block contiguous."""

    device: Tensor
    host: Tensor


class _Piece(NamedTuple):
    """As many blocks as a staging buffer holds."""

    device_blocks: list[int]
    indices: Tensor  # the same, on the device
    staged: Tensor
    runs: list[tuple[Tensor, Tensor]]  # staged blocks, and adjacent host blocks that take one copy


class _Direction:
    """The stream and the staging buffer of saves, or of loads."""

    def __init__(self, device: torch.device) -> None:
        self.staging = torch.empty(HOST_COPY_STAGING_BYTES // 2 // _WORD.itemsize, dtype=_WORD, device=device)
        self.stream = torch.cuda.Stream() if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def as_current(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()

    def wait_for(self, other: "_Direction") -> None:
        if self.stream and other.stream:
            self.stream.wait_stream(other.stream)

    def pieces(self, mirror: _Mirror, blocks: Mapping[int, int]) -> Iterator[_Piece]:
        """Keeps the order of `blocks`. Saves and loads both list them in eviction order, so they overlap."""
        if not blocks:
            return
        size, host_blocks = len(self.staging) // mirror.host[0].numel(), list(blocks)
        pieces = [sorted(host_blocks[start : start + size]) for start in range(0, len(host_blocks), size)]
        device_blocks = [[blocks[each] for each in piece] for piece in pieces]
        with self.as_current():
            indices = upload(numpy.concatenate(device_blocks), self.staging.device)
        for piece, own_blocks, own_indices in zip(
            pieces, device_blocks, torch.split(indices, size), strict=True
        ):
            staged = self.staging[: len(piece) * mirror.host[0].numel()].view(-1, *mirror.host.shape[1:])
            runs = [(staged[at : at + n], mirror.host[first : first + n]) for at, first, n in _runs(piece)]
            yield _Piece(own_blocks, own_indices, staged, runs)


class HostCopier:
    """A block's layers lie far apart on the device, so they are gathered in a staging buffer.

    The link carries both directions at once, so a load waits only for the saves of the blocks that it
    overwrites. On a CPU, a transfer is done when `start` returns.
    """

    def __init__(
        self,
        tensors: PoolTensors,
        sizes: HostCache,
        device: torch.device,
        allocate_host: Callable[[int, torch.device], Tensor],
    ) -> None:
        self._saves, self._loads = _Direction(device), _Direction(device)
        self._ends: deque[torch.cuda.Event | None] = deque()  # of the unfinished transfers

        host_blocks = dict(zip(PoolKind, (sizes.blocks, sizes.window_blocks, sizes.state_slots), strict=True))
        parts = [(kind, part) for kind, tensor in tensors for part in self._split(tensor)]
        words = [host_blocks[kind] * part[0].numel() for kind, part in parts]
        buffer = allocate_host(sum(words) * _WORD.itemsize, device)
        self._mirrors: dict[PoolKind, list[_Mirror]] = {kind: [] for kind in PoolKind}
        for (kind, part), host in zip(
            parts, torch.split(buffer, [n * _WORD.itemsize for n in words]), strict=True
        ):
            if len(host):
                self._mirrors[kind].append(_Mirror(part, host.view(_WORD).view(-1, *part.shape[1:])))

    @property
    def has_finished_one(self) -> bool:
        return bool(self._ends) and (self._ends[0] is None or self._ends[0].query())  # type: ignore[no-untyped-call]

    def start(self, transfer: Transfer) -> None:
        saves, loads = self._saves, self._loads
        if saves.stream:
            saves.stream.wait_stream(torch.cuda.current_stream())
        saves.wait_for(loads)
        for kind, mirrors in self._mirrors.items():
            for mirror in mirrors:
                self._exchange(mirror, transfer.saves.get(kind, {}), transfer.loads.get(kind, {}))
        loads.wait_for(saves)
        self._ends.append(loads.stream.record_event() if loads.stream else None)

    def finish(self) -> None:
        """Makes all later steps wait for the oldest transfer. The host does not wait."""
        if end := self._ends.popleft():
            torch.cuda.current_stream().wait_event(end)

    def wait_for_one(self) -> None:
        if self._ends and self._ends[0]:
            self._ends[0].synchronize()

    def abandon(self) -> None:
        """Waits for all transfers, so that the caches may be emptied or freed."""
        if self._loads.stream:
            self._loads.stream.synchronize()
        self._ends.clear()

    def _split(self, tensor: Tensor) -> list[Tensor]:
        """Divides the layers of [layers, blocks, ...] so that at least one block fits the staging buffer."""
        words = tensor.flatten(2).view(_WORD).transpose(0, 1)
        size = len(self._saves.staging) // words.shape[2]
        return [words[:, start : start + size] for start in range(0, words.shape[1], size)]

    def _exchange(self, mirror: _Mirror, saves: Mapping[int, int], loads: Mapping[int, int]) -> None:
        """At least one save goes before each load, which keeps both directions busy."""
        unsaved, save_pieces = set(saves.values()), self._saves.pieces(mirror, saves)
        for load in self._loads.pieces(mirror, loads):
            for save in save_pieces:
                self._save(mirror, save)
                unsaved.difference_update(save.device_blocks)
                if unsaved.isdisjoint(load.device_blocks):
                    break
            self._loads.wait_for(self._saves)
            self._load(mirror, load)
        for save in save_pieces:
            self._save(mirror, save)

    def _save(self, mirror: _Mirror, piece: _Piece) -> None:
        with self._saves.as_current():
            torch.index_select(mirror.device, 0, piece.indices, out=piece.staged)
            for on_device, on_host in piece.runs:
                on_host.copy_(on_device, non_blocking=True)

    def _load(self, mirror: _Mirror, piece: _Piece) -> None:
        with self._loads.as_current():
            for on_device, on_host in piece.runs:
                on_device.copy_(on_host, non_blocking=True)
            mirror.device.index_copy_(0, piece.indices, piece.staged)


def _runs(numbers: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yields the index, first number and length of each run of consecutive numbers."""
    for _, group in groupby(enumerate(numbers), key=lambda item: item[1] - item[0]):
        run = list(group)
        yield *run[0], len(run)
