"""The kernels before the experts' products: choosing experts, and sorting by expert.

A pair is a token with one of its experts, numbered by its index in the flat `topk_ids`. Any logits give valid
and distinct experts, which makes the padding tokens of a CUDA graph safe.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from backends.kernels.interface import MIN_SCORE_SUM, Experts
from backends.kernels.triton.hardware import next_power_of_two, pdl_wait

_INDEX_MASK = tl.constexpr(2**13 - 1)
_LOWEST_KEY = tl.constexpr(-(2**31))
_MIN_SCORE_SUM = tl.constexpr(MIN_SCORE_SUM)


@dataclass(frozen=True)
class RouterConstants:
    """What a kernel is compiled for. The padded sizes are powers of two."""

    num_experts: int
    top_k: int
    padded_top_k: int
    num_groups: int
    padded_groups: int
    top_groups: int
    group_size: int
    padded_group_size: int
    sigmoid: bool
    soft_cap: float
    renormalize: bool
    scaling_factor: float


def router_constants(num_experts: int, experts: Experts) -> RouterConstants:
    scoring = experts.scoring
    num_groups = scoring.num_groups if scoring.is_grouped else 1
    return RouterConstants(
        num_experts=num_experts,
        top_k=experts.top_k,
        padded_top_k=next_power_of_two(experts.top_k),
        num_groups=num_groups,
        padded_groups=next_power_of_two(num_groups),
        top_groups=scoring.top_groups,
        group_size=num_experts // num_groups,
        padded_group_size=next_power_of_two(num_experts // num_groups),
        sigmoid=scoring.function == "sigmoid",
        soft_cap=scoring.soft_cap,
        renormalize=experts.renormalize,
        scaling_factor=scoring.scaling_factor,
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


@triton.jit
def choose_experts(logits, correction_bias, ranks, ROUTER: tl.constexpr):
    """Returns the experts with these ranks among one token's scores, and their weights.

    `ranks` is [warps, any]. Each warp works through all logits by itself, because a reduction within a warp
    needs neither shared memory nor a barrier.
    """
    tl.static_assert(ROUTER.num_experts <= _INDEX_MASK + 1, "a layer may have at most 8,192 experts")
    SIZE: tl.constexpr = ROUTER.padded_group_size
    experts = tl.arange(0, ROUTER.padded_groups * SIZE)[None, :] + tl.zeros((ranks.shape[0], 1), tl.int32)
    is_expert = (experts % SIZE < ROUTER.group_size) | (ROUTER.group_size == SIZE)
    if ROUTER.num_groups > 1 and ROUTER.group_size < SIZE:
        experts = experts // SIZE * ROUTER.group_size + experts % SIZE
    if ROUTER.num_groups < ROUTER.padded_groups:
        is_expert &= experts < ROUTER.num_experts
    # The load bypasses L1, because on Hopper a kernel may make it before its `pdl_wait`.
    values = tl.load(logits + experts, is_expert, float("-inf"), cache_modifier=".cg")
    IS_PLAIN: tl.constexpr = not ROUTER.sigmoid and ROUTER.soft_cap == 0 and ROUTER.num_groups == 1
    if IS_PLAIN and correction_bias is None and values.dtype != tl.float32:
        chosen, weights = _choose_by_logits(values, experts, is_expert, ranks, ROUTER)
    else:
        chosen, weights = _choose_by_scores(values, correction_bias, experts, is_expert, ranks, ROUTER)
    return chosen, weights * ROUTER.scaling_factor


@triton.jit
def _sortable(bits):
    """Maps a float32's bits to an integer that sorts like it, and back. Such integers also order NaN."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _choose_by_logits(values, experts, is_expert, ranks, ROUTER: tl.constexpr):
    """Takes one reduction for each rank, since a softmax sorts like its logits.

    A 16-bit logit leaves the lowest 13 bits of a float32 free for the expert's index, which makes the keys
    distinct and puts the first of equal logits on top.
    """
    values = values.to(tl.float32)
    keys = _sortable(values.to(tl.int32, bitcast=True)) & ~_INDEX_MASK | _INDEX_MASK - experts
    remaining = tl.where(is_expert, keys, _LOWEST_KEY)
    chosen = tl.zeros(ranks.shape, tl.int32)
    TOP_K: tl.constexpr = ROUTER.top_k
    for rank in tl.static_range(TOP_K):
        key = tl.max(remaining, 1, keep_dims=True)
        if rank == 0:
            largest = _logits_of(key)
        chosen = tl.where(ranks == rank, key, chosen)
        remaining = tl.where(remaining == key, _LOWEST_KEY, remaining)
    exponentials = tl.exp(values - largest)
    if ROUTER.renormalize:
        exponentials = tl.where(remaining == _LOWEST_KEY, exponentials, 0.0)
    weights = tl.exp(_logits_of(chosen) - largest) / tl.sum(exponentials, 1, keep_dims=True)
    return ~chosen & _INDEX_MASK, weights


@triton.jit
def _logits_of(keys):
    return (_sortable(keys) & ~_INDEX_MASK).to(tl.float32, bitcast=True)


