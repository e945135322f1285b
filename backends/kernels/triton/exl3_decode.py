"""Decodes EXL3's rotated weights, and multiplies them by rotated inputs. See `quantization/exl3.py`."""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from backends.kernels.triton import pairs
from backends.kernels.triton.dequantize import wait_for_wgmma
from backends.kernels.triton.hardware import pdl_wait, uses_wgmma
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
def _head(lanes, TILE: tl.constexpr, BITS: tl.constexpr):
    """Returns 16 bits of the one or two lanes before a lane, followed by up to 16 of its own."""
    LANE_BITS: tl.constexpr = 8 * BITS
    OWN: tl.constexpr = min(16, LANE_BITS)
    head = _field(lanes[0], TILE * LANE_BITS + OWN, OWN)
    for back in tl.static_range(1, len(lanes)):
        head |= _field(lanes[back], (TILE + 1) * LANE_BITS, OWN) << back * OWN
    return head


@triton.jit
def _hash(lanes, TILE: tl.constexpr, WEIGHT: tl.constexpr, TRELLIS: tl.constexpr):
    """Hashes the state of one of a lane's 8 weights."""
    LANE_BITS: tl.constexpr = 8 * TRELLIS.bits
    END: tl.constexpr = (WEIGHT + 1) * TRELLIS.bits
    if END < 16:
        state = _field((_head(lanes, TILE, TRELLIS.bits),), 32 - min(16, LANE_BITS) + END, 16)
    else:
        state = _field(lanes[0], TILE * LANE_BITS + END, 16)
    return state * TRELLIS.multiplier + TRELLIS.increment


@triton.jit
def _add_halves(first, second):
    """Makes each half of two hashes a float16 of moderate size, and returns the pair of the two sums."""
    if cuda_capability_geq(8):
        sums = tl.inline_asm_elementwise(
            "{ .reg .b32 x, y; .reg .f16 a, b, c, d; lop3.b32 x, $1, $3, $4, 0x6a; "
            "lop3.b32 y, $2, $3, $4, 0x6a; mov.b32 {a, b}, x; mov.b32 {c, d}, y; add.f16 a, a, b; "
            "add.f16 c, c, d; mov.b32 $0, {a, c}; }",
            "=r,r,r,r,r", [first, second, tl.cast(_HALVES_MASK, tl.int32), tl.cast(_HALVES_FLIP, tl.int32)],
            tl.int32, True, 1,
        )  # fmt: skip
    else:
        first, second = first & _HALVES_MASK ^ _HALVES_FLIP, second & _HALVES_MASK ^ _HALVES_FLIP
        lows, highs = first & 0xFFFF | second << 16, first >> 16 & 0xFFFF | second >> 16 << 16
        sums = pairs.fma(lows, pairs.power_of_two(0, tl.float16), highs, tl.float16)
    return sums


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
    """Returns two adjacent weights, as a pair of float16s."""
    first, second = _hash(lanes, TILE, FIRST, TRELLIS), _hash(lanes, TILE, FIRST + 1, TRELLIS)
    if TRELLIS.sums_bytes:  # From 1024 on, a float16's lowest bit counts ones.
        high = _add_bytes(second, tl.zeros_like(second))
        sums = _add_bytes(first, high * 0x10000 + pairs.power_of_two(10, tl.float16))
        values = pairs.fma(sums, _SUM_FACTORS, _SUM_OFFSETS, tl.float16)
    else:
        values = _add_halves(first, second)
    return values


@triton.jit
def _decode_registers(lanes, TILE: tl.constexpr, TRELLIS: tl.constexpr):
    """Returns a tile as the left operand of `pairs.mma`."""
    return (
        _decode_pair(lanes, TILE, 0, TRELLIS), _decode_pair(lanes, TILE, 4, TRELLIS),
        _decode_pair(lanes, TILE, 2, TRELLIS), _decode_pair(lanes, TILE, 6, TRELLIS),
    )  # fmt: skip


@triton.jit
def _decode_tile(lanes, TILE: tl.constexpr, TRELLIS: tl.constexpr):
    """Adds dimensions for the weight of a pair, the half of the columns and the half of the rows."""
    own = _decode_registers(lanes, TILE, TRELLIS)
    upper = tl.join(pairs.unpair(own[0], tl.float16), pairs.unpair(own[2], tl.float16))
    lower = tl.join(pairs.unpair(own[1], tl.float16), pairs.unpair(own[3], tl.float16))
    return tl.join(upper, lower)


