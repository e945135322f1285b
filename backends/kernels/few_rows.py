"""Shortcuts for a few rows of float32 on a CPU, where the cost of a call outweighs its arithmetic.

numpy's calls and views cost a fraction of torch's, and work on the tensors' own memory. Products stay with
torch: numpy's BLAS has a thread pool of its own, which would compete for the cores. As in torch, numbers that
are not finite pass without a warning, for the sampler to report.
"""

import numpy
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from backends.kernels.interface import Attention, Norm, Rotation
from backends.model.batch import Batch
from backends.model.cache import LayerCache
from loaders.planning.plan import PAGE_TOKENS, pages_for

MOST_ROWS = 32  # numpy works on one thread


def suits(rows: Tensor) -> bool:
    return rows.is_cpu and rows.dtype == torch.float32 and rows.shape[0] <= MOST_ROWS


def suits_attention(queries: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> bool:
    only_decodes = batch.step.decode_rows == batch.step.rows
    return only_decodes and suits(queries) and cache.format == "FP16" and not attention.score_cap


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
    heads: Tensor, norm: Norm | None, rotation: Rotation, slots: Tensor, cache: LayerCache
) -> None:
    kv_heads, pairs = cache.keys.shape[1], rotation.channels // 2
    projected, table = heads.numpy(), rotation.table.numpy()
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
                page, offset = divmod(slot, PAGE_TOKENS)
                keys[page, :, offset] = turned[row, -kv_heads:]
                values[page, :, offset] = projected[row, -kv_heads:]


def attend(queries: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
    """For a step in which every sequence has one row."""
    host, (_, kv_heads, _, head_size) = batch.host, cache.keys.shape
    # The heads that share a KV head pose as further rows of it.
    grouped = queries.numpy().reshape(queries.shape[0], 1, kv_heads, -1, head_size)
    output = numpy.zeros(grouped.shape, numpy.float32)
    tiles = [half.numpy().reshape(-1, PAGE_TOKENS, head_size) for half in (cache.keys, cache.values)]
    for row, length in enumerate(host.context_lengths.tolist()):
        if length == 0:
            continue
        start = max(0, length - attention.window_tokens) if attention.window_tokens else 0
        pages = host.pages[host.page_starts[row] :][start // PAGE_TOKENS : pages_for(length)]
        # Taken head by head, the tiles need no second copy to put each head's tokens in a row.
        own_tiles = pages * kv_heads + numpy.arange(kv_heads)[:, None]
        seen = slice(start % PAGE_TOKENS, start % PAGE_TOKENS + length - start)
        keys, values = (
            torch.from_numpy(half.take(own_tiles, 0).reshape(1, kv_heads, -1, head_size)[:, :, seen])
            for half in tiles
        )
        output[row] = scaled_dot_product_attention(
            torch.from_numpy(grouped[row]), keys, values, scale=attention.scale
        ).numpy()
    return torch.from_numpy(output.reshape(queries.shape))