@triton.jit
def _choose_by_scores(values, correction_bias, experts, is_expert, ranks, ROUTER: tl.constexpr):
    """Takes two reductions for each rank, since a float32 score leaves no bits for the expert's index."""
    values = values.to(tl.float32)
    if ROUTER.soft_cap != 0:
        capped = ROUTER.soft_cap * (2 * tl.sigmoid(2 / ROUTER.soft_cap * values) - 1)
        values = tl.where(is_expert, capped, values)
    if ROUTER.sigmoid:
        scores = tl.sigmoid(values)
    else:
        scores = tl.exp(values - tl.max(values, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    corrected = scores
    if correction_bias is not None:
        corrected += tl.load(correction_bias + experts, is_expert, 0.0)
    if ROUTER.num_groups > 1:
        is_expert &= _in_top_groups(tl.where(is_expert, corrected, float("-inf")), ROUTER)
    remaining = _ranking_keys(corrected, is_expert)
    chosen = tl.zeros(ranks.shape, tl.int32)
    TOP_K: tl.constexpr = ROUTER.top_k
    for rank in tl.static_range(TOP_K):
        expert, remaining = _take_largest(remaining, experts)
        chosen = tl.where(ranks == rank, expert, chosen)
    weights = tl.gather(scores, _places_of(chosen, ROUTER), 1)
    if ROUTER.renormalize:
        total = tl.sum(tl.where(is_expert & (remaining == _LOWEST_KEY), scores, 0.0), 1, keep_dims=True)
        weights /= total + _MIN_SCORE_SUM
    return chosen, weights


@triton.jit
def _places_of(experts, ROUTER: tl.constexpr):
    """Returns where these experts are among the padded groups."""
    return experts // ROUTER.group_size * ROUTER.padded_group_size + experts % ROUTER.group_size


@triton.jit
def _ranking_keys(scores, is_valid):
    keys = tl.maximum(_sortable(scores.to(tl.int32, bitcast=True)), _LOWEST_KEY + 1)
    return tl.where(is_valid, keys, _LOWEST_KEY)


@triton.jit
def _take_largest(keys, ids):
    """Returns the first id with the largest key along axis 1, and the keys without that one."""
    is_largest = keys == tl.max(keys, 1, keep_dims=True)
    first = tl.min(tl.where(is_largest, ids, _INDEX_MASK), 1, keep_dims=True)
    return first, tl.where(ids == first, _LOWEST_KEY, keys)


@triton.jit
def _in_top_groups(scores, ROUTER: tl.constexpr):
    """Returns whether each of the [warps, padded groups * padded group size] scores is in a top group."""
    groups = tl.reshape(scores, (scores.shape[0], ROUTER.padded_groups, ROUTER.padded_group_size))
    best = tl.max(groups, 2, keep_dims=True)
    others = tl.max(tl.where(groups == best, float("-inf"), groups), 2, keep_dims=True)
    second = tl.where(tl.sum((groups == best).to(tl.int32), 2, keep_dims=True) > 1, best, others)
    ids = tl.arange(0, ROUTER.padded_groups)[None, :, None]
    remaining = _ranking_keys(best + second, ids < ROUTER.num_groups)
    TOP_GROUPS: tl.constexpr = ROUTER.top_groups
    for _ in tl.static_range(TOP_GROUPS):
        remaining = _take_largest(remaining, ids)[1]
    return tl.reshape(tl.broadcast_to(remaining == _LOWEST_KEY, groups.shape), scores.shape)


@triton.jit
def route(logits, correction_bias, expert_scales, topk_ids, topk_weights, ROUTER: tl.constexpr):
    """One program of one warp per token."""
    token, ranks = tl.program_id(0), tl.arange(0, ROUTER.padded_top_k)[None, :]
    pdl_wait()
    experts, weights = choose_experts(logits + token * ROUTER.num_experts, correction_bias, ranks, ROUTER)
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


@triton.jit(do_not_specialize=["first_expert", "num_held"], do_not_specialize_on_alignment=["slots"])
def list_pairs(topk_ids, sorted_pairs, tiles, first_expert, num_held, slots):
    """Like `sort_pairs`, but each pair gets a tile of its own, so an unused expert has none."""
    pair = tl.program_id(0)
    pdl_wait()
    expert = local_expert(tl.load(topk_ids + pair), first_expert, num_held)
    tl.store(sorted_pairs + pair, pair)
    tl.store(tiles + 2 * pair, stack_index(tl.minimum(expert, num_held - 1), slots))
    tl.store(tiles + 2 * pair + 1, (expert < num_held).to(tl.int32))


@triton.jit
def _load_choices(topk_ids, tokens, ranks, num_tokens, ROUTER: tl.constexpr):
    mask = (tokens[:, None] < num_tokens) & ((ranks < ROUTER.top_k) | (ROUTER.top_k == ROUTER.padded_top_k))
    return tl.load(topk_ids + tokens[:, None] * ROUTER.top_k + ranks, mask, -1)
