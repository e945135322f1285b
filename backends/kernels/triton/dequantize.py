"""The device functions that read quantized weights. `Packing` describes the layout.

Codes become floats without a conversion instruction. The lowest bits of a float count in units of its
smallest subnormal, so a code that is masked in place is already a number, a tiny one, and arithmetic on
subnormals runs at full speed. Likewise, e4m3 bits shifted to a wider float's bit positions read as their
value times a power of two. For tensor cores this is done to two 16-bit floats at once, and for a GEMV to one
float32. `fp4.py` decodes MXFP4 and NVFP4.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from backends.kernels.triton import fp4, pairs
from backends.kernels.triton.hardware import prefetch, uses_wgmma
from backends.quantization import packed
from loaders.planner.matrix_memory import TILE_COLUMNS, Packing

_TILE = tl.constexpr(TILE_COLUMNS)
_ZERO_MASK = tl.constexpr(packed.ZERO_MASK)
_SCALE_MASK = tl.constexpr(~packed.ZERO_MASK)

# `pair_steps` returns multiples of STEP. One multiplication gets no more from float16's subnormals, and a
# small scale, once divided by STEP, keeps its precision in float16.
_STEP_EXPONENT = tl.constexpr(-9)
STEP = tl.constexpr(2.0**_STEP_EXPONENT.value)


@dataclass(frozen=True)
class Format:
    """The part of a `Packing` that a kernel is compiled for. It leaves out the matrix's size."""

    kind: str
    is_fp4: bool
    codes_per_word: int
    group_size: int
    scale_columns: int  # the columns of a tile that are sure to share a scale
    uneven: bool
    has_zeros: bool
    scale_words: int


def format_of(packing: Packing) -> Format:
    scale_columns = packing.plane_columns if packing.uneven else math.gcd(packing.group_size, TILE_COLUMNS)
    return Format(
        packing.kind, packing.is_fp4, packing.planes, packing.group_size, scale_columns, packing.uneven,
        packing.has_zeros, packing.scale_words,
    )  # fmt: skip


