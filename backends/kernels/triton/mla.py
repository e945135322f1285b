"""Multi-head latent attention (MLA): writing a token's latent to the cache, and decoding on the latents."""

import triton
import triton.language as tl

from backends.kernels.triton.attention import accumulate, initial_state, store_results
from backends.kernels.triton.attention_plan import load_item, load_members
from backends.kernels.triton.hardware import pdl_wait


@triton.jit
def _rms_norm(source, weight, epsilon, SIZE: tl.constexpr):
    dims = tl.arange(0, triton.next_power_of_2(SIZE))
    values = tl.load(source + dims, dims < SIZE, 0.0).to(tl.float32)
    inv_rms = tl.rsqrt(tl.sum(values * values) / SIZE + epsilon)
    return values * inv_rms * tl.load(weight + dims, dims < SIZE, 0.0), dims


@triton.jit
def norm_and_cache_latent(
    projected, token_stride, latent_norm, query_norm, cos_sin, slot_mapping, keys, latents, query_latents,
    epsilon, LATENT_DIM: tl.constexpr, ROPE_DIM: tl.constexpr, QUERY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr, INTERLEAVED: tl.constexpr, STORE: tl.constexpr,
):  # fmt: skip
    """One program per token. The cache has one head, so a slot is a row of `keys` and of `latents`."""
    PAIRS: tl.constexpr = ROPE_DIM // 2
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(PAIRS))
    if INTERLEAVED:
        first_dim, second_dim = 2 * pair, 2 * pair + 1
    else:
        first_dim, second_dim = pair, pair + PAIRS
    source, is_pair = projected + token * token_stride, pair < PAIRS
    key = source + LATENT_DIM
    pdl_wait()
    slot = tl.load(slot_mapping + token).to(tl.int64)
    first, second = tl.load(key + first_dim, is_pair, 0.0), tl.load(key + second_dim, is_pair, 0.0)
    cos = tl.load(cos_sin + token * HEAD_DIM + pair, is_pair, 0.0)
    sin = tl.load(cos_sin + token * HEAD_DIM + HEAD_DIM // 2 + pair, is_pair, 0.0)
    first, second = first * cos - second * sin, second * cos + first * sin
    latent, dims = _rms_norm(source, latent_norm, epsilon, LATENT_DIM)
    if query_norm is not None:
        query, query_dims = _rms_norm(key + ROPE_DIM, query_norm, epsilon, QUERY_DIM)
        tl.store(query_latents + token * QUERY_DIM + query_dims, query, query_dims < QUERY_DIM)
    if STORE:
        if slot < 0:
            return
        source, key = latents + slot * LATENT_DIM, keys + slot * ROPE_DIM
    else:
        tl.debug_barrier()  # Several warps load each pair, and none may see it rotated.
    tl.store(source + dims, latent, dims < LATENT_DIM)
    tl.store(key + first_dim, first, is_pair)
    tl.store(key + second_dim, second, is_pair)


@triton.jit
def _load_queries(queries, seq, heads, is_query, SIZE: tl.constexpr):
    start, token_stride, head_stride = queries
    dims = tl.arange(0, triton.next_power_of_2(max(SIZE, 16)))[None, :]
    sources = start + seq.to(tl.int64) * token_stride + heads[:, None] * head_stride + dims
    return tl.load(sources, is_query[:, None] & (dims < SIZE), 0.0)


@triton.jit
def latent_decode(
    latent_queries, rope_queries, cache, items, members, block_tables, output, partials, lse, scale,
    NUM_HEADS: tl.constexpr, LATENT_DIM: tl.constexpr, ROPE_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_TOKENS: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    """One program per tile of heads and work item (see `attention_plan.py`). An item has one decode.

    All heads read the same latents, but the registers hold the queries and outputs of only a few. The
    programs of an item are adjacent, so all but the first find its latents in the L2 cache.
    """
    HEAD_TILES: tl.constexpr = (NUM_HEADS + TILE_HEADS - 1) // TILE_HEADS
    member, num_members, table_start, start, stop, split = load_item(items, tl.program_id(0) // HEAD_TILES)
    pdl_wait()
    if num_members == 0:
        return
    seq, _, first_partial, num_partials = load_members(members, member, True)
    heads = tl.program_id(0) % HEAD_TILES * TILE_HEADS + tl.arange(0, TILE_HEADS)
    is_query = heads < NUM_HEADS
    latent_query = _load_queries(latent_queries, seq, heads, is_query, LATENT_DIM)
    rope_query = _load_queries(rope_queries, seq, heads, is_query, ROPE_DIM)
    state = accumulate(
        initial_state(None, heads, False, TILE_HEADS, latent_query.shape[1]), rope_query, stop - 1, cache, 0,
        0, block_tables + table_start, start, stop, scale, 1, ROPE_DIM, BLOCK_TOKENS, TILE_TOKENS,
        rope_query.shape[1], FORMAT, 0.0, 0, True, latent_query, LATENT_DIM,
    )  # fmt: skip
    targets = seq * NUM_HEADS + heads, (first_partial + split) * NUM_HEADS + heads
    is_final, is_partial = is_query & (num_partials == 1), is_query & (num_partials > 1)
    store_results(state, output, partials, lse, targets, 0, is_final, is_partial, LATENT_DIM)
