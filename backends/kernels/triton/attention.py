"""Attention over a paged cache, with the softmax kept as a running maximum and sum, in base 2.

`queries` is a view into the fused projection, so its rows are HEADS + 2 * KV_HEADS heads apart.
`cache` is keys, values and their scales, for which a 16-bit cache passes anything. In the format
"gathered", keys and values are descriptors of what `gather` wrote, and `pages` is the first row there.
"""

import triton
import triton.language as tl

from backends.kernels.triton.overlap import await_inputs


@triton.jit
def _places(page, kv_head, tokens, KV_HEADS: tl.constexpr, PAGE_TOKENS: tl.constexpr):
    return page.to(tl.int64) * (KV_HEADS * PAGE_TOKENS) + (kv_head * PAGE_TOKENS + tokens % PAGE_TOKENS)


@triton.jit
def _load_levels(cache, places, channels, inside, like, HEAD_SIZE: tl.constexpr, FORMAT: tl.constexpr):
    """[tokens, channels] before their scales, as model/cache.py defines them. FP8 comes at 1/256."""
    if FORMAT == "Q4":
        HALF: tl.constexpr = HEAD_SIZE // 2
        codes = tl.load(cache + places[:, None] * HALF + channels % HALF, inside, 0)
        levels = tl.where(channels < HALF, codes & 15, codes >> 4).to(tl.float16) - 7.5
    elif FORMAT == "Q8":
        levels = tl.load(cache + places[:, None] * HEAD_SIZE + channels, inside, 0).to(tl.float16) - 128
    elif FORMAT == "FP8":
        bits = tl.load(cache + places[:, None] * HEAD_SIZE + channels, inside, 0).to(tl.uint16)
        levels = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True)
    else:
        levels = tl.load(cache + places[:, None] * HEAD_SIZE + channels, inside, 0.0)
    return levels.to(like.dtype)


