"""The kernels around a matrix product: choosing and sorting experts, permuting inputs, and summing results.

A pair is a token with one of its experts, numbered by its index in the flat `topk_ids`. The kernels skip a
pair whose expert the shard does not hold: they neither compute nor read its rows. That also makes any id safe
for the padding tokens of a CUDA graph.
"""

import triton
import triton.language as tl

from backends.kernels.triton.hardware import pdl_wait


@triton.jit
def local_expert(expert_ids, first_expert, num_held):
    """Returns indices among the shard's experts, and `num_held` for the experts that it does not hold."""
    indices = expert_ids - first_expert
    return tl.where((indices >= 0) & (indices < num_held), indices, num_held)


@triton.jit
def topk_softmax(
    logits, expert_scales, topk_weights, topk_ids, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr, PADDED_EXPERTS: tl.constexpr, PADDED_TOP_K: tl.constexpr,
):  # fmt: skip
    """One program per token. Of experts that tie, the first is chosen."""
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_EXPERTS)
    pdl_wait()
    row = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, float("-inf")).to(tl.float32)
    exponentials = tl.exp(row - tl.max(row))
    # Positive floats sort like their bits. Unlike floats, these also give valid ids for a row with NaN.
    keys = tl.where(experts < EXPERTS, exponentials.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    ranks = tl.arange(0, PADDED_TOP_K)
    top_keys, ids = tl.zeros_like(ranks), tl.zeros_like(ranks)
    for rank in range(TOP_K):
        key = tl.max(keys)
        expert = tl.min(tl.where(keys == key, experts, PADDED_EXPERTS))
        top_keys, ids = tl.where(ranks == rank, key, top_keys), tl.where(ranks == rank, expert, ids)
        keys = tl.where(experts == expert, -1, keys)
    weights = top_keys.to(tl.float32, bitcast=True)
    weights /= tl.sum(weights) if RENORMALIZE else tl.sum(exponentials)
    if expert_scales is not None:
        weights *= tl.load(expert_scales + ids)
    tl.store(topk_weights + token * TOP_K + ranks, weights, ranks < TOP_K)
    tl.store(topk_ids + token * TOP_K + ranks, ids, ranks < TOP_K)


@triton.jit
def _load_experts(topk_ids, pairs, num_pairs, first_expert):
    expert_ids = tl.load(topk_ids + pairs, pairs < num_pairs, -1)
    return local_expert(expert_ids, first_expert, tl.num_programs(0)).to(tl.int32)


@triton.jit(do_not_specialize=["num_pairs", "first_expert", "tile_size"])
def sort_by_expert(
    topk_ids, sorted_pairs, tile_experts, num_pairs, first_expert, tile_size, BLOCK: tl.constexpr
):
    """Lists each expert's pairs in tiles of its own, padded with -1. One program per expert of the shard.

    There are num_pairs // tile_size + num_held tiles. An expert's first tile is its index plus the number of
    tiles that all earlier pairs fill. That is always enough, and each program can compute it alone.
    """
    expert, num_held, lanes = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    pdl_wait()
    counts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, num_pairs, BLOCK):
        counts += (_load_experts(topk_ids, start + lanes, num_pairs, first_expert) < expert).to(tl.int32)
    earlier = tl.sum(counts)
    first_tile = earlier // tile_size + expert

    found = 0
    for start in range(0, num_pairs, BLOCK):
        is_ours = _load_experts(topk_ids, start + lanes, num_pairs, first_expert) == expert
        ranks = found + tl.cumsum(is_ours.to(tl.int32), 0) - 1
        tl.store(sorted_pairs + first_tile * tile_size + ranks, start + lanes, is_ours)
        found += tl.sum(is_ours.to(tl.int32))

    # The last program also pads the tiles that the pairs of other shards leave unused.
    end_tile = tl.where(expert == num_held - 1, num_pairs, earlier + found) // tile_size + expert + 1
    for start in range(first_tile * tile_size + found, end_tile * tile_size, BLOCK):
        tl.store(sorted_pairs + start + lanes, -1, start + lanes < end_tile * tile_size)
    for start in range(first_tile, end_tile, BLOCK):
        tl.store(tile_experts + start + lanes, expert, start + lanes < end_tile)


@triton.jit(do_not_specialize=["first_expert", "num_held", "fan_out", "columns"])
def permute_columns(
    inputs, orders, topk_ids, output, orders_stride, first_expert, num_held, fan_out, columns, width,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Puts input columns in the matrix's packed order. With `topk_ids`, each pair uses its expert's order."""
    output_id = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if topk_ids is not None:
        expert = local_expert(tl.load(topk_ids + output_id), first_expert, num_held)
        if expert == num_held:
            return
        orders += expert * orders_stride
    sources = tl.load(orders + offsets, offsets < width, -1)
    values = tl.load(inputs + output_id // fan_out * columns + sources, sources >= 0, 0.0)
    tl.store(output + output_id * width + offsets, values, offsets < width)


@triton.jit
def sum_partials(parts, bias, output, output_stride, width, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """Reduces [rows, PARTS, width] to [rows, width], in a fixed order so that results are repeatable."""
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < width
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (row * PARTS + part) * width + offsets, mask, 0.0)
    if bias is not None:
        total += tl.load(bias + offsets, mask, 0.0).to(tl.float32)
    tl.store(output + row * output_stride + offsets, total, mask)


@triton.jit(do_not_specialize=["first_expert", "num_held"])
def sum_experts(
    results, topk_ids, topk_weights, output, first_expert, num_held, width,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Sums each token's weighted pairs, in a fixed order. One program per token and tile of columns."""
    token = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < width
    total = tl.zeros((BLOCK,), tl.float32)
    pdl_wait()
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        is_held = local_expert(tl.load(topk_ids + pair), first_expert, num_held) < num_held
        values = tl.load(results + pair * width + offsets, mask & is_held, 0.0).to(tl.float32)
        total += values * tl.load(topk_weights + pair)
    tl.store(output + token * width + offsets, total, mask)
