"""Decodes EXL3's rotated weights, and multiplies them by rotated inputs. See `quantization/exl3.py`."""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from backends.kernels.triton import pairs
from backends.kernels.triton.dequantize import wait_for_wgmma
from backends.kernels.triton.hardware import uses_wgmma
from backends.quantization import exl3
from loaders.planner.exl3_packing import Exl3Packing

_HALVES_MASK, _HALVES_FLIP = tl.constexpr(exl3.HALVES_MASK), tl.constexpr(exl3.HALVES_FLIP)
_SUM_FACTORS = tl.constexpr(exl3.SUM_FACTOR * 0x10001)
_SUM_OFFSETS = tl.constexpr(exl3.SUM_OFFSET << 16 | exl3.SUM_OFFSET & 0xFFFF)


@dataclass(frozen=True)
class Trellis:
    """The part of an `Exl3Packing` that a kernel is compiled for."""

    bits: int
    multiplier: int
    increment: int
    sums_bytes: bool


def trellis_of(packing: Exl3Packing) -> Trellis:
    codebook = packing.codebook
    return Trellis(packing.bits, exl3.MULTIPLIERS[codebook], exl3.INCREMENTS[codebook], codebook == "mul1")


@triton.jit
def _field(words, END: tl.constexpr, LENGTH: tl.constexpr):
    """Returns the LENGTH bits before bit END of a tuple of words, in which the highest bit comes first."""
    LAST: tl.constexpr = (END - 1) // 32
    SHIFT: tl.constexpr = 32 * (LAST + 1) - END
    value = words[LAST].to(tl.uint32, bitcast=True) >> SHIFT
    if LENGTH > 32 - SHIFT:
        value |= words[LAST - 1].to(tl.uint32, bitcast=True) << 32 - SHIFT
    return value.to(tl.int32, bitcast=True) & (1 << LENGTH) - 1


@triton.jit
def _hash(lanes, TILE: tl.constexpr, WEIGHT: tl.constexpr, TRELLIS: tl.constexpr):
    """Hashes the state of one of a lane's 8 weights, which may begin in the one or two lanes before it."""
    LANE_BITS: tl.constexpr = 8 * TRELLIS.bits
    OWN: tl.constexpr = (WEIGHT + 1) * TRELLIS.bits
    state = _field(lanes[0], TILE * LANE_BITS + OWN, min(16, OWN))
    for back in tl.static_range(len(lanes) - 1):
        if OWN + back * LANE_BITS < 16:
            earlier = _field(
                lanes[back + 1], (TILE + 1) * LANE_BITS, min(LANE_BITS, 16 - OWN - back * LANE_BITS)
            )
            state |= earlier << OWN + back * LANE_BITS
    return state * TRELLIS.multiplier + TRELLIS.increment


@triton.jit
def _add_bytes(words, total):
    if cuda_capability_geq(8):
        total = tl.inline_asm_elementwise(
            "dp4a.u32.u32 $0, $1, 0x01010101, $2;", "=r,r,r", [words, total], tl.int32, True, 1
        )
    else:
        for index in tl.static_range(4):
            total += words >> 8 * index & 0xFF
    return total


@triton.jit
def _decode_pair(lanes, TILE: tl.constexpr, FIRST: tl.constexpr, TRELLIS: tl.constexpr):
    """Returns two adjacent weights, in a new last dimension."""
    first, second = _hash(lanes, TILE, FIRST, TRELLIS), _hash(lanes, TILE, FIRST + 1, TRELLIS)
    if TRELLIS.sums_bytes:  # From 1024 on, a float16's lowest bit counts ones.
        high = _add_bytes(second, tl.zeros_like(second))
        sums = _add_bytes(first, high * 0x10000 + pairs.power_of_two(10, tl.float16))
        values = pairs.fma(sums, _SUM_FACTORS, _SUM_OFFSETS, tl.float16)
    else:
        first, second = first & _HALVES_MASK ^ _HALVES_FLIP, second & _HALVES_MASK ^ _HALVES_FLIP
        lows, highs = pairs.transpose(first, second)
        values = pairs.fma(lows, pairs.power_of_two(0, tl.float16), highs, tl.float16)
    return pairs.unpair(values, tl.float16)


@triton.jit
def _decode_tile(lanes, TILE: tl.constexpr, TRELLIS: tl.constexpr):
    """Adds dimensions for the weight of a pair, the half of the columns and the half of the rows."""
    upper = tl.join(_decode_pair(lanes, TILE, 0, TRELLIS), _decode_pair(lanes, TILE, 2, TRELLIS))
    lower = tl.join(_decode_pair(lanes, TILE, 4, TRELLIS), _decode_pair(lanes, TILE, 6, TRELLIS))
    return tl.join(upper, lower)


@triton.jit
def input_positions(columns):
    """Returns where `tile_dots` expects these columns of the rotated inputs.

    Except on Hopper, Triton gives each lane 4 adjacent columns of a left operand that is built with joins.
    Renumbering the columns of both operands to suit that keeps each weight in the lane that decoded it.
    """
    if not uses_wgmma():
        columns = columns & ~14 | (columns & 6) << 1 | (columns & 8) >> 2
    return columns


@triton.jit
def _load_weights(words, first_row, block, width, ROWS: tl.constexpr, TRELLIS: tl.constexpr):
    """Returns float16 [ROWS, 128], for a block of columns."""
    BITS: tl.constexpr = TRELLIS.bits
    row_tiles = first_row // 16 + tl.arange(0, ROWS // 16)[:, None, None]
    words += (row_tiles * (width // 64) + 2 * block + tl.arange(0, 2)[None, :, None]) * (32 * BITS)
    lanes = ()
    for back in tl.static_range(3 if BITS == 1 else 2):
        own = ()
        for index in tl.static_range(BITS):
            offsets = 32 * index + (tl.arange(0, 32)[None, None, :] + (32 - back)) % 32
            own += (tl.load(words + offsets),)  # type: ignore[assignment]
        lanes += (own,)  # type: ignore[assignment]
    first = tl.join(_decode_tile(lanes, 0, TRELLIS), _decode_tile(lanes, 1, TRELLIS))
    second = tl.join(_decode_tile(lanes, 2, TRELLIS), _decode_tile(lanes, 3, TRELLIS))
    # The dimensions are the row of tiles, 64 columns, the lane's i and j, `_decode_tile`'s, and the tile's.
    values = tl.reshape(tl.join(first, second), (ROWS // 16, 2, 8, 4, 2, 2, 2, 2, 2))
    if uses_wgmma():
        values = tl.permute(values, (0, 6, 2, 1, 8, 7, 5, 3, 4))
    else:
        values = tl.permute(values, (0, 6, 2, 1, 8, 7, 3, 5, 4))
    return tl.reshape(values, (ROWS, 128))


@triton.jit
def tile_dots(
    input_rows, is_valid, words, first_row, first_block, last_block, width, ROWS: tl.constexpr,
    TRELLIS: tl.constexpr,
):  # fmt: skip
    """Returns float32 [ROWS, inputs], summed over a range of the blocks of columns."""
    acc = tl.zeros((ROWS, input_rows.shape[0]), tl.float32)
    for block in range(first_block, last_block):
        columns = 128 * block + tl.arange(0, 128)[:, None]
        inputs = tl.load(input_rows[None, :] + columns, is_valid[None, :], 0.0)
        weights = _load_weights(words, first_row, block, width, ROWS, TRELLIS)
        acc = tl.dot(weights.to(inputs.dtype), inputs, acc, input_precision="ieee")
        wait_for_wgmma()
    return acc
