"""Attention over the keys that an indexer chose.

A selection is a block table of small blocks, so this is the online softmax of `attention.py`. Each token has
a selection of its own, and only its heads share the keys that are loaded.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.interface import KVCache, Selection
from backends.kernels.triton.attention import accumulate, initial_state, store_results
from backends.kernels.triton.attention_launch import PagedAttention
from backends.kernels.triton.attention_tiles import decode_tiles
from backends.kernels.triton.hardware import padded, pdl_wait
from loaders.planner.indexer_memory import MAX_SPARSE_PARTIALS
from loaders.planner.plan import BLOCK_TOKENS

_MAX_SPLITS = 32


@triton.jit(do_not_specialize=["num_splits"])
def attend_to_selection(
    queries, query_stride, cache, tables, ranges, output, partials, lse, num_splits, scale,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    GROUP_TOKENS: tl.constexpr, TABLE_SIZE: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_TOKENS: tl.constexpr,
    PADDED_DIM: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    """One program per token and split, and KV head. Neighboring tokens choose many of the same keys."""
    QUERIES_PER_KV: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    token, split = (tl.program_id(0) // num_splits).to(tl.int64), tl.program_id(0) % num_splits
    kv_head, rows, dims = tl.program_id(1), tl.arange(0, TILE_ROWS), tl.arange(0, PADDED_DIM)[None, :]
    heads, is_query = kv_head * QUERIES_PER_KV + rows, rows < QUERIES_PER_KV
    pdl_wait()
    start, stop = tl.load(ranges + 2 * token), tl.load(ranges + 2 * token + 1)
    sources = token * query_stride + heads[:, None] * HEAD_DIM + dims
    query = tl.load(queries + sources, is_query[:, None] & (dims < HEAD_DIM), 0.0)
    split_tokens = tl.cdiv(stop - start, num_splits * TILE_TOKENS) * TILE_TOKENS
    start += split * split_tokens
    stop = tl.minimum(stop, start + split_tokens)
    # Seen as blocks of one group and one head, the next KV head begins this many blocks later.
    head_offset = kv_head * (BLOCK_TOKENS // GROUP_TOKENS)
    state = accumulate(
        initial_state(None, heads, False, TILE_ROWS, PADDED_DIM), query, stop - 1, cache, head_offset, 0,
        tables + token * TABLE_SIZE, start, stop, scale,
        1, HEAD_DIM, GROUP_TOKENS, TILE_TOKENS, PADDED_DIM, FORMAT, 0.0, 0, True,
    )  # fmt: skip
    targets = token * NUM_HEADS + heads, tl.program_id(0) * NUM_HEADS + heads
    is_final, is_partial = is_query & (num_splits == 1), is_query & (num_splits > 1)
    store_results(state, output, partials, lse, targets, 0, is_final, is_partial, HEAD_DIM)


class TritonSparseAttention:
    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    def sparse_attention(self, queries: Tensor, cache: KVCache, selection: Selection, scale: float) -> Tensor:
        (num_tokens, num_heads, head_dim), num_kv_heads = queries.shape, cache.keys.shape[1]
        output, tiles = queries.new_empty(queries.shape), decode_tiles(queries, cache, is_small_batch=True)
        wanted = math.ceil(2 * self.num_sms / (num_tokens * num_kv_heads))
        splits = max(1, min(wanted, _MAX_SPLITS, MAX_SPARSE_PARTIALS // num_tokens))
        count = num_tokens * splits if splits > 1 else 1
        partials = queries.new_empty((count, num_heads, head_dim), dtype=torch.float32)
        lse = partials.new_empty(count, num_heads)
        tensors = tuple(cache.keys if tensor is None else tensor for tensor in cache[1:])
        attend_to_selection[(num_tokens * splits, num_kv_heads)](
            queries, queries.stride(0), tensors, selection.tables, selection.ranges, output, partials, lse,
            splits, scale, num_heads, num_kv_heads, head_dim, BLOCK_TOKENS, selection.group_tokens,
            selection.tables.shape[1], padded(num_heads // num_kv_heads), tiles.tokens, padded(head_dim),
            cache.format, num_warps=tiles.warps, num_stages=tiles.stages, launch_pdl=self.hopper,
        )  # fmt: skip
        if splits > 1:
            attention = PagedAttention(self.num_sms, self.shared_memory_bytes, self.hopper)
            attention.merge(partials, lse, None, output, range(num_tokens), splits, _MAX_SPLITS)
        return output
