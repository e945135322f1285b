"""Weights that stay in host memory: routed experts behind a cache on the device, and look-up tables."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

from backends.kernels.host_memory import host_buffer
from backends.kernels.interface import ExpertWeights
from backends.kernels.offload import CachedLayer, CacheState, OffloadOps
from backends.quantization.ggml import GgmlMatrix
from loaders.planner.matrix_memory import round_up

_TENSOR_ALIGNMENT = 16  # bytes, for the kernels' widest loads
_EXPERT_ALIGNMENT = 128  # bytes, for whole requests on the link
_PREFETCH_PAIRS_PER_EXPERT = 16  # With so many, a step needs nearly every expert.

T = TypeVar("T")


def _map_stacks(value: T, convert: Callable[[Tensor], Tensor]) -> T:
    """Converts each tensor of a matrix of any format, or of `ExpertWeights`, in a fixed order."""
    result: Any = value
    if isinstance(value, Tensor):
        result = convert(value)
    elif isinstance(value, GgmlMatrix):  # All experts and rows share its grid, which stays on the device.
        result = dataclasses.replace(value, planes=_map_stacks(value.planes, convert))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (field.name for field in dataclasses.fields(value))
        changes = {name: _map_stacks(getattr(value, name), convert) for name in fields}
        result = dataclasses.replace(value, **changes)
    elif isinstance(value, ExpertWeights):
        result = ExpertWeights._make(_map_stacks(tuple(value), convert))
    elif type(value) is tuple:
        result = tuple(_map_stacks(item, convert) for item in result)
    return result  # type: ignore[no-any-return]


def _stacks(value: object) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _map_stacks(value, collect)
    return found


def _offsets(weights: ExpertWeights) -> list[int]:
    """Returns where each tensor of an expert begins in that expert's row of bytes, and where they end."""
    sizes = (round_up(stack[0].nbytes, _TENSOR_ALIGNMENT) for stack in _stacks(weights))
    return list(accumulate(sizes, initial=0))


def _views(like: ExpertWeights, rows: Tensor) -> ExpertWeights:
    """Returns stacks like the given ones, with an expert in each row of the bytes `rows`."""
    starts = iter(_offsets(like))

    def view(stack: Tensor) -> Tensor:
        start, shape = next(starts), (len(rows), *stack.shape[1:])
        if not stack.numel():
            return rows.new_empty(shape, dtype=stack.dtype)
        return rows[:, start : start + stack[0].nbytes].view(stack.dtype).view(shape)

    return _map_stacks(like, view)


@dataclass(frozen=True)
class HostExperts:
    """One layer's experts. Each is a row of bytes with all of its tensors, so a miss is a single copy."""

    rows: Tensor
    weights: ExpertWeights  # views of `rows`

    @classmethod
    def copy_of(cls, weights: ExpertWeights, device: torch.device) -> "HostExperts":
        row_bytes = round_up(_offsets(weights)[-1], _EXPERT_ALIGNMENT)
        rows = host_buffer(weights.num_held * row_bytes, device).view(weights.num_held, row_bytes)
        views = _views(weights, rows)
        for target, source in zip(_stacks(views), _stacks(weights), strict=True):
            for index, expert in enumerate(source):  # A strided copy would be staged in a temporary.
                target[index].copy_(expert, non_blocking=True)  # Only later work on this stream reads it.
        return cls(rows, views)


