"""Chooses grids and tile sizes for Mamba2, and launches its kernels."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from backends.kernels.batch import Batch
from backends.kernels.interface import Mamba2Params, RecurrentCache
from backends.kernels.triton import mamba2_kernels as kernels
from backends.kernels.triton.hardware import (
    LARGE_SHARED_MEMORY_BYTES,
    MIN_DOT_SIZE,
    next_power_of_two,
    padded,
)
from backends.kernels.triton.recurrent import RecurrentLaunch

_TILE_DIMS = 64
_TILE_VALUES = 32  # Only narrow tiles of the state give every SM some of one sequence.
_NORM_ELEMENTS_PER_WARP = 512


class _ScanTiles(NamedTuple):
    tokens: int
    values: int
    warps: int
    stages: int


def mamba2(
    projected: Tensor, params: Mamba2Params, cache: RecurrentCache, batch: Batch,
    *, shared_memory_bytes: int, hopper: bool,
) -> Tensor:  # fmt: skip
    conv = params.conv_weight, params.conv_bias
    return _Launch(projected, cache, batch, *conv, hopper, params, shared_memory_bytes).run()


@dataclass
class _Launch(RecurrentLaunch):
    params: Mamba2Params
    shared_memory_bytes: int

    def decode(self) -> None:
        params, shape, tile_values = self.params, self.shape, min(_TILE_VALUES, padded(self.shape.value_dim))
        self.convolve_decodes()
        tiles = shape.value_heads * math.ceil(shape.value_dim / tile_values)
        kernels.decode_ssm[(tiles, self.batch.step.num_decodes)](
            self.projected, self.qkv, params.a_log, params.dt_bias, params.skip, self.cache.state,
            self.output, *self.slots, self.projected.stride(0), *shape, padded(shape.key_dim), tile_values,
            num_warps=8, num_stages=1, launch_pdl=self.pdl,
        )  # fmt: skip

    def prefill(self) -> None:
        params, shape, qkv, tile = self.params, self.shape, self.qkv, self._scan_tiles()
        num_tokens = len(qkv)
        prefills, segments, tiles = self.convolve_prefills(tile.tokens)
        decays = qkv.new_empty((shape.value_heads, 2, num_tokens), dtype=torch.float32)
        kernels.attend_within_tiles[(len(tiles) * shape.value_heads,)](
            self.projected, qkv, params.a_log, params.dt_bias, params.skip, decays, self.output, tiles,
            num_tokens, self.projected.stride(0), *shape, _TILE_DIMS, tile.tokens,
            num_warps=4, num_stages=1, launch_pdl=self.pdl,
        )  # fmt: skip
        kernels.scan_states[(math.ceil(shape.value_dim / tile.values), shape.value_heads, len(prefills))](
            qkv, decays, self.cache.state, self.output, prefills, segments, num_tokens,
            *shape, padded(shape.key_dim), tile.values, tile.tokens, tile.stages,
            num_warps=tile.warps, num_stages=1, launch_pdl=self.pdl,
        )  # fmt: skip

    def _scan_tiles(self) -> _ScanTiles:
        """The scan is sequential, so it gains most from long tiles and from a third stage of loads."""
        if self.qkv.element_size() == 4:  # tensor cores do not multiply float32 exactly
            return _ScanTiles(MIN_DOT_SIZE, MIN_DOT_SIZE, 8, 2)
        values = min(_TILE_VALUES, padded(self.shape.value_dim))
        if self.shape.key_dim > 128:
            return _ScanTiles(32, values, 8, 2)
        return _ScanTiles(64 if self.shared_memory_bytes >= LARGE_SHARED_MEMORY_BYTES else 32, values, 4, 3)

    def gated_norm(self) -> None:
        norm, step = self.params.norm, self.batch.step
        num_groups, group_size = norm.weight.shape
        size = next_power_of_two(group_size)
        kernels.gated_group_norm[(len(self.output) * num_groups,)](
            self.projected, norm.weight, self.output, self.batch.device.seq_lens, step.num_decodes,
            norm.epsilon, self.projected.stride(0), self.qkv.shape[1], num_groups, group_size, size,
            num_warps=min(16, max(1, size // _NORM_ELEMENTS_PER_WARP)), launch_pdl=self.pdl,
        )  # fmt: skip
