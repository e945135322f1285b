"""Carries out transfers between a rank's caches and host memory, on a CUDA stream of their own."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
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


class HostCopier:
    """A block's layers lie far apart on the device, so they are gathered in a staging buffer.

    On a CPU, a transfer is done when `start` returns.
    """

    def __init__(
        self,
        tensors: PoolTensors,
        sizes: HostCache,
        device: torch.device,
        allocate_host: Callable[[int, torch.device], Tensor],
    ) -> None:
        self._device = device
        self._staging = torch.empty(HOST_COPY_STAGING_BYTES // _WORD.itemsize, dtype=_WORD, device=device)
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None  # type: ignore[no-untyped-call]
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
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for kind, blocks in transfer.saves.items():
                for mirror, indices, staged, runs in self._pieces(kind, blocks):
                    torch.index_select(mirror.device, 0, indices, out=staged)
                    for on_device, on_host in runs:
                        on_host.copy_(on_device, non_blocking=True)
            for kind, blocks in transfer.loads.items():
                for mirror, indices, staged, runs in self._pieces(kind, blocks):
                    for on_device, on_host in runs:
                        on_device.copy_(on_host, non_blocking=True)
                    mirror.device.index_copy_(0, indices, staged)
        self._ends.append(self._stream.record_event() if self._stream else None)

    def finish(self) -> None:
        """Makes all later steps wait for the oldest transfer. The host does not wait."""
        if end := self._ends.popleft():
            torch.cuda.current_stream().wait_event(end)

    def wait_for_one(self) -> None:
        if self._ends and self._ends[0]:
            self._ends[0].synchronize()

    def abandon(self) -> None:
        """Waits for all transfers, so that the caches may be emptied or freed."""
        if self._stream:
            self._stream.synchronize()
        self._ends.clear()

    def _split(self, tensor: Tensor) -> list[Tensor]:
        """Divides the layers of [layers, blocks, ...] so that at least one block fits the staging buffer."""
        words = tensor.flatten(2).view(_WORD).transpose(0, 1)
        size = len(self._staging) // words.shape[2]
        return [words[:, start : start + size] for start in range(0, words.shape[1], size)]

    def _pieces(
        self, kind: PoolKind, blocks: Mapping[int, int]
    ) -> Iterator[tuple[_Mirror, Tensor, Tensor, list[tuple[Tensor, Tensor]]]]:
        """Yields as many device blocks as the staging buffer holds, their place in it, and its runs.

        A run pairs staged blocks with host blocks that are adjacent, and crosses the link in one copy.
        """
        host_blocks = sorted(blocks)
        indices = upload(numpy.array([blocks[each] for each in host_blocks], numpy.int64), self._device)
        for mirror in self._mirrors[kind]:
            size = len(self._staging) // mirror.host[0].numel()
            for start in range(0, len(host_blocks), size):
                piece = host_blocks[start : start + size]
                staged = self._staging[: len(piece) * mirror.host[0].numel()].view(-1, *mirror.host.shape[1:])
                runs = [
                    (staged[at : at + n], mirror.host[first : first + n]) for at, first, n in _runs(piece)
                ]
                yield mirror, indices[start : start + size], staged, runs


def _runs(numbers: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yields the index, first number and length of each run of consecutive numbers."""
    for _, group in groupby(enumerate(numbers), key=lambda item: item[1] - item[0]):
        run = list(group)
        yield *run[0], len(run)
