"""What the launchers of Gated DeltaNet and Mamba2 share: their buffers, tables and convolution."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy
from torch import Tensor

from backends.kernels.batch import Batch, upload
from backends.kernels.interface import RecurrentCache
from backends.kernels.recurrent import split_prefills
from backends.kernels.triton import recurrent_kernels as kernels
from backends.kernels.triton.hardware import next_power_of_two, padded

_CONV_CHANNELS = 128
_SAVED_CHANNELS = 256
_RUN_TOKENS = 8
_THREAD_BYTES = 16  # of each token's channels


class Shape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


class Tables(NamedTuple):
    """Each is int32 [rows, 4]. A row has 16 bytes, so all are aligned alike wherever they begin."""

    prefills: Tensor  # the first token, the source slot, and the start and stop in `segments`
    segments: Tensor  # the start and stop, and the slot that gets the state
    tiles: Tensor  # the start and stop, and the prefill's first token and source slot


class _ConvSizes(NamedTuple):
    """The constants that both convolution kernels begin with."""

    stride: int
    channels: int
    width: int
    unit_heads: int
    key_dim: int
    tile_channels: int

    @property
    def num_tiles(self) -> int:
        rest = self.channels - self.unit_heads * self.key_dim
        return self.unit_heads + math.ceil(rest / self.tile_channels)


@dataclass
class RecurrentLaunch(ABC):
    has_unit_keys: ClassVar[bool] = False  # whether the convolution scales queries and keys to unit length

    projected: Tensor
    cache: RecurrentCache
    batch: Batch
    conv_weight: Tensor
    conv_bias: Tensor | None
    pdl: bool

    def __post_init__(self) -> None:
        projected, (conv, state), inputs = self.projected, self.cache, self.batch.device
        assert projected.stride(1) == 1 and conv.is_contiguous() and state.is_contiguous()
        (_, value_heads, key_dim, value_dim), channels = state.shape, conv.shape[2]
        key_heads = (channels - value_heads * value_dim) // (2 * key_dim)
        self.shape = Shape(key_heads, value_heads, key_dim, value_dim)
        self.slots = inputs.seq_lens, inputs.state_sources, inputs.state_targets
        self.output = projected.new_empty(len(projected), value_heads * value_dim)
        self.qkv = projected.new_empty(len(projected), channels)

    @abstractmethod
    def decode(self) -> None: ...

    @abstractmethod
    def prefill(self) -> None: ...

    @abstractmethod
    def gated_norm(self) -> None: ...

    def run(self) -> Tensor:
        if self.batch.step.num_decodes:
            self.decode()
        if self.batch.step.max_prefill_len:
            self.prefill()
        self.gated_norm()
        return self.output

    def convolve_decodes(self) -> None:
        sizes = self._conv_sizes()
        kernels.decode_conv[(sizes.num_tiles, self.batch.step.num_decodes)](
            self.projected, self.conv_weight, self.conv_bias, self.cache.conv, self.qkv, *self.slots,
            *sizes, num_warps=1, launch_pdl=self.pdl,
        )  # fmt: skip

    def convolve_prefills(self, tile_tokens: int) -> Tables:
        tables, sizes = self.batch.derive(_TableBuilder(tile_tokens)), self._conv_sizes()
        threads = tile_tokens // _RUN_TOKENS * sizes.tile_channels * self.qkv.element_size() // _THREAD_BYTES
        kernels.prefill_conv[(len(tables.tiles), sizes.num_tiles)](
            self.projected, self.conv_weight, self.conv_bias, self.cache.conv, self.qkv, tables.tiles,
            *sizes, tile_tokens, _RUN_TOKENS, num_warps=max(1, threads // 32), launch_pdl=self.pdl,
        )  # fmt: skip
        kernels.save_conv_states[(len(tables.prefills), math.ceil(sizes.channels / _SAVED_CHANNELS))](
            self.projected, self.cache.conv, tables.prefills, tables.segments, sizes.stride, sizes.channels,
            sizes.width, next_power_of_two(sizes.width - 1), _SAVED_CHANNELS, launch_pdl=self.pdl,
        )  # fmt: skip
        return tables

    def _conv_sizes(self) -> _ConvSizes:
        (channels, width), key_dim = self.conv_weight.shape, self.shape.key_dim
        unit_heads = 2 * self.shape.key_heads if self.has_unit_keys else 0
        tile_channels = padded(key_dim) if unit_heads else _CONV_CHANNELS
        return _ConvSizes(self.projected.stride(0), channels, width, unit_heads, key_dim, tile_channels)


@dataclass(frozen=True)
class _TableBuilder:
    tile_tokens: int

    def __call__(self, batch: Batch) -> Tables:
        """A tile never crosses a snapshot, so the state to save always lies between two tiles."""
        prefills: list[tuple[int, ...]] = []
        segments: list[tuple[int, ...]] = []
        tiles: list[tuple[int, ...]] = []
        for prefill in split_prefills(batch):
            origin = prefill.segments[0].start, prefill.source
            prefills.append((*origin, len(segments), len(segments) + len(prefill.segments)))
            for segment in prefill.segments:
                segments.append((*segment, 0))
                starts = range(segment.start, segment.stop, self.tile_tokens)
                tiles += [(start, min(start + self.tile_tokens, segment.stop), *origin) for start in starts]
        rows = upload(numpy.array(prefills + segments + tiles, numpy.int32), batch.device.seq_lens.device)
        return Tables(*rows.split_with_sizes([len(prefills), len(segments), len(tiles)]))
