"""From the projected heads to queries, and to keys and values in the cache.

One program takes a row's block of heads, each as two halves of BLOCK_HALF channels.
"""

import triton
import triton.language as tl

from backends.kernels.triton.overlap import await_inputs


@triton.jit
def _cache_place(slot, head, KV_HEADS: tl.constexpr, PAGE_TOKENS: tl.constexpr):
    """Counted in heads. Queries come in whole multiples of KV_HEADS, so any head's number will do."""
    return (slot // PAGE_TOKENS * KV_HEADS + head % KV_HEADS) * PAGE_TOKENS + slot % PAGE_TOKENS


@triton.jit
def _sum(first, second):
    return tl.sum(first + second, 1)[:, None]


@triton.jit
def rotate(
    heads,
    norm_weight,
    table,
    slots,
    keys,
    values,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    TURNED_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORM: tl.constexpr,
    CENTERED: tl.constexpr,
    STORE: tl.constexpr,
):
    HALF: tl.constexpr = HEAD_SIZE // 2
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    if INTERLEAVED:
        first_channel, second_channel = 2 * pair, 2 * pair + 1
    elif TURNED_PAIRS == HALF:
        first_channel, second_channel = pair, pair + HALF
    else:  # the channels that rest are paired up too, with an angle of zero
        first_channel = tl.where(pair < TURNED_PAIRS, pair, pair + TURNED_PAIRS)
        second_channel = tl.where(pair < TURNED_PAIRS, pair + TURNED_PAIRS, pair + HALF)
    inside = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    is_turned = inside & (head < HEADS + KV_HEADS)
    source = heads + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE
    await_inputs()
    first = tl.load(source + first_channel, inside, 0.0).to(tl.float32)
    second = tl.load(source + second_channel, inside, 0.0).to(tl.float32)
    cosine = tl.load(table + row * HEAD_SIZE + pair, pair < HALF, 0.0)
    sine = tl.load(table + row * HEAD_SIZE + HALF + pair, pair < HALF, 0.0)

    if STORE:
        slot = tl.load(slots + row).to(tl.int64)
        target = _cache_place(slot, head, KV_HEADS, PAGE_TOKENS) * HEAD_SIZE
        is_value = inside & (slot >= 0) & (head >= HEADS + KV_HEADS)
        tl.store(values + target + first_channel, first, is_value)
        tl.store(values + target + second_channel, second, is_value)
    if NORM:
        if CENTERED:
            mean = _sum(first, second) / HEAD_SIZE
            first, second = tl.where(inside, first - mean, 0.0), tl.where(inside, second - mean, 0.0)
        gain = tl.rsqrt(_sum(first * first, second * second) / HEAD_SIZE + epsilon)
        first *= gain * tl.load(norm_weight + head * HEAD_SIZE + first_channel, is_turned, 0.0)
        second *= gain * tl.load(norm_weight + head * HEAD_SIZE + second_channel, is_turned, 0.0)
    first, second = first * cosine - second * sine, second * cosine + first * sine
    tl.store(source + first_channel, first, is_turned)
    tl.store(source + second_channel, second, is_turned)
    if STORE:
        is_key = is_turned & (slot >= 0) & (head >= HEADS)
        tl.store(keys + target + first_channel, first, is_key)
        tl.store(keys + target + second_channel, second, is_key)


@triton.jit
def _fp8_code(level):
    """Without an FP8 type: at 1/256 of its size, a float16 has e4m3's exponent, and 7 bits too many."""
    bits = (level * (1 / 256)).to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
    size = bits & 0x7FFF
    return tl.minimum((size + 0x3F + (size >> 7 & 1)) >> 7, 0x7E) | (bits >> 8 & 0x80)


@triton.jit
def store_codes(
    heads,
    slots,
    keys,
    values,
    key_scales,
    value_scales,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    FORMAT: tl.constexpr,
    FP8_LARGEST: tl.constexpr,
    Q4_STEP_PER_RMS: tl.constexpr,
):
    """`twins.encode` explains the formats. The grid's third axis is keys, then values."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    row, is_value = tl.program_id(0).to(tl.int64), tl.program_id(2)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    channel = tl.arange(0, BLOCK_HALF)[None, :]
    slot = tl.load(slots + row).to(tl.int64)
    is_stored = (head < KV_HEADS) & (slot >= 0)
    inside = is_stored & (channel < HALF)
    source = heads + (row * (HEADS + 2 * KV_HEADS) + HEADS + is_value * KV_HEADS + head) * HEAD_SIZE + channel
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1)[:, None], 1e-18)

    codes, scales = keys, key_scales
    if is_value == 1:
        codes, scales = values, value_scales
    place = _cache_place(slot, head, KV_HEADS, PAGE_TOKENS)
    if FORMAT == "Q4":
        energy = _sum(first * first, second * second)
        step = tl.maximum(tl.minimum(largest / 7.5, Q4_STEP_PER_RMS * tl.sqrt(energy / HEAD_SIZE)), 1e-20)
        low = tl.clamp(tl.floor(first / step + 8), 0.0, 15.0)
        high = tl.clamp(tl.floor(second / step + 8), 0.0, 15.0)
        scale = energy / tl.maximum(_sum(first * (low - 7.5), second * (high - 7.5)), 1e-18)
        tl.store(codes + place * HALF + channel, (low + 16 * high).to(tl.int32), inside)
    else:
        if FORMAT == "FP8":
            scale = largest / FP8_LARGEST
            first_code, second_code = _fp8_code(first / scale), _fp8_code(second / scale)
        else:
            scale = largest / 127
            first_code, second_code = (
                (first / scale + 128.5).to(tl.int32),
                (second / scale + 128.5).to(tl.int32),
            )
        tl.store(codes + place * HEAD_SIZE + channel, first_code, inside)
        tl.store(codes + place * HEAD_SIZE + HALF + channel, second_code, inside)
    tl.store(scales + place, scale, is_stored)
