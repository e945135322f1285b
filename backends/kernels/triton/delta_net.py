"""Chooses grids and tile sizes for Gated DeltaNet, and launches its kernels.

The kernels are specialized by the layer's shape alone, so one decode and one prefill compile them all.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from backends.kernels.batch import Batch, upload
from backends.kernels.delta_net import split_prefills
from backends.kernels.interface import DeltaNetParams, RecurrentCache
from backends.kernels.triton import delta_net_kernels as kernels
from backends.kernels.triton.hardware import next_power_of_two

_TILE_TOKENS = 32  # Longer tiles need more arithmetic and more scratch memory for each token.
_TILE_CHANNELS = 256
_TILE_HEADS = 16
_MIN_DOT_SIZE = 16
_KEY_BYTES_PER_WARP = 128  # More of a key would not fit in the registers of a prefill kernel.
# Half of a decode's registers hold the state, and two programs of a 128 x 128 head fit on an SM.
_DECODE_REGISTERS = 128
_STATE_ELEMENTS_PER_WARP = 32 * _DECODE_REGISTERS // 2


class _Shape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


class _Tables(NamedTuple):
    """Each is int32 [rows, 4]. A row has 16 bytes, so all are aligned alike wherever they begin."""

    prefills: Tensor  # the first token, the source slot, and the start and stop in `segments`
    segments: Tensor  # the start and stop, and the slot that gets the state
    tiles: Tensor  # the start and stop, and the prefill's first token and source slot


def gated_delta_net(
    projected: Tensor, params: DeltaNetParams, cache: RecurrentCache, batch: Batch, *, hopper: bool
) -> Tensor:
    (_, value_heads, key_dim, value_dim), channels = cache.state.shape, cache.conv.shape[2]
    assert projected.stride(1) == 1 and cache.conv.is_contiguous() and cache.state.is_contiguous()
    shape = _Shape((channels - value_heads * value_dim) // (2 * key_dim), value_heads, key_dim, value_dim)
    output = projected.new_empty(len(projected), value_heads * value_dim)
    launch = _Launch(
        projected, params, cache, shape, projected.new_empty(len(projected), channels), output, hopper
    )
    if batch.step.num_decodes:
        launch.decode(batch)
    if batch.step.max_prefill_len:
        launch.prefill(batch)
    return output


@dataclass(frozen=True)
class _Launch:
    projected: Tensor
    params: DeltaNetParams
    cache: RecurrentCache
    shape: _Shape
    qkv: Tensor
    output: Tensor
    pdl: bool

    def decode(self, batch: Batch) -> None:
        projected, params, shape, num_rows = self.projected, self.params, self.shape, batch.step.num_decodes
        slots = batch.device.seq_lens, batch.device.state_sources, batch.device.state_targets
        padded_key, padded_value = _padded(shape.key_dim), _padded(shape.value_dim)
        kernels.decode_conv[(2 * shape.key_heads + shape.value_heads, num_rows)](
            projected, params.conv_weight, self.cache.conv, self.qkv, *slots,
            projected.stride(0), *shape, params.conv_weight.shape[1], max(padded_key, padded_value),
            num_warps=1, launch_pdl=self.pdl,
        )  # fmt: skip
        warps = min(16, max(1, padded_key * padded_value // _STATE_ELEMENTS_PER_WARP))
        kernels.decode_delta_rule[(shape.value_heads, num_rows)](
            projected, self.qkv, params.a_log, params.dt_bias, params.norm.weight, self.cache.state,
            self.output, *slots, params.norm.epsilon, projected.stride(0), *shape, padded_key, padded_value,
            num_warps=warps, num_stages=1, maxnreg=_DECODE_REGISTERS, launch_pdl=self.pdl,
        )  # fmt: skip

    def prefill(self, batch: Batch) -> None:
        projected, params, shape, qkv = self.projected, self.params, self.shape, self.qkv
        (num_tokens, channels), stride, width = qkv.shape, projected.stride(0), params.conv_weight.shape[1]
        padded_key, padded_value = _padded(shape.key_dim), _padded(shape.value_dim)
        prefills, segments, tiles = batch.derive(_build_tables)
        kernels.prefill_conv[(len(tiles), 2 * shape.key_heads + shape.value_heads)](
            projected, params.conv_weight, self.cache.conv, qkv, tiles,
            stride, *shape, width, max(padded_key, padded_value), _TILE_TOKENS,
            num_warps=8, launch_pdl=self.pdl,
        )  # fmt: skip
        kernels.save_conv_states[(len(prefills), math.ceil(channels / _TILE_CHANNELS))](
            projected, self.cache.conv, prefills, segments,
            stride, channels, width, next_power_of_two(width - 1), _TILE_CHANNELS, launch_pdl=self.pdl,
        )  # fmt: skip

        itemsize = qkv.element_size()
        matrices = qkv.new_empty(num_tokens, shape.value_heads, 2, _TILE_TOKENS)
        decays = qkv.new_empty((num_tokens, shape.value_heads, 2), dtype=torch.float32)
        kernels.prepare_tiles[(len(tiles), shape.value_heads)](
            projected, qkv, params.a_log, params.dt_bias, matrices, decays, tiles,
            stride, *shape, min(padded_key, _KEY_BYTES_PER_WARP // itemsize), _TILE_TOKENS,
            num_warps=2, num_stages=2, launch_pdl=self.pdl,
        )  # fmt: skip
        # The scan is sequential, so only narrow tiles of the state give every SM some of it. Wide keys leave
        # registers for even fewer values. The stages fit the 100 KB of consumer GPUs.
        warps = max(2, padded_key * itemsize // _KEY_BYTES_PER_WARP)
        tile_values = min(32, padded_value) if itemsize == 2 and warps == 2 else _MIN_DOT_SIZE
        kernels.scan_tiles[(math.ceil(shape.value_dim / tile_values), shape.value_heads, len(prefills))](
            qkv, matrices, decays, self.cache.state, self.output, prefills, segments,
            *shape, padded_key, tile_values, _TILE_TOKENS, STAGES=3 if itemsize == 2 else 2,
            num_warps=warps, num_stages=1, launch_pdl=self.pdl,
        )  # fmt: skip
        first_token = batch.step.num_decodes
        kernels.gated_norm[(num_tokens - first_token, math.ceil(shape.value_heads / _TILE_HEADS))](
            projected, params.norm.weight, self.output, first_token, params.norm.epsilon,
            stride, channels, *shape[1:], padded_value, _TILE_HEADS, launch_pdl=self.pdl,
        )  # fmt: skip


def _build_tables(batch: Batch) -> _Tables:
    """A tile never crosses a snapshot, so the state to save always lies between two tiles."""
    prefills: list[tuple[int, ...]] = []
    segments: list[tuple[int, ...]] = []
    tiles: list[tuple[int, ...]] = []
    for prefill in split_prefills(batch):
        origin = prefill.segments[0].start, prefill.source
        prefills.append((*origin, len(segments), len(segments) + len(prefill.segments)))
        for segment in prefill.segments:
            segments.append((*segment, 0))
            starts = range(segment.start, segment.stop, _TILE_TOKENS)
            tiles += [(start, min(start + _TILE_TOKENS, segment.stop), *origin) for start in starts]
    rows = upload(numpy.array(prefills + segments + tiles, numpy.int32), batch.device.seq_lens.device)
    return _Tables(*rows.split_with_sizes([len(prefills), len(segments), len(tiles)]))


def _padded(size: int) -> int:
    return max(_MIN_DOT_SIZE, next_power_of_two(size))
