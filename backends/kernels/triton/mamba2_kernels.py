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
    if continues_chain(first, seq_lens, sources, targets):
        return  # Waiting would keep its registers from the kernels that follow.
    if is_padding:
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
def attend_within_tiles(
    projected, qkv, a_log, dt_bias, skip, decays, output, tiles, num_tokens,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, TILE_DIMS: tl.constexpr, TILE_TOKENS: tl.constexpr,
):  # fmt: skip
    """Writes the part of the results that does not depend on the state. One program per tile and head.

    That part is attention whose scores decay with distance, by Mamba2's state space duality. `decays` is
    [head, 2, token], and gets the decay from the tile's start to the token, and dt times that to its end.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    head, lanes = tl.program_id(0) % VALUE_HEADS, tl.arange(0, TILE_TOKENS)
    rate, head_dt_bias = -tl.exp(tl.load(a_log + head)) * _LOG2_E, tl.load(dt_bias + head)
    pdl_wait()
    start, stop, _, _ = table_row(tiles, tl.program_id(0) // VALUE_HEADS)
    tokens, in_tile = (start + lanes).to(tl.int64), start + lanes < stop
    dt = softplus(
        tl.load(projected + tokens * STRIDE + CHANNELS + VALUES + head, in_tile, 0.0) + head_dt_bias
    )
    log_decay = tl.where(in_tile, tl.maximum(rate * dt, _MIN_LOG2_DECAY), 0.0)
    from_start = tl.cumsum(log_decay, 0)
    decays += 2 * head * num_tokens + tokens
    tl.store(decays, tl.exp2(from_start), in_tile)
    tl.store(decays + num_tokens, dt * tl.exp2(tl.sum(log_decay, 0) - from_start), in_tile)

    qkv += tokens[:, None] * CHANNELS
    key_start = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
    scores = tl.zeros((TILE_TOKENS, TILE_TOKENS), tl.float32)
    for first_dim in range(0, KEY_DIM, TILE_DIMS):
        dims = first_dim + tl.arange(0, TILE_DIMS)[None, :]
        mask = in_tile[:, None] & (dims < KEY_DIM)
        queries = tl.load(qkv + key_start + dims, mask, 0.0)
        keys = tl.load(qkv + KEYS + key_start + dims, mask, 0.0)
        scores = tl.dot(queries, keys.T, scores, input_precision="ieee")
    scores *= tl.exp2(from_start[:, None] - from_start[None, :]) * dt[None, :]
    scores += tl.where(lanes[:, None] == lanes[None, :], tl.load(skip + head), 0.0)
    weights = tl.where(lanes[:, None] >= lanes[None, :], scores, 0.0).to(qkv.dtype.element_ty)
    for first_dim in range(0, VALUE_DIM, TILE_DIMS):
        dims = first_dim + tl.arange(0, TILE_DIMS)[None, :]
        mask = in_tile[:, None] & (dims < VALUE_DIM)
        values = tl.load(qkv + 2 * KEYS + head * VALUE_DIM + dims, mask, 0.0)
        results = tl.dot(weights, values, input_precision="ieee")
        tl.store(output + tokens[:, None] * VALUES + head * VALUE_DIM + dims, results, mask)


@triton.jit(do_not_specialize=["num_tokens"])
def scan_states(
    qkv, decays, states, output, prefills, segments, num_tokens,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PADDED_KEY: tl.constexpr, TILE_VALUES: tl.constexpr, TILE_TOKENS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Carries the state through a prefill's tiles in registers, and adds its part to the results.

    One program per tile of value dimensions, value head and prefill.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    head, lanes, key_dims = tl.program_id(1), tl.arange(0, TILE_TOKENS), tl.arange(0, PADDED_KEY)
    value_dims = tl.program_id(0) * TILE_VALUES + tl.arange(0, TILE_VALUES)[None, :]
    is_key, is_value = key_dims < KEY_DIM, (value_dims < VALUE_DIM) | (VALUE_DIM % TILE_VALUES == 0)
    key_offsets = lanes[:, None] * CHANNELS + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + key_dims[None, :]
    columns = head * VALUE_DIM + value_dims
    pdl_wait()
    _, source, first_segment, stop_segment = table_row(prefills, tl.program_id(2))
    decays += 2 * head * num_tokens
    offsets, mask = (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + value_dims, is_key[:, None] & is_value
    state = tl.load(states + source.to(tl.int64) * (KEY_DIM * VALUES) + offsets, mask & (source >= 0), 0.0)
    for segment in range(first_segment, stop_segment):
        segment_start, stop, slot, _ = table_row(segments, segment)
        for start in tl.range(segment_start, stop, TILE_TOKENS, num_stages=STAGES):
            token, in_tile = tl.cast(start, tl.int64), lanes < stop - start
            key_mask, value_mask = in_tile[:, None] & is_key[None, :], in_tile[:, None] & is_value
            rows, targets = (
                qkv + token * CHANNELS,
                output + token * VALUES + (lanes[:, None] * VALUES + columns),
            )
            queries = tl.load(rows + key_offsets, key_mask, 0.0)
            keys = tl.load(rows + KEYS + key_offsets, key_mask, 0.0)
            values = tl.load(rows + 2 * KEYS + (lanes[:, None] * CHANNELS + columns), value_mask, 0.0)
            within_tile = tl.load(targets, value_mask, 0.0)
            from_start = tl.load(decays + start + lanes, in_tile, 0.0)[:, None]
            to_end = tl.load(decays + num_tokens + start + lanes, in_tile, 0.0)[:, None]
            tile_decay = tl.load(decays + tl.minimum(start + TILE_TOKENS, stop) - 1)

            results = tl.dot(queries, state.to(DTYPE), input_precision="ieee")
            state = tl.dot(keys.T, (values * to_end).to(DTYPE), state * tile_decay, input_precision="ieee")
            tl.store(targets, results * from_start + within_tile, value_mask)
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
