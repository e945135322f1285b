"""Decodes GGUF's block types for the kernels. `GgmlPacking` describes the layout, and `GgmlType` the formula.

Every type is decoded to the same form: words of four unsigned bytes, and a scale and an offset for each
group, so that a weight is `byte * scale - offset`. Tensors are [rows, units of 32 columns, 4 words], and a
unit has two halves of 16 columns.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from backends.quantization.ggml import GgmlMatrix
from loaders.models.ggml_types import GgmlType
from loaders.planner.ggml_packing import UNIT_COLUMNS, Plane

UNIT = tl.constexpr(UNIT_COLUMNS)
_EACH_BYTE = tl.constexpr(0x01010101)


@dataclass(frozen=True)
class GgmlLayout:
    """The constants that a kernel is compiled for."""

    columns: int
    ggml_type: GgmlType
    planes: tuple[Plane, ...]

    @property
    def table_words(self) -> tuple[int, ...]:
        """The values of the type's table, four to a word."""
        values = [number + self.ggml_type.zero for number in self.ggml_type.table]
        return tuple(int.from_bytes(values[at : at + 4], "little", signed=True) for at in range(0, 16, 4))


def operands(matrix: GgmlMatrix) -> tuple[tuple[Tensor, ...], GgmlLayout]:
    """Returns the planes, followed by the grid if there is one. All have the dimension of stacked experts."""
    packing, tensors = matrix.packing, matrix.planes
    if matrix.grid is not None:
        pairs = matrix.grid.view(tensors[0].dtype)
        tensors += (pairs.expand(*matrix.shape[:-2], *pairs.shape),)
    return tensors, GgmlLayout(packing.columns, packing.type, packing.planes)


@triton.jit
def select_bytes(low, high, selector):
    """Each of the selector's four lowest nibbles picks one of the eight bytes."""
    low, high, selector = tl.cast(low, tl.int32), tl.cast(high, tl.int32), tl.cast(selector, tl.int32)
    if cuda_capability_geq(8):
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
        )
    else:
        result = 0
        for byte in tl.static_range(4):
            nibble = selector >> 4 * byte
            result |= (tl.where(nibble & 4 == 0, low, high) >> 8 * (nibble & 3) & 255) << 8 * byte
    return result


@triton.jit
def load_units(matrix, row_ids, first, UNITS: tl.constexpr, LAYOUT: tl.constexpr, BY_THREAD: tl.constexpr):
    """Returns each plane's words for some units, shifted so that a unit's first number has the lowest bits.

    `first` is a multiple of UNITS. Units beyond the end of the row decode to finite numbers.
    """
    load: tl.constexpr = _load_by_thread if BY_THREAD else _load_for_dot
    planes = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(len(LAYOUT.planes)):
        planes += (load(matrix[index], row_ids, first, UNITS, LAYOUT, index),)
    return planes


@triton.jit
def _first_bit(unit, PLANE: tl.constexpr):
    """Returns where a unit's numbers begin, with units counted from the first that their word holds."""
    return unit * 2 * PLANE.bits if PLANE.columns == 1 else unit * UNIT // PLANE.columns * PLANE.bits


