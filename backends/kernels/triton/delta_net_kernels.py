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
def _load_decode(pointers, masks, index, stop, STRIDE: tl.constexpr, CHANNELS: tl.constexpr):
    """Returns a decode's query, key, value, b, a and target slot."""
    query, key, value, b, a, targets = pointers
    key_mask, value_mask = masks
    row, exists = tl.cast(index, tl.int64), index < stop
    return (
        tl.load(query + row * CHANNELS, key_mask & exists, 0.0),
        tl.load(key + row * CHANNELS, key_mask & exists, 0.0),
        tl.load(value + row * CHANNELS, value_mask & exists, 0.0),
        tl.load(b + row * STRIDE, exists),
        tl.load(a + row * STRIDE, exists),
        tl.load(targets + row, exists),
    )


@triton.jit
def decode_delta_rule(
    projected, qkv, a_log, dt_bias, states, output, seq_lens, sources, targets,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PADDED_KEY: tl.constexpr, TILE_VALUES: tl.constexpr,
):  # fmt: skip
    """Writes the outputs before their norm. One program per tile of a head's values and decode.

    The first program of a chain runs all of it. It keeps the state in registers, and loads each token's
    inputs while it works on the token before.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    TILES: tl.constexpr = (VALUE_DIM + TILE_VALUES - 1) // TILE_VALUES
    head, first = tl.program_id(0) // TILES, tl.program_id(1)
    first_dim = tl.program_id(0) % TILES * TILE_VALUES
    key_dims, value_dims = tl.arange(0, PADDED_KEY)[:, None], first_dim + tl.arange(0, TILE_VALUES)[None, :]
    masks = key_dims < KEY_DIM, (value_dims < VALUE_DIM) | (VALUE_DIM % TILE_VALUES == 0)
    head_a_log, head_dt_bias = tl.load(a_log + head), tl.load(dt_bias + head)
    source, is_padding = tl.load(sources + first).to(tl.int64), tl.load(seq_lens + first) == 0
    if continues_chain(first, seq_lens, sources, targets):
        return  # Waiting would keep its registers from the kernels that follow.
    output += head * VALUE_DIM + value_dims
    if is_padding:
        pdl_wait()
        tl.store(output + first.to(tl.int64) * VALUES, 0.0, masks[1])
        return
    states += (head * KEY_DIM + key_dims) * VALUE_DIM + value_dims
    mask = masks[0] & masks[1]
    state = tl.load(states + source * (KEY_DIM * VALUES), mask & (source >= 0), 0.0)
    stop = chain_stop(first, seq_lens, sources, targets)
    queries = qkv + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + key_dims
    values, gates = qkv + 2 * KEYS + head * VALUE_DIM + value_dims, projected + CHANNELS + VALUES + head
    pointers = queries, queries + KEYS, values, gates, gates + VALUE_HEADS, targets
    pdl_wait()
    upcoming = _load_decode(pointers, masks, first, stop, STRIDE, CHANNELS)
    for index in range(first, stop):
        query, key, value, b, a, target = upcoming
        upcoming = _load_decode(pointers, masks, index + 1, stop, STRIDE, CHANNELS)
        beta, log_decay = _beta_and_log_decay(b, a, head_a_log, head_dt_bias)
        state *= tl.exp(log_decay)
        state += key * (beta * (value - tl.sum(key * state, 0, keep_dims=True)))
        tl.store(states + target.to(tl.int64) * (KEY_DIM * VALUES), state, mask & (target >= 0))
        result = tl.sum(query * state, 0, keep_dims=True)
        tl.store(output + tl.cast(index, tl.int64) * VALUES, result, masks[1])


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


@triton.jit
def gated_norm(
    projected, weight, output, epsilon,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PADDED_VALUE: tl.constexpr, TILE_HEADS: tl.constexpr, SIGMOID_GATE: tl.constexpr,
):  # fmt: skip
    """Normalizes the outputs in place. One program per token and tile of heads."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dims = tl.arange(0, PADDED_VALUE)[None, :]
    columns, mask = heads * VALUE_DIM + dims, (heads < VALUE_HEADS) & (dims < VALUE_DIM)
    norm_weight = tl.load(weight + dims, dims < VALUE_DIM, 0.0)
    pdl_wait()
    output += token * (VALUE_HEADS * VALUE_DIM) + columns
    # The queries' scale is applied only here, which keeps small results within float16's normal range.
    results = tl.load(output, mask, 0.0).to(tl.float32) * KEY_DIM**-0.5
    gate = tl.load(projected + token * STRIDE + CHANNELS + columns, mask, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(results * results, 1, keep_dims=True) / VALUE_DIM + epsilon)
    activated = tl.sigmoid(gate) if SIGMOID_GATE else gate * tl.sigmoid(gate)
    # The results of padding are zero, and stay so whatever its gate is.
    normed = tl.where(results == 0, 0.0, results * scale * norm_weight * activated)
    tl.store(output, normed, mask)
