"""The passes between matrix products, each fused into one read and one write. Arithmetic is float32."""

import triton
import triton.language as tl

from backends.kernels.triton.overlap import await_inputs


@triton.jit
def add_and_norm(
    hidden,
    update,
    weight,
    output,
    epsilon,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
    CENTERED: tl.constexpr,
):
    """One program per row."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside, 0.0)
    await_inputs()
    row = tl.load(hidden + offsets, inside, 0.0)
    if ADD:
        row = (row.to(tl.float32) + tl.load(update + offsets, inside, 0.0).to(tl.float32)).to(row.dtype)
        tl.store(hidden + offsets, row, inside)
    wide = row.to(tl.float32)
    if CENTERED:
        wide = tl.where(inside, wide - tl.sum(wide) / WIDTH, 0.0)
    tl.store(output + offsets, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + epsilon) * gain, inside)


@triton.jit
def gate_value(gate, up, GELU: tl.constexpr):
    # GELU's (1 + tanh(x)) / 2 is sigmoid(2x), and the constant is 2 * sqrt(2 / pi).
    opening = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    return gate * tl.sigmoid(opening) * up


@triton.jit
def activate(gate_up, output, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr):
    """One program per row and block of channels."""
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    await_inputs()
    gate = tl.load(gate_up + row * 2 * CHANNELS + channels, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * CHANNELS + channels, inside, 0.0).to(tl.float32)
    tl.store(output + row * CHANNELS + channels, gate_value(gate, up, GELU), inside)
