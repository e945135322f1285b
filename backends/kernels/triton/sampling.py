"""Samples a token from each row of logits, with no sort and no scratch memory.

Top-k and top-p each reduce to a threshold on the logit. A radix search finds it two bits at a time, in passes
over the row, which stays in L2. Usually few tokens pass, and then one pass finds them all among the two best
of each lane, and the search runs in registers. One program handles a whole row and always sums in the same
order, so a seed gives the same token in any batch.
"""

import triton
import triton.language as tl


@triton.jit
def _sort_keys(logits):
    """Maps floats to unsigned integers of the same order."""
    if logits.dtype == tl.float32:
        bits = logits.to(tl.uint32, bitcast=True)
    else:
        bits = logits.to(tl.uint16, bitcast=True).to(tl.uint32)
    sign = tl.full([], 1, tl.uint32) << (logits.dtype.primitive_bitwidth - 1)
    return bits ^ tl.where(bits >= sign, sign + (sign - 1), sign)


@triton.jit
def _load_logits(row, start, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    offsets = start + tl.arange(0, BLOCK)
    return tl.load(row[0] + offsets, offsets < VOCAB_SIZE, float("-inf"))


@triton.jit
def _weights(row, logits):
    """Returns weights relative to the likeliest token."""
    _, max_logit, inv_temperature = row
    return tl.exp2((logits.to(tl.float32) - max_logit) * inv_temperature)


@triton.jit
def _load_block(row, start, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    logits = _load_logits(row, start, VOCAB_SIZE, BLOCK)
    return _sort_keys(logits), _weights(row, logits)


@triton.jit
def _find_candidates(row, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Returns each lane's two highest logits, the highest of all the others, and the row's total weight."""
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    second, rest, totals = best, best, tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        logits = _load_logits(row, start, VOCAB_SIZE, BLOCK).to(tl.float32)
        totals += _weights(row, logits)
        rest = tl.maximum(rest, tl.minimum(second, logits))
        second = tl.maximum(second, tl.minimum(best, logits))
        best = tl.maximum(best, logits)
    return best, second, tl.max(rest), tl.sum(totals)


@triton.jit
def _sum_from(threshold, keys, amounts):
    return tl.sum(
        tl.where(keys[0] >= threshold, amounts[0], 0.0) + tl.where(keys[1] >= threshold, amounts[1], 0.0)
    )


@triton.jit
def _search_candidates(keys, amounts, target_sum, BITS: tl.constexpr):
    """Returns the highest key such that the candidates at or above it reach `target_sum`."""
    threshold = tl.zeros([], tl.uint32)
    step = tl.full([], 1 << (BITS - 1), tl.uint32)
    for _ in range(BITS):
        threshold += tl.where(_sum_from(threshold + step, keys, amounts) >= target_sum, step, 0)
        step = step >> 1
    return threshold


@triton.jit
def _find_threshold(row, target_sum, BY_COUNT: tl.constexpr, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the highest key such that the tokens at or above it reach `target_sum`, in count or weight."""
    BITS: tl.constexpr = row[0].dtype.element_ty.primitive_bitwidth
    threshold = tl.zeros([], tl.uint32)
    step = tl.full([], 1 << (BITS - 2), tl.uint32)
    for _ in range(BITS // 2):
        first = tl.zeros([BLOCK], tl.float32)
        second, third = first, first
        for start in range(0, VOCAB_SIZE, BLOCK):
            keys, weights = _load_block(row, start, VOCAB_SIZE, BLOCK)
            amounts = 1.0 if BY_COUNT else weights
            first += tl.where(keys >= threshold + step, amounts, 0.0)
            second += tl.where(keys >= threshold + 2 * step, amounts, 0.0)
            third += tl.where(keys >= threshold + 3 * step, amounts, 0.0)
        passed = (tl.sum(first) >= target_sum).to(tl.uint32) + (tl.sum(second) >= target_sum).to(tl.uint32)
        threshold += step * (passed + (tl.sum(third) >= target_sum).to(tl.uint32))
        step = step >> 2
    return threshold


@triton.jit
def _kept_weights(row, start, threshold, min_p, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    keys, weights = _load_block(row, start, VOCAB_SIZE, BLOCK)
    return tl.where((keys >= threshold) & (weights >= min_p), weights, 0.0)


@triton.jit
def _block_sums(row, threshold, min_p, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    sums = tl.zeros([BLOCKS], tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        total = tl.sum(_kept_weights(row, start, threshold, min_p, VOCAB_SIZE, BLOCK))
        sums = tl.where(tl.arange(0, BLOCKS) == start // BLOCK, total, sums)
    return sums


@triton.jit
def _top_k_top_p_threshold(
    row, top_k, top_p, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    """A threshold for the candidates holds for the whole row if no other token reaches it."""
    DTYPE: tl.constexpr = row[0].dtype.element_ty
    best, second, rest, total = _find_candidates(row, VOCAB_SIZE, BLOCK)
    keys = (_sort_keys(best.to(DTYPE)), _sort_keys(second.to(DTYPE)))
    weights = (_weights(row, best), _weights(row, second))
    # No token outside the candidates has weight and a key at or above this.
    floor = tl.where(rest > float("-inf"), _sort_keys(rest.to(DTYPE)) + 1, 0).to(tl.uint32)

    threshold = tl.zeros([], tl.uint32)
    if top_k < VOCAB_SIZE:
        threshold = _search_candidates(keys, (1.0, 1.0), top_k, DTYPE.primitive_bitwidth)
        total = _sum_from(threshold, keys, weights)
    is_known = (threshold >= floor) | (top_k >= VOCAB_SIZE)
    if is_known & (top_p < 1):
        is_known = _sum_from(floor, keys, weights) >= top_p * total
        if is_known:
            threshold = tl.maximum(
                threshold, _search_candidates(keys, weights, top_p * total, DTYPE.primitive_bitwidth)
            )

    if not is_known:
        if top_k < VOCAB_SIZE:
            threshold = _find_threshold(row, top_k, True, VOCAB_SIZE, BLOCK)
            total = tl.sum(_block_sums(row, threshold, 0.0, VOCAB_SIZE, BLOCK, BLOCKS))
        if top_p < 1:
            threshold = tl.maximum(threshold, _find_threshold(row, top_p * total, False, VOCAB_SIZE, BLOCK))
    return threshold


@triton.jit
def _search_cumsum(weights, target, SIZE: tl.constexpr):
    """Returns the index at which the running sum passes `target`, and never that of a zero weight."""
    offsets = tl.arange(0, SIZE)
    passing = tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > target), offsets, SIZE))
    return tl.minimum(passing, tl.max(tl.where(weights > 0, offsets, 0)))


@triton.jit
def sample(
    logits,
    greedy_ids,
    sampling_params,
    tokens,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """One program per row. `SamplingKernels.sample` describes the arguments."""
    index = tl.program_id(0).to(tl.int64)
    temperature = tl.load(sampling_params + 5 * index)
    top_k = tl.load(sampling_params + 5 * index + 1)
    top_p = tl.load(sampling_params + 5 * index + 2)
    min_p = tl.load(sampling_params + 5 * index + 3)
    uniform = tl.load(sampling_params + 5 * index + 4)
    token = tl.load(greedy_ids + index)
    if temperature > 0:
        max_logit = tl.load(logits + index * VOCAB_SIZE + token)
        row = (logits + index * VOCAB_SIZE, max_logit.to(tl.float32), 1.4426950408889634 / temperature)
        threshold = tl.zeros([], tl.uint32)
        if (top_k < VOCAB_SIZE) | (top_p < 1):
            threshold = _top_k_top_p_threshold(row, top_k, top_p, VOCAB_SIZE, BLOCK, BLOCKS)
        threshold = tl.minimum(threshold, _sort_keys(max_logit))

        sums = _block_sums(row, threshold, min_p, VOCAB_SIZE, BLOCK, BLOCKS)
        target = uniform * tl.sum(sums)
        block = _search_cumsum(sums, target, BLOCKS)
        target -= tl.sum(tl.where(tl.arange(0, BLOCKS) < block, sums, 0.0))
        weights = _kept_weights(row, block * BLOCK, threshold, min_p, VOCAB_SIZE, BLOCK)
        token = (block * BLOCK + _search_cumsum(weights, target, BLOCK)).to(tl.int64)
    tl.store(tokens + index, token)
