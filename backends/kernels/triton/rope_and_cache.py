"""Applies RoPE to the QKV projection, and writes keys and values to the KV cache.

One program takes a tile of one token's heads, and loads each head as two halves.
"""

import triton
import triton.language as tl

from backends.kernels.triton.hardware import pdl_wait


@triton.jit
def _cache_offset(slot, head, NUM_KV_HEADS: tl.constexpr, BLOCK_TOKENS: tl.constexpr):
    """Counts in heads. NUM_HEADS is a multiple of NUM_KV_HEADS, so `head` may be an index into `qkv`."""
    return (slot // BLOCK_TOKENS * NUM_KV_HEADS + head % NUM_KV_HEADS) * BLOCK_TOKENS + slot % BLOCK_TOKENS


@triton.jit
def _head_sum(first, second):
    return tl.sum(first + second, 1)[:, None]


@triton.jit
def weighted_squares(
    qkv, token_stride, head_weights, output,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_HEADS: tl.constexpr, PADDED_DIM: tl.constexpr,
):  # fmt: skip
    """One program per token, which takes all of its heads."""
    token, head = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HEADS)[:, None]
    dim, column = tl.arange(0, PADDED_DIM)[None, :], tl.arange(0, 2)
    weights = tl.load(head_weights + 2 * head + column[None, :], head < HEADS, 0.0)
    pdl_wait()
    mask = (head < HEADS) & (dim < HEAD_DIM)
    values = tl.load(qkv + token * token_stride + head * HEAD_DIM + dim, mask, 0.0).to(tl.float32)
    tl.store(output + 2 * token + column, tl.sum(tl.sum(values * values, 1)[:, None] * weights, 0))


@triton.jit
def rope_and_cache(
    qkv, token_stride, norm_weight, mean_squares, cos_sin, query_scales, slot_mapping, keys, values, epsilon,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    TILE_HEADS: tl.constexpr, PADDED_HALF: tl.constexpr, ROTARY_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, NORM: tl.constexpr, CENTERED: tl.constexpr, NORM_VALUES: tl.constexpr,
    STORE: tl.constexpr,
):  # fmt: skip
    """NUM_KV_HEADS is 0 for a layer that has only queries."""
    HALF: tl.constexpr = HEAD_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    pair = tl.arange(0, PADDED_HALF)[None, :]
    if INTERLEAVED:
        first_dim, second_dim = 2 * pair, 2 * pair + 1
    elif ROTARY_PAIRS == HALF:
        first_dim, second_dim = pair, pair + HALF
    else:  # partial RoPE: the other dimensions are paired up too, and rotated by zero
        first_dim = tl.where(pair < ROTARY_PAIRS, pair, pair + ROTARY_PAIRS)
        second_dim = tl.where(pair < ROTARY_PAIRS, pair + ROTARY_PAIRS, pair + HALF)
    mask = (head < NUM_HEADS + 2 * NUM_KV_HEADS) & (pair < HALF)
    is_rotated = mask & (head < NUM_HEADS + NUM_KV_HEADS)
    is_value = mask & (head >= NUM_HEADS + NUM_KV_HEADS)
    source = qkv + token * token_stride + head * HEAD_DIM
    pdl_wait()
    first = tl.load(source + first_dim, mask, 0.0).to(tl.float32)
    second = tl.load(source + second_dim, mask, 0.0).to(tl.float32)
    cos = tl.load(cos_sin + token * HEAD_DIM + pair, pair < HALF, 0.0)
    sin = tl.load(cos_sin + token * HEAD_DIM + HALF + pair, pair < HALF, 0.0)
    if STORE:
        slot = tl.load(slot_mapping + token).to(tl.int64)

    first_value, second_value = first, second
    if NORM:
        if CENTERED:
            mean = _head_sum(first, second) / HEAD_DIM
            first, second = tl.where(mask, first - mean, 0.0), tl.where(mask, second - mean, 0.0)
        if mean_squares is None:
            inv_rms = tl.rsqrt(_head_sum(first * first, second * second) / HEAD_DIM + epsilon)
        else:
            inv_rms = tl.rsqrt(tl.load(mean_squares + 2 * token + (head >= NUM_HEADS).to(tl.int32)) + epsilon)
        if NORM_VALUES:
            first_value, second_value = first * inv_rms, second * inv_rms
            tl.store(source + first_dim, first_value, is_value)
            tl.store(source + second_dim, second_value, is_value)
        first *= inv_rms * tl.load(norm_weight + head * HEAD_DIM + first_dim, is_rotated, 0.0)
        second *= inv_rms * tl.load(norm_weight + head * HEAD_DIM + second_dim, is_rotated, 0.0)
    first, second = first * cos - second * sin, second * cos + first * sin
    if query_scales is not None:
        scale = tl.where(head < NUM_HEADS, tl.load(query_scales + token), 1.0)
        first, second = first * scale, second * scale
    tl.store(source + first_dim, first, is_rotated)
    tl.store(source + second_dim, second, is_rotated)
    if STORE:
        target = _cache_offset(slot, head, NUM_KV_HEADS, BLOCK_TOKENS) * HEAD_DIM
        is_key = is_rotated & (slot >= 0) & (head >= NUM_HEADS)
        tl.store(keys + target + first_dim, first, is_key)
        tl.store(keys + target + second_dim, second, is_key)
        tl.store(values + target + first_dim, first_value, is_value & (slot >= 0))
        tl.store(values + target + second_dim, second_value, is_value & (slot >= 0))