class ExpertCache:
    """Slots on the device for the most used experts of all offloaded layers.

    A step's misses replace the experts with the lowest scores. A newcomer's score is low, so it is the next
    to go unless it is used again, and one long prompt cannot flush the experts that decoding relies on.
    """

    def __init__(
        self, layers: Sequence[HostExperts], num_slots: int, device: torch.device, ops: OffloadOps
    ) -> None:
        self._hosted, self._ops = layers, ops
        counts, sizes = zip(*(layer.rows.shape for layer in layers), strict=True)
        assert num_slots >= max(counts), "a step may need every expert of a layer"
        starts = list(accumulate(counts, initial=0))
        self._layers = [
            CachedLayer(start, layer.weights.first_expert, *layer.rows.shape)
            for start, layer in zip(starts, layers, strict=False)
        ]
        self._slots = torch.empty(num_slots, max(sizes), dtype=torch.uint8, device=device)
        integers = partial(torch.full, fill_value=-1, dtype=torch.int32, device=device)
        self._state = CacheState(
            scores=torch.zeros(starts[-1], device=device),
            slots=integers((starts[-1],)),
            owners=integers((num_slots,)),
            misses=integers((2, max(counts))),
            num_misses=integers((1,)),
            totals=host_buffer(3 * torch.int64.itemsize, device).view(torch.int64),
        )
        self._holds_two_layers = num_slots >= 2 * max(counts)
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._is_serving = False
        self._prefetched: int | None = None  # the layer that the last fetch went on to

    @property
    def totals(self) -> list[int]:
        """The hits, misses and fetched bytes so far. Reading them does not wait for the device."""
        return self._state.totals.tolist()

    def finish_warm_up(self) -> None:
        """Forgets the first warm-up's counts. A later one's stay, because the totals must never fall."""
        if not self._is_serving:
            if self._stream is not None:
                torch.cuda.synchronize()
            self._state.totals.zero_()
            self._state.scores.zero_()
            self._is_serving = True

    def weights(self, index: int) -> ExpertWeights:
        """Returns a layer's stacks as views of the slots."""
        cache = _LayerCache(self, index, self._layers[index].num_held)
        return _views(self._hosted[index].weights, self._slots)._replace(cache=cache)

    def fetch(self, index: int, topk_ids: Tensor) -> Tensor:
        """After a large chunk's own experts, it starts to fetch the next layer's on another stream."""
        layer, state = self._layers[index], self._state
        self._ops.assign_slots(state, layer, topk_ids, layer.first_key, is_counted=self._prefetched != index)
        self._copy_misses(index)
        self._prefetched = index + 1 if self._prefetches(index + 1, topk_ids.numel()) else None
        if self._prefetched is not None:
            self._ops.assign_slots(state, self._layers[index + 1], None, layer.first_key, is_counted=True)
            if self._stream is None:
                self._copy_misses(index + 1)
            else:
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    self._copy_misses(index + 1)
        return state.slots[layer.first_key : layer.first_key + layer.num_held]

    def wait_for_prefetch(self) -> None:
        if self._stream is not None and self._prefetched is not None:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _prefetches(self, index: int, num_pairs: int) -> bool:
        """The last layer is left out, since only the tokens that need logits may reach its experts."""
        if not self._holds_two_layers or index >= len(self._layers) - 1:
            return False
        is_large = num_pairs >= _PREFETCH_PAIRS_PER_EXPERT * self._hosted[index].weights.num_experts
        return is_large and not (self._stream is not None and torch.cuda.is_current_stream_capturing())

    def _copy_misses(self, index: int) -> None:
        rows, (experts, slots) = self._hosted[index].rows, self._state.misses
        source, target = rows.view(torch.int32), self._slots[:, : rows.shape[1]].view(torch.int32)
        self._ops.copy_rows(source, experts, target, slots, self._state.num_misses)


@dataclass(frozen=True)
class _LayerCache:
    """Implements `ExpertSlots` for one layer."""

    cache: ExpertCache
    index: int
    num_held: int

    def fetch(self, topk_ids: Tensor) -> Tensor:
        return self.cache.fetch(self.index, topk_ids)

    def release(self) -> None:
        self.cache.wait_for_prefetch()


@dataclass(frozen=True)
class HostTable:
    """A look-up table of which each step reads only its tokens' rows."""

    table: Tensor | GgmlMatrix
    ops: OffloadOps

    @classmethod
    def copy_of(
        cls, chunks: Iterable[Tensor | GgmlMatrix], num_rows: int, device: torch.device, ops: OffloadOps
    ) -> "HostTable":
        """Takes a chunk of rows at a time, because the device may have no room for all of them."""

        def allocate(like: Tensor) -> Tensor:
            return host_buffer(num_rows * like[0].nbytes, device).view(like.dtype).view(num_rows, -1)

        table, start = None, 0
        for chunk in chunks:
            table = _map_stacks(chunk, allocate) if table is None else table
            for target, source in zip(_stacks(table), _stacks(chunk), strict=True):
                target[start : start + len(source)].copy_(source)
            start += chunk.shape[0]
        assert table is not None
        return cls(table, ops)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.table.shape)

    def rows(self, row_ids: Tensor) -> Tensor | GgmlMatrix:
        """Returns a table of these rows, on the device."""

        def gather(source: Tensor) -> Tensor:
            target = row_ids.new_empty((len(row_ids), source[0].nbytes), dtype=torch.uint8)
            self.ops.copy_rows(source.view(torch.uint8), row_ids, target)  # Before Ada, Triton has no FP8.
            return target.view(source.dtype)

        return _map_stacks(self.table, gather)
