"""The kernels around a matrix product: sorting by expert, permuting inputs, and summing partial results.

A pair is a token with one of its experts, numbered by its index in the flat `topk_ids`. Expert ids are
clamped, because the padding tokens of a CUDA graph may have selected anything.
"""

import triton
import triton.language as tl


@triton.jit
def _load_expert_ids(topk_ids, offsets, mask, num_experts):
    """Masked lanes get `num_experts`, which matches no expert."""
    clamped = tl.minimum(tl.maximum(tl.load(topk_ids + offsets, mask, 0), 0), num_experts - 1)
    return tl.where(mask, clamped, num_experts).to(tl.int32)


@triton.jit(do_not_specialize=["num_pairs", "num_experts", "tile_size"])
def sort_by_expert(
    topk_ids, sorted_pairs, tile_experts, num_pairs, num_experts, tile_size, BLOCK: tl.constexpr
):
    """Lists each expert's pairs in tiles of its own, padded with -1. One program per expert.

    There are num_pairs // tile_size + num_experts tiles. An expert's first tile is its id plus the number of
    tiles that all earlier pairs fill. That is always enough, and each program can compute it alone.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = 0
    for start in range(0, num_pairs, BLOCK):
        earlier += tl.sum(
            (_load_expert_ids(topk_ids, start + lanes, start + lanes < num_pairs, num_experts) < expert).to(
                tl.int32
            )
        )
    first_tile = earlier // tile_size + expert

    found = 0
    for start in range(0, num_pairs, BLOCK):
        is_ours = _load_expert_ids(topk_ids, start + lanes, start + lanes < num_pairs, num_experts) == expert
        ranks = found + tl.cumsum(is_ours.to(tl.int32), 0) - 1
        tl.store(sorted_pairs + first_tile * tile_size + ranks, start + lanes, is_ours)
        found += tl.sum(is_ours.to(tl.int32))

    end_tile = (earlier + found) // tile_size + expert + 1
    for start in range(first_tile * tile_size + found, end_tile * tile_size, BLOCK):
        tl.store(sorted_pairs + start + lanes, -1, start + lanes < end_tile * tile_size)
    for start in range(first_tile, end_tile, BLOCK):
        tl.store(tile_experts + start + lanes, expert, start + lanes < end_tile)


@triton.jit(do_not_specialize=["num_experts", "fan_out", "columns"])
def permute_columns(
    inputs, orders, topk_ids, output, orders_stride, num_experts, fan_out, columns, width, BLOCK: tl.constexpr
):
    """Puts input columns in the matrix's packed order. With `topk_ids`, each pair uses its expert's order."""
    output_id = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if topk_ids is not None:
        orders += tl.minimum(tl.maximum(tl.load(topk_ids + output_id), 0), num_experts - 1) * orders_stride
    sources = tl.load(orders + offsets, offsets < width, -1)
    values = tl.load(inputs + output_id // fan_out * columns + sources, sources >= 0, 0.0)
    tl.store(output + output_id * width + offsets, values, offsets < width)


@triton.jit
def sum_partials(
    parts, topk_weights, bias, output, output_stride, width, PARTS: tl.constexpr, BLOCK: tl.constexpr
):
    """Reduces [rows, PARTS, width] to [rows, width], in a fixed order so that results are repeatable."""
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < width
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        values = tl.load(parts + (row * PARTS + part) * width + offsets, mask, 0.0).to(tl.float32)
        if topk_weights is not None:
            values *= tl.load(topk_weights + row * PARTS + part)
        total += values
    if bias is not None:
        total += tl.load(bias + offsets, mask, 0.0).to(tl.float32)
    tl.store(output + row * output_stride + offsets, total, mask)