@triton.jit
def _fp8_code(value):
    """Rounds to e4m3 without an FP8 type: value / 256 in float16 has e4m3's exponent and 7 extra bits."""
    bits = (value * (1 / 256)).to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
    magnitude = bits & 0x7FFF
    return tl.minimum((magnitude + 0x3F + (magnitude >> 7 & 1)) >> 7, 0x7E) | (bits >> 8 & 0x80)


@triton.jit
def quantize_and_cache(
    qkv, token_stride, slot_mapping, keys, values, key_scales, value_scales,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    TILE_HEADS: tl.constexpr, PADDED_HALF: tl.constexpr, FORMAT: tl.constexpr, FP8_MAX: tl.constexpr,
    Q4_STEP_PER_RMS: tl.constexpr,
):  # fmt: skip
    """The reference is `quantize_kv`. The grid's third axis selects keys or values."""
    HALF: tl.constexpr = HEAD_DIM // 2
    token, is_value = tl.program_id(0).to(tl.int64), tl.program_id(2)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    dim = tl.arange(0, PADDED_HALF)[None, :]
    slot = tl.load(slot_mapping + token).to(tl.int64)
    is_stored = (head < NUM_KV_HEADS) & (slot >= 0)
    mask = is_stored & (dim < HALF)
    source = qkv + token * token_stride + (NUM_HEADS + is_value * NUM_KV_HEADS + head) * HEAD_DIM + dim
    first = tl.load(source, mask, 0.0).to(tl.float32)
    second = tl.load(source + HALF, mask, 0.0).to(tl.float32)
    amax = tl.maximum(tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1)[:, None], 1e-18)

    codes, scales = keys, key_scales
    if is_value == 1:
        codes, scales = values, value_scales
    offset = _cache_offset(slot, head, NUM_KV_HEADS, BLOCK_TOKENS)
    if FORMAT == "Q4":
        sum_squares = _head_sum(first * first, second * second)
        step = tl.maximum(tl.minimum(amax / 7.5, Q4_STEP_PER_RMS * tl.sqrt(sum_squares / HEAD_DIM)), 1e-20)
        low = tl.clamp(tl.floor(first / step + 8), 0.0, 15.0)
        high = tl.clamp(tl.floor(second / step + 8), 0.0, 15.0)
        scale = sum_squares / tl.maximum(_head_sum(first * (low - 7.5), second * (high - 7.5)), 1e-18)
        tl.store(codes + offset * HALF + dim, (low + 16 * high).to(tl.int32), mask)
    else:
        if FORMAT == "FP8":
            scale = amax / FP8_MAX
            first_code, second_code = _fp8_code(first / scale), _fp8_code(second / scale)
        else:
            scale = amax / 127
            first_code, second_code = (
                (first / scale + 128.5).to(tl.int32),
                (second / scale + 128.5).to(tl.int32),
            )
        tl.store(codes + offset * HEAD_DIM + dim, first_code, mask)
        tl.store(codes + offset * HEAD_DIM + HALF + dim, second_code, mask)
    tl.store(scales + offset, scale, is_stored)
