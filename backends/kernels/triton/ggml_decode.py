"""Decodes GGUF's block types for the kernels. `GgmlPacking` describes the layout, and `GgmlType` the formula.

Every type is first decoded to the same form: words of four unsigned bytes, and a scale and an offset for each
group, so that a weight is `byte * scale - offset`. Tensors are [rows, units of 32 columns, 4 words], and a
unit has two halves of 16 columns.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backends.quantization.ggml import GgmlMatrix
from loaders.models.ggml_types import GgmlType
from loaders.planner.ggml_packing import UNIT_COLUMNS, Plane

_UNIT = tl.constexpr(UNIT_COLUMNS)
_EACH_BYTE = tl.constexpr(0x01010101)


class GgmlLayout(NamedTuple):
    """The constants that a kernel is compiled for."""

    kind: str
    columns: int
    type: GgmlType
    planes: tuple[Plane, ...]
    table_words: tuple[int, ...]  # the values of the type's table, four to a word
    small_values: bool  # All are below 128.
    flags: str = ""


def operands(matrix: GgmlMatrix) -> tuple[tuple[Tensor, ...], GgmlLayout]:
    """Returns the planes, followed by the grid if there is one. All have the dimension of stacked experts."""
    packing, own, tensors = matrix.packing, matrix.packing.type, matrix.planes
    values = [number + own.zero for number in own.table]
    words = tuple(
        int.from_bytes(values[at : at + 4], "little", signed=True) for at in range(0, len(values), 4)
    )
    if matrix.grid is not None:
        pairs = matrix.grid.view(tensors[0].dtype)
        tensors += (pairs.expand(*matrix.shape[:-2], *pairs.shape),)
    return tensors, GgmlLayout("ggml", packing.columns, own, packing.planes, words, own.zero < 128)


@triton.jit
def _select_bytes(low, high, selector):
    """Each of the selector's four lowest nibbles picks one of the eight bytes."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
    )


