"""Decodes MXFP4 and NVFP4 weights for `dequantize.py`. `Packing` describes the layout.

It needs only integer and float arithmetic, so it is the same on every GPU. A code is read as its value times
2**-126, and a group's scale as its value times 2**126, so that their product is exact.
"""

import triton
import triton.language as tl

from backends.kernels.triton import pairs
from backends.kernels.triton.hardware import prefetch
from loaders.planner.matrix_memory import FP4_BLOCK_COLUMNS

_BLOCK = tl.constexpr(FP4_BLOCK_COLUMNS)
_BLOCK_WORDS = tl.constexpr(FP4_BLOCK_COLUMNS // 8)
_CODE_BITS = tl.constexpr(0x81C0)  # of a bfloat16: the sign, two of the exponent, and one of the mantissa


@triton.jit
def extract_float(words, INDEX: tl.constexpr, EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    """Moves one of each word's small floats to float32's bit positions, and leaves its exponent's bias.

    Its subnormal values become float32's, so they need no special case.
    """
    BITS: tl.constexpr = 1 + EXPONENT_BITS + MANTISSA_BITS
    MASK: tl.constexpr = ((1 << BITS - 1) - 1 << 23 - MANTISSA_BITS) - 2**31
    bits = (words << 32 - BITS * (INDEX + 1)) >> 8 - EXPONENT_BITS  # the shift repeats the sign
    return (bits & MASK).to(tl.float32, bitcast=True)


@triton.jit
def _plane_scale(scale_bytes, PLANE: tl.constexpr, GROUP_SIZE: tl.constexpr):
    """`scale_bytes` has the scales of a block in its lowest bytes."""
    if GROUP_SIZE == 16:
        scale = extract_float(scale_bytes, PLANE, 4, 3) * 2.0**119 * 2.0**119
    else:
        scale = (scale_bytes << 23 - PLANE // 2 * 8 & 0x7F800000).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def _scale_words(width, GROUP_SIZE: tl.constexpr):
    return (width + 4 * GROUP_SIZE - 1) // (4 * GROUP_SIZE) + 1


@triton.jit
def load_row_scales(scales, row_ids, width, GROUP_SIZE: tl.constexpr):
    return tl.load(scales + (row_ids + 1) * _scale_words(width, GROUP_SIZE) - 1).to(tl.float32, bitcast=True)


@triton.jit
def prefetch_rows(words, scales, first_row, num_rows, WIDTH: tl.constexpr, GROUP_SIZE: tl.constexpr):
    """Decoding takes about as long as reading, so a GEMV asks for all of its rows before it decodes any."""
    prefetch(words + first_row * (WIDTH // 8), num_rows * (WIDTH // 2))
    prefetch(
        scales + first_row * _scale_words(WIDTH, GROUP_SIZE), 4 * num_rows * _scale_words(WIDTH, GROUP_SIZE)
    )


@triton.jit
def _spread_codes(words, PLANE: tl.constexpr):
    """Moves a plane's two codes to _CODE_BITS in the two halves of each word, and leaves junk in other bits.

    One multiplication makes two shifted copies, of which one supplies the sign and the other the rest.
    """
    OFFSET: tl.constexpr = PLANE % 2 * 4
    codes = words.to(tl.uint32, bitcast=True) >> PLANE // 2 * 8 & 0x000F000F << OFFSET
    return codes * ((1 << 12) + (1 << 6) >> OFFSET)


@triton.jit
def _plane_floats(words, PLANE: tl.constexpr):
    """Returns a plane's even and odd columns in float32."""
    spread = _spread_codes(words, PLANE)
    even, odd = spread << 16 & _CODE_BITS << 16, spread & _CODE_BITS << 16
    return even.to(tl.float32, bitcast=True), odd.to(tl.float32, bitcast=True)


@triton.jit
def _bfloat16_pairs(words, scale_bytes, PLANE: tl.constexpr, GROUP_SIZE: tl.constexpr):
    """Returns each word's two weights of a plane. bfloat16 holds the scale exactly."""
    if GROUP_SIZE == 16:
        bits = _plane_scale(scale_bytes, PLANE, GROUP_SIZE).to(tl.uint32, bitcast=True)
        scales = bits | bits >> 16
    else:
        scales = (scale_bytes >> PLANE // 2 * 8 & 0xFF) * (0x10001 << 7)
    return pairs.multiply(_spread_codes(words, PLANE) & _CODE_BITS * 0x10001, scales, tl.bfloat16)


@triton.jit
def _plane_weights(blocks, scale_bytes, PLANE: tl.constexpr, GROUP_SIZE: tl.constexpr, DTYPE: tl.constexpr):
    if DTYPE.is_bf16():
        weights = pairs.unpair(_bfloat16_pairs(blocks, scale_bytes, PLANE, GROUP_SIZE), DTYPE)
    else:
        scale = _plane_scale(scale_bytes, PLANE, GROUP_SIZE)
        even, odd = _plane_floats(blocks, PLANE)
        weights = tl.join(even * scale, odd * scale).to(DTYPE)
    return weights


@triton.jit
def load_tile(
    words, scales, row_ids, start, width, GROUP_SIZE: tl.constexpr, DTYPE: tl.constexpr, COLUMNS: tl.constexpr
):
    """Returns the weights of two blocks, or in MXFP4 also of four, without their rows' scales.

    `row_ids` is [rows, 1]. Blocks that lie beyond the row are zeros.
    """
    ROWS: tl.constexpr = row_ids.shape[0]
    BLOCKS: tl.constexpr = COLUMNS // _BLOCK
    offsets = tl.arange(0, BLOCKS * _BLOCK_WORDS)[None, :]
    first_block, num_blocks = start // _BLOCK, width // _BLOCK
    blocks = tl.load(
        words + (row_ids * num_blocks + first_block) * _BLOCK_WORDS + offsets,
        first_block + offsets // _BLOCK_WORDS < num_blocks,
        0,
    )
    # Beyond the row this reads the row's scale, whose bytes decode to finite numbers like any others.
    row_scales = scales + row_ids * _scale_words(width, GROUP_SIZE)
    if GROUP_SIZE == 16:
        address = row_scales + start // _BLOCK
        even, odd = tl.load(address), tl.load(address + 1)
    else:
        even = tl.load(row_scales + start // COLUMNS * (BLOCKS // 2) + tl.arange(0, BLOCKS // 2)[None, :])
        odd = even >> 16
    blocks = tl.reshape(blocks, (ROWS, BLOCKS, _BLOCK_WORDS))
    scale_bytes = tl.reshape(tl.join(even, odd), (ROWS, BLOCKS, 1))
    even_planes = tl.join(
        _plane_weights(blocks, scale_bytes, 0, GROUP_SIZE, DTYPE),
        _plane_weights(blocks, scale_bytes, 2, GROUP_SIZE, DTYPE),
    )
    odd_planes = tl.join(
        _plane_weights(blocks, scale_bytes, 1, GROUP_SIZE, DTYPE),
        _plane_weights(blocks, scale_bytes, 3, GROUP_SIZE, DTYPE),
    )
    # The dimensions are row, block, word, half of a word, and the two bits of the plane.
    return tl.reshape(tl.permute(tl.join(even_planes, odd_planes), (0, 1, 4, 5, 2, 3)), (ROWS, COLUMNS))


@triton.jit
def _deinterleave(values):
    return tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))


@triton.jit
def deinterleave_four(values):
    even, odd = _deinterleave(values)
    first, third = _deinterleave(even)
    second, fourth = _deinterleave(odd)
    return first, second, third, fourth


@triton.jit
def dots(
    inputs, words, scales, row_ids, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, GROUP_SIZE: tl.constexpr,
    THREADS: tl.constexpr,
):  # fmt: skip
    """Returns the products of one input row with these rows of weights.

    A thread takes half a block from each row: 4 words, which hold 8 adjacent columns of each plane. It sums
    codes times inputs over the planes that share a scale, and only then applies the scale.
    """
    ROW_WORDS: tl.constexpr = WIDTH // 8
    PLANES_PER_SCALE: tl.constexpr = GROUP_SIZE // 16
    BLOCK_N: tl.constexpr = row_ids.shape[0]
    # Scales are loaded as a flat list, which hands each to the thread that has its words.
    flat = tl.arange(0, BLOCK_N * THREADS)
    flat_rows = tl.reshape(tl.broadcast_to(row_ids[:, None], (BLOCK_N, THREADS)), (BLOCK_N * THREADS,))
    group_scales = scales + flat_rows * _scale_words(WIDTH, GROUP_SIZE)
    lanes = tl.arange(0, 8 * THREADS)[None, :]
    plane_columns = lanes // 16 * _BLOCK + lanes % 16

    acc = tl.zeros((BLOCK_N, THREADS), tl.float32)
    for start in range(0, ROW_WORDS, 4 * THREADS):
        offsets = start + tl.arange(0, 4 * THREADS)[None, :]
        mask = (offsets < ROW_WORDS) | (ROW_WORDS % (4 * THREADS) == 0)
        codes = deinterleave_four(tl.load(words + row_ids[:, None] * ROW_WORDS + offsets, mask, 0))
        blocks = tl.minimum((start + flat % THREADS * 4) // _BLOCK_WORDS, WIDTH // _BLOCK - 1)
        scale_bytes = tl.load(group_scales + blocks // PLANES_PER_SCALE) >> blocks % PLANES_PER_SCALE * 16
        scale_bytes = tl.reshape(scale_bytes, (BLOCK_N, THREADS))
        for first in tl.static_range(0, 4, PLANES_PER_SCALE):
            dots = tl.zeros((BLOCK_N, THREADS), tl.float32)
            for plane in tl.static_range(first, first + PLANES_PER_SCALE):
                columns = 8 * start + 16 * plane + plane_columns
                values = tl.load(inputs + columns, (columns < COLUMNS) | (COLUMNS % (32 * THREADS) == 0), 0.0)
                # The power of two keeps the products within float32's range, and rounds nothing.
                even, odd = _deinterleave(values.to(tl.float32) * 2.0**62)
                even_inputs, odd_inputs = deinterleave_four(even), deinterleave_four(odd)
                for word in tl.static_range(4):
                    even_codes, odd_codes = _plane_floats(codes[word], plane)
                    dots += even_codes * even_inputs[word]
                    dots += odd_codes * odd_inputs[word]
            acc += dots * _plane_scale(scale_bytes, first, GROUP_SIZE)
    return tl.sum(acc, 1) * 2.0**-62 * load_row_scales(scales, row_ids, WIDTH, GROUP_SIZE)
