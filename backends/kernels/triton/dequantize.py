"""The device functions that read quantized weights. `Packing` describes the layout.

Codes become floats without a conversion instruction. The lowest bits of a float count in units of its
smallest subnormal, so a code that is masked in place is already a number, a tiny one, and arithmetic on
subnormals runs at full speed. Likewise, e4m3 bits shifted to float32's bit positions read as their value
times 2**-120. `fp4.py` decodes MXFP4 and NVFP4.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from backends.kernels.triton import fp4
from backends.kernels.triton.hardware import prefetch
from backends.quantization import packed
from loaders.planner.matrix_memory import TILE_COLUMNS, Packing

_TILE = tl.constexpr(TILE_COLUMNS)
_ZERO_MASK = tl.constexpr(packed.ZERO_MASK)
_SCALE_MASK = tl.constexpr(~packed.ZERO_MASK)


@dataclass(frozen=True)
class Format:
    """The part of a `Packing` that a kernel is compiled for. It leaves out the matrix's size."""

    kind: str
    is_fp4: bool
    planes: int
    group_size: int
    planes_per_scale: int
    uneven: bool
    has_zeros: bool
    scale_words: int


def format_of(packing: Packing) -> Format:
    aligned_planes = math.gcd(packing.group_size, TILE_COLUMNS) // packing.plane_columns
    return Format(
        packing.kind, packing.is_fp4, packing.planes, packing.group_size,
        1 if packing.uneven else aligned_planes, packing.uneven, packing.has_zeros, packing.scale_words,
    )  # fmt: skip


@triton.jit
def _extract_plane(words, PLANE: tl.constexpr, FORMAT: tl.constexpr, EXPONENT: tl.constexpr):
    """Returns a plane's codes as subnormal floats, and the factor that makes them code * 2**EXPONENT."""
    if FORMAT.kind == "fp8":
        subnormal = fp4.extract_float(words, PLANE, 4, 3)
        factor = 2.0 ** (120 + EXPONENT)
    else:
        BITS: tl.constexpr = 4 if FORMAT.kind == "int4" else 8
        BIT_OFFSET: tl.constexpr = BITS * PLANE
        SHIFT: tl.constexpr = 0 if BIT_OFFSET < 24 else 8
        bits = words >> SHIFT & ((1 << BITS) - 1) << (BIT_OFFSET - SHIFT)
        subnormal = bits.to(tl.float32, bitcast=True)
        factor = 2.0 ** (149 + EXPONENT - (BIT_OFFSET - SHIFT))
    return subnormal, factor


