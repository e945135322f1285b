"""Paged attention, with FlashAttention's online softmax in base 2.

`queries` is a view into a wider projection, so its tokens are `query_stride` elements apart.
`cache` is a tuple of keys, values and their scales; an unquantized cache passes placeholders for the scales.

A tile's rows are pairs of a token and a query head of one KV head, so they share every key that is loaded.
To occupy all SMs, the keys may be split among programs. Each then writes a partial result and its
log-sum-exp, as [partial, head, head_dim] and [partial, head], and `merge_partials` combines a token's.

A block that lies wholly before the first query's window may belong to another sequence by now, and has no
entry in the block table. No kernel reads either.
"""

import triton
import triton.language as tl

from backends.kernels.triton.attention_plan import load_item, load_members
from backends.kernels.triton.hardware import pdl_wait

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _cache_offsets(block, kv_head, tokens, NUM_KV_HEADS: tl.constexpr, BLOCK_TOKENS: tl.constexpr):
    return block.to(tl.int64) * (NUM_KV_HEADS * BLOCK_TOKENS) + (
        kv_head * BLOCK_TOKENS + tokens % BLOCK_TOKENS
    )


@triton.jit
def _load_codes(cache, offsets, dims, mask, like, HEAD_DIM: tl.constexpr, FORMAT: tl.constexpr):
    """Loads [tokens, head_dim] without the scales (see `KVCache`). FP8 values come out divided by 256."""
    if FORMAT == "Q4":
        HALF: tl.constexpr = HEAD_DIM // 2
        codes = tl.load(cache + offsets[:, None] * HALF + dims % HALF, mask, 0)
        unscaled = tl.where(dims < HALF, codes & 15, codes >> 4).to(tl.float16) - 7.5
    elif FORMAT == "Q8":
        unscaled = tl.load(cache + offsets[:, None] * HEAD_DIM + dims, mask, 0).to(tl.float16) - 128
    elif FORMAT == "FP8":
        bits = tl.load(cache + offsets[:, None] * HEAD_DIM + dims, mask, 0).to(tl.uint16)
        unscaled = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True)
    else:
        unscaled = tl.load(cache + offsets[:, None] * HEAD_DIM + dims, mask, 0.0)
    return unscaled.to(like.dtype)


