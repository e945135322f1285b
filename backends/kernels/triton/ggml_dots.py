"""The inner loops of a product with GGUF's block types, for a row of inputs or a tile of them."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from backends.kernels.triton import pairs
from backends.kernels.triton.dequantize import wait_for_wgmma
from backends.kernels.triton.ggml_decode import UNIT, decode_bytes, decode_scale, load_units, select_bytes
from backends.kernels.triton.hardware import pdl_wait, prefetch


@triton.jit
def prefetch_rows(matrix, first_row, num_rows, LAYOUT: tl.constexpr):
    for index in tl.static_range(len(LAYOUT.planes)):
        row_words = LAYOUT.planes[index].words
        prefetch(matrix[index] + first_row * row_words, 4 * num_rows * row_words)


@triton.jit
def row_dots(
    inputs, matrix, row_ids, LAYOUT: tl.constexpr, THREADS: tl.constexpr, WAITS: tl.constexpr = False
):
    """Returns the products of one row of inputs with these rows, in float32. THREADS share each row.

    Each step's weights are loaded a step early. With WAITS, the first are loaded before `pdl_wait`.
    """
    LAST: tl.constexpr = (LAYOUT.columns // UNIT - 1) // THREADS * THREADS
    planes = load_units(matrix, row_ids, 0, THREADS, LAYOUT, True)
    if WAITS:
        pdl_wait()
    acc = tl.zeros((row_ids.shape[0], THREADS, 1), tl.float32)
    for first in range(0, LAST, THREADS):
        following = load_units(matrix, row_ids, first + THREADS, THREADS, LAYOUT, True)
        acc = _add_unit_dots(acc, inputs, matrix, planes, first, LAYOUT)
        planes = following
    acc = _add_unit_dots(acc, inputs, matrix, planes, LAST, LAYOUT)
    return tl.sum(tl.sum(acc, 2), 1)


@triton.jit
def _add_unit_dots(acc, inputs, matrix, planes, first, LAYOUT: tl.constexpr):
    """Adds each unit's weights times its inputs to `acc`, which is [rows, units, 1]. A thread has a unit.

    16-bit inputs are scaled so that the unit's largest fills an int16. One instruction then multiplies two
    bytes as they are. The scale and the offset are applied to a group's sums.
    """
    UNITS: tl.constexpr = acc.shape[1]
    ROW_UNITS: tl.constexpr = LAYOUT.columns // UNIT
    IN_FLOATS: tl.constexpr = inputs.dtype.element_ty.is_fp32()
    HALVES: tl.constexpr = LAYOUT.ggml_type.group_columns // 16
    units = first + tl.arange(0, UNITS)[:, None]
    in_row = (units < ROW_UNITS) | (ROW_UNITS % UNITS == 0)
    quarters = ()  # type: tuple[tuple[tl.tensor, ...], ...]
    largest = 1e-30
    for quarter in tl.static_range(4):
        eight = tl.load(inputs + units * UNIT + 8 * quarter + tl.arange(0, 8)[None, :], in_row, 0.0)
        even, odd = tl.split(tl.reshape(eight.to(tl.float32), (1, UNITS, 4, 2)))
        quarters += ((even, odd),)
        largest = tl.maximum(largest, tl.maximum(even.abs(), odd.abs()))
    step = 1.0 if IN_FLOATS else tl.max(largest, 2, keep_dims=True) * (1 / 32766)
    for group in tl.static_range(0, 2, HALVES):
        dots, input_sums = 0, 0.0
        for half in tl.static_range(group, group + HALVES):
            values = decode_bytes(matrix, planes, half, LAYOUT)
            for parity in tl.static_range(2):
                low, high = quarters[2 * half][parity], quarters[2 * half + 1][parity]
                input_sums += low + high
                if IN_FLOATS:
                    dots += _byte(values, 2 * parity) * low + _byte(values, 2 * parity + 1) * high
                else:
                    dots = _add_two_products(dots, _int16_pairs(low, high, 1 / step), values, parity)
        scale, offset = decode_scale(planes, group, LAYOUT, 1.0, 1.0)
        acc += tl.sum(dots, 2, keep_dims=True).to(tl.float32) * step * scale
        acc -= tl.sum(input_sums, 2, keep_dims=True) * offset
    return acc


@triton.jit
def _byte(values, INDEX: tl.constexpr):
    return values >> 8 * INDEX & 255


@triton.jit
def _int16_pairs(low, high, factor):
    """Adding 1.5 * 2**23 rounds a float to an integer, and leaves that in its lowest bits."""
    low, high = low * factor + 1.5 * 2**23, high * factor + 1.5 * 2**23
    return select_bytes(low.to(tl.int32, bitcast=True), high.to(tl.int32, bitcast=True), 0x5410)


@triton.jit
def _add_two_products(acc, int16_pairs, values, HALF: tl.constexpr):
    """Multiplies by the two bytes in one half of `values`."""
    if cuda_capability_geq(8):
        ASM: tl.constexpr = "dp2a." + ("hi" if HALF else "lo") + ".s32.u32 $0, $1, $2, $3;"
        acc = tl.inline_asm_elementwise(
            ASM, "=r,r,r,r", [int16_pairs, values, tl.cast(acc, tl.int32)], tl.int32, True, 1
        )
    else:
        acc += (int16_pairs << 16 >> 16) * _byte(values, 2 * HALF)
        acc += (int16_pairs >> 16) * _byte(values, 2 * HALF + 1)
    return acc


@triton.jit
def tile_dots(
    input_rows, is_valid, matrix, row_ids, first, last, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Returns float32 [rows, inputs], summed over the columns from `first` up to `last`.

    `first` is a multiple of BLOCK_K, and so is `last` unless it is at or past the end of the row.
    """
    DTYPE: tl.constexpr = input_rows.dtype.element_ty
    # A point of a grid gives one thread 8 adjacent columns, so these weights pass through shared memory.
    # The largest tiles fit it only with half as many columns.
    BY_THREAD: tl.constexpr = LAYOUT.ggml_type.index_bits > 0
    STEP: tl.constexpr = BLOCK_K // 2 if BY_THREAD and input_rows.shape[0] > 64 else BLOCK_K
    acc = tl.zeros((row_ids.shape[0], input_rows.shape[0]), tl.float32)
    for step in range(first // STEP, (last + STEP - 1) // STEP):
        weights = load_tile(matrix, row_ids, step, STEP, DTYPE, LAYOUT, BY_THREAD)
        columns = step * STEP + tl.arange(0, STEP)[:, None]
        in_row = (columns < LAYOUT.columns) | (tl.constexpr(LAYOUT.columns) % STEP == 0)
        inputs = tl.load(input_rows[None, :] + columns, is_valid[None, :] & in_row, 0.0)
        acc = tl.dot(weights, inputs, acc, input_precision="ieee")
        wait_for_wgmma()
    return acc * 2.0**32 if DTYPE.is_bf16() else acc


@triton.jit
def load_tile(
    matrix, row_ids, step, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr, LAYOUT: tl.constexpr,
    BY_THREAD: tl.constexpr,
):  # fmt: skip
    """Returns the weights of the BLOCK_K columns from `step * BLOCK_K` on; in bfloat16, times 2**-32."""
    UNITS: tl.constexpr = BLOCK_K // UNIT
    planes = load_units(matrix, row_ids, step * UNITS, UNITS, LAYOUT, BY_THREAD)
    halves = tl.join(_weights(matrix, planes, 0, DTYPE, LAYOUT), _weights(matrix, planes, 1, DTYPE, LAYOUT))
    # In the terms of `GgmlPacking`, the dimensions are row, unit, w, e, p and half.
    return tl.reshape(tl.permute(halves, (0, 1, 5, 4, 2, 3)), (row_ids.shape[0], BLOCK_K))


@triton.jit
def _weights(matrix, planes, HALF: tl.constexpr, DTYPE: tl.constexpr, LAYOUT: tl.constexpr):
    """In 16 bits, one instruction scales two weights, and none converts them.

    A byte in the lowest bits of a bfloat16 is already a number: itself times 2**-133. In those of the
    float16 1024, it is added to that.
    """
    values = decode_bytes(matrix, planes, HALF, LAYOUT)
    if DTYPE.is_bf16():
        scale, offset = decode_scale(planes, HALF, LAYOUT, 2.0**101, -(2.0**-32))
    else:
        scale, offset = decode_scale(planes, HALF, LAYOUT, 1.0, -1.0)
    weights = ()  # type: tuple[tl.tensor, ...]
    for pair in tl.static_range(2):
        if DTYPE.is_fp32():
            weights += (
                tl.join(_byte(values, pair) * scale + offset, _byte(values, pair + 2) * scale + offset),
            )
        else:
            if DTYPE.is_bf16():
                numbers = select_bytes(values, 0, 0x4240 + 0x0101 * pair)
            else:
                biased = select_bytes(0x64, values, 0x0604 + 0x0101 * pair)
                numbers = pairs.fma(
                    biased, pairs.power_of_two(0, DTYPE), pairs.power_of_two(10, DTYPE) + pairs.SIGNS, DTYPE
                )
            weights += (pairs.unpair(_scale_pairs(numbers, scale, offset, DTYPE), DTYPE),)
    return tl.join(weights[0], weights[1])


@triton.jit
def _scale_pairs(numbers, scale, offset, DTYPE: tl.constexpr):
    """Returns `numbers * scale + offset`. The GPU reads either half of a register twice at no cost."""
    if cuda_capability_geq(8):
        TYPE: tl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
        both = tl.inline_asm_elementwise(
            "cvt.rn." + TYPE + ".f32 $0, $2, $1;", "=r,r,r", [scale, offset], tl.int32, True, 1
        )
        result = tl.inline_asm_elementwise(
            "{.reg .b16 s, o; .reg .b32 ss, oo; mov.b32 {s, o}, $2; mov.b32 ss, {s, s}; mov.b32 oo, {o, o};"
            + "fma.rn." + TYPE + " $0, $1, ss, oo;}",
            "=r,r,r", [numbers, both], tl.int32, True, 1,
        )  # fmt: skip
    else:
        result = pairs.fma(numbers, pairs.both_halves(scale, DTYPE), pairs.both_halves(offset, DTYPE), DTYPE)
    return result
