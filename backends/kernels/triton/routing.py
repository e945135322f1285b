"""The kernels before the experts' products: choosing experts, sorting by expert, and permuting inputs.

A pair is a token with one of its experts, numbered by its index in the flat `topk_ids`. Any logits give valid
and distinct experts, which makes the padding tokens of a CUDA graph safe.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from backends.kernels.triton.hardware import next_power_of_two, pdl_wait

_INDEX_MASK = tl.constexpr(2**13 - 1)


@dataclass(frozen=True)
class RouterSizes:
    """The constants that a kernel is compiled for. The padded sizes are powers of two."""

    num_experts: int
    padded_experts: int
    top_k: int
    padded_top_k: int
    renormalize: bool


def router_sizes(num_experts: int, top_k: int, renormalize: bool) -> RouterSizes:
    return RouterSizes(
        num_experts, next_power_of_two(num_experts), top_k, next_power_of_two(top_k), renormalize
    )


@triton.jit
def local_expert(expert_ids, first_expert, num_held):
    """Returns indices among the shard's experts, and `num_held` for the experts that it does not hold."""
    indices = expert_ids - first_expert
    return tl.where((indices >= 0) & (indices < num_held), indices, num_held)


@triton.jit
def stack_index(expert, slots):
    """Returns where the stacks have one of the shard's experts. With offloading, that is its cache slot."""
    # The load bypasses L1, because on Hopper a kernel may make it before its `pdl_wait`.
    return expert if slots is None else tl.load(slots + expert, cache_modifier=".cg")