@triton.jit
def accumulate(
    state, query, last_visible, cache, kv_head, first_dim, block_table, start, stop, scale,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    TILE_TOKENS: tl.constexpr, PADDED_DIM: tl.constexpr, FORMAT: tl.constexpr, SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr, MASKED: tl.constexpr, latent_query=None, LATENT_DIM: tl.constexpr = 0, lookahead=0,
):  # fmt: skip
    """Adds tokens `start` to `stop` of one KV head to the online softmax in `state`.

    Unless MASKED, the range must be whole tiles that every query may see. Slots past `stop` are never loaded,
    because they may hold NaN. A token's scales are applied to its score and its probability, so the dot
    products use the raw codes. The accumulator holds the values' dimensions from `first_dim` on.

    In MLA the values are latents of LATENT_DIM, whose products with `latent_query` add to the scores.
    """
    VALUE_DIM: tl.constexpr = LATENT_DIM if LATENT_DIM else HEAD_DIM
    CODE_SCALE: tl.constexpr = 256.0 if FORMAT == "FP8" else 1.0
    SCALED: tl.constexpr = FORMAT != "FP16"
    qk_scale = (SOFT_CAP if SOFT_CAP > 0 else scale) * LOG2_E  # applied last, where it costs no instruction
    keys, values, key_scales, value_scales = cache
    acc, row_max, row_sum = state
    key_dims = tl.arange(0, PADDED_DIM)[None, :]
    value_dims = first_dim + tl.arange(0, acc.shape[1])[None, :]
    for tile_start in range(start, stop, TILE_TOKENS):
        tokens = tile_start + tl.arange(0, TILE_TOKENS)
        key_mask, value_mask = key_dims < HEAD_DIM, value_dims < VALUE_DIM
        if MASKED:
            block = tl.load(block_table + tokens // BLOCK_TOKENS, tokens < stop, 0)
            exists = (tokens < stop)[:, None]
            key_mask, value_mask = key_mask & exists, value_mask & exists
        else:
            block = tl.load(block_table + tokens // BLOCK_TOKENS)
        offsets = _cache_offsets(block, kv_head, tokens, NUM_KV_HEADS, BLOCK_TOKENS)
        key = _load_codes(keys, offsets, key_dims, key_mask, query, HEAD_DIM, FORMAT)
        value = _load_codes(values, offsets, value_dims, value_mask, query, VALUE_DIM, FORMAT)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if SCALED:
            scores *= (tl.load(key_scales + offsets, tokens < stop, 0.0) * CODE_SCALE)[None, :]
        if LATENT_DIM:
            latent_scores = tl.dot(latent_query, tl.trans(value), input_precision="ieee")
            if SCALED:
                latent_scores *= (tl.load(value_scales + offsets, tokens < stop, 0.0) * CODE_SCALE)[None, :]
            scores += latent_scores
        if SOFT_CAP > 0:  # tanh(x) is 2 * sigmoid(2x) - 1
            scores = 2 * tl.sigmoid(scores * (2 * scale / SOFT_CAP)) - 1
        if MASKED:
            scores = tl.where(tokens[None, :] <= last_visible + lookahead, scores, float("-inf"))
            if WINDOW:
                scores = tl.where(tokens[None, :] > last_visible - WINDOW, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * qk_scale)
        probs = tl.exp2(scores * qk_scale - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        row_sum = row_sum * alpha + tl.sum(probs, 1)
        if SCALED:
            probs *= (tl.load(value_scales + offsets, tokens < stop, 0.0) * CODE_SCALE)[None, :]
        acc = tl.dot(probs.to(value.dtype), value, acc * alpha[:, None], input_precision="ieee")
        row_max = new_max
    return acc, row_max, row_sum


@triton.jit
def initial_state(sinks, heads, has_sink, ROWS: tl.constexpr, DIMS: tl.constexpr):
    """A sink starts the softmax as if it were a key whose value is zero."""
    # A finite initial maximum avoids inf - inf for a query that has seen no key yet.
    row_max, row_sum = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        row_max = tl.maximum(row_max, tl.load(sinks + heads, has_sink, float("-inf")) * LOG2_E)
        row_sum += 1  # Without a sink, the first key's maximum scales this down to 0.
    return tl.zeros([ROWS, DIMS], tl.float32), row_max, row_sum


@triton.jit
def store_results(
    state, output, partials, lse, heads, first_dim, is_final, is_partial, HEAD_DIM: tl.constexpr
):
    """`heads` has each row's index among the heads of `output`, and among those of `partials`."""
    acc, row_max, row_sum = state
    row_sum = tl.maximum(row_sum, 1.0)  # The maximum adds 1 to the sum, so only a row without keys changes.
    acc /= row_sum[:, None]
    dims = first_dim + tl.arange(0, acc.shape[1])[None, :]
    tl.store(output + heads[0][:, None] * HEAD_DIM + dims, acc, is_final[:, None] & (dims < HEAD_DIM))
    tl.store(partials + heads[1][:, None] * HEAD_DIM + dims, acc, is_partial[:, None] & (dims < HEAD_DIM))
    tl.store(lse + heads[1], row_max + tl.log2(row_sum), is_partial)


@triton.jit
def _decode_tile(
    queries, query_stride, cache, item, members, block_tables, output, partials, lse, scale, sinks,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_TOKENS: tl.constexpr, PADDED_DIM: tl.constexpr, FORMAT: tl.constexpr,
    SOFT_CAP: tl.constexpr, WINDOW: tl.constexpr, SHARED: tl.constexpr,
):  # fmt: skip
    """Unless SHARED, the item has one member, whose fields are scalars and so take far fewer registers."""
    QUERIES_PER_KV: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    member, num_members, table_start, start, stop, split = item
    kv_head, rows = tl.program_id(0) % NUM_KV_HEADS, tl.arange(0, TILE_ROWS)
    if SHARED:
        is_query, heads = rows < num_members * QUERIES_PER_KV, rows % QUERIES_PER_KV
        seq, seq_len, first_partial, num_partials = load_members(
            members, member + rows // QUERIES_PER_KV, is_query
        )
        # With a window there is no shared prefix, so a split ends with a whole tile or after its last query.
        last_visible = (seq_len if WINDOW else tl.minimum(seq_len, stop))[:, None] - 1
    else:
        is_query, heads, last_visible = rows < QUERIES_PER_KV, rows, stop - 1
        seq, _, first_partial, num_partials = load_members(members, member, True)
    heads += kv_head * QUERIES_PER_KV
    dims = tl.arange(0, PADDED_DIM)[None, :]
    sources = seq.to(tl.int64) * query_stride + heads * HEAD_DIM
    query = tl.load(queries + sources[:, None] + dims, is_query[:, None] & (dims < HEAD_DIM), 0.0)
    state = accumulate(
        initial_state(sinks, heads, is_query & (split == 0), TILE_ROWS, PADDED_DIM), query, last_visible,
        cache, kv_head, 0, block_tables + table_start, start, stop, scale, NUM_KV_HEADS, HEAD_DIM,
        BLOCK_TOKENS, TILE_TOKENS, PADDED_DIM, FORMAT, SOFT_CAP, WINDOW if SHARED else 0, True,
    )  # fmt: skip
    targets = seq * NUM_HEADS + heads, (first_partial + split) * NUM_HEADS + heads
    is_final, is_partial = is_query & (num_partials == 1), is_query & (num_partials > 1)
    store_results(state, output, partials, lse, targets, 0, is_final, is_partial, HEAD_DIM)


@triton.jit
def decode(
    items, queries, query_stride, cache, members, block_tables, output, partials, lse, scale, sinks,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_TOKENS: tl.constexpr, PADDED_DIM: tl.constexpr, FORMAT: tl.constexpr,
    SOFT_CAP: tl.constexpr, WINDOW: tl.constexpr, FEW_ROWS: tl.constexpr, SHARED: tl.constexpr,
):  # fmt: skip
    """One program per KV head and work item (see `attention_plan.py`). Most items need only FEW_ROWS.

    Unless SHARED, no item has more than one member.
    """
    item = load_item(items, tl.program_id(0) // NUM_KV_HEADS)
    pdl_wait()
    if item[1] == 0:
        return
    if not SHARED or FEW_ROWS == TILE_ROWS or item[1] * (NUM_HEADS // NUM_KV_HEADS) <= FEW_ROWS:
        _decode_tile(
            queries, query_stride, cache, item, members, block_tables, output, partials, lse, scale, sinks,
            NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, BLOCK_TOKENS, FEW_ROWS, TILE_TOKENS, PADDED_DIM, FORMAT,
            SOFT_CAP, WINDOW, SHARED,
        )  # fmt: skip
    else:
        _decode_tile(
            queries, query_stride, cache, item, members, block_tables, output, partials, lse, scale, sinks,
            NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, BLOCK_TOKENS, TILE_ROWS, TILE_TOKENS, PADDED_DIM, FORMAT,
            SOFT_CAP, WINDOW, True,
        )  # fmt: skip


@triton.jit
def decode_shared(
    items, num_items, queries, query_stride, cache, members, block_tables, output, partials, lse, scale,
    sinks, NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_TOKENS: tl.constexpr, PADDED_DIM: tl.constexpr,
    FORMAT: tl.constexpr, SOFT_CAP: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """Takes a large batch's items that have several members. Often there are none, so its grid is small."""
    count = tl.load(num_items)
    pdl_wait()
    for index in range(tl.program_id(0) // NUM_KV_HEADS, count, tl.num_programs(0) // NUM_KV_HEADS):
        _decode_tile(
            queries, query_stride, cache, load_item(items, index), members, block_tables, output, partials,
            lse, scale, sinks, NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, BLOCK_TOKENS, TILE_ROWS, TILE_TOKENS,
            PADDED_DIM, FORMAT, SOFT_CAP, WINDOW, True,
        )  # fmt: skip


@triton.jit
def prefill_keys(
    first_row, query_len, seq_len, split, num_splits, QUERIES_PER_KV: tl.constexpr, TILE_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, TILE_TOKENS: tl.constexpr, WINDOW: tl.constexpr, lookahead=0,
):  # fmt: skip
    """Returns the range of keys for a tile of rows and a split. All splits but the last are whole tiles."""
    cached, start = seq_len - query_len, 0
    if WINDOW:
        first_visible = tl.maximum(cached + first_row // QUERIES_PER_KV + 1 - WINDOW, 0)
        start = first_visible // BLOCK_TOKENS * BLOCK_TOKENS
    stop = tl.minimum(seq_len, cached + (first_row + TILE_ROWS - 1) // QUERIES_PER_KV + 1 + lookahead)
    split_tokens = ((stop - start - 1) // (num_splits * TILE_TOKENS) + 1) * TILE_TOKENS
    start += split * split_tokens
    return start, tl.minimum(stop, start + split_tokens)


@triton.jit(do_not_specialize=["first_seq", "num_splits"])
def prefill(
    queries, query_stride, cache, query_start_loc, seq_lens, block_table_starts, block_tables,
    output, partials, lse, first_seq, num_splits, scale, sinks,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_TOKENS: tl.constexpr, PADDED_DIM: tl.constexpr, DIM_SPLITS: tl.constexpr,
    FORMAT: tl.constexpr, SOFT_CAP: tl.constexpr, WINDOW: tl.constexpr, lookahead=None,
):  # fmt: skip
    """One program per KV head and split, tile of rows, and sequence.

    DIM_SPLITS programs share a tile's outputs if they exceed the registers, and each computes all scores.
    """
    QUERIES_PER_KV: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    TILE_DIMS: tl.constexpr = PADDED_DIM // DIM_SPLITS
    pdl_wait()
    program, seq = tl.program_id(0) // DIM_SPLITS, first_seq + tl.program_id(2)
    kv_head, split = program % NUM_KV_HEADS, program // NUM_KV_HEADS
    first_dim = tl.program_id(0) % DIM_SPLITS * TILE_DIMS if DIM_SPLITS > 1 else 0
    query_start = tl.load(query_start_loc + seq)
    query_len = tl.load(query_start_loc + seq + 1) - query_start
    # The last queries see the most keys, so they start first and the short programs fill the gaps.
    first_row = (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE_ROWS
    if first_row >= query_len * QUERIES_PER_KV:
        return
    seq_len, block_table = tl.load(seq_lens + seq), block_tables + tl.load(block_table_starts + seq)

    rows = first_row + tl.arange(0, TILE_ROWS)
    tokens, heads = rows // QUERIES_PER_KV, kv_head * QUERIES_PER_KV + rows % QUERIES_PER_KV
    is_query, dims = tokens < query_len, tl.arange(0, PADDED_DIM)[None, :]
    sources = (query_start + tokens).to(tl.int64) * query_stride + heads * HEAD_DIM
    query = tl.load(queries + sources[:, None] + dims, is_query[:, None] & (dims < HEAD_DIM), 0.0)

    row_lookahead, tile_lookahead = 0, 0
    if lookahead is not None:
        row_lookahead = tl.load(lookahead + query_start + tokens, is_query, 0)[:, None]
        last_token = tl.minimum((first_row + TILE_ROWS - 1) // QUERIES_PER_KV, query_len - 1)
        tile_lookahead = tl.load(lookahead + query_start + last_token)
    start, stop = prefill_keys(
        first_row, query_len, seq_len, split, num_splits,
        QUERIES_PER_KV, TILE_ROWS, BLOCK_TOKENS, TILE_TOKENS, WINDOW, tile_lookahead,
    )  # fmt: skip
    state, cached = initial_state(sinks, heads, split == 0, TILE_ROWS, TILE_DIMS), seq_len - query_len
    if not WINDOW:
        masked_from = tl.minimum(cached + first_row // QUERIES_PER_KV, stop) // TILE_TOKENS * TILE_TOKENS
        state = accumulate(
            state, query, 0, cache, kv_head, first_dim, block_table, start, masked_from, scale,
            NUM_KV_HEADS, HEAD_DIM, BLOCK_TOKENS, TILE_TOKENS, PADDED_DIM, FORMAT, SOFT_CAP, 0, False,
        )  # fmt: skip
        start = tl.maximum(start, masked_from)
    state = accumulate(
        state, query, (cached + tokens)[:, None], cache, kv_head, first_dim, block_table, start, stop, scale,
        NUM_KV_HEADS, HEAD_DIM, BLOCK_TOKENS, TILE_TOKENS, PADDED_DIM, FORMAT, SOFT_CAP, WINDOW, True,
        lookahead=row_lookahead,
    )  # fmt: skip
    tokens += query_start
    partial = (tokens - first_seq) * num_splits + split  # Each earlier sequence is a decode of one token.
    targets = tokens.to(tl.int64) * NUM_HEADS + heads, partial * NUM_HEADS + heads
    no_rows = tl.zeros([TILE_ROWS], tl.int1)
    if num_splits == 1:
        store_results(state, output, partials, lse, targets, first_dim, is_query, no_rows, HEAD_DIM)
    else:
        store_results(state, output, partials, lse, targets, first_dim, no_rows, is_query, HEAD_DIM)


@triton.jit(do_not_specialize=["first_token", "num_splits"])
def merge_partials(
    partials, lse, members, output, first_token, num_splits,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TILE_SPLITS: tl.constexpr, TILE_HEADS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
):  # fmt: skip
    """Averages the partial results of one token, tile of heads and tile of dimensions, by their log-sum-exp.

    Decodes are described by `members`. Without it, each token from `first_token` on has `num_splits` results.
    """
    if members is None:
        token, first, count = first_token + tl.program_id(0), tl.program_id(0) * num_splits, num_splits
    else:
        token, _, first, count = load_members(members, tl.program_id(0), True)
    pdl_wait()
    if count == 1:
        return
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None, None]
    dims = tl.program_id(2) * TILE_DIMS + tl.arange(0, TILE_DIMS)[None, None, :]
    exists = (heads < NUM_HEADS) & (dims < HEAD_DIM)
    acc = tl.zeros([TILE_HEADS, 1, TILE_DIMS], tl.float32)
    top, total = tl.full([TILE_HEADS, 1, 1], -1e30, tl.float32), tl.zeros([TILE_HEADS, 1, 1], tl.float32)
    for start in range(0, count, TILE_SPLITS):
        splits = start + tl.arange(0, TILE_SPLITS)[None, :, None]
        sources = (first + splits) * NUM_HEADS + heads
        logits = tl.load(lse + sources, (splits < count) & (heads < NUM_HEADS), float("-inf"))
        results = tl.load(partials + sources * HEAD_DIM + dims, (splits < count) & exists, 0.0)
        new_top = tl.maximum(top, tl.max(logits, 1, keep_dims=True))
        weights, alpha = tl.exp2(logits - new_top), tl.exp2(top - new_top)
        acc = acc * alpha + tl.sum(results * weights, 1, keep_dims=True)
        top, total = new_top, total * alpha + tl.sum(weights, 1, keep_dims=True)
    output += (token.to(tl.int64) * NUM_HEADS + heads) * HEAD_DIM + dims
    tl.store(output, acc / tl.maximum(total, 1.0), exists)