@triton.jit
def _load_by_thread(words, row_ids, first, UNITS: tl.constexpr, LAYOUT: tl.constexpr, INDEX: tl.constexpr):
    """Rows and units are loaded as one flat list, which hands all planes of a unit to the same thread."""
    PLANE: tl.constexpr = LAYOUT.planes[INDEX]
    ROWS: tl.constexpr = row_ids.shape[0]
    RUN: tl.constexpr = PLANE.run_words
    units = first + tl.arange(0, UNITS)[None, :]
    runs = units // PLANE.run_units
    if tl.constexpr(LAYOUT.columns) % (UNITS * UNIT):
        runs = tl.minimum(runs, PLANE.words // RUN - 1)
    runs = tl.max_contiguous(tl.reshape(row_ids[:, None] * (PLANE.words // RUN) + runs, (ROWS * UNITS,)), 1)
    loaded = tl.load(words + runs[:, None] * 4 + tl.arange(0, 4)[None, :] if RUN == 4 else words + runs)
    shifts = _first_bit(units & PLANE.run_units - 1, PLANE)
    return tl.reshape(loaded, (ROWS, UNITS, RUN)) >> shifts[:, :, None]


@triton.jit
def _load_for_dot(words, row_ids, first, UNITS: tl.constexpr, LAYOUT: tl.constexpr, INDEX: tl.constexpr):
    """Loads each word once, and repeats it for the units that share it. There are at least four units.

    Triton decodes in the tensor cores' layout only if nothing but loads and constants feed the weights. So
    shifts are constants here, and masks choose the half of a word.
    """
    PLANE: tl.constexpr = LAYOUT.planes[INDEX]
    RUNS: tl.constexpr = (UNITS + PLANE.run_units - 1) // PLANE.run_units
    WORDS: tl.constexpr = RUNS * PLANE.run_words
    start = first // UNITS * WORDS if PLANE.run_units <= UNITS else first // PLANE.run_units
    offsets = start + tl.arange(0, WORDS)[None, :]
    addresses = words + row_ids[:, None] * PLANE.words + offsets
    if PLANE.run_units > UNITS and PLANE.bits < 32:
        is_low = first % PLANE.run_units < PLANE.run_units // 2
        loaded = tl.load(addresses, is_low, 0) | tl.load(addresses, not is_low, 0) >> 16
    else:
        loaded = tl.load(addresses, (offsets < PLANE.words) | (tl.constexpr(PLANE.words) % WORDS == 0), 0)
    return _repeat_words(tl.reshape(loaded, (row_ids.shape[0], RUNS, PLANE.run_words)), UNITS, PLANE)


@triton.jit
def _repeat_words(words, UNITS: tl.constexpr, PLANE: tl.constexpr):
    RUNS: tl.constexpr = words.shape[1]
    if RUNS < UNITS:
        halves = tl.permute(tl.join(words, words >> _first_bit(UNITS // RUNS // 2, PLANE)), (0, 1, 3, 2))
        words = _repeat_words(tl.reshape(halves, (words.shape[0], 2 * RUNS, words.shape[2])), UNITS, PLANE)
    return words


@triton.jit
def _field(planes, FIELD: tl.constexpr, NUMBER: tl.constexpr, LAYOUT: tl.constexpr):
    """Returns one of a unit's numbers, from all the field's planes. Interleaved planes give four at once."""
    number = 0
    for index in tl.static_range(len(LAYOUT.planes)):
        if LAYOUT.planes[index].field == FIELD:
            number |= _plane_bits(planes, NUMBER, LAYOUT, index)
    return number


@triton.jit
def _plane_bits(planes, NUMBER: tl.constexpr, LAYOUT: tl.constexpr, INDEX: tl.constexpr):
    PLANE: tl.constexpr = LAYOUT.planes[INDEX]
    bits = planes[INDEX]
    if PLANE.bits < 32:
        MASK: tl.constexpr = ((1 << PLANE.bits) - 1) * (_EACH_BYTE if PLANE.columns == 1 else 1)
        bits = (bits >> NUMBER * PLANE.bits & MASK) << PLANE.first_bit
    return bits


@triton.jit
def decode_bytes(matrix, planes, HALF: tl.constexpr, LAYOUT: tl.constexpr):
    if LAYOUT.ggml_type.index_bits:
        grid = matrix[len(LAYOUT.planes)]
        first_signs, first = _grid_point(grid, _field(planes, "codes", 2 * HALF, LAYOUT), LAYOUT)
        second_signs, second = _grid_point(grid, _field(planes, "codes", 2 * HALF + 1, LAYOUT), LAYOUT)
        signs = (first_signs | second_signs << 8) >> 2 * tl.arange(0, 4)[None, None, :] & 0x0303
        magnitudes, is_negative = first | second << 8, (signs * 0x8001 & _EACH_BYTE) * 255
        values = LAYOUT.ggml_type.zero * _EACH_BYTE + magnitudes - 2 * (magnitudes & is_negative)
    elif len(LAYOUT.ggml_type.table):
        low, high = _look_up(planes[0], LAYOUT), _look_up(planes[0] >> 16, LAYOUT)
        values = select_bytes(low, high, 0x6420 + 0x1111 * HALF)
    else:
        values = _field(planes, "codes", HALF, LAYOUT)
    return values


@triton.jit
def _look_up(nibbles, LAYOUT: tl.constexpr):
    """Returns the values of the four lowest nibbles. An instruction picks from only half of the table."""
    low = select_bytes(LAYOUT.table_words[0], LAYOUT.table_words[1], nibbles & 0x7777)
    high = select_bytes(LAYOUT.table_words[2], LAYOUT.table_words[3], nibbles & 0x7777)
    return select_bytes(low, high, nibbles >> 1 & 0x4444 | 0x3210)


@triton.jit
def _grid_point(grid, code, LAYOUT: tl.constexpr):
    """Returns the signs of 8 columns, and the magnitudes of each word's two columns, in bytes 0 and 2."""
    TYPE: tl.constexpr = LAYOUT.ggml_type
    indices = tl.reshape(code >> TYPE.sign_bits, (code.numel, 1))
    if TYPE.point_columns == 8:
        magnitudes = tl.load(grid + indices * 4 + tl.arange(0, 4)[None, :])
    else:
        first = tl.load(grid + (indices & (1 << TYPE.index_bits) - 1) * 2 + tl.arange(0, 2)[None, :])
        second = tl.load(grid + (indices >> TYPE.index_bits) * 2 + tl.arange(0, 2)[None, :])
        magnitudes = tl.permute(tl.join(first, second), (0, 2, 1))
    signs = code & (1 << TYPE.sign_bits) - 1
    if TYPE.sign_bits == 7:  # Bit n of the constant is the parity of n.
        signs |= (0x6996 >> ((signs ^ signs >> 4) & 15) & 1) << 7
    return signs, tl.reshape(magnitudes, (code.shape[0], code.shape[1], 4))


@triton.jit
def _float16_bits(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def decode_scale(
    planes, HALF: tl.constexpr, LAYOUT: tl.constexpr, FACTOR: tl.constexpr, OFFSET_FACTOR: tl.constexpr
):
    """Returns the scale and the offset, each times a power of two, as float32 [rows, units, 1]."""
    TYPE: tl.constexpr = LAYOUT.ggml_type
    scales = _field(planes, "scales", HALF * 16 // TYPE.group_columns, LAYOUT)
    factors = _field(planes, "factors", 0, LAYOUT)
    if TYPE.exponent_scale:
        scale = (scales << 23).to(tl.float32, bitcast=True) * (0.5 * FACTOR)
    else:
        scale = _float16_bits(factors) * (TYPE.scale_step * FACTOR)
        if TYPE.scale_bits:
            scale *= (scales & (1 << TYPE.scale_bits) - 1).to(tl.float32) - TYPE.scale_zero
    if TYPE.has_min:
        offset = _float16_bits(factors >> 16) * OFFSET_FACTOR
        if TYPE.scale_bits:
            offset *= (scales >> TYPE.scale_bits).to(tl.float32)
    else:
        offset = scale * (TYPE.zero * OFFSET_FACTOR / FACTOR)
    return scale, offset
