"""Fused elementwise kernels, each with one read and one write. The arithmetic is in float32."""

import triton
import triton.language as tl

from backends.kernels import interface
from backends.kernels.triton.hardware import pdl_wait

_FP8_MAX = tl.constexpr(interface.FP8_MAX)
_MIN_AMAX = tl.constexpr(interface.FP8_MIN_AMAX)


@triton.jit
def _store_fp8(codes, scales, row, WIDTH: tl.constexpr):
    """Quantizes the program's token. `row` must be zero past its columns, which pads the codes."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, row.shape[0])
    values = row.to(tl.float32)
    amax = tl.maximum(tl.max(tl.abs(values)), _MIN_AMAX)
    tl.store(scales + token, amax / _FP8_MAX)
    values *= tl.div_rn(_FP8_MAX, amax)
    tl.store(codes + token * WIDTH + columns, values.to(tl.float8e4nv), columns < WIDTH)


@triton.jit
def add_and_norm(
    hidden, update, weight, output, scales, epsilon,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CENTERED: tl.constexpr,
):  # fmt: skip
    """Fuses the residual add with RMSNorm, or with LayerNorm if CENTERED. One program per token.

    With `scales`, the output is quantized to FP8, in rows of WIDTH codes.
    """
    columns = tl.arange(0, BLOCK)
    mask = columns < HIDDEN
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    norm_weight = tl.load(weight + columns, mask, 0.0)
    pdl_wait()
    row = tl.load(hidden + offsets, mask, 0.0)
    if update is not None:
        row = (row.to(tl.float32) + tl.load(update + offsets, mask, 0.0).to(tl.float32)).to(row.dtype)
        tl.store(hidden + offsets, row, mask)
    row_f32 = row.to(tl.float32)
    if CENTERED:
        row_f32 = tl.where(mask, row_f32 - tl.sum(row_f32) / HIDDEN, 0.0)
    normed = (row_f32 * tl.rsqrt(tl.sum(row_f32 * row_f32) / HIDDEN + epsilon) * norm_weight).to(row.dtype)
    if scales is None:
        tl.store(output + offsets, normed, mask)
    else:
        _store_fp8(output, scales, normed, WIDTH)


@triton.jit
def gated_activation(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu_tanh":
        # GELU's (1 + tanh(x)) / 2 is sigmoid(2x), and the constant is 2 * sqrt(2 / pi).
        logit = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    elif ACTIVATION == "clamped_swiglu":
        gate = tl.minimum(gate, 7.0)
        up = tl.minimum(tl.maximum(up, -7.0), 7.0) + 1
        logit = 1.702 * gate
    else:
        tl.static_assert(ACTIVATION == "silu")
        logit = gate
    return gate * tl.sigmoid(logit) * up


@triton.jit
def relu2(up):
    up = tl.maximum(up, 0.0, tl.PropagateNan.ALL)
    return up * up


@triton.jit
def _activated_row(gate_up, columns, INTERMEDIATE: tl.constexpr, ACTIVATION: tl.constexpr):
    """Loads these columns of the program's token, and applies the activation."""
    token, mask = tl.program_id(0).to(tl.int64), columns < INTERMEDIATE
    if ACTIVATION == "relu2":
        row = relu2(tl.load(gate_up + token * INTERMEDIATE + columns, mask, 0.0).to(tl.float32))
    else:
        gate = tl.load(gate_up + token * 2 * INTERMEDIATE + columns, mask, 0.0).to(tl.float32)
        up = tl.load(gate_up + (token * 2 + 1) * INTERMEDIATE + columns, mask, 0.0).to(tl.float32)
        row = gated_activation(gate, up, ACTIVATION)
    return row.to(gate_up.dtype.element_ty)


@triton.jit
def act_and_mul(gate_up, output, INTERMEDIATE: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr):
    """One program per token and tile of columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait()
    activated = _activated_row(gate_up, columns, INTERMEDIATE, ACTIVATION)
    tl.store(output + row * INTERMEDIATE + columns, activated, columns < INTERMEDIATE)


@triton.jit
def quantize_fp8(
    inputs, codes, scales,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """One program per token. With an ACTIVATION, this quantizes what `act_and_mul` makes of the inputs."""
    columns = tl.arange(0, BLOCK)
    pdl_wait()
    if ACTIVATION is None:
        row = tl.load(inputs + tl.program_id(0).to(tl.int64) * COLUMNS + columns, columns < COLUMNS, 0.0)
    else:
        row = _activated_row(inputs, columns, COLUMNS, ACTIVATION)
    _store_fp8(codes, scales, row, WIDTH)


@triton.jit
def gate_output(
    values, gates, values_stride, gates_stride,
    WIDTH: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr, FUNCTION: tl.constexpr,
):  # fmt: skip
    """One program per token and tile of columns. A gate applies to RUN columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    values += row * values_stride + columns
    pdl_wait()
    logits = tl.load(gates + row * gates_stride + columns // RUN, mask, 0.0).to(tl.float32)
    if FUNCTION == "softplus":
        factors = tl.maximum(logits, 0.0) + tl.log(1 + tl.exp(-tl.abs(logits)))
    else:
        factors = tl.sigmoid(logits)
    tl.store(values, tl.load(values, mask, 0.0).to(tl.float32) * factors, mask)
