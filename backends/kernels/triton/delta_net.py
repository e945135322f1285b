"""Chooses grids and tile sizes for Gated DeltaNet, and launches its kernels.

The kernels are specialized by the layer's shape alone, so one decode and one prefill compile them all.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from backends.kernels.batch import Batch
from backends.kernels.interface import DeltaNetParams, RecurrentCache
from backends.kernels.triton import delta_net_kernels as kernels
from backends.kernels.triton.hardware import MIN_DOT_SIZE, padded
from backends.kernels.triton.recurrent import RecurrentLaunch

_TILE_TOKENS = 32  # Longer tiles need more arithmetic and more scratch memory for each token.
_TILE_HEADS = 16
_KEY_BYTES_PER_WARP = 128  # More of a key would not fit in the registers of a prefill kernel.
# A decode's program is one warp, whose sums need no barrier. This much of the state fits in its registers.
_DECODE_STATE_ELEMENTS = 2048


def gated_delta_net(
    projected: Tensor, params: DeltaNetParams, cache: RecurrentCache, batch: Batch, *, hopper: bool
) -> Tensor:
    return _Launch(projected, cache, batch, params.conv_weight, None, hopper, params).run()


@dataclass
class _Launch(RecurrentLaunch):
    has_unit_keys = True

    params: DeltaNetParams

    def decode(self) -> None:
        projected, params, shape = self.projected, self.params, self.shape
        padded_key = padded(shape.key_dim)
        tile_values = min(padded(shape.value_dim), _DECODE_STATE_ELEMENTS // padded_key)
        tiles = shape.value_heads * math.ceil(shape.value_dim / tile_values)
        self.convolve_decodes()
        kernels.decode_delta_rule[(tiles, self.batch.step.num_decodes)](
            projected, self.qkv, params.a_log, params.dt_bias, self.cache.state, self.output, *self.slots,
            projected.stride(0), *shape, padded_key, tile_values,
            num_warps=1, num_stages=1, launch_pdl=self.pdl,
        )  # fmt: skip

    def prefill(self) -> None:
        projected, params, shape, qkv = self.projected, self.params, self.shape, self.qkv
        num_tokens, stride = len(qkv), projected.stride(0)
        padded_key, padded_value = padded(shape.key_dim), padded(shape.value_dim)
        prefills, segments, tiles = self.convolve_prefills(_TILE_TOKENS)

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
        tile_values = min(32, padded_value) if itemsize == 2 and warps == 2 else MIN_DOT_SIZE
        kernels.scan_tiles[(math.ceil(shape.value_dim / tile_values), shape.value_heads, len(prefills))](
            qkv, matrices, decays, self.cache.state, self.output, prefills, segments,
            *shape, padded_key, tile_values, _TILE_TOKENS, STAGES=3 if itemsize == 2 else 2,
            num_warps=warps, num_stages=1, launch_pdl=self.pdl,
        )  # fmt: skip

    def gated_norm(self) -> None:
        norm, shape = self.params.norm, self.shape
        kernels.gated_norm[(len(self.output), math.ceil(shape.value_heads / _TILE_HEADS))](
            self.projected, norm.weight, self.output, norm.epsilon, self.projected.stride(0),
            self.qkv.shape[1], *shape[1:], padded(shape.value_dim), _TILE_HEADS, self.params.sigmoid_gate,
            launch_pdl=self.pdl,
        )  # fmt: skip