@triton.jit
def _accumulate(
    state,
    query,
    last_seen,
    cache,
    kv_head,
    pages,
    start,
    stop,
    scale,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    FORMAT: tl.constexpr,
    SCORE_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Folds tokens `start` to `stop` of one KV head into `state`.

    Unless MASKED, the range is whole blocks that every query sees. What lies past `stop` in a page is never
    loaded: it may be anything, and zero times NaN is not zero. A token's scales go on its score and on
    its weight, so codes enter the products as they are.
    """
    LOG2_E: tl.constexpr = 1.4426950408889634
    UNIT: tl.constexpr = 256.0 if FORMAT == "FP8" else 1.0
    SCALED: tl.constexpr = FORMAT != "FP16" and FORMAT != "gathered"
    gain = (SCORE_CAP if SCORE_CAP > 0 else scale) * LOG2_E  # applied last, where it costs no instruction
    keys, values, key_scales, value_scales = cache
    weighted, peak, total = state
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    for block_start in range(start, stop, BLOCK_TOKENS):
        tokens = block_start + tl.arange(0, BLOCK_TOKENS)
        if FORMAT == "gathered":
            key = keys.load([pages + block_start, kv_head * HEAD_SIZE])
            value = values.load([pages + block_start, kv_head * HEAD_SIZE])
        else:
            inside = channels < HEAD_SIZE
            if MASKED:
                page = tl.load(pages + tokens // PAGE_TOKENS, tokens < stop, 0)
                inside = inside & (tokens < stop)[:, None]
            else:
                page = tl.load(pages + tokens // PAGE_TOKENS)
            places = _places(page, kv_head, tokens, KV_HEADS, PAGE_TOKENS)
            key = _load_levels(keys, places, channels, inside, query, HEAD_SIZE, FORMAT)
            value = _load_levels(values, places, channels, inside, query, HEAD_SIZE, FORMAT)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if SCALED:
            scores *= (tl.load(key_scales + places, tokens < stop, 0.0) * UNIT)[None, :]
        if SCORE_CAP > 0:  # tanh(x) is 2 * sigmoid(2x) - 1
            scores = 2 * tl.sigmoid(scores * (2 * scale / SCORE_CAP)) - 1
        if MASKED:
            scores = tl.where(tokens[None, :] <= last_seen, scores, float("-inf"))
            if WINDOW:
                scores = tl.where(tokens[None, :] > last_seen - WINDOW, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * gain)
        weights = tl.exp2(scores * gain - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        if SCALED:
            weights *= (tl.load(value_scales + places, tokens < stop, 0.0) * UNIT)[None, :]
        weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak
    return weighted, peak, total


@triton.jit
def _empty_state(ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    # A finite floor keeps differences of peaks defined for a query that has seen nothing.
    peak = tl.full([ROWS], -1e30, tl.float32)
    return tl.zeros([ROWS, BLOCK_CHANNELS], tl.float32), peak, tl.zeros([ROWS], tl.float32)


@triton.jit
def decode(
    queries,
    cache,
    context_lengths,
    page_starts,
    pages,
    output,
    log_totals,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    FORMAT: tl.constexpr,
    SCORE_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """One program per KV head, row and part of the context. The heads that share a key read it once.

    `output` is [rows, heads, parts, head_size]; if SPLIT, `merge_parts` finishes the work.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    await_inputs()
    kv_head, row, part, parts = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    length = tl.load(context_lengths + row)
    first_seen = tl.maximum(length - WINDOW, 0) if WINDOW else 0
    part_tokens = tl.cdiv(length - first_seen, parts * BLOCK_TOKENS) * BLOCK_TOKENS
    start = first_seen + part * part_tokens
    stop = tl.minimum(length, start + part_tokens)

    members = tl.arange(0, BLOCK_HEADS)
    heads = kv_head * GROUP + members
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside = (members < GROUP)[:, None] & (channels < HEAD_SIZE)
    query_heads = row.to(tl.int64) * (HEADS + 2 * KV_HEADS) + heads
    query = tl.load(queries + query_heads[:, None] * HEAD_SIZE + channels, inside, 0.0)

    weighted, peak, total = _accumulate(
        _empty_state(BLOCK_HEADS, BLOCK_CHANNELS), query, stop - 1,
        cache, kv_head, pages + tl.load(page_starts + row), start, stop, scale,
        KV_HEADS, HEAD_SIZE, PAGE_TOKENS, BLOCK_TOKENS, BLOCK_CHANNELS, FORMAT, SCORE_CAP, 0, True,
    )  # fmt: skip

    total = tl.maximum(total, 1.0)  # the peak itself weighs 1, so this changes only an empty part
    places = (row.to(tl.int64) * HEADS + heads) * parts + part
    tl.store(output + places[:, None] * HEAD_SIZE + channels, weighted / total[:, None], inside)
    if SPLIT:
        tl.store(log_totals + places, peak + tl.log2(total), members < GROUP)


@triton.jit(do_not_specialize=["parts"])
def merge_parts(
    partial,
    log_totals,
    output,
    parts,
    HEAD_SIZE: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """One program per row and head."""
    await_inputs()
    head = tl.program_id(0).to(tl.int64)
    part = tl.arange(0, BLOCK_PARTS)
    channels = tl.arange(0, BLOCK_CHANNELS)
    log_total = tl.load(log_totals + head * parts + part, part < parts, float("-inf"))
    weights = tl.exp2(log_total - tl.max(log_total))
    inside = (part < parts)[:, None] & (channels < HEAD_SIZE)[None, :]
    results = tl.load(partial + (head * parts + part)[:, None] * HEAD_SIZE + channels[None, :], inside, 0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + head * HEAD_SIZE + channels, merged, channels < HEAD_SIZE)


@triton.jit
def _gathered_start(
    page_starts, sequence, first_sequence, PAGE_TOKENS: tl.constexpr, BLOCK_TOKENS: tl.constexpr
):
    """Each sequence has room to fill its last block."""
    pages_before = tl.load(page_starts + sequence) - tl.load(page_starts + first_sequence)
    return pages_before * PAGE_TOKENS + (sequence - first_sequence) * BLOCK_TOKENS


@triton.jit(do_not_specialize=["first_sequence"])
def gather(
    cache,
    gathered,
    context_lengths,
    page_starts,
    pages,
    first_sequence,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    """Copies contexts out of their pages, to [token, KV head, channel], with zeros up to a block's end.

    One program per block of tokens, KV head and sequence.
    """
    await_inputs()
    kv_head, sequence = tl.program_id(1), first_sequence + tl.program_id(2)
    length = tl.load(context_lengths + sequence)
    if tl.program_id(0) * BLOCK_TOKENS >= length:
        return
    tokens = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    channels = tl.arange(0, HEAD_SIZE)[None, :]
    page = tl.load(pages + tl.load(page_starts + sequence) + tokens // PAGE_TOKENS, tokens < length, 0)
    sources = _places(page, kv_head, tokens, KV_HEADS, PAGE_TOKENS) * HEAD_SIZE + channels
    rows = _gathered_start(page_starts, sequence, first_sequence, PAGE_TOKENS, BLOCK_TOKENS) + tokens
    targets = (rows.to(tl.int64) * KV_HEADS + kv_head) * HEAD_SIZE + channels
    for half in tl.static_range(2):
        tl.store(gathered[half] + targets, tl.load(cache[half] + sources, tokens < length, 0.0))


@triton.jit(do_not_specialize=["first_sequence"])
def prefill(
    queries,
    paged_cache,
    gathered_keys,
    gathered_values,
    row_starts,
    context_lengths,
    page_starts,
    pages,
    output,
    first_sequence,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    FORMAT: tl.constexpr,
    SCORE_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
):
    """One program per head, block of rows and sequence. Triton cannot launch with descriptors in a tuple."""
    await_inputs()
    head, sequence = tl.program_id(0), first_sequence + tl.program_id(2)
    first_row = tl.load(row_starts + sequence)
    row_count = tl.load(row_starts + sequence + 1) - first_row
    # The last rows see the most, so they start first and the short programs fill the gaps.
    block_start = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_ROWS
    if block_start >= row_count:
        return
    length = tl.load(context_lengths + sequence)
    first_position = length - row_count + block_start

    members = tl.arange(0, BLOCK_ROWS)[:, None]
    rows = (first_row + block_start + members).to(tl.int64)
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside = (block_start + members < row_count) & (channels < HEAD_SIZE)
    query = tl.load(queries + (rows * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE + channels, inside, 0.0)

    kv_head = head // (HEADS // KV_HEADS)
    if FORMAT == "gathered":
        cache = (gathered_keys, gathered_values, paged_cache[2], paged_cache[3])
        own_pages = _gathered_start(page_starts, sequence, first_sequence, PAGE_TOKENS, BLOCK_TOKENS)
    else:
        cache, own_pages = paged_cache, pages + tl.load(page_starts + sequence)
    state = _empty_state(BLOCK_ROWS, BLOCK_CHANNELS)
    if WINDOW:
        masked_from = tl.maximum(first_position + 1 - WINDOW, 0) // BLOCK_TOKENS * BLOCK_TOKENS
    else:
        masked_from = first_position // BLOCK_TOKENS * BLOCK_TOKENS
        state = _accumulate(
            state, query, 0, cache, kv_head, own_pages, 0, masked_from, scale,
            KV_HEADS, HEAD_SIZE, PAGE_TOKENS, BLOCK_TOKENS, BLOCK_CHANNELS, FORMAT, SCORE_CAP, 0, False,
        )  # fmt: skip
    stop = tl.minimum(length, first_position + BLOCK_ROWS)
    weighted, _, total = _accumulate(
        state, query, first_position + members, cache, kv_head, own_pages, masked_from, stop, scale,
        KV_HEADS, HEAD_SIZE, PAGE_TOKENS, BLOCK_TOKENS, BLOCK_CHANNELS, FORMAT, SCORE_CAP, WINDOW, True,
    )  # fmt: skip
    tl.store(output + (rows * HEADS + head) * HEAD_SIZE + channels, weighted / total[:, None], inside)
