"""The kernels that Gated DeltaNet and Mamba2 share: the convolution, and the reading of slots and tables.

The convolution writes `qkv`, [tokens, channels]. It is a launch of its own because several value heads read
one key head, whose convolution state changes in place. Its first UNIT_HEADS heads are scaled to unit length.

A decode's slots and states were written before the step began, so the kernels of a decode load them before
`pdl_wait`, while the projection still runs.
"""

import triton
import triton.language as tl

from backends.kernels.delta_net import L2_NORM_EPSILON
from backends.kernels.triton.hardware import pdl_wait

_L2_NORM_EPSILON = tl.constexpr(L2_NORM_EPSILON)


@triton.jit
def softplus(values):
    """It needs log(1 + x). For a small x, the series keeps the digits that 1 + x would round away."""
    x = tl.exp(-tl.abs(values))
    return tl.maximum(values, 0.0) + tl.where(x < 0.01, x * (1 - x * (0.5 - x / 3)), tl.log(1 + x))


@triton.jit
def _tile_channels(
    tile, CHANNELS: tl.constexpr, UNIT_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, TILE_CHANNELS: tl.constexpr
):
    """Each head that gets unit length is a tile. The other channels follow in whole tiles."""
    dims = tl.arange(0, TILE_CHANNELS)[None, :]
    first = tile * KEY_DIM + tl.maximum(tile - UNIT_HEADS, 0) * (TILE_CHANNELS - KEY_DIM)
    return first + dims, dims < tl.where(tile < UNIT_HEADS, KEY_DIM, CHANNELS - first)


@triton.jit
def _conv_weights(weight, bias, channels, mask, WIDTH: tl.constexpr):
    weights = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(WIDTH):
        weights += (tl.load(weight + channels * WIDTH + tap, mask, 0.0),)
    return weights, 0.0 if bias is None else tl.load(bias + channels, mask, 0.0)


@triton.jit
def _activate(convolved, tile, UNIT_HEADS: tl.constexpr):
    activated = convolved * tl.sigmoid(convolved)
    if UNIT_HEADS:
        sum_squares = tl.sum(activated * activated, 1, keep_dims=True)
        activated *= tl.where(tile < UNIT_HEADS, tl.rsqrt(sum_squares + _L2_NORM_EPSILON), 1.0)
    return activated


@triton.jit
def continues_chain(row, seq_lens, sources, targets):
    """Whether this decode starts from the state that the one before it leaves. Decodes are grid axis 1."""
    inside = (row > 0) & (row < tl.num_programs(1))
    source, previous = tl.load(sources + row, inside, -1), tl.load(targets + row - 1, inside, -1)
    are_real = (tl.load(seq_lens + row, inside, 0) > 0) & (tl.load(seq_lens + row - 1, inside, 0) > 0)
    return are_real & (source >= 0) & (source == previous)


@triton.jit
def chain_stop(first, seq_lens, sources, targets):
    stop = first + 1
    while continues_chain(stop, seq_lens, sources, targets):
        stop += 1
    return stop


@triton.jit
def decode_conv(
    projected, weight, bias, conv_states, qkv, seq_lens, sources, targets,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, UNIT_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, TILE_CHANNELS: tl.constexpr,
):  # fmt: skip
    """One program per tile of channels and decode. The first program of a chain runs all of it."""
    tile, first = tl.program_id(0), tl.program_id(1)
    channels, mask = _tile_channels(tile, CHANNELS, UNIT_HEADS, KEY_DIM, TILE_CHANNELS)
    weights, offset = _conv_weights(weight, bias, channels, mask, WIDTH)
    source = tl.load(sources + first).to(tl.int64)
    if (tl.load(seq_lens + first) == 0) | continues_chain(first, seq_lens, sources, targets):
        pdl_wait()
        return
    history = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(WIDTH - 1):
        saved = conv_states + (source * (WIDTH - 1) + tap) * CHANNELS + channels
        history += (tl.load(saved, mask & (source >= 0), 0.0).to(tl.float32),)
    stop = chain_stop(first, seq_lens, sources, targets)
    tl.debug_barrier()  # A target may be the source, so every thread must have read it.
    pdl_wait()
    for index in range(first, stop):
        row, target = tl.cast(index, tl.int64), tl.load(targets + index).to(tl.int64)
        current = tl.load(projected + row * STRIDE + channels, mask, 0.0).to(tl.float32)
        convolved = current * weights[WIDTH - 1] + offset
        for tap in tl.static_range(WIDTH - 1):
            convolved += history[tap] * weights[tap]
        tl.store(qkv + row * CHANNELS + channels, _activate(convolved, tile, UNIT_HEADS), mask)
        history = (history + (current,))[1:]  # noqa: RUF005 (Triton cannot unpack into a tuple)
        for tap in tl.static_range(WIDTH - 1):
            saved = conv_states + (target * (WIDTH - 1) + tap) * CHANNELS + channels
            tl.store(saved, history[tap], mask & (target >= 0))


