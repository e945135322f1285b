"""Fast paths for a few float32 tokens on a CPU, where call overhead outweighs the arithmetic.

numpy's calls and views cost a fraction of torch's, and work on the tensors' own memory. Matrix products stay
in torch, because numpy's BLAS has its own thread pool, which would compete for the cores. As in torch, NaN
and infinity pass without a warning, and the sampler reports them.
"""

import numpy
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from backends.kernels.batch import Batch
from backends.kernels.interface import AttentionParams, KVCache, Norm, RopeTable
from loaders.planner.plan import BLOCK_TOKENS, blocks_for

MAX_TOKENS = 32  # numpy works on one thread


def applies(inputs: Tensor) -> bool:
    return inputs.is_cpu and inputs.dtype == torch.float32 and inputs.shape[0] <= MAX_TOKENS


def applies_to_attention(queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams) -> bool:
    only_decodes = batch.step.num_decodes == batch.step.num_tokens
    is_plain_softmax = not params.soft_cap and params.sinks is None
    return only_decodes and applies(queries) and cache.format == "FP16" and is_plain_softmax


def first_visible(position: int, params: AttentionParams) -> int:
    """Returns the position of the first key that the query at `position` attends to."""
    return max(params.first_position, position + 1 - params.sliding_window if params.sliding_window else 0)


def add_and_norm(hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
    values = hidden.numpy()
    with numpy.errstate(all="ignore"):
        if update is not None:
            values += update.numpy()
        if norm.centered:
            values = values - values.mean(-1, keepdims=True)
        sum_squares = numpy.add.reduce(values * values, -1, keepdims=True)
        normed = values / numpy.sqrt(sum_squares / values.shape[-1] + norm.epsilon)
        normed *= norm.weight.numpy()
    return torch.from_numpy(normed)


def rope_and_cache(
    qkv: Tensor, norm: Norm | None, rope: RopeTable, slot_mapping: Tensor, cache: KVCache | None
) -> None:
    num_kv_heads, pairs = cache.keys.shape[1] if cache else 0, rope.rotary_dim // 2
    projected, table = qkv.numpy(), rope.cos_sin.numpy()
    num_heads, half = projected.shape[1] - 2 * num_kv_heads, table.shape[1] // 2
    query_key, value = projected[:, : num_heads + num_kv_heads], projected[:, num_heads + num_kv_heads :]
    if norm:
        query_key[:] = add_and_norm(torch.from_numpy(query_key), None, norm).numpy()
    cos, sin = table[:, None, :pairs], table[:, None, half : half + pairs]
    first, second = query_key[..., :pairs], query_key[..., pairs : 2 * pairs]
    if rope.interleaved:
        first, second = query_key[..., 0 : 2 * pairs : 2], query_key[..., 1 : 2 * pairs : 2]
    with numpy.errstate(all="ignore"):
        first[:], second[:] = first * cos - second * sin, second * cos + first * sin
        if rope.query_scales is not None:
            query_key[:, :num_heads] *= rope.query_scales.numpy()[:, None, None]
        if norm and norm.includes_values:
            value /= numpy.sqrt((value * value).mean(-1, keepdims=True) + norm.epsilon)
    if cache and cache.format == "FP16":
        keys, values = cache.keys.numpy(), cache.values.numpy()
        for token, slot in enumerate(slot_mapping.tolist()):
            if slot >= 0:
                block, offset = divmod(slot, BLOCK_TOKENS)
                keys[block, :, offset] = query_key[token, num_heads:]
                values[block, :, offset] = value[token]


def paged_attention(queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams) -> Tensor:
    """Handles only batches in which every sequence has one token."""
    host, (_, num_kv_heads, _, head_dim) = batch.host, cache.keys.shape
    # Query heads that share a KV head are treated as more query tokens of that head.
    grouped = queries.numpy().reshape(queries.shape[0], 1, num_kv_heads, -1, head_dim)
    output = numpy.zeros(grouped.shape, numpy.float32)
    tiles = [half.numpy().reshape(-1, BLOCK_TOKENS, head_dim) for half in (cache.keys, cache.values)]
    for token, seq_len in enumerate(host.seq_lens.tolist()):
        start, table = first_visible(seq_len - 1, params), host.block_table_starts[token]
        if start >= seq_len:
            continue
        blocks = host.block_tables[table + start // BLOCK_TOKENS : table + blocks_for(seq_len)]
        # Gathering head by head makes each head's tokens contiguous without a second copy.
        tile_ids = blocks * num_kv_heads + numpy.arange(num_kv_heads)[:, None]
        visible = slice(start % BLOCK_TOKENS, start % BLOCK_TOKENS + seq_len - start)
        keys, values = (
            torch.from_numpy(half.take(tile_ids, 0).reshape(1, num_kv_heads, -1, head_dim)[:, :, visible])
            for half in tiles
        )
        output[token] = scaled_dot_product_attention(
            torch.from_numpy(grouped[token]), keys, values, scale=params.scale
        ).numpy()
    return torch.from_numpy(output.reshape(queries.shape))