@triton.jit(
    do_not_specialize=["first_expert", "num_held", "fan_out", "columns"],
    do_not_specialize_on_alignment=["slots"],
)
def permute_columns(
    inputs, orders, topk_ids, output, orders_stride, first_expert, num_held, fan_out, columns, width,
    BLOCK: tl.constexpr, slots=None,
):  # fmt: skip
    """Puts input columns in the matrix's packed order. With `topk_ids`, each pair uses its expert's order."""
    output_id = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if topk_ids is not None:
        expert = local_expert(tl.load(topk_ids + output_id), first_expert, num_held)
        if expert == num_held:
            return
        orders += stack_index(expert, slots).to(tl.int64) * orders_stride
    sources = tl.load(orders + offsets, offsets < width, -1)
    values = tl.load(inputs + output_id // fan_out * columns + sources, sources >= 0, 0.0)
    tl.store(output + output_id * width + offsets, values, offsets < width)


@triton.jit
def _ranking_keys(values, experts):
    """Returns distinct integers that sort like the logits, and put the first of equal ones on top.

    Unlike floats, they also give distinct experts for a row with NaN. A 16-bit float leaves the lowest 13
    bits of a float32 free for the expert's index.
    """
    bits = values.to(tl.float32).to(tl.int32, bitcast=True)
    keys = bits ^ (bits >> 31 & 0x7FFFFFFF)
    if values.dtype == tl.float32:
        keys = keys.to(tl.int64) << 13
    return keys & ~_INDEX_MASK | _INDEX_MASK - experts


@triton.jit
def choose_experts(logits, ranks, ROUTER: tl.constexpr):
    """Returns the experts with these ranks among one token's logits, and their weights.

    `ranks` is [warps, any]. Each warp works through all logits by itself, because a reduction within a warp
    needs neither shared memory nor a barrier.
    """
    tl.static_assert(ROUTER.num_experts <= _INDEX_MASK + 1, "a layer may have at most 8,192 experts")
    experts = tl.arange(0, ROUTER.padded_experts)[None, :] + tl.zeros((ranks.shape[0], 1), tl.int32)
    is_expert = (experts < ROUTER.num_experts) | (ROUTER.num_experts == ROUTER.padded_experts)
    # The load bypasses L1, because on Hopper a kernel may make it before its `pdl_wait`.
    values = tl.load(logits + experts, is_expert, float("-inf"), cache_modifier=".cg")
    keys = _ranking_keys(values, experts)
    LOWEST: tl.constexpr = keys.dtype.get_int_min_value()
    remaining = tl.where(is_expert, keys, LOWEST)
    chosen = tl.zeros(ranks.shape, keys.dtype)
    TOP_K: tl.constexpr = ROUTER.top_k
    for rank in tl.static_range(TOP_K):
        key = tl.max(remaining, 1, keep_dims=True)
        if rank == 0:
            largest = _logits_of(key)
        chosen = tl.where(ranks == rank, key, chosen)
        remaining = tl.where(remaining == key, LOWEST, remaining)
    exponentials = tl.exp(values.to(tl.float32) - largest)
    if ROUTER.renormalize:
        exponentials = tl.where(remaining == LOWEST, exponentials, 0.0)
    weights = tl.exp(_logits_of(chosen) - largest) / tl.sum(exponentials, 1, keep_dims=True)
    return (~chosen & _INDEX_MASK).to(tl.int32), weights


@triton.jit
def _logits_of(keys):
    bits = (keys >> 13).to(tl.int32) if keys.dtype == tl.int64 else keys
    bits ^= bits >> 31 & 0x7FFFFFFF
    if keys.dtype == tl.int32:
        bits &= ~_INDEX_MASK
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def route(logits, expert_scales, topk_ids, topk_weights, ROUTER: tl.constexpr):
    """One program of one warp per token."""
    token, ranks = tl.program_id(0), tl.arange(0, ROUTER.padded_top_k)[None, :]
    pdl_wait()
    experts, weights = choose_experts(logits + token * ROUTER.num_experts, ranks, ROUTER)
    if expert_scales is not None:
        weights *= tl.load(expert_scales + experts, ranks < ROUTER.top_k)
    tl.store(topk_ids + token * ROUTER.top_k + ranks, experts, ranks < ROUTER.top_k)
    tl.store(topk_weights + token * ROUTER.top_k + ranks, weights, ranks < ROUTER.top_k)


@triton.jit(
    do_not_specialize=["num_tokens", "first_expert", "tile_size"], do_not_specialize_on_alignment=["slots"]
)
def sort_pairs(
    topk_ids, sorted_pairs, tiles, num_tokens, first_expert, tile_size, ROUTER: tl.constexpr,
    BLOCK: tl.constexpr, slots=None,
):  # fmt: skip
    """Lists each expert's pairs in tiles of its own. One program per expert of the shard.

    There are num_pairs // tile_size + num_held tiles. An expert's first tile is its index plus the number of
    tiles that all earlier pairs fill. That is always enough, and each program can compute it alone. A row of
    `tiles` is the expert's `stack_index` and the tile's number of pairs, which may be 0.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    num_pairs, ranks = num_tokens * ROUTER.top_k, tl.arange(0, ROUTER.padded_top_k)[None, :]
    pdl_wait()
    counts = tl.zeros((BLOCK,), tl.int32)
    for start in tl.range(0, num_tokens, BLOCK, loop_unroll_factor=2):
        experts = _load_choices(topk_ids, start + lanes, ranks, num_tokens, ROUTER) - first_expert
        counts += tl.sum(((experts >= 0) & (experts < expert)).to(tl.int32), 1)
    earlier = tl.sum(counts)
    first_tile = earlier // tile_size + expert

    found = 0
    for start in range(0, num_tokens, BLOCK):
        experts = _load_choices(topk_ids, start + lanes, ranks, num_tokens, ROUTER) - first_expert
        rank = tl.max(tl.where(experts == expert, ranks, -1), 1)
        is_ours = (rank >= 0).to(tl.int32)
        places = first_tile * tile_size + found + tl.cumsum(is_ours, 0) - 1
        tl.store(sorted_pairs + places, (start + lanes) * ROUTER.top_k + rank, rank >= 0)
        found += tl.sum(is_ours)

    # The last program also empties the tiles that the pairs of other shards leave unused.
    is_last = expert == tl.num_programs(0) - 1
    end_tile = tl.where(is_last, num_pairs, earlier + found) // tile_size + expert + 1
    for start in range(first_tile, end_tile, BLOCK):
        tile_ids = start + lanes
        sizes = tl.minimum(tl.maximum(found - (tile_ids - first_tile) * tile_size, 0), tile_size)
        tl.store(tiles + 2 * tile_ids, stack_index(expert, slots), tile_ids < end_tile)
        tl.store(tiles + 2 * tile_ids + 1, sizes, tile_ids < end_tile)


@triton.jit
def _load_choices(topk_ids, tokens, ranks, num_tokens, ROUTER: tl.constexpr):
    mask = (tokens[:, None] < num_tokens) & ((ranks < ROUTER.top_k) | (ROUTER.top_k == ROUTER.padded_top_k))
    return tl.load(topk_ids + tokens[:, None] * ROUTER.top_k + ranks, mask, -1)