@triton.jit
def _scale_and_zero(row_scales, plane_groups, columns, groups, FORMAT: tl.constexpr):
    """Loads the scale and zero point of the groups that hold these packed columns."""
    if FORMAT.uneven:
        group = tl.load(plane_groups + columns // (_TILE // FORMAT.planes))
    elif FORMAT.group_size:
        group = tl.minimum(columns // FORMAT.group_size, groups - 1)
    else:
        group = 0
    address = row_scales + group * FORMAT.scale_words
    word = tl.load(address)
    if FORMAT.has_zeros:
        if FORMAT.scale_words == 2:
            zero = tl.load(address + 1).to(tl.float32)
        else:
            zero = (word & _ZERO_MASK).to(tl.float32)
            word &= _SCALE_MASK
    else:
        zero = 8.0 if FORMAT.kind == "int4" else 128.0
    return word.to(tl.float32, bitcast=True), zero


@triton.jit
def _dequantize_planes(
    block, row_scales, plane_groups, start, groups, FIRST: tl.constexpr, PLANES: tl.constexpr,
    DTYPE: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    """Returns the weights of some planes of a tile, side by side. Joining them moves no register."""
    if PLANES == 1:
        column = start + FIRST // FORMAT.planes_per_scale * FORMAT.planes_per_scale * (_TILE // FORMAT.planes)
        scale, zero = _scale_and_zero(row_scales, plane_groups, column, groups, FORMAT)
        # The powers of two keep every factor within float32's range, and round nothing.
        if FORMAT.kind == "fp8":
            codes = tl.load(block + FIRST * 32 + tl.arange(0, 32)[None, :]).to(tl.int32)
            subnormal, factor = _extract_plane(codes, 0, FORMAT, -22)
            steps = subnormal * factor
        else:
            subnormal, factor = _extract_plane(block, FIRST, FORMAT, -22)
            steps = subnormal * factor - zero * 2.0**-22
        values = (steps * (scale * 2.0**22)).to(DTYPE)
    else:
        HALF: tl.constexpr = PLANES // 2
        left = _dequantize_planes(block, row_scales, plane_groups, start, groups, FIRST, HALF, DTYPE, FORMAT)
        right = _dequantize_planes(
            block, row_scales, plane_groups, start, groups, FIRST + HALF, HALF, DTYPE, FORMAT
        )
        values = tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))
    return values


@triton.jit
def load_tile(
    words, scales, plane_groups, row_ids, start, width, groups, DTYPE: tl.constexpr, FORMAT: tl.constexpr
):
    """Returns 128 columns from `start` of the rows `row_ids`, which is [rows, 1].

    Their product with the inputs must then go through `apply_row_scales`.
    """
    if FORMAT.is_fp4:
        weights = fp4.load_tile(words, scales, row_ids, start, width, FORMAT.group_size, DTYPE)
    else:
        TILE_WORDS: tl.constexpr = _TILE // FORMAT.planes
        tile_words = words + (row_ids * (width // _TILE) + start // _TILE) * TILE_WORDS
        if FORMAT.kind == "fp8":
            block = tile_words.to(tl.pointer_type(tl.uint8))
        else:
            block = tl.load(tile_words + tl.arange(0, TILE_WORDS)[None, :])
        row_scales = scales + row_ids * groups * FORMAT.scale_words
        weights = _dequantize_planes(
            block, row_scales, plane_groups, start, groups, 0, FORMAT.planes, DTYPE, FORMAT
        )
    return weights


@triton.jit
def apply_row_scales(values, scales, row_ids, width, groups, FORMAT: tl.constexpr):
    """Multiplies float32 [rows, any] by the part of the rows' scales that `load_tile` leaves out."""
    if FORMAT.is_fp4:
        values *= fp4.load_row_scales(scales, row_ids, width, FORMAT.group_size)
    return values


@triton.jit
def wait_for_wgmma():
    """Triton lets Hopper's asynchronous dots run on while the next iteration overwrites their registers.

    See https://github.com/triton-lang/triton/issues/9433.
    """
    if cuda_capability_geq(9) and not cuda_capability_geq(10):
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch_rows(
    words, scales, first_row, num_rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr, FORMAT: tl.constexpr
):
    if FORMAT.is_fp4:
        fp4.prefetch_rows(words, scales, first_row, num_rows, WIDTH, FORMAT.group_size)
    else:
        ROW_WORDS: tl.constexpr = WIDTH // FORMAT.planes
        prefetch(words + first_row * ROW_WORDS, 4 * num_rows * ROW_WORDS)


@triton.jit
def row_dots(
    inputs, words, scales, plane_groups, row_ids, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
    GROUPS: tl.constexpr, FORMAT: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Returns the products of one input row with the rows `row_ids` of the weights."""
    if FORMAT.is_fp4:
        total = fp4.dots(inputs, words, scales, row_ids, COLUMNS, WIDTH, FORMAT.group_size, THREADS)
    else:
        total = _plane_dots(
            inputs, words, scales, plane_groups, row_ids, COLUMNS, WIDTH, GROUPS, FORMAT, THREADS
        )
    return total


@triton.jit
def _plane_dots(
    inputs, words, scales, plane_groups, row_ids, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
    GROUPS: tl.constexpr, FORMAT: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Multiplies one input row by integers or FP8, at one mask and one multiply-add per weight.

    A thread takes 4 words from each row. It sums codes times inputs over the planes that share a scale, and
    only then applies the zero point and scale.
    """
    PLANES: tl.constexpr = FORMAT.planes
    IS_FP8: tl.constexpr = FORMAT.kind == "fp8"
    # A thread's 16 bytes of FP8 are adjacent columns, so they always share a scale.
    PLANES_PER_SCALE: tl.constexpr = PLANES if IS_FP8 else FORMAT.planes_per_scale
    TILE_WORDS: tl.constexpr = _TILE // PLANES
    ROW_WORDS: tl.constexpr = WIDTH // PLANES
    BLOCK_N: tl.constexpr = row_ids.shape[0]
    BLOCK_WORDS: tl.constexpr = 4 * THREADS
    row_words = words + row_ids[:, None] * ROW_WORDS
    # Scales are loaded as a flat list, which hands each to the thread that has its words.
    flat = tl.arange(0, BLOCK_N * THREADS)
    flat_rows = tl.reshape(tl.broadcast_to(row_ids[:, None], (BLOCK_N, THREADS)), (BLOCK_N * THREADS,))
    row_scales = scales + flat_rows * (GROUPS * FORMAT.scale_words)

    acc = tl.zeros((BLOCK_N, THREADS), tl.float32)
    for start in range(0, ROW_WORDS, BLOCK_WORDS):
        offsets = start + tl.arange(0, BLOCK_WORDS)[None, :]
        block = tl.load(row_words + offsets, (offsets < ROW_WORDS) | (ROW_WORDS % BLOCK_WORDS == 0), 0)
        first_words = tl.minimum(start + flat % THREADS * 4, ROW_WORDS - 1)
        if IS_FP8:
            columns, scale_columns = 4 * offsets, 4 * first_words
        else:
            columns = offsets // TILE_WORDS * _TILE + offsets % TILE_WORDS
            scale_columns = first_words // TILE_WORDS * _TILE
        for first in tl.static_range(0, PLANES, PLANES_PER_SCALE):
            scale, zero = _scale_and_zero(
                row_scales, plane_groups, scale_columns + first * TILE_WORDS, GROUPS, FORMAT
            )
            sums = tl.zeros((BLOCK_N, BLOCK_WORDS), tl.float32)
            input_sums = tl.zeros((1, BLOCK_WORDS), tl.float32)
            if IS_FP8:
                column_ids = 4 * start + tl.arange(0, 4 * BLOCK_WORDS)[None, :]
                mask = (column_ids < COLUMNS) | (COLUMNS % (BLOCK_WORDS * PLANES) == 0)
                byte_inputs = _deinterleave_four(tl.load(inputs + column_ids, mask, 0.0).to(tl.float32))
            for plane in tl.static_range(first, first + PLANES_PER_SCALE):
                if IS_FP8:
                    row = byte_inputs[plane]
                else:
                    column_ids = columns + plane * TILE_WORDS
                    mask = (column_ids < COLUMNS) | (COLUMNS % (BLOCK_WORDS * PLANES) == 0)
                    row = tl.load(inputs + column_ids, mask, 0.0).to(tl.float32)
                subnormal, factor = _extract_plane(block, plane, FORMAT, -64)
                sums += subnormal * (row * factor)
                input_sums += row
            dots = tl.sum(tl.reshape(sums, (BLOCK_N, THREADS, 4)), 2) * 2.0**64
            if not IS_FP8:
                if FORMAT.has_zeros:
                    zero = tl.reshape(zero, (BLOCK_N, THREADS))
                dots -= zero * tl.sum(tl.reshape(input_sums, (1, THREADS, 4)), 2)
            acc += dots * tl.reshape(scale, (BLOCK_N, THREADS))
    return tl.sum(acc, 1)


@triton.jit
def _deinterleave_four(values):
    even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth
