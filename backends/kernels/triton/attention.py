"""Paged attention, with FlashAttention's online softmax in base 2.

`queries` is a view into a wider projection, so its tokens are `query_stride` elements apart.
`cache` is a tuple of keys, values and their scales; an unquantized cache passes placeholders for the scales.
In the format "gathered", keys and values are tensor descriptors of what `gather` wrote, and `block_table` is
the sequence's first row there.

A block that lies wholly before the first query's window may belong to another sequence by now, and has no
entry in the block table. No kernel reads either.
"""

import triton
import triton.language as tl

from backends.kernels.triton.hardware import pdl_wait

_LOG2_E = tl.constexpr(1.4426950408889634)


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
def _accumulate(
    state, query, last_visible, cache, kv_head, first_dim, block_table, start, stop, scale,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    TILE_TOKENS: tl.constexpr, PADDED_DIM: tl.constexpr, FORMAT: tl.constexpr, SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Adds tokens `start` to `stop` of one KV head to the online softmax in `state`.

    Unless MASKED, the range must be whole tiles that every query may see. Slots past `stop` are never loaded,
    because they may hold NaN. A token's scales are applied to its score and its probability, so the dot
    products use the raw codes. The accumulator holds the values' dimensions from `first_dim` on.
    """
    CODE_SCALE: tl.constexpr = 256.0 if FORMAT == "FP8" else 1.0
    SCALED: tl.constexpr = FORMAT != "FP16" and FORMAT != "gathered"
    qk_scale = (SOFT_CAP if SOFT_CAP > 0 else scale) * _LOG2_E  # applied last, where it costs no instruction
    keys, values, key_scales, value_scales = cache
    acc, row_max, row_sum = state
    key_dims = tl.arange(0, PADDED_DIM)[None, :]
    value_dims = first_dim + tl.arange(0, acc.shape[1])[None, :]
    for tile_start in range(start, stop, TILE_TOKENS):
        tokens = tile_start + tl.arange(0, TILE_TOKENS)
        if FORMAT == "gathered":
            key = keys.load([block_table + tile_start, kv_head * HEAD_DIM])
            value = values.load([block_table + tile_start, kv_head * HEAD_DIM + first_dim])
        else:
            key_mask, value_mask = key_dims < HEAD_DIM, value_dims < HEAD_DIM
            if MASKED:
                block = tl.load(block_table + tokens // BLOCK_TOKENS, tokens < stop, 0)
                exists = (tokens < stop)[:, None]
                key_mask, value_mask = key_mask & exists, value_mask & exists
            else:
                block = tl.load(block_table + tokens // BLOCK_TOKENS)
            offsets = _cache_offsets(block, kv_head, tokens, NUM_KV_HEADS, BLOCK_TOKENS)
            key = _load_codes(keys, offsets, key_dims, key_mask, query, HEAD_DIM, FORMAT)
            value = _load_codes(values, offsets, value_dims, value_mask, query, HEAD_DIM, FORMAT)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if SCALED:
            scores *= (tl.load(key_scales + offsets, tokens < stop, 0.0) * CODE_SCALE)[None, :]
        if SOFT_CAP > 0:  # tanh(x) is 2 * sigmoid(2x) - 1
            scores = 2 * tl.sigmoid(scores * (2 * scale / SOFT_CAP)) - 1
        if MASKED:
            scores = tl.where(tokens[None, :] <= last_visible, scores, float("-inf"))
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
def _initial_state(sinks, heads, has_sink, ROWS: tl.constexpr, DIMS: tl.constexpr):
    """A sink starts the softmax as if it were a key whose value is zero. `heads` is a scalar or [ROWS]."""
    # A finite initial maximum avoids inf - inf for a query that has seen no key yet.
    row_max, row_sum = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        row_max = tl.maximum(row_max, tl.load(sinks + heads, has_sink, float("-inf")) * _LOG2_E)
        row_sum += 1  # Without a sink, the first key's maximum scales this down to 0.
    return tl.zeros([ROWS, DIMS], tl.float32), row_max, row_sum


@triton.jit
def decode(
    queries, query_stride, cache, seq_lens, block_table_starts, block_tables, output, lse, scale, sinks,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_TOKENS: tl.constexpr, PADDED_DIM: tl.constexpr, FORMAT: tl.constexpr,
    SOFT_CAP: tl.constexpr, WINDOW: tl.constexpr, FIRST_POSITION: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """Split-KV decoding: one program per KV head, sequence and split of the context.

    Query heads that share a KV head are processed together, so each key is read once. `output` is [sequences,
    heads, splits, head_dim]. With SPLIT, `merge_splits` combines the splits.
    """
    QUERIES_PER_KV: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    pdl_wait()
    kv_head, seq, split, num_splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    seq_len = tl.load(seq_lens + seq)
    first_visible = tl.maximum(seq_len - WINDOW, FIRST_POSITION) if WINDOW else FIRST_POSITION
    split_tokens = tl.cdiv(seq_len - first_visible, num_splits * TILE_TOKENS) * TILE_TOKENS
    start = first_visible + split * split_tokens
    stop = tl.minimum(seq_len, start + split_tokens)

    lanes = tl.arange(0, TILE_HEADS)
    heads = kv_head * QUERIES_PER_KV + lanes
    dims = tl.arange(0, PADDED_DIM)[None, :]
    mask = (lanes < QUERIES_PER_KV)[:, None] & (dims < HEAD_DIM)
    query = tl.load(queries + seq.to(tl.int64) * query_stride + heads[:, None] * HEAD_DIM + dims, mask, 0.0)
    has_sink = (lanes < QUERIES_PER_KV) & (split == 0)  # The merge must count it only once.

    acc, row_max, row_sum = _accumulate(
        _initial_state(sinks, heads, has_sink, TILE_HEADS, PADDED_DIM), query, stop - 1,
        cache, kv_head, 0, block_tables + tl.load(block_table_starts + seq), start, stop, scale,
        NUM_KV_HEADS, HEAD_DIM, BLOCK_TOKENS, TILE_TOKENS, PADDED_DIM, FORMAT, SOFT_CAP, 0, True,
    )  # fmt: skip

    row_sum = tl.maximum(row_sum, 1.0)  # the maximum adds 1 to the sum, so only an empty split changes
    offsets = (seq.to(tl.int64) * NUM_HEADS + heads) * num_splits + split
    tl.store(output + offsets[:, None] * HEAD_DIM + dims, acc / row_sum[:, None], mask)
    if SPLIT:
        tl.store(lse + offsets, row_max + tl.log2(row_sum), lanes < QUERIES_PER_KV)


@triton.jit(do_not_specialize=["num_splits"])
def merge_splits(
    split_output, lse, output, num_splits,
    HEAD_DIM: tl.constexpr, MAX_SPLITS: tl.constexpr, TILE_DIMS: tl.constexpr,
):  # fmt: skip
    """Combines the splits of one sequence, head and tile of dimensions, weighted by their log-sum-exp."""
    pdl_wait()
    head = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, TILE_DIMS)
    if HEAD_DIM > TILE_DIMS:
        dims += tl.program_id(1) * TILE_DIMS
    split_lse = tl.load(lse + head * num_splits + split, split < num_splits, float("-inf"))
    probs = tl.exp2(split_lse - tl.max(split_lse))
    mask = (split < num_splits)[:, None] & (dims < HEAD_DIM)[None, :]
    results = tl.load(
        split_output + (head * num_splits + split)[:, None] * HEAD_DIM + dims[None, :], mask, 0.0
    )
    merged = tl.sum(results * probs[:, None], 0) / tl.sum(probs)
    tl.store(output + head * HEAD_DIM + dims, merged, dims < HEAD_DIM)


@triton.jit
def _gathered_start(
    block_table_starts, seq, first_seq, BLOCK_TOKENS: tl.constexpr, TILE_TOKENS: tl.constexpr
):
    """Returns a sequence's first row in the gathered buffer, where each has a spare tile for padding.

    The prefills' block tables must follow one another without gaps.
    """
    blocks_before = tl.load(block_table_starts + seq) - tl.load(block_table_starts + first_seq)
    return blocks_before * BLOCK_TOKENS + (seq - first_seq) * TILE_TOKENS


@triton.jit(do_not_specialize=["first_seq"])
def gather(
    cache, gathered, seq_lens, block_table_starts, block_tables, first_seq,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
):  # fmt: skip
    """Copies contexts from their blocks to [token, KV head, head_dim], padded with zeros to a whole tile.

    There is one program per tile of tokens, KV head and sequence.
    """
    pdl_wait()
    kv_head, seq = tl.program_id(1), first_seq + tl.program_id(2)
    seq_len = tl.load(seq_lens + seq)
    if tl.program_id(0) * TILE_TOKENS >= seq_len:
        return
    tokens = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
    dims = tl.arange(0, HEAD_DIM)[None, :]
    block = tl.load(
        block_tables + tl.load(block_table_starts + seq) + tokens // BLOCK_TOKENS, tokens < seq_len, 0
    )
    sources = _cache_offsets(block, kv_head, tokens, NUM_KV_HEADS, BLOCK_TOKENS) * HEAD_DIM + dims
    rows = _gathered_start(block_table_starts, seq, first_seq, BLOCK_TOKENS, TILE_TOKENS) + tokens
    targets = (rows.to(tl.int64) * NUM_KV_HEADS + kv_head) * HEAD_DIM + dims
    for half in tl.static_range(2):
        tl.store(gathered[half] + targets, tl.load(cache[half] + sources, tokens < seq_len, 0.0))


@triton.jit(do_not_specialize=["first_seq"])
def prefill(
    queries, query_stride, paged_cache, gathered_keys, gathered_values, query_start_loc, seq_lens,
    block_table_starts, block_tables, output, first_seq, scale, sinks,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    TILE_QUERIES: tl.constexpr, TILE_TOKENS: tl.constexpr, PADDED_DIM: tl.constexpr, DIM_SPLITS: tl.constexpr,
    FORMAT: tl.constexpr, SOFT_CAP: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """One program per head, tile of queries and sequence. Triton cannot pass descriptors in a tuple.

    DIM_SPLITS programs share a head's outputs if they exceed the registers, and each computes all scores.
    """
    TILE_DIMS: tl.constexpr = PADDED_DIM // DIM_SPLITS
    pdl_wait()
    head, seq = tl.program_id(0) // DIM_SPLITS, first_seq + tl.program_id(2)
    first_dim = tl.program_id(0) % DIM_SPLITS * TILE_DIMS if DIM_SPLITS > 1 else 0
    query_start = tl.load(query_start_loc + seq)
    query_len = tl.load(query_start_loc + seq + 1) - query_start
    # The last queries see the most keys, so they start first and the short programs fill the gaps.
    tile_start = (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE_QUERIES
    if tile_start >= query_len:
        return
    seq_len = tl.load(seq_lens + seq)
    tile_position = seq_len - query_len + tile_start

    lanes = tl.arange(0, TILE_QUERIES)[:, None]
    rows = (query_start + tile_start + lanes).to(tl.int64)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    is_query = tile_start + lanes < query_len
    query = tl.load(queries + rows * query_stride + head * HEAD_DIM + dims, is_query & (dims < HEAD_DIM), 0.0)

    kv_head = head // (NUM_HEADS // NUM_KV_HEADS)
    if FORMAT == "gathered":
        cache = (gathered_keys, gathered_values, paged_cache[2], paged_cache[3])
        block_table = _gathered_start(block_table_starts, seq, first_seq, BLOCK_TOKENS, TILE_TOKENS)
    else:
        cache, block_table = paged_cache, block_tables + tl.load(block_table_starts + seq)
    state = _initial_state(sinks, head, True, TILE_QUERIES, TILE_DIMS)
    if WINDOW:
        masked_from = tl.maximum(tile_position + 1 - WINDOW, 0) // BLOCK_TOKENS * BLOCK_TOKENS
    else:
        masked_from = tile_position // TILE_TOKENS * TILE_TOKENS
        state = _accumulate(
            state, query, 0, cache, kv_head, first_dim, block_table, 0, masked_from, scale,
            NUM_KV_HEADS, HEAD_DIM, BLOCK_TOKENS, TILE_TOKENS, PADDED_DIM, FORMAT, SOFT_CAP, 0, False,
        )  # fmt: skip
    stop = tl.minimum(seq_len, tile_position + TILE_QUERIES)
    acc, _, row_sum = _accumulate(
        state, query, tile_position + lanes, cache, kv_head, first_dim, block_table, masked_from, stop,
        scale, NUM_KV_HEADS, HEAD_DIM, BLOCK_TOKENS, TILE_TOKENS, PADDED_DIM, FORMAT, SOFT_CAP, WINDOW, True,
    )  # fmt: skip
    output_dims = first_dim + tl.arange(0, TILE_DIMS)[None, :]
    output += (rows * NUM_HEADS + head) * HEAD_DIM + output_dims
    tl.store(output, acc / row_sum[:, None], is_query & (output_dims < HEAD_DIM))
