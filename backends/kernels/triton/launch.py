"""Chooses grids for a GPU, and launches the Triton kernels behind `Kernels`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from backends.kernels.batch import Batch
from backends.kernels.interface import (
    FP8_MAX,
    Q4_STEP_PER_RMS,
    AttentionParams,
    DeltaNetParams,
    KVCache,
    Norm,
    RecurrentCache,
    RopeTable,
)
from backends.kernels.triton import attention, delta_net, elementwise, rope_and_cache, sampling
from backends.kernels.triton.attention_tiles import (
    GATHERED_TILES,
    decode_splits,
    decode_tiles,
    max_splits,
    padded,
    prefill_tiles,
)
from backends.kernels.triton.hardware import LARGEST_SHARED_MEMORY_BYTES, next_power_of_two
from loaders.models.ffn import Activation
from loaders.planner.memory import GATHERED_PER_QUERY
from loaders.planner.plan import BLOCK_TOKENS, blocks_for

_MIN_GATHER_TOKENS = 256
_TILE_COLUMNS = 1024
_TILE_HEADS = 16
_MERGE_TILE_ELEMENTS = 4096


@dataclass(frozen=True)
class TritonKernels:
    num_sms: int
    shared_memory_bytes: int  # the limit for one thread block
    hopper: bool = False  # or later, which brings TMA and programmatic dependent launch

    def add_and_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        num_tokens, width = hidden.shape
        output, block = torch.empty_like(hidden), next_power_of_two(width)
        elementwise.add_and_norm[(num_tokens,)](
            hidden, update, norm.weight, output, norm.epsilon, width, block, update is not None,
            norm.centered, num_warps=min(16, max(1, block // 512)), launch_pdl=self.hopper,
        )  # fmt: skip
        return output

    def rope_and_cache(
        self, qkv: Tensor, norm: Norm | None, rope: RopeTable, slot_mapping: Tensor, cache: KVCache | None
    ) -> None:
        weight, epsilon, centered, includes_values = norm or (None, 0.0, False, False)
        cache_format, keys, values = cache[:3] if cache else (None, None, None)
        sizes = _head_sizes(qkv, cache)
        rope_and_cache.rope_and_cache[(len(qkv), math.ceil(qkv.shape[1] / sizes.tile_heads))](
            qkv, qkv.stride(0), weight, rope.cos_sin, rope.query_scales, slot_mapping, keys, values, epsilon,
            *sizes, rope.rotary_dim // 2, rope.interleaved, norm is not None, centered, includes_values,
            cache_format == "FP16", launch_pdl=self.hopper,
        )  # fmt: skip

    def quantize_and_cache(self, qkv: Tensor, slot_mapping: Tensor, cache: KVCache) -> None:
        sizes = _head_sizes(qkv, cache)
        rope_and_cache.quantize_and_cache[(len(qkv), math.ceil(sizes.num_kv_heads / sizes.tile_heads), 2)](
            qkv, qkv.stride(0), slot_mapping, *cache[1:], *sizes, cache.format, FP8_MAX, Q4_STEP_PER_RMS
        )

    def paged_attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams
    ) -> Tensor:
        output = queries.new_empty(queries.shape)
        if batch.step.num_decodes:
            self._decode(queries, cache, batch, params, output)
        if batch.step.max_prefill_len:
            self._prefill(queries, cache, batch, params, output)
        return output

    def sigmoid_gate(self, values: Tensor, gate: Tensor) -> Tensor:
        num_tokens, width = values.shape[0], math.prod(values.shape[1:])
        elementwise.sigmoid_gate[(num_tokens, math.ceil(width / _TILE_COLUMNS))](
            values, gate, values.stride(0), gate.stride(0), width, _TILE_COLUMNS, gate.shape != values.shape,
            launch_pdl=self.hopper,
        )  # fmt: skip
        return values

    def gated_delta_net(
        self, projected: Tensor, params: DeltaNetParams, cache: RecurrentCache, batch: Batch
    ) -> Tensor:
        return delta_net.gated_delta_net(projected, params, cache, batch, hopper=self.hopper)

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        num_tokens, intermediate = gate_up.shape[0], gate_up.shape[1] // 2
        output = gate_up.new_empty(num_tokens, intermediate)
        elementwise.act_and_mul[(num_tokens, math.ceil(intermediate / _TILE_COLUMNS))](
            gate_up, output, intermediate, _TILE_COLUMNS, activation, launch_pdl=self.hopper
        )
        return output

    def sample(self, logits: Tensor, greedy_ids: Tensor, sampling_params: Tensor) -> Tensor:
        (rows, vocab_size), tokens = logits.shape, torch.empty_like(greedy_ids)
        block = min(8192, next_power_of_two(vocab_size))
        blocks = next_power_of_two(math.ceil(vocab_size / block))
        sampling.sample[(rows,)](
            logits, greedy_ids, sampling_params, tokens, vocab_size, block, blocks,
            num_warps=max(1, block // 256),
        )  # fmt: skip
        return tokens

    def _decode(
        self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams, output: Tensor
    ) -> None:
        num_seqs, num_kv_heads = batch.step.num_decodes, cache.keys.shape[1]
        _, num_heads, head_dim = queries.shape
        num_splits = decode_splits(num_seqs * num_kv_heads, head_dim, params.sliding_window, self.num_sms)
        split_output, lse = output, None
        if num_splits > 1:
            split_output = queries.new_empty((num_seqs, num_heads, num_splits, head_dim), dtype=torch.float32)
            lse = split_output.new_empty(num_seqs, num_heads, num_splits)
        inputs, tiles = batch.device, decode_tiles(queries, cache, num_splits > 1)
        attention.decode[(num_kv_heads, num_seqs, num_splits)](
            queries, queries.stride(0), _pointers(cache), inputs.seq_lens, inputs.block_table_starts,
            inputs.block_tables, split_output, lse, params.scale, params.sinks,
            num_heads, num_kv_heads, head_dim, BLOCK_TOKENS, tiles.queries, tiles.tokens, padded(head_dim),
            cache.format, params.soft_cap, params.sliding_window, params.first_position, num_splits > 1,
            num_warps=tiles.warps, num_stages=tiles.stages, launch_pdl=self.hopper,
        )  # fmt: skip
        if num_splits > 1:
            tile_splits = max_splits(head_dim)
            tile_dims = min(padded(head_dim), _MERGE_TILE_ELEMENTS // tile_splits)
            attention.merge_splits[(num_seqs * num_heads, math.ceil(head_dim / tile_dims))](
                split_output, lse, output, num_splits, head_dim, tile_splits, tile_dims,
                launch_pdl=self.hopper,
            )  # fmt: skip

    def _prefill(
        self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams, output: Tensor
    ) -> None:
        assert not params.first_position
        step, inputs, (_, num_heads, head_dim) = batch.step, batch.device, queries.shape
        gathered = self._gather(queries, cache, batch) if self.hopper and not params.sliding_window else []
        if gathered:
            tiles = GATHERED_TILES[head_dim]
        else:
            tiles = prefill_tiles(queries, cache, step.max_prefill_len, self.shared_memory_bytes)
        query_tiles = math.ceil(step.max_prefill_len / tiles.queries)
        attention.prefill[(num_heads * tiles.dim_splits, query_tiles, step.num_seqs - step.num_decodes)](
            queries, queries.stride(0), _pointers(cache), *(gathered or [None, None]), inputs.query_start_loc,
            inputs.seq_lens, inputs.block_table_starts, inputs.block_tables, output, step.num_decodes,
            params.scale, params.sinks, num_heads, cache.keys.shape[1], head_dim, BLOCK_TOKENS,
            tiles.queries, tiles.tokens, padded(head_dim), tiles.dim_splits,
            "gathered" if gathered else cache.format, params.soft_cap, params.sliding_window,
            num_warps=tiles.warps, num_stages=tiles.stages, launch_pdl=self.hopper,
        )  # fmt: skip

    def _gather(self, queries: Tensor, cache: KVCache, batch: Batch) -> list[TensorDescriptor]:
        """Copies the prefills' keys and values into contiguous buffers, if that is faster.

        Hopper's TMA then feeds attention a quarter faster than loads through the block table can.
        """
        step, (_, num_kv_heads, _, head_dim) = batch.step, cache.keys.shape
        is_supported = cache.format == "FP16" and queries.element_size() == 2 and head_dim in GATHERED_TILES
        has_memory = self.shared_memory_bytes >= LARGEST_SHARED_MEMORY_BYTES
        if not (is_supported and has_memory and step.max_prefill_len >= _MIN_GATHER_TOKENS):
            return []
        seq_lens, tile = batch.host.seq_lens[step.num_decodes :].tolist(), GATHERED_TILES[head_dim].tokens
        tokens = sum(blocks_for(length) * BLOCK_TOKENS + tile for length in seq_lens)
        if 2 * tokens * num_kv_heads * head_dim > GATHERED_PER_QUERY * queries.numel():
            return []
        halves, inputs = tuple(queries.new_empty(2, tokens, num_kv_heads * head_dim)), batch.device
        attention.gather[(math.ceil(max(seq_lens) / tile), num_kv_heads, len(seq_lens))](
            cache[1:3], halves, inputs.seq_lens, inputs.block_table_starts, inputs.block_tables,
            step.num_decodes, num_kv_heads, head_dim, BLOCK_TOKENS, tile, launch_pdl=True,
        )  # fmt: skip
        return [TensorDescriptor.from_tensor(half, [tile, head_dim]) for half in halves]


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


def _pointers(cache: KVCache) -> tuple[Tensor | None, ...]:
    return cache[1:3] * 2 if cache.format == "FP16" else cache[1:]
