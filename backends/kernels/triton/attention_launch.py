"""Chooses and launches the attention kernels for a step."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from backends.kernels.batch import Batch
from backends.kernels.interface import AttentionParams, KVCache
from backends.kernels.triton import attention
from backends.kernels.triton.attention_tiles import (
    GATHERED_TILES,
    decode_splits,
    decode_tiles,
    max_splits,
    padded,
    prefill_tiles,
)
from backends.kernels.triton.hardware import LARGEST_SHARED_MEMORY_BYTES
from loaders.planner.memory import GATHERED_PER_QUERY
from loaders.planner.plan import BLOCK_TOKENS, blocks_for

_MIN_GATHER_TOKENS = 256
_MERGE_TILE_ELEMENTS = 4096


@dataclass(frozen=True)
class PagedAttention:
    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    def forward(self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams) -> Tensor:
        output = queries.new_empty(queries.shape)
        if batch.step.num_decodes:
            self._decode(queries, cache, batch, params, output)
        if batch.step.max_prefill_len:
            self._prefill(queries, cache, batch, params, output)
        return output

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


def _pointers(cache: KVCache) -> tuple[Tensor | None, ...]:
    return cache[1:3] * 2 if cache.format == "FP16" else cache[1:]
