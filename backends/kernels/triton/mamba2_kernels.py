"""The kernels of Mamba2. `backends/kernels/mamba2.py` states the rule that they compute.

They read `qkv`, [tokens, channels], from the convolution in `recurrent_kernels.py`. Decodes and prefills both
write their results before the gated norm, which spans several heads and so is a launch of its own.
"""

import triton
import triton.language as tl

from backends.kernels.triton.hardware import pdl_wait
from backends.kernels.triton.recurrent_kernels import chain_stop, continues_chain, softplus, table_row

_LOG2_E = tl.constexpr(1.4426950408889634)
# A stronger decay leaves nothing in float32 either. The limit keeps the digits of a tile's cumulative sums.
_MIN_LOG2_DECAY = tl.constexpr(-40.0)


@triton.jit
def decode_ssm(
    projected, qkv, a_log, dt_bias, skip, states, output, seq_lens, sources, targets,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PADDED_KEY: tl.constexpr, TILE_VALUES: tl.constexpr,
):  # fmt: skip
    """One program per tile of a head's value dimensions, and decode.

    The first program of a chain runs all of it, and keeps the state in registers.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    TILES: tl.constexpr = (VALUE_DIM + TILE_VALUES - 1) // TILE_VALUES
    head, first = tl.program_id(0) // TILES, tl.program_id(1)
    key_dims = tl.arange(0, PADDED_KEY)[:, None]
    value_dims = tl.program_id(0) % TILES * TILE_VALUES + tl.arange(0, TILE_VALUES)[None, :]
    key_mask, value_mask = key_dims < KEY_DIM, (value_dims < VALUE_DIM) | (VALUE_DIM % TILE_VALUES == 0)
    key_start, columns = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM, head * VALUE_DIM + value_dims
    rate, head_dt_bias, head_skip = (
        -tl.exp(tl.load(a_log + head)),
        tl.load(dt_bias + head),
        tl.load(skip + head),
    )
    source, is_padding = tl.load(sources + first).to(tl.int64), tl.load(seq_lens + first) == 0
    if is_padding | continues_chain(first, seq_lens, sources, targets):
        pdl_wait()
        return
    states += head * KEY_DIM * VALUE_DIM + key_dims * VALUE_DIM + value_dims
    state = tl.load(states + source * (KEY_DIM * VALUES), key_mask & value_mask & (source >= 0), 0.0)
    stop = chain_stop(first, seq_lens, sources, targets)
    pdl_wait()
    for index in range(first, stop):
        row, target = tl.cast(index, tl.int64), tl.load(targets + index).to(tl.int64)
        qkv_row = qkv + row * CHANNELS
        query = tl.load(qkv_row + key_start + key_dims, key_mask, 0.0).to(tl.float32)
        key = tl.load(qkv_row + KEYS + key_start + key_dims, key_mask, 0.0).to(tl.float32)
        value = tl.load(qkv_row + 2 * KEYS + columns, value_mask, 0.0).to(tl.float32)
        dt = softplus(tl.load(projected + row * STRIDE + CHANNELS + VALUES + head) + head_dt_bias)
        state = state * tl.exp(rate * dt) + key * (dt * value)
        tl.store(states + target * (KEY_DIM * VALUES), state, key_mask & value_mask & (target >= 0))
        result = tl.sum(query * state, 0, keep_dims=True) + head_skip * value
        tl.store(output + row * VALUES + columns, result, value_mask)


@triton.jit(do_not_specialize=["num_tokens"])
def cumulate_decays(
    projected, a_log, dt_bias, steps, tiles, num_tokens,
    STRIDE: tl.constexpr, FIRST_COLUMN: tl.constexpr, VALUE_HEADS: tl.constexpr, TILE_HEADS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
):  # fmt: skip
    """One program per tile of tokens and tile of heads.

    `steps` is [head, 2, token]. It gets the time steps, and log2 of the decay since the tile's start.
    """
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[None, :]
    rate = -_LOG2_E * tl.exp(tl.load(a_log + heads, heads < VALUE_HEADS, 0.0))
    bias = tl.load(dt_bias + heads, heads < VALUE_HEADS, 0.0)
    pdl_wait()
    start, stop, _, _ = table_row(tiles, tl.program_id(0))
    tokens = start + tl.arange(0, TILE_TOKENS)[:, None]
    mask = (tokens < stop) & (heads < VALUE_HEADS)
    dt = softplus(tl.load(projected + tokens.to(tl.int64) * STRIDE + FIRST_COLUMN + heads, mask, 0.0) + bias)
    steps += 2 * heads * num_tokens + tokens
    tl.store(steps, dt, mask)
    tl.store(steps + num_tokens, tl.cumsum(tl.maximum(rate * dt, _MIN_LOG2_DECAY), 0), mask)


@triton.jit(do_not_specialize=["num_tokens"])
def scan_ssm(
    qkv, steps, skip, states, output, prefills, segments, num_tokens,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PADDED_KEY: tl.constexpr, TILE_VALUES: tl.constexpr, TILE_TOKENS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Carries the state through a prefill's tiles in registers, so no tile's state reaches memory.

    One program per tile of value dimensions, value head and prefill. Within a tile of tokens, the results are
    attention whose scores decay with distance: Mamba2's state space duality.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    head, lanes, key_dims = tl.program_id(1), tl.arange(0, TILE_TOKENS), tl.arange(0, PADDED_KEY)
    value_dims = tl.program_id(0) * TILE_VALUES + tl.arange(0, TILE_VALUES)[None, :]
    is_key, is_value = key_dims < KEY_DIM, (value_dims < VALUE_DIM) | (VALUE_DIM % TILE_VALUES == 0)
    key_columns = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + key_dims[None, :]
    columns, head_skip = head * VALUE_DIM + value_dims, tl.load(skip + head)
    pdl_wait()
    _, source, first_segment, stop_segment = table_row(prefills, tl.program_id(2))
    steps += 2 * head * num_tokens
    offsets, mask = (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + value_dims, is_key[:, None] & is_value
    state = tl.load(states + source.to(tl.int64) * (KEY_DIM * VALUES) + offsets, mask & (source >= 0), 0.0)
    for segment in range(first_segment, stop_segment):
        segment_start, stop, slot, _ = table_row(segments, segment)
        for start in tl.range(segment_start, stop, TILE_TOKENS, num_stages=STAGES):
            token, in_tile = tl.cast(start, tl.int64), lanes < stop - start
            key_mask, value_mask = in_tile[:, None] & is_key[None, :], in_tile[:, None] & is_value
            rows = qkv + token * CHANNELS
            queries = tl.load(rows + (lanes[:, None] * CHANNELS + key_columns), key_mask, 0.0)
            keys = tl.load(rows + KEYS + (lanes[:, None] * CHANNELS + key_columns), key_mask, 0.0)
            values = tl.load(rows + 2 * KEYS + (lanes[:, None] * CHANNELS + columns), value_mask, 0.0)
            dt = tl.load(steps + start + lanes, in_tile, 0.0)
            last = tl.minimum(start + TILE_TOKENS, stop) - 1
            from_start = tl.load(steps + num_tokens + tl.minimum(start + lanes, last))
            whole_tile = tl.load(steps + num_tokens + last)

            scores = tl.dot(queries, keys.T, input_precision="ieee")
            results = tl.dot(queries, state.to(DTYPE), input_precision="ieee")
            updates = values.to(tl.float32) * (dt * tl.exp2(whole_tile - from_start))[:, None]
            state = tl.dot(keys.T, updates.to(DTYPE), state * tl.exp2(whole_tile), input_precision="ieee")
            weights = tl.exp2(from_start[:, None] - from_start[None, :]) * dt[None, :]
            scores = tl.where(lanes[:, None] >= lanes[None, :], scores * weights, 0.0)
            scores += tl.where(lanes[:, None] == lanes[None, :], head_skip, 0.0)
            results *= tl.exp2(from_start)[:, None]
            results = tl.dot(scores.to(DTYPE), values, results, input_precision="ieee")
            tl.store(output + token * VALUES + (lanes[:, None] * VALUES + columns), results, value_mask)
        tl.store(states + slot.to(tl.int64) * (KEY_DIM * VALUES) + offsets, state, mask & (slot >= 0))


@triton.jit(do_not_specialize=["num_decodes"])
def gated_group_norm(
    projected, weight, output, seq_lens, num_decodes, epsilon,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
):  # fmt: skip
    """Gates and normalizes the results in place. One program per token and group. Padding gets zeros."""
    token, group = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(0) % GROUPS
    columns, mask = group * GROUP_SIZE + tl.arange(0, PADDED_SIZE), tl.arange(0, PADDED_SIZE) < GROUP_SIZE
    norm_weight = tl.load(weight + columns, mask, 0.0)
    pdl_wait()
    output += token * (GROUPS * GROUP_SIZE) + columns
    is_real = tl.load(seq_lens + token, token < num_decodes, 1) > 0
    gate = tl.load(projected + token * STRIDE + CHANNELS + columns, mask, 0.0).to(tl.float32)
    gated = tl.load(output, mask, 0.0).to(tl.float32) * gate * tl.sigmoid(gate)
    normed = gated * tl.rsqrt(tl.sum(gated * gated) / GROUP_SIZE + epsilon) * norm_weight
    tl.store(output, tl.where(is_real, normed, 0.0), mask)
