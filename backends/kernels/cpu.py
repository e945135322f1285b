"""Shortcuts for a few rows of float32 on a CPU, where the cost of a call outweighs its arithmetic.

numpy's calls and views cost a fraction of torch's, and work on the tensors' own memory. Products stay with
torch: numpy's BLAS has a thread pool of its own, which would compete for the cores. As in torch, numbers that
are not finite pass without a warning, for the sampler to report.
"""

import numpy
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from backends.kernels.batch import Batch
from backends.kernels.interface import AttentionParams, KVCache, Norm, RopeTable
from loaders.planner.plan import BLOCK_TOKENS, blocks_for

MOST_ROWS = 32  # numpy works on one thread


def suits(rows: Tensor) -> bool:
    return rows.is_cpu and rows.dtype == torch.float32 and rows.shape[0] <= MOST_ROWS


def suits_attention(queries: Tensor, cache: KVCache, batch: Batch, attention: AttentionParams) -> bool:
    only_decodes = batch.step.num_decodes == batch.step.num_tokens
    return only_decodes and suits(queries) and cache.format == "FP16" and not attention.soft_cap


def add_and_norm(hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
    values = hidden.numpy()
    with numpy.errstate(all="ignore"):
        if update is not None:
            values += update.numpy()
        if norm.centered:
            values = values - values.mean(-1, keepdims=True)
        energy = numpy.add.reduce(values * values, -1, keepdims=True)
        normed = values / numpy.sqrt(energy / values.shape[-1] + norm.epsilon)
        normed *= norm.weight.numpy()
    return torch.from_numpy(normed)


def rope_and_cache(
    heads: Tensor, norm: Norm | None, rotation: RopeTable, slots: Tensor, cache: KVCache
) -> None:
    kv_heads, pairs = cache.keys.shape[1], rotation.rotary_dim // 2
    projected, table = heads.numpy(), rotation.cos_sin.numpy()
    turned, half = projected[:, :-kv_heads], table.shape[1] // 2
    if norm:
        turned[:] = add_and_norm(torch.from_numpy(turned), None, norm).numpy()
    cosines, sines = table[:, None, :pairs], table[:, None, half : half + pairs]
    first, second = turned[..., :pairs], turned[..., pairs : 2 * pairs]
    if rotation.interleaved:
        first, second = turned[..., 0 : 2 * pairs : 2], turned[..., 1 : 2 * pairs : 2]
    with numpy.errstate(all="ignore"):
        first[:], second[:] = first * cosines - second * sines, second * cosines + first * sines
    if cache.format == "FP16":
        keys, values = cache.keys.numpy(), cache.values.numpy()
        for row, slot in enumerate(slots.tolist()):
            if slot >= 0:
                page, offset = divmod(slot, BLOCK_TOKENS)
                keys[page, :, offset] = turned[row, -kv_heads:]
                values[page, :, offset] = projected[row, -kv_heads:]


def paged_attention(queries: Tensor, cache: KVCache, batch: Batch, attention: AttentionParams) -> Tensor:
    """For a step in which every sequence has one row."""
    host, (_, kv_heads, _, head_dim) = batch.host, cache.keys.shape
    # The heads that share a KV head pose as further rows of it.
    grouped = queries.numpy().reshape(queries.shape[0], 1, kv_heads, -1, head_dim)
    output = numpy.zeros(grouped.shape, numpy.float32)
    tiles = [half.numpy().reshape(-1, BLOCK_TOKENS, head_dim) for half in (cache.keys, cache.values)]
    for row, length in enumerate(host.seq_lens.tolist()):
        if length == 0:
            continue
        start = max(0, length - attention.sliding_window) if attention.sliding_window else 0
        pages = host.block_tables[host.block_table_starts[row] :][start // BLOCK_TOKENS : blocks_for(length)]
        # Taken head by head, the tiles need no second copy to put each head's tokens in a row.
        own_tiles = pages * kv_heads + numpy.arange(kv_heads)[:, None]
        seen = slice(start % BLOCK_TOKENS, start % BLOCK_TOKENS + length - start)
        keys, values = (
            torch.from_numpy(half.take(own_tiles, 0).reshape(1, kv_heads, -1, head_dim)[:, :, seen])
            for half in tiles
        )
        output[row] = scaled_dot_product_attention(
            torch.from_numpy(grouped[row]), keys, values, scale=attention.scale
        ).numpy()
    return torch.from_numpy(output.reshape(queries.shape))