@triton.jit
def load_scale_words(row_scales, plane_groups, columns, groups, FORMAT: tl.constexpr):
    """Loads the words with the scale and with the zero point of the groups that hold these packed columns."""
    if FORMAT.uneven:
        group = tl.load(plane_groups + columns // FORMAT.scale_columns)
    elif FORMAT.group_size:
        group = tl.minimum(columns // FORMAT.group_size, groups - 1)
    else:
        group = 0
    address = row_scales + group * FORMAT.scale_words
    word = tl.load(address)
    return word, tl.load(address + 1) if FORMAT.scale_words == 2 else word


@triton.jit
def scale_and_zero(words, FORMAT: tl.constexpr):
    scale, zero = words
    if FORMAT.has_zeros:
        zero &= _ZERO_MASK
        if FORMAT.scale_words == 1:
            scale &= _SCALE_MASK
    else:
        zero = tl.full((), 8 if FORMAT.kind == "int4" else 128, tl.int32)
    return scale.to(tl.float32, bitcast=True), zero


@triton.jit
def pair_steps(words, zero, STRIPE: tl.constexpr, DTYPE: tl.constexpr, FORMAT: tl.constexpr):
    """Returns (code - zero) * STEP, exactly, for the pair of codes that each word has of one stripe.

    FP8 has no zero point, and its STRIPE says which half of the word holds the pair.
    """
    # This power of two turns DTYPE's smallest subnormal into STEP.
    EXPONENT: tl.constexpr = _STEP_EXPONENT + (133 if DTYPE.is_bf16() else 24)
    if FORMAT.kind == "fp8":
        # The exponent and mantissa move to their places. The smallest e4m3 number is 2**-9.
        SHIFT: tl.constexpr = 4 if DTYPE.is_bf16() else 7
        bits = pairs.spread_bytes(words, STRIPE) << SHIFT & (0x7F007F << SHIFT) + pairs.SIGNS
        steps = pairs.multiply(bits, pairs.power_of_two(EXPONENT - SHIFT - 9, DTYPE), DTYPE)
    else:
        BITS: tl.constexpr = 32 // FORMAT.codes_per_word
        OFFSET: tl.constexpr = BITS * STRIPE % 8  # A subnormal bfloat16 has room for one byte.
        codes = words >> BITS * STRIPE - OFFSET & ((1 << BITS) - 1 << OFFSET) * 0x10001
        if FORMAT.has_zeros:
            offset = pairs.multiply(zero * 0x10001, pairs.power_of_two(EXPONENT, DTYPE) + pairs.SIGNS, DTYPE)
        else:
            offset = pairs.power_of_two(BITS - 1 + _STEP_EXPONENT, DTYPE) + pairs.SIGNS
        steps = pairs.fma(codes, pairs.power_of_two(EXPONENT - OFFSET, DTYPE), offset, DTYPE)
    return steps


@triton.jit
def scale_pairs(steps, scale, DTYPE: tl.constexpr):
    return pairs.multiply(steps, pairs.both_halves(scale * (1 / STEP), DTYPE), DTYPE)


@triton.jit
def _concatenate(left, right):
    """Joining tiles side by side moves no register."""
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@triton.jit
def _by_half(first, second):
    """Repeats each of two [rows, 1] for 8 words."""
    return _concatenate(
        tl.broadcast_to(first, (first.shape[0], 8)), tl.broadcast_to(second, (first.shape[0], 8))
    )


@triton.jit
def _load_stripe(
    tile_words, row_scales, plane_groups, start, groups, STRIPE: tl.constexpr, DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
):  # fmt: skip
    """Returns 32 columns of a tile. The compiler merges the loads that several stripes repeat.

    Triton dequantizes in the tensor cores' layout only if every operand here is a load or a constant.
    """
    ROWS: tl.constexpr = tile_words.shape[0]
    STRIPES: tl.constexpr = FORMAT.codes_per_word // 2
    INDEX: tl.constexpr = 0 if FORMAT.kind == "fp8" else STRIPE % STRIPES
    offsets = tl.arange(0, 16)[None, :]
    if FORMAT.kind == "fp8":
        words = tl.load(tile_words.to(tl.pointer_type(tl.int16)) + 16 * STRIPE + offsets).to(tl.int32)
    else:
        words = tl.load(tile_words + STRIPE // STRIPES * 16 + offsets)
    columns = start + 32 * STRIPE // FORMAT.scale_columns * FORMAT.scale_columns
    scale_words = load_scale_words(row_scales, plane_groups, columns, groups, FORMAT)
    if FORMAT.scale_columns == 16:
        second = load_scale_words(row_scales, plane_groups, columns + 16, groups, FORMAT)
        scale_words = _by_half(scale_words[0], second[0]), _by_half(scale_words[1], second[1])
    scale, zero = scale_and_zero(scale_words, FORMAT)
    PAIR: tl.constexpr = tl.float16 if DTYPE.is_fp32() else DTYPE
    steps = pair_steps(words, zero, INDEX, PAIR, FORMAT)
    if FORMAT.group_size and not DTYPE.is_fp32():
        steps = scale_pairs(steps, scale, PAIR)
    values = pairs.unpair(steps, PAIR).to(DTYPE)
    if FORMAT.group_size and DTYPE.is_fp32():
        values *= scale[:, :, None] * (1 / STEP)
    return tl.reshape(values, (ROWS, 32))


@triton.jit
def load_tile(
    words, scales, plane_groups, row_ids, start, width, groups, DTYPE: tl.constexpr, FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr = _TILE,
):  # fmt: skip
    """Returns 128 columns from `start` of the rows `row_ids`, which is [rows, 1]. MXFP4 can also give 256.

    Their product with the inputs must then go through `apply_row_scales`.
    """
    if FORMAT.is_fp4:
        weights = fp4.load_tile(words, scales, row_ids, start, width, FORMAT.group_size, DTYPE, COLUMNS)
    else:
        tile_words = words + (row_ids * (width // _TILE) + start // _TILE) * (_TILE // FORMAT.codes_per_word)
        row_scales = scales + row_ids * groups * FORMAT.scale_words
        first = _load_stripe(tile_words, row_scales, plane_groups, start, groups, 0, DTYPE, FORMAT)
        second = _load_stripe(tile_words, row_scales, plane_groups, start, groups, 1, DTYPE, FORMAT)
        third = _load_stripe(tile_words, row_scales, plane_groups, start, groups, 2, DTYPE, FORMAT)
        fourth = _load_stripe(tile_words, row_scales, plane_groups, start, groups, 3, DTYPE, FORMAT)
        weights = _concatenate(_concatenate(first, second), _concatenate(third, fourth))
    return weights


@triton.jit
def apply_row_scales(values, scales, row_ids, width, groups, FORMAT: tl.constexpr):
    """Multiplies float32 [rows, any] by the part of the rows' scales that `load_tile` leaves out."""
    if FORMAT.is_fp4:
        values *= fp4.load_row_scales(scales, row_ids, width, FORMAT.group_size)
    elif not FORMAT.group_size:
        words = load_scale_words(scales + row_ids * FORMAT.scale_words, None, 0, groups, FORMAT)
        values *= scale_and_zero(words, FORMAT)[0] * (1 / STEP)
    return values


@triton.jit
def wait_for_wgmma():
    """Triton lets Hopper's asynchronous dots run on while the next iteration overwrites their registers.

    See https://github.com/triton-lang/triton/issues/9433.
    """
    if uses_wgmma():
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch_rows(
    words, scales, first_row, num_rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr, FORMAT: tl.constexpr
):
    if FORMAT.is_fp4:
        fp4.prefetch_rows(words, scales, first_row, num_rows, WIDTH, FORMAT.group_size)
    else:
        ROW_WORDS: tl.constexpr = WIDTH // FORMAT.codes_per_word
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
        total = _code_dots(
            inputs, words, scales, plane_groups, row_ids, COLUMNS, WIDTH, GROUPS, FORMAT, THREADS
        )
    return total


@triton.jit
def _code_dots(
    inputs, words, scales, plane_groups, row_ids, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
    GROUPS: tl.constexpr, FORMAT: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Multiplies one input row by integers or FP8, at one mask and one multiply-add per weight.

    A thread takes 4 words from each row, which hold 8 adjacent columns of each stripe. It sums codes times
    inputs over the stripes that share a scale, and only then applies the zero point and scale.
    """
    STRIPES: tl.constexpr = FORMAT.codes_per_word // 2
    IS_FP8: tl.constexpr = FORMAT.kind == "fp8"
    STRIPES_PER_SCALE: tl.constexpr = STRIPES if IS_FP8 else min(STRIPES, max(1, FORMAT.scale_columns // 32))
    ROW_WORDS: tl.constexpr = WIDTH // FORMAT.codes_per_word
    ROWS: tl.constexpr = row_ids.shape[0]
    # Scales are loaded as a flat list, which hands each to the thread that has its words.
    flat_rows = tl.reshape(tl.broadcast_to(row_ids[:, None], (ROWS, THREADS)), (ROWS * THREADS,))
    row_scales = scales + flat_rows * (GROUPS * FORMAT.scale_words)
    flat_threads, lanes = tl.arange(0, ROWS * THREADS) % THREADS, tl.arange(0, 8 * THREADS)[None, :]

    acc = tl.zeros((ROWS, THREADS), tl.float32)
    for step in range(tl.cdiv(ROW_WORDS, 4 * THREADS)):
        offsets = step * 4 * THREADS + tl.arange(0, 4 * THREADS)[None, :]
        mask = (offsets < ROW_WORDS) | (ROW_WORDS % (4 * THREADS) == 0)
        codes = fp4.deinterleave_four(tl.load(words + row_ids[:, None] * ROW_WORDS + offsets, mask, 0))
        start = step * THREADS * 8 * STRIPES
        for first in tl.static_range(0, STRIPES, STRIPES_PER_SCALE):
            columns = tl.minimum(start + stripe_column(flat_threads, first, FORMAT), WIDTH - 1)
            scale, zero = scale_and_zero(
                load_scale_words(row_scales, plane_groups, columns, GROUPS, FORMAT), FORMAT
            )
            dots, input_sums = tl.zeros((ROWS, THREADS), tl.float32), tl.zeros((1, THREADS), tl.float32)
            for stripe in tl.static_range(first, first + STRIPES_PER_SCALE):
                column_ids = start + stripe_column(lanes // 8, stripe, FORMAT) + lanes % 8
                column_ids = tl.max_contiguous(tl.multiple_of(column_ids, (1, 8)), (1, 8))
                is_input = (column_ids < COLUMNS) | (COLUMNS % (8 * STRIPES * THREADS) == 0)
                values = tl.load(inputs + column_ids, is_input, 0.0).to(tl.float32)
                even, odd = tl.split(tl.reshape(values, (1, 4 * THREADS, 2)))
                by_half = fp4.deinterleave_four(even), fp4.deinterleave_four(odd)
                for column in tl.static_range(8):
                    value = by_half[column % 2][column // 2]
                    if IS_FP8:
                        subnormal, factor = _extract_code(codes[2 * stripe + column // 4], column % 4, FORMAT)
                    else:
                        subnormal, factor = _extract_code(
                            codes[column // 2], column % 2 * STRIPES + stripe, FORMAT
                        )
                    dots += subnormal * (value * factor)
                    input_sums += value
            dots *= 2.0**64
            if not IS_FP8:
                if FORMAT.has_zeros:
                    zero = tl.reshape(zero, (ROWS, THREADS))
                dots -= zero.to(tl.float32) * input_sums
            acc += dots * tl.reshape(scale, (ROWS, THREADS))
    return tl.sum(acc, 1)


@triton.jit
def stripe_column(threads, STRIPE: tl.constexpr, FORMAT: tl.constexpr):
    """Threads take 4 words each along a row. Returns the first of each one's 8 columns in a stripe."""
    if FORMAT.kind == "fp8":
        column = 16 * threads + 8 * STRIPE
    else:
        column = threads // 4 * (16 * FORMAT.codes_per_word) + 32 * STRIPE + threads % 4 * 8
    return column


@triton.jit
def _extract_code(words, INDEX: tl.constexpr, FORMAT: tl.constexpr):
    """Returns one code of each word as a subnormal float32, and the factor that makes it code * 2**-64."""
    if FORMAT.kind == "fp8":
        subnormal, factor = fp4.extract_float(words, INDEX, 4, 3), 2.0 ** (120 - 64)
    else:
        BITS: tl.constexpr = 32 // FORMAT.codes_per_word
        SHIFT: tl.constexpr = 0 if BITS * INDEX < 24 else 8
        OFFSET: tl.constexpr = BITS * INDEX - SHIFT
        subnormal = (words >> SHIFT & (1 << BITS) - 1 << OFFSET).to(tl.float32, bitcast=True)
        factor = 2.0 ** (149 - 64 - OFFSET)
    return subnormal, factor