@triton.jit
def table_row(table, index):
    row = table + 4 * index
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)


@triton.jit
def _conv_inputs(
    projected, conv_states, tokens, channels, mask, seq_start, source,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Tokens before `seq_start` belong to an earlier step, and come from the source slot."""
    in_step = tokens >= seq_start
    current = tl.load(projected + tokens.to(tl.int64) * STRIDE + channels, mask & in_step, 0.0)
    saved = conv_states + ((source.to(tl.int64) + 1) * (WIDTH - 1) + tokens - seq_start) * CHANNELS
    earlier = tl.load(saved + channels, mask & ~in_step & (source >= 0), 0.0)
    return tl.where(in_step, current, earlier.to(current.dtype))


@triton.jit
def prefill_conv(
    projected, weight, bias, conv_states, qkv, tiles,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, UNIT_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, TILE_CHANNELS: tl.constexpr, TILE_TOKENS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """One program per tile of tokens and tile of channels.

    A thread takes a run of consecutive tokens, so it loads each input once rather than once for each tap.
    """
    tile = tl.program_id(1)
    channels, mask = _tile_channels(tile, CHANNELS, UNIT_HEADS, KEY_DIM, TILE_CHANNELS)
    weights, offset = _conv_weights(weight, bias, channels, mask, WIDTH)
    pdl_wait()
    start, stop, seq_start, source = table_row(tiles, tl.program_id(0))
    firsts = start + RUN * tl.arange(0, TILE_TOKENS // RUN)[:, None]
    inputs = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(WIDTH - 1):
        earlier = _conv_inputs(
            projected, conv_states, firsts - (WIDTH - 1 - tap), channels, mask & (firsts < stop), seq_start,
            source, STRIDE, CHANNELS, WIDTH,
        )  # fmt: skip
        inputs += (earlier,)
    projected += firsts.to(tl.int64) * STRIDE + channels
    for index in tl.static_range(RUN):
        inputs += (tl.load(projected + index * STRIDE, mask & (firsts + index < stop), 0.0),)
    qkv += firsts.to(tl.int64) * CHANNELS + channels
    for index in tl.static_range(RUN):
        convolved = offset
        for tap in tl.static_range(WIDTH):
            convolved += inputs[index + tap].to(tl.float32) * weights[tap]
        activated = _activate(convolved, tile, UNIT_HEADS)
        tl.store(qkv + index * CHANNELS, activated, mask & (firsts + index < stop))


@triton.jit
def save_conv_states(
    projected, conv_states, prefills, segments,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, PADDED_HISTORY: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
):  # fmt: skip
    """One program per prefill and tile of channels. It runs after `prefill_conv` has read the sources."""
    pdl_wait()
    seq_start, source, first_segment, stop_segment = table_row(prefills, tl.program_id(0))
    taps = tl.arange(0, PADDED_HISTORY)[:, None]
    channels = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    for segment in range(first_segment, stop_segment):
        _, stop, slot, _ = table_row(segments, segment)
        mask = (taps < WIDTH - 1) & (channels < CHANNELS) & (slot >= 0)
        history = _conv_inputs(
            projected, conv_states, stop - (WIDTH - 1) + taps, channels, mask, seq_start, source,
            STRIDE, CHANNELS, WIDTH,
        )  # fmt: skip
        tl.debug_barrier()  # The last slot may be the source, so every thread must have read it.
        tl.store(conv_states + (slot.to(tl.int64) * (WIDTH - 1) + taps) * CHANNELS + channels, history, mask)