@triton.jit
def _load_lanes(words, lane_ids, BITS: tl.constexpr):
    """Returns each lane's words of 4 joined tiles, and those of the one or two lanes before it."""
    lanes = ()
    for back in tl.static_range(3 if BITS == 1 else 2):
        own = ()
        for index in tl.static_range(BITS):
            own += (tl.load(words + 32 * index + (lane_ids + (32 - back)) % 32),)  # type: ignore[assignment]
        lanes += (own,)  # type: ignore[assignment]
    return lanes


@triton.jit
def input_positions(columns, FOR_REGISTERS: tl.constexpr):
    """Returns where these columns of the rotated inputs are expected, by `register_dots` or by the rest.

    Except on Hopper, Triton gives each lane 4 adjacent columns of a left operand that is built with joins.
    Renumbering the columns of both operands to suit that keeps each weight in the lane that decoded it.
    """
    if FOR_REGISTERS or not uses_wgmma():
        columns = columns & ~14 | (columns & 6) << 1 | (columns & 8) >> 2
    return columns


@triton.jit
def load_weights(words, first_row, block, width, ROWS: tl.constexpr, TRELLIS: tl.constexpr):
    """Returns float16 [ROWS, 128], for a block of columns."""
    row_tiles = first_row // 16 + tl.arange(0, ROWS // 16)[:, None, None]
    words += (row_tiles * (width // 64) + 2 * block + tl.arange(0, 2)[None, :, None]) * (32 * TRELLIS.bits)
    lanes = _load_lanes(words, tl.arange(0, 32)[None, None, :], TRELLIS.bits)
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
        weights = load_weights(words, first_row, block, width, ROWS, TRELLIS)
        acc = tl.dot(weights.to(inputs.dtype), inputs, acc, input_precision="ieee")
        wait_for_wgmma()
    return acc


@triton.jit
def _load_block(words, blocks, BITS: tl.constexpr):
    """Returns each thread's lanes for the two halves of its warp's block of columns."""
    words += blocks * (64 * BITS)
    lane_ids = tl.arange(0, blocks.shape[0]) % 32
    return _load_lanes(words, lane_ids, BITS), _load_lanes(words + 32 * BITS, lane_ids, BITS)


@triton.jit
def _load_inputs(input_rows, blocks, mask):
    """Returns the right operand of `pairs.mma` for each tile of a block."""
    own = input_rows.to(tl.pointer_type(tl.int32)) + blocks * 64 + tl.arange(0, blocks.shape[0]) % 4 * 2
    operands = ()  # type: tuple[tl.tensor, ...]
    for tile in tl.static_range(8):
        addresses = tl.multiple_of((own + 8 * tile)[:, None] + tl.arange(0, 2)[None, :], (8, 8))
        operands += (tl.split(tl.load(addresses, mask[:, None], 0)),)
    return operands


@triton.jit
def register_dots(input_rows, count, words, width, TRELLIS: tl.constexpr):
    """Returns float32 [16, 8]: the products of the row of tiles that begins at `words` with `count` inputs.

    The weights go from global memory to registers to tensor cores, and the warps take blocks of columns in
    turn. Flat tensors have one element for each thread, and `input_rows` points to each thread's input.
    This calls `pdl_wait` once it has asked for the first weights.
    """
    WARPS: tl.constexpr = input_rows.shape[0] // 32
    blocks, last = tl.arange(0, 32 * WARPS) // 32, width // 128 - 1
    halves = _load_block(words, tl.minimum(blocks, last), TRELLIS.bits)
    pdl_wait()
    zeros = tl.zeros(blocks.shape, tl.float32)
    acc = zeros, zeros, zeros, zeros
    for _ in range(0, last + 1, WARPS):
        inputs = _load_inputs(input_rows, blocks, blocks <= last)
        blocks += WARPS
        following = _load_block(words, tl.minimum(blocks, last), TRELLIS.bits)
        if count > 0:  # Without this branch, ptxas moves the loads behind the arithmetic.
            for tile in tl.static_range(8):
                weights = _decode_registers(halves[tile // 4], tile % 4, TRELLIS)
                acc = pairs.mma(weights, inputs[tile], acc, tl.float16)
        halves = following
    # The dimensions are warp, row of 8, pair of inputs, which 8 rows, and input.
    sums = tl.reshape(tl.join(tl.join(acc[0], acc[2]), tl.join(acc[1], acc[3])), (WARPS, 8, 4, 2, 2))
    return tl.reshape(pairs.sum_warps(tl.reshape(tl.permute(sums, (3, 1, 2, 4, 0)), (128, WARPS))), (16, 8))