@triton.jit
def _load_words(words, row_ids, first, UNITS: tl.constexpr, PLANE: tl.constexpr, BY_THREAD: tl.constexpr):
    """Returns the words that hold each unit's numbers, shifted so that the first number has the lowest bits.

    Where units share a word, threads that each have a unit load it again. A tile loads it once.
    """
    RUN: tl.constexpr = 4 if PLANE.columns == 1 else 1
    RUNS: tl.constexpr = PLANE.words // RUN
    SHARED_BY: tl.constexpr = PLANE.columns * RUN // PLANE.bits
    units = tl.arange(0, UNITS)[None, :, None]
    if BY_THREAD:
        runs = tl.minimum((first + units) // SHARED_BY, RUNS - 1)
    else:
        LOADED: tl.constexpr = (UNITS + SHARED_BY - 1) // SHARED_BY
        runs = first // UNITS * LOADED if SHARED_BY <= UNITS else first // SHARED_BY
        runs += tl.arange(0, LOADED)[None, :, None]
        if RUNS % LOADED:
            runs = tl.minimum(runs, RUNS - 1)
    loaded = tl.load(
        words + row_ids[:, None, None] * PLANE.words + runs * RUN + tl.arange(0, RUN)[None, None, :]
    )
    if loaded.shape[1] < UNITS:
        ROWS: tl.constexpr = loaded.shape[0]
        repeated = tl.broadcast_to(loaded[:, :, None, :], (ROWS, LOADED, UNITS // LOADED, RUN))
        loaded = tl.reshape(repeated, (ROWS, UNITS, RUN))
    place = (units + first if SHARED_BY > UNITS else units) & SHARED_BY - 1
    if RUN == 4:
        shift = place * (2 * PLANE.bits)
    elif PLANE.columns > _UNIT:
        shift = place // (PLANE.columns // _UNIT) * PLANE.bits
    else:
        shift = place * (32 // SHARED_BY)
    return loaded >> shift


@triton.jit
def load_units(matrix, row_ids, first, UNITS: tl.constexpr, LAYOUT: tl.constexpr, BY_THREAD: tl.constexpr):
    """Returns each plane's words for some units. `first` is a multiple of UNITS.

    Units beyond the end of the row decode to finite numbers.
    """
    planes = ()
    for index in tl.static_range(len(LAYOUT.planes)):
        planes += (_load_words(matrix[index], row_ids, first, UNITS, LAYOUT.planes[index], BY_THREAD),)
    return planes


@triton.jit
def _field(planes, FIELD: tl.constexpr, INDEX: tl.constexpr, LAYOUT: tl.constexpr):
    """Returns one of a unit's numbers, from all the field's planes. Interleaved planes give four at once."""
    number = 0
    for index in tl.static_range(len(LAYOUT.planes)):
        if LAYOUT.planes[index].field == FIELD:
            number |= _plane_bits(planes[index], INDEX, LAYOUT.planes[index])
    return number


@triton.jit
def _plane_bits(words, INDEX: tl.constexpr, PLANE: tl.constexpr):
    if PLANE.bits < 32:
        MASK: tl.constexpr = ((1 << PLANE.bits) - 1) * (_EACH_BYTE if PLANE.columns == 1 else 1)
        words = (words >> INDEX * PLANE.bits & MASK) << PLANE.first_bit
    return words


@triton.jit
def _look_up(nibbles, TABLE: tl.constexpr):
    """Returns the values of the four lowest nibbles. An instruction picks from 8 bytes, so there are two."""
    within = nibbles & 0x7777
    low = _select_bytes(tl.full((1,), TABLE[0], tl.int32), tl.full((1,), TABLE[1], tl.int32), within)
    high = _select_bytes(tl.full((1,), TABLE[2], tl.int32), tl.full((1,), TABLE[3], tl.int32), within)
    return _select_bytes(low, high, nibbles >> 1 & 0x4444 | 0x3210)


@triton.jit
def _grid_pair(grid, code, TYPE: tl.constexpr):
    """Returns the signs of 8 columns, and the magnitudes of each word's two columns, in bytes 0 and 2."""
    word = tl.arange(0, 4)[None, None, :]
    if TYPE.code_bits == TYPE.sign_bits + TYPE.index_bits:
        offsets = (code >> TYPE.sign_bits) * 4 + word
    else:
        offsets = (
            code >> TYPE.sign_bits + word // 2 * TYPE.index_bits & (1 << TYPE.index_bits) - 1
        ) * 2 + word % 2
    signs = code & (1 << TYPE.sign_bits) - 1
    if TYPE.sign_bits == 7:  # Bit n of the constant is the parity of n.
        signs |= (0x6996 >> ((signs ^ signs >> 4) & 15) & 1) << 7
    return signs, tl.load(grid + offsets)


@triton.jit
def decode_bytes(matrix, planes, HALF: tl.constexpr, LAYOUT: tl.constexpr):
    TYPE: tl.constexpr = LAYOUT.type
    if TYPE.index_bits:
        grid = matrix[len(LAYOUT.planes)]
        first_signs, first = _grid_pair(grid, _field(planes, 0, 2 * HALF, LAYOUT), TYPE)
        second_signs, second = _grid_pair(grid, _field(planes, 0, 2 * HALF + 1, LAYOUT), TYPE)
        signs = (first_signs | second_signs << 8) >> 2 * tl.arange(0, 4)[None, None, :] & 0x0303
        magnitudes, is_negative = first | second << 8, (signs * 0x8001 & _EACH_BYTE) * 255
        values = TYPE.zero * _EACH_BYTE + magnitudes - 2 * (magnitudes & is_negative)
    elif len(LAYOUT.table_words):
        low, high = _look_up(planes[0], LAYOUT.table_words), _look_up(planes[0] >> 16, LAYOUT.table_words)
        values = _select_bytes(low, high, tl.full((1,), 0x6420 + 0x1111 * HALF, tl.int32))
    else:
        values = _field(planes, 0, HALF, LAYOUT)
    return values


@triton.jit
def _float16_bits(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def decode_scale(planes, HALF: tl.constexpr, LAYOUT: tl.constexpr):
    """Returns the scale and the offset, as float32 [rows, units, 1]."""
    TYPE: tl.constexpr = LAYOUT.type
    scales, factors = _field(planes, 1, HALF * 16 // TYPE.group_columns, LAYOUT), _field(planes, 2, 0, LAYOUT)
    if TYPE.exponent_scale:
        scale = (scales << 23).to(tl.float32, bitcast=True) * 0.5
    else:
        scale = _float16_bits(factors) * TYPE.scale_step
        if TYPE.scale_bits:
            scale *= (scales & (1 << TYPE.scale_bits) - 1).to(tl.float32) - TYPE.scale_zero
    if TYPE.has_min:
        offset = _float16_bits(factors >> 16)
        if TYPE.scale_bits:
            offset *= (scales >> TYPE.scale_bits).to(tl.float32)
    else:
        offset = scale * TYPE.zero
    return scale, offset


@triton.jit
def _byte_as_float(values, BYTE: tl.constexpr):
    """A masked byte is a subnormal float32, so this needs no conversion instruction. The result is exact."""
    SHIFT: tl.constexpr = 8 * (BYTE == 3)
    BIT: tl.constexpr = 8 * BYTE - SHIFT
    return (values >> SHIFT & 255 << BIT).to(tl.float32, bitcast=True) * 2.0 ** (127 - BIT)


@triton.jit
def _as_pair(low, high, DTYPE: tl.constexpr):
    """Rounds two float32 numbers into the halves of a word."""
    ASM: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return tl.inline_asm_elementwise(ASM, "=r,r,r", [low, high], tl.int32, True, 1)


@triton.jit
def _fma_pairs(a, b, c, DTYPE: tl.constexpr):
    ASM: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if DTYPE.is_bf16() else "fma.rn.f16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(ASM, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def _word(VALUE: tl.constexpr):
    return tl.full((1,), VALUE - (VALUE >> 31 << 32), tl.int32)


@triton.jit
def _two_weights(values, scale, offset, PAIR: tl.constexpr, DTYPE: tl.constexpr, LAYOUT: tl.constexpr):
    """Returns the weights of bytes PAIR and PAIR + 2, along a new last dimension."""
    if DTYPE.is_fp32() or LAYOUT.flags == "f32":
        scale *= 2.0**22
        first = (_byte_as_float(values, PAIR) * scale - offset).to(DTYPE)
        second = (_byte_as_float(values, PAIR + 2) * scale - offset).to(DTYPE)
    else:
        # In the mantissa of the float 128 (bfloat16) or 1024 (float16), a byte is added to it exactly.
        MAGIC: tl.constexpr = 0x43004300 if DTYPE.is_bf16() else 0x64006400
        ONE: tl.constexpr = 0x3F803F80 if DTYPE.is_bf16() else 0x3C003C00
        MINUS: tl.constexpr = 0x80008000
        if DTYPE.is_fp16() or LAYOUT.small_values:
            biased = _select_bytes(values, _word(MAGIC), _word(0x5250 + 0x0101 * PAIR))
            minus_zero = _word(MINUS | MAGIC + LAYOUT.type.zero * 0x10001)
        else:  # The eighth bit does not fit, so it decides between subtracting 128 and 256.
            biased = values >> 8 * PAIR & 0x007F007F | MAGIC
            minus_zero = values >> 8 * PAIR & 0x00800080 ^ _word(MINUS | MAGIC | 0x00800080)
        steps = _fma_pairs(biased, _word(ONE), minus_zero, DTYPE)
        addend = _as_pair(-offset, -offset, DTYPE) if LAYOUT.type.has_min else _word(MINUS)
        pairs = _fma_pairs(steps, _as_pair(scale, scale, DTYPE), addend, DTYPE)
        first = pairs.to(tl.int16).to(DTYPE, bitcast=True)
        second = (pairs >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return tl.join(first, second)


@triton.jit
def _half_weights(matrix, planes, HALF: tl.constexpr, DTYPE: tl.constexpr, LAYOUT: tl.constexpr):
    values, (scale, offset) = decode_bytes(matrix, planes, HALF, LAYOUT), decode_scale(planes, HALF, LAYOUT)
    return tl.join(
        _two_weights(values, scale, offset, 0, DTYPE, LAYOUT),
        _two_weights(values, scale, offset, 1, DTYPE, LAYOUT),
    )


@triton.jit
def load_tile(
    matrix, row_ids, step, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr, LAYOUT: tl.constexpr,
    BY_THREAD: tl.constexpr = False,
):  # fmt: skip
    """Returns the weights of the BLOCK_K columns from `step * BLOCK_K` on."""
    UNITS: tl.constexpr = BLOCK_K // _UNIT
    planes = load_units(matrix, row_ids, step * UNITS, UNITS, LAYOUT, BY_THREAD)
    halves = tl.join(
        _half_weights(matrix, planes, 0, DTYPE, LAYOUT), _half_weights(matrix, planes, 1, DTYPE, LAYOUT)
    )
    # The dimensions are row, unit, w, e, p and half.
    return tl.reshape(tl.permute(halves, (0, 1, 5, 4, 2, 3)), (row_ids.shape[0], BLOCK_K))


@triton.jit
def _dot_pairs(pairs, values, acc, BYTES: tl.constexpr):
    """Adds the products of two int16 numbers with the low or the high two bytes."""
    ASM: tl.constexpr = (
        "dp2a.lo.s32.u32 $0, $1, $2, $3;" if BYTES == "low" else "dp2a.hi.s32.u32 $0, $1, $2, $3;"
    )
    return tl.inline_asm_elementwise(ASM, "=r,r,r,r", [pairs, values, acc], tl.int32, True, 1)


@triton.jit
def _int16_pairs(low, high, inverse_step):
    """Adding 1.5 * 2**23 rounds a float to an integer, and leaves that in its lowest bits."""
    low, high = low * inverse_step + 12582912.0, high * inverse_step + 12582912.0
    return _select_bytes(low.to(tl.int32, bitcast=True), high.to(tl.int32, bitcast=True), _word(0x5410))


@triton.jit
def unit_dots(inputs, matrix, planes, first, LAYOUT: tl.constexpr):
    """Returns float32 [rows, units, 1]: each unit's weights times its inputs. A thread has a unit.

    16-bit inputs are scaled to int16, which keeps 15 bits of the unit's largest. An instruction then
    multiplies two weights.
    """
    UNITS: tl.constexpr = planes[0].shape[1]
    units = first + tl.arange(0, UNITS)[None, :, None]
    in_row = (units < LAYOUT.columns // _UNIT) | (LAYOUT.columns % (UNITS * _UNIT) == 0)
    quarters, largest = (), 1e-30
    for quarter in tl.static_range(4):
        eight = tl.load(inputs + units * _UNIT + 8 * quarter + tl.arange(0, 8)[None, None, :], in_row, 0.0)
        even, odd = tl.split(tl.reshape(eight.to(tl.float32), (1, UNITS, 4, 2)))
        quarters += ((even, odd),)
        largest = tl.maximum(largest, tl.maximum(even.abs(), odd.abs()))
    IN_FLOATS: tl.constexpr = inputs.dtype.element_ty == tl.float32 or LAYOUT.flags == "f32"
    step = tl.max(largest, 2, keep_dims=True) * (1 / 32766)
    inverse_step = 1 / step
    HALVES: tl.constexpr = LAYOUT.type.group_columns // 16
    total = 0.0
    for group in tl.static_range(0, 2, HALVES):
        dots, input_sums = tl.zeros((1, 1, 1), tl.float32 if IN_FLOATS else tl.int32), 0.0
        for half in tl.static_range(group, group + HALVES):
            values = decode_bytes(matrix, planes, half, LAYOUT)
            for parity in tl.static_range(2):
                low, high = quarters[2 * half][parity], quarters[2 * half + 1][parity]
                input_sums += low + high
                if IN_FLOATS:
                    dots += (
                        _byte_as_float(values, 2 * parity) * low
                        + _byte_as_float(values, 2 * parity + 1) * high
                    )
                else:
                    dots = _dot_pairs(
                        _int16_pairs(low, high, inverse_step), values, dots, "high" if parity else "low"
                    )
        scale, offset = decode_scale(planes, group, LAYOUT)
        dots = tl.sum(dots, 2, keep_dims=True).to(tl.float32) * (2.0**22 if IN_FLOATS else step)
        total += dots * scale - tl.sum(input_sums, 2, keep_dims=True) * offset
    return total


@triton.jit
def row_dots(inputs, matrix, row_ids, LAYOUT: tl.constexpr, THREADS: tl.constexpr):
    """Returns the products of one row of inputs with these rows, in float32. THREADS share each row."""
    acc = tl.zeros((row_ids.shape[0], THREADS, 1), tl.float32)
    for first in range(0, LAYOUT.columns // _UNIT, THREADS):
        acc += unit_dots(
            inputs, matrix, load_units(matrix, row_ids, first, THREADS, LAYOUT, True), first, LAYOUT
        )
    return tl.sum(tl.sum(acc, 2), 1)
