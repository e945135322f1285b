"""Chooses grids for a GPU, and launches the Triton kernels behind `Kernels`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from backends.kernels.batch import Batch
from backends.kernels.interface import (
    FP8_MAX,
    Q4_STEP_PER_RMS,
    AttentionParams,
    DeltaNetParams,
    Fp8Activations,
    KVCache,
    Mamba2Params,
    Norm,
    RecurrentCache,
    RopeTable,
)
from backends.kernels.triton import delta_net, elementwise, mamba2, rope_and_cache
from backends.kernels.triton.attention_launch import PagedAttention
from backends.kernels.triton.fp8 import empty_activations, quantize_rows
from backends.kernels.triton.hardware import next_power_of_two
from backends.kernels.triton.indexer import TritonIndexer
from backends.kernels.triton.mla_launch import TritonMla
from backends.kernels.triton.ngrams import TritonNgrams
from backends.kernels.triton.residual_lanes import TritonLanes
from backends.kernels.triton.sampling_launch import TritonSampling
from backends.kernels.triton.sparse_attention import TritonSparseAttention
from loaders.models.ffn import Activation, activated_width
from loaders.models.mixers import GateFunction
from loaders.planner.plan import BLOCK_TOKENS

_TILE_COLUMNS = 1024
_TILE_HEADS = 16


@dataclass(frozen=True)
class TritonKernels(
    TritonSampling, TritonMla, TritonLanes, TritonNgrams, TritonIndexer, TritonSparseAttention
):
    num_sms: int
    shared_memory_bytes: int  # the limit for one thread block
    hopper: bool = False  # or later, which brings TMA and programmatic dependent launch

    def add_and_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        output = torch.empty_like(hidden)
        self._add_and_norm(hidden, update, norm, output, None)
        return output

    def add_and_norm_fp8(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Fp8Activations:
        output = empty_activations(hidden, hidden.shape[1])
        self._add_and_norm(hidden, update, norm, output.codes, output.scales)
        return output

    def _add_and_norm(
        self, hidden: Tensor, update: Tensor | None, norm: Norm, output: Tensor, scales: Tensor | None
    ) -> None:
        block = next_power_of_two(output.shape[1])
        elementwise.add_and_norm[(len(hidden),)](
            hidden, update, norm.weight, output, scales, norm.epsilon, hidden.shape[1], output.shape[1],
            block, norm.centered, num_warps=min(16, max(1, block // 512)), launch_pdl=self.hopper,
        )  # fmt: skip

    def rope_and_cache(
        self, qkv: Tensor, norm: Norm | None, rope: RopeTable, slot_mapping: Tensor, cache: KVCache | None
    ) -> None:
        weight, epsilon, centered, includes_values, mean_squares = norm or (None, 0.0, False, False, None)
        cache_format, keys, values = cache[:3] if cache else (None, None, None)
        sizes = _head_sizes(qkv, cache)
        rope_and_cache.rope_and_cache[(len(qkv), math.ceil(qkv.shape[1] / sizes.tile_heads))](
            qkv, qkv.stride(0), weight, mean_squares, rope.cos_sin, rope.query_scales, slot_mapping, keys,
            values, epsilon, *sizes, rope.rotary_dim // 2, rope.interleaved, norm is not None, centered,
            includes_values, cache_format == "FP16", launch_pdl=self.hopper,
        )  # fmt: skip

    def quantize_and_cache(self, qkv: Tensor, slot_mapping: Tensor, cache: KVCache) -> None:
        sizes = _head_sizes(qkv, cache)
        rope_and_cache.quantize_and_cache[(len(qkv), math.ceil(sizes.num_kv_heads / sizes.tile_heads), 2)](
            qkv, qkv.stride(0), slot_mapping, *cache[1:], *sizes, cache.format, FP8_MAX, Q4_STEP_PER_RMS
        )

    def paged_attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams
    ) -> Tensor:
        attention = PagedAttention(self.num_sms, self.shared_memory_bytes, self.hopper)
        return attention.forward(queries, cache, batch, params)

    def weighted_squares(self, qkv: Tensor, head_weights: Tensor) -> Tensor:
        output, sizes = head_weights.new_empty(len(qkv), 2), qkv.shape[1:]
        rope_and_cache.weighted_squares[(len(qkv),)](
            qkv, qkv.stride(0), head_weights, output, *sizes, *map(next_power_of_two, sizes),
            num_warps=8, launch_pdl=self.hopper,
        )  # fmt: skip
        return output

    def gate_output(self, values: Tensor, gates: Tensor, function: GateFunction) -> Tensor:
        num_tokens, width = values.shape
        elementwise.gate_output[(num_tokens, math.ceil(width / _TILE_COLUMNS))](
            values, gates, values.stride(0), gates.stride(0), width, width // gates.shape[1], _TILE_COLUMNS,
            function, launch_pdl=self.hopper,
        )  # fmt: skip
        return values

    def gated_delta_net(
        self, projected: Tensor, params: DeltaNetParams, cache: RecurrentCache, batch: Batch
    ) -> Tensor:
        return delta_net.gated_delta_net(projected, params, cache, batch, hopper=self.hopper)

    def mamba2(self, projected: Tensor, params: Mamba2Params, cache: RecurrentCache, batch: Batch) -> Tensor:
        return mamba2.mamba2(
            projected, params, cache, batch, shared_memory_bytes=self.shared_memory_bytes, hopper=self.hopper
        )

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        num_tokens, intermediate = gate_up.shape[0], activated_width(gate_up.shape[1], activation)
        output = gate_up.new_empty(num_tokens, intermediate)
        elementwise.act_and_mul[(num_tokens, math.ceil(intermediate / _TILE_COLUMNS))](
            gate_up, output, intermediate, _TILE_COLUMNS, activation, launch_pdl=self.hopper
        )
        return output

    def act_and_mul_fp8(self, gate_up: Tensor, activation: Activation) -> Fp8Activations:
        return quantize_rows(gate_up, activation, self.hopper)


class _HeadSizes(NamedTuple):
    """The constants that the kernels in `rope_and_cache.py` begin with."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    block_tokens: int
    tile_heads: int
    padded_half: int


def _head_sizes(qkv: Tensor, cache: KVCache | None) -> _HeadSizes:
    (_, all_heads, head_dim), num_kv_heads = qkv.shape, cache.keys.shape[1] if cache else 0
    padded_half = next_power_of_two(head_dim // 2)
    tile_heads = min(_TILE_HEADS, _TILE_COLUMNS // padded_half)
    return _HeadSizes(
        all_heads - 2 * num_kv_heads, num_kv_heads, head_dim, BLOCK_TOKENS, tile_heads, padded_half
    )
