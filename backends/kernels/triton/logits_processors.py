"""Applies token masks, penalties and DRY to logits. `SamplingKernels` describes the arguments.

A penalty's program reads one sequence's context three times. It clears the scratch cell of each token that
occurs, accumulates into those cells with atomics, and then changes each such token's logit once. So its work
is linear in the context, whatever the size of the vocabulary, and the scratch may hold anything at first.
"""

import triton
import triton.language as tl

from backends.kernels import sampling
from backends.protocol.sampling_params import MAX_DRY_MATCH
from loaders.planner.plan import BLOCK_TOKENS

_HUGE = tl.constexpr(sampling.HUGE)
_NO_MASK = tl.constexpr(sampling.NO_MASK)
_COUNT_SCALE = tl.constexpr(sampling.COUNT_SCALE)
_MAX_DRY_MATCH = tl.constexpr(MAX_DRY_MATCH)
_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)


@triton.jit
def _bounded(logits):
    """NaN becomes the lowest value."""
    return tl.minimum(tl.where(logits > -_HUGE, logits, -_HUGE), _HUGE)


@triton.jit
def mask_logits(logits, rows, masks, copies, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """The grid is [blocks of the vocabulary, rows]."""
    MASK_WORDS: tl.constexpr = (VOCAB_SIZE + 31) // 32
    index = tl.program_id(1).to(tl.int64)
    source, mask_index = tl.load(rows + 2 * index).to(tl.int64), tl.load(rows + 2 * index + 1)
    word_ids = tl.program_id(0) * (BLOCK // 32) + tl.arange(0, BLOCK // 32)[:, None]
    bit_ids = tl.arange(0, 32)[None, :]
    ids = word_ids * 32 + bit_ids
    words = tl.load(
        masks + mask_index * MASK_WORDS + word_ids, (word_ids < MASK_WORDS) & (mask_index != _NO_MASK), -1
    )
    values = _bounded(tl.load(logits + source * VOCAB_SIZE + ids, ids < VOCAB_SIZE).to(tl.float32))
    values = tl.where((words >> bit_ids) & 1 != 0, values, float("-inf"))
    tl.store(copies + index * VOCAB_SIZE + ids, values, ids < VOCAB_SIZE)


@triton.jit
def _load_context(settings, logits, token_ids, block_tables, VOCAB_SIZE: tl.constexpr):
    """Reads the `Context` that a row's settings begin with. Returns its logits, tokens, start and stop."""
    row, table_start = tl.load(settings).to(tl.int64), tl.load(settings + 1).to(tl.int32)
    start, stop = tl.load(settings + 2).to(tl.int32), tl.load(settings + 3).to(tl.int32)
    return logits + row * VOCAB_SIZE, (token_ids, block_tables + table_start), start, stop


@triton.jit
def _load_ids(tokens, positions, wanted):
    """A row that failed to sample leaves a negative id in the step that was queued behind it."""
    token_ids, block_table = tokens
    blocks = tl.load(block_table + positions // _BLOCK_TOKENS, wanted, 0)
    return tl.maximum(tl.load(token_ids + blocks * _BLOCK_TOKENS + positions % _BLOCK_TOKENS, wanted, 0), 0)


@triton.jit
def _strengths(positions, stop, max_age, decay):
    return tl.minimum(1 - (stop - 1 - positions - max_age).to(tl.float32) / decay, 1.0)


@triton.jit
def apply_penalties(
    logits, token_ids, block_tables, settings, latest, counts, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    """One program per row of `settings`, which is a flattened `Penalties` in float64."""
    index = tl.program_id(0).to(tl.int64)
    settings += 10 * index
    latest += VOCAB_SIZE * index
    counts += VOCAB_SIZE * index
    row, tokens, start, stop = _load_context(settings, logits, token_ids, block_tables, VOCAB_SIZE)
    prompt_length, max_age = tl.load(settings + 4).to(tl.int32), tl.load(settings + 5).to(tl.int32)
    decay, repetition = tl.load(settings + 6).to(tl.float32), tl.load(settings + 7).to(tl.float32)
    frequency, presence = tl.load(settings + 8).to(tl.float32), tl.load(settings + 9).to(tl.float32)

    for first in range(start, stop, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        ids = _load_ids(tokens, positions, positions < stop)
        tl.store(latest + ids, 0, positions < stop)
        tl.store(counts + ids, 0, positions < stop)
    tl.debug_barrier()
    for first in range(start, stop, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        ids = _load_ids(tokens, positions, positions < stop)
        amounts = (_strengths(positions, stop, max_age, decay) * _COUNT_SCALE).to(tl.int64)
        tl.atomic_max(latest + ids, positions, positions < stop, sem="relaxed")
        tl.atomic_add(counts + ids, amounts, (prompt_length <= positions) & (positions < stop), sem="relaxed")
    tl.debug_barrier()
    for first in range(start, stop, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        ids = _load_ids(tokens, positions, positions < stop)
        # Atomics work in L2, so these loads must pass L1 by.
        is_latest = tl.load(latest + ids, positions < stop, -1, cache_modifier=".cg") == positions
        count = tl.load(counts + ids, is_latest, 0, cache_modifier=".cg").to(tl.float32) / _COUNT_SCALE
        old = tl.load(row + ids, is_latest, float("-inf"))
        strengths = _strengths(positions, stop, max_age, decay)
        divisors = repetition * strengths + (1 - strengths)
        deductions = count * frequency + tl.where(positions >= prompt_length, strengths * presence, 0.0)
        new = tl.where(old > 0, old / divisors, old * divisors) - deductions
        tl.store(row + ids, _bounded(new), old > float("-inf"))


@triton.jit
def apply_dry(
    logits,
    token_ids,
    block_tables,
    settings,
    breakers,
    longest,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program per row of `settings`, which is a flattened `Dry` in float64 with a range of `breakers`."""
    index = tl.program_id(0).to(tl.int64)
    settings += 9 * index
    longest += VOCAB_SIZE * index
    row, tokens, start, stop = _load_context(settings, logits, token_ids, block_tables, VOCAB_SIZE)
    multiplier, base = tl.load(settings + 4), tl.load(settings + 5)
    allowed_length = tl.load(settings + 6).to(tl.int32)
    breakers_start, breakers_stop = tl.load(settings + 7).to(tl.int32), tl.load(settings + 8).to(tl.int32)

    # A breaker's cell is -1, and every other token's is the longest repeat that it would extend.
    for first in range(start, stop, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        tl.store(longest + _load_ids(tokens, positions, positions < stop), 0, positions < stop)
    tl.debug_barrier()
    for first in range(breakers_start, breakers_stop, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        tl.store(
            longest + tl.load(breakers + offsets, offsets < breakers_stop, 0), -1, offsets < breakers_stop
        )
    tl.debug_barrier()
    ages = tl.arange(0, 64)
    in_suffix = ages < tl.minimum(stop - start, _MAX_DRY_MATCH)
    suffix_cells = tl.load(longest + _load_ids(tokens, stop - 1 - ages, in_suffix), in_suffix, -1)
    max_length = tl.min(tl.where(suffix_cells < 0, ages, _MAX_DRY_MATCH))
    for first in range(start, stop, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        ids = _load_ids(tokens, positions, positions < stop)
        matching = tl.load(longest + ids, positions < stop, -1) >= 0
        lengths, length = tl.zeros([BLOCK], tl.int32), 0
        while (length < max_length) & (tl.max(matching.to(tl.int32)) > 0):
            length += 1
            matching &= positions - length >= start
            matching &= _load_ids(tokens, positions - length, matching) == _load_ids(
                tokens, stop - length, True
            )
            lengths += matching.to(tl.int32)
        tl.atomic_max(longest + ids, lengths, lengths >= allowed_length, sem="relaxed")
    tl.debug_barrier()
    for first in range(start, stop, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        ids = _load_ids(tokens, positions, positions < stop)
        # Of a token's occurrences, only the first to get here finds the length.
        is_repeat = tl.load(longest + ids, positions < stop, 0, cache_modifier=".cg") > 0
        lengths = tl.atomic_xchg(longest + ids, 0, is_repeat, sem="relaxed")
        old = tl.load(row + ids, is_repeat & (lengths > 0), float("-inf"))
        exponents = tl.log2(multiplier).to(tl.float32) + (lengths - allowed_length) * tl.log2(base).to(
            tl.float32
        )
        tl.store(row + ids, _bounded(old - tl.minimum(tl.exp2(exponents), _HUGE)), old > float("-inf"))
