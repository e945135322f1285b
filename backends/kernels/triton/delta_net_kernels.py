"""The kernels of Gated DeltaNet. `backends/kernels/delta_net.py` states the rule that they compute.

They read `qkv`, [tokens, channels], from the convolution in `recurrent_kernels.py`.
"""

import triton
import triton.language as tl

from backends.kernels.triton.hardware import pdl_wait
from backends.kernels.triton.recurrent_kernels import chain_stop, continues_chain, softplus, table_row


@triton.jit
def _beta_and_log_decay(b, a, a_log, dt_bias):
    return tl.sigmoid(b.to(tl.float32)), -tl.exp(a_log) * softplus(a.to(tl.float32) + dt_bias)


@triton.jit
def _gated_norm(results, gate, weight, epsilon, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    """The queries' scale is applied only here, which keeps small results within float16's normal range."""
    results, gate = results * KEY_DIM**-0.5, gate.to(tl.float32)
    mean_square = tl.sum(results * results, 1, keep_dims=True) / VALUE_DIM
    return results * tl.rsqrt(mean_square + epsilon) * weight * gate * tl.sigmoid(gate)


@triton.jit
def decode_delta_rule(
    projected, qkv, a_log, dt_bias, norm_weight, states, output, seq_lens, sources, targets, epsilon,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PADDED_KEY: tl.constexpr, PADDED_VALUE: tl.constexpr,
):  # fmt: skip
    """The delta rule and the gated norm. One program per value head and decode.

    The first program of a chain runs all of it, and keeps the state in registers.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    head, first = tl.program_id(0), tl.program_id(1)
    key_dims, value_dims = tl.arange(0, PADDED_KEY)[:, None], tl.arange(0, PADDED_VALUE)[None, :]
    key_mask, value_mask = key_dims < KEY_DIM, value_dims < VALUE_DIM
    key_start, value_start = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM, head * VALUE_DIM
    weight = tl.load(norm_weight + value_dims, value_mask, 0.0)
    head_a_log, head_dt_bias = tl.load(a_log + head), tl.load(dt_bias + head)
    source, is_padding = tl.load(sources + first).to(tl.int64), tl.load(seq_lens + first) == 0
    output += value_start
    if is_padding | continues_chain(first, seq_lens, sources, targets):
        pdl_wait()
        tl.store(output + first.to(tl.int64) * VALUES + value_dims, 0.0, value_mask & is_padding)
        return
    # With a flat index, the offsets become constants in the instructions, and take no registers.
    flat = tl.arange(0, PADDED_KEY * PADDED_VALUE)
    offsets = flat - flat // PADDED_VALUE * (PADDED_VALUE - VALUE_DIM)
    mask = (flat < KEY_DIM * PADDED_VALUE) & (flat % PADDED_VALUE < VALUE_DIM)
    states += value_start * KEY_DIM
    state = tl.load(states + source * (KEY_DIM * VALUES) + offsets, mask & (source >= 0), 0.0)
    state, stop = state.reshape(PADDED_KEY, PADDED_VALUE), chain_stop(first, seq_lens, sources, targets)
    pdl_wait()
    for index in range(first, stop):
        row, target = tl.cast(index, tl.int64), tl.load(targets + index).to(tl.int64)
        qkv_row, gates = qkv + row * CHANNELS, projected + row * STRIDE + CHANNELS
        key = tl.load(qkv_row + KEYS + key_start + key_dims, key_mask, 0.0).to(tl.float32)
        value = tl.load(qkv_row + 2 * KEYS + value_start + value_dims, value_mask, 0.0).to(tl.float32)
        gate = tl.load(gates + value_start + value_dims, value_mask, 0.0)
        b, a = tl.load(gates + VALUES + head), tl.load(gates + VALUES + VALUE_HEADS + head)
        beta, log_decay = _beta_and_log_decay(b, a, head_a_log, head_dt_bias)
        state *= tl.exp(log_decay)
        state += key * (beta * (value - tl.sum(key * state, 0, keep_dims=True)))
        query = tl.load(qkv_row + key_start + key_dims, key_mask, 0.0)  # only now, into the key's registers
        tl.store(
            states + target * (KEY_DIM * VALUES) + offsets, state.reshape(flat.shape), mask & (target >= 0)
        )
        result = tl.sum(query.to(tl.float32) * state, 0, keep_dims=True)
        normed = _gated_norm(result, gate, weight, epsilon, KEY_DIM, VALUE_DIM)
        tl.store(output + row * VALUES + value_dims, normed, value_mask)


@triton.jit
def _invert_unit_lower(lower, SIZE: tl.constexpr):
    """Returns the inverse of I + `lower`, by joining diagonal blocks in pairs.

    Every intermediate is a block of the true inverse. A series in the powers of `lower` would be as fast, but
    its terms grow like binomial coefficients when keys repeat.
    """
    # Element (i, j) joins two blocks whose size is the highest bit of i ^ j.
    level = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    inverse = tl.where(level == 0, 1.0, tl.where(level == 1, -lower, 0.0))
    size = 2
    while size < SIZE:
        corners = tl.where((level >= size) & (level < 2 * size), lower, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, corners, input_precision="tf32x3"), inverse, input_precision="tf32x3"
        )
        size *= 2
    return inverse


@triton.jit
def prepare_tiles(
    projected, qkv, a_log, dt_bias, matrices, decays, tiles,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, TILE_KEY: tl.constexpr, TILE_TOKENS: tl.constexpr,
):  # fmt: skip
    """Computes what does not depend on the state. One program per tile and value head.

    `matrices` is [token, head, 2, TILE_TOKENS]. It gets the rows of the matrix that turns a tile's residuals
    into its updates (T of the WY form), and of its attention scores. `decays` is [token, head, 2], and gets
    the decay from the tile's start to the token, and from the token to the tile's end.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    pdl_wait()
    start, stop, _, _ = table_row(tiles, tl.program_id(0))
    head, lanes = tl.program_id(1), tl.arange(0, TILE_TOKENS)
    tokens, in_tile = (start + lanes).to(tl.int64), start + lanes < stop
    rows, columns = lanes[:, None], lanes[None, :]

    b = projected + tokens * STRIDE + CHANNELS + VALUES + head
    beta, log_decay = _beta_and_log_decay(
        tl.load(b, in_tile, 0.0), tl.load(b + VALUE_HEADS, in_tile, 0.0), tl.load(a_log + head),
        tl.load(dt_bias + head),
    )  # fmt: skip
    log_decay = tl.where(in_tile, log_decay, 0.0)
    # As in the reference, each pair's decay is summed by itself, and no exponent is positive.
    later = tl.where(rows > columns, log_decay[:, None], 0.0)
    decay = tl.where(rows >= columns, tl.exp(tl.cumsum(later, 0)), 0.0)
    pairs = 2 * (tokens * VALUE_HEADS + head)
    tl.store(decays + pairs, tl.exp(tl.sum(tl.where(rows <= columns, log_decay[:, None], 0.0), 0)), in_tile)
    tl.store(decays + pairs + 1, tl.exp(tl.sum(later, 0)), in_tile)

    qkv += tokens[:, None] * CHANNELS + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
    scores, overlaps = tl.zeros(decay.shape, tl.float32), tl.zeros(decay.shape, tl.float32)
    for first_dim in range(0, KEY_DIM, TILE_KEY):
        dims = first_dim + tl.arange(0, TILE_KEY)[None, :]
        mask = in_tile[:, None] & (dims < KEY_DIM)
        queries, keys = tl.load(qkv + dims, mask, 0.0), tl.load(qkv + KEYS + dims, mask, 0.0)
        scores = tl.dot(queries, keys.T, scores, input_precision="tf32x3")
        overlaps = tl.dot(keys, keys.T, overlaps, input_precision="tf32x3")
    matrices += pairs[:, None] * TILE_TOKENS + columns
    tl.store(matrices + TILE_TOKENS, scores * decay, in_tile[:, None])
    inverse = _invert_unit_lower(tl.where(rows > columns, beta[:, None] * decay * overlaps, 0.0), TILE_TOKENS)
    tl.store(matrices, inverse * beta[None, :], in_tile[:, None])


@triton.jit
def scan_tiles(
    qkv, matrices, decays, states, output, prefills, segments,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PADDED_KEY: tl.constexpr, TILE_VALUES: tl.constexpr, TILE_TOKENS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Carries the state through a prefill's tiles in registers, and writes the outputs before their norm.

    One program per tile of value dimensions, value head and prefill. The state and its products are
    transposed. That makes them the left operand of every product, which tensor cores take from registers.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    pdl_wait()
    _, source, first_segment, stop_segment = table_row(prefills, tl.program_id(2))
    head, first_dim = tl.program_id(1), tl.program_id(0) * TILE_VALUES
    key_start, value_start = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM, head * VALUE_DIM + first_dim
    lanes, key_dims = tl.arange(0, TILE_TOKENS), tl.arange(0, PADDED_KEY)[None, :]
    value_dims = tl.arange(0, TILE_VALUES)
    is_value = (first_dim + value_dims < VALUE_DIM) | (VALUE_DIM % TILE_VALUES == 0)
    states += head * KEY_DIM * VALUE_DIM + first_dim
    offsets, mask = key_dims * VALUE_DIM + value_dims[:, None], (key_dims < KEY_DIM) & is_value[:, None]
    state = tl.load(states + source.to(tl.int64) * (KEY_DIM * VALUES) + offsets, mask & (source >= 0), 0.0)
    key_offsets = lanes[:, None].to(tl.int64) * CHANNELS + key_dims
    matrix_offsets = lanes[:, None] * (VALUE_HEADS * 2 * TILE_TOKENS) + lanes[None, :]
    for segment in range(first_segment, stop_segment):
        segment_start, stop, slot, _ = table_row(segments, segment)
        for start in tl.range(segment_start, stop, TILE_TOKENS, num_stages=STAGES):
            token, in_tile = tl.cast(start, tl.int64), lanes < stop - start
            key_mask, value_mask = (
                in_tile[:, None] & (key_dims < KEY_DIM),
                in_tile[:, None] & is_value[None, :],
            )
            row, pair = qkv + token * CHANNELS, 2 * (token * VALUE_HEADS + head)
            queries = tl.load(row + key_start + key_offsets, key_mask, 0.0)
            keys = tl.load(row + KEYS + key_start + key_offsets, key_mask, 0.0)
            value_offsets = lanes[:, None] * CHANNELS + value_dims[None, :]
            values = tl.load(row + 2 * KEYS + value_start + value_offsets, value_mask, 0.0)
            solve = tl.load(matrices + pair * TILE_TOKENS + matrix_offsets, in_tile[:, None], 0.0)
            scores = tl.load(matrices + (pair + 1) * TILE_TOKENS + matrix_offsets, in_tile[:, None], 0.0)
            from_start = tl.load(decays + pair + lanes * (2 * VALUE_HEADS), in_tile, 0.0)[None, :]
            to_end = tl.load(decays + pair + 1 + lanes * (2 * VALUE_HEADS), in_tile, 0.0)[None, :]
            tile_decay = tl.max(from_start * to_end, 1, keep_dims=True)  # It is the same for every token.

            rounded = state.to(DTYPE)
            residuals = (
                values.T.to(tl.float32) - tl.dot(rounded, keys.T, input_precision="tf32x3") * from_start
            )
            results = tl.dot(rounded, queries.T, input_precision="tf32x3") * from_start
            updates = tl.dot(residuals.to(DTYPE), solve.T, input_precision="tf32x3")
            state = tl.dot((updates * to_end).to(DTYPE), keys, state * tile_decay, input_precision="tf32x3")
            results = tl.dot(updates.to(DTYPE), scores.T, results, input_precision="tf32x3")
            output_offsets = lanes[:, None] * VALUES + value_dims[None, :]
            tl.store(output + token * VALUES + value_start + output_offsets, results.T, value_mask)
        tl.store(states + slot.to(tl.int64) * (KEY_DIM * VALUES) + offsets, state, mask & (slot >= 0))


@triton.jit(do_not_specialize=["first_token"])
def gated_norm(
    projected, weight, output, first_token, epsilon,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PADDED_VALUE: tl.constexpr, TILE_HEADS: tl.constexpr,
):  # fmt: skip
    """Normalizes the prefills' outputs in place. One program per token and tile of heads."""
    token = (first_token + tl.program_id(0)).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dims = tl.arange(0, PADDED_VALUE)[None, :]
    columns, mask = heads * VALUE_DIM + dims, (heads < VALUE_HEADS) & (dims < VALUE_DIM)
    norm_weight = tl.load(weight + dims, dims < VALUE_DIM, 0.0)
    pdl_wait()
    output += token * (VALUE_HEADS * VALUE_DIM) + columns
    results = tl.load(output, mask, 0.0).to(tl.float32)
    gate = tl.load(projected + token * STRIDE + CHANNELS + columns, mask, 0.0)
    tl.store(output, _gated_norm(results, gate, norm_weight, epsilon, KEY_DIM, VALUE_DIM), mask)
