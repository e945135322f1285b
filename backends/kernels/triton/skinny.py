"""The product of up to 16 tokens with integer or FP8 weights, in one launch.

A program takes a few rows of the matrix, and its warps divide K among them, so no second launch sums their
results. The weights go from global memory to registers to tensor cores, with no shared memory or barrier on
the way. `tl.dot` cannot express that, so the code is written for single threads: every flat tensor has one
element for each thread, and `pairs.mma` says which lane holds what.

Four lanes read a chunk of 16 words from a row, in which each has 8 adjacent columns of every stripe. That is
not the order in which a tensor core counts columns, but any order gives the same sum as long as the inputs
are in it too.

A tensor core multiplies by 8 columns of inputs. Up to 4 tokens fill them with two adjacent chunks each, and
each row of weights likewise takes two of its rows. Only the results that pair a chunk with itself count. In
return, a warp loads whole cache lines, and a program needs half as many rows to reuse its inputs as often.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.triton import dequantize, pairs
from backends.kernels.triton.elementwise import gated_activation
from backends.kernels.triton.hardware import pdl_wait
from backends.kernels.triton.products import operands
from backends.quantization.packed import PackedMatrix
from loaders.models.ffn import Activation

SKINNY_TOKEN_TILES = 4, 8, 16
_PROGRAM_ROWS = 32  # or half as many, if each has two chunks
_CHUNK_WORDS = 16
_MAX_WARPS = 8
_RESIDENT_WARPS = 16  # on one SM, if they load ahead; half as many again fit if they do not
_QUEUED_WARPS = 4  # of a program, if not all programs can run at once


@triton.jit
def _load_chunk(matrix, row_ids, quads, ROW: tl.constexpr, LAYOUT: tl.constexpr):
    """Returns a thread's 4 words of row `row_ids + ROW`, and each stripe's scale words.

    `quads` counts such loads along the row. ROW is kept apart, because a constant offset takes no register.
    """
    FORMAT: tl.constexpr = LAYOUT.format
    QUADS: tl.constexpr = LAYOUT.width // (4 * FORMAT.codes_per_word)
    SCALE_WORDS: tl.constexpr = LAYOUT.groups * FORMAT.scale_words
    words, scales, plane_groups = matrix
    words = words + row_ids.to(tl.int64) * (4 * QUADS) + 4 * quads
    addresses = (words + ROW * 4 * QUADS)[:, None] + tl.arange(0, 4)[None, :]
    codes = tl.load(addresses, (quads < QUADS)[:, None], 0, eviction_policy="evict_first")
    row_scales, by_stripe = scales + row_ids * SCALE_WORDS + ROW * SCALE_WORDS, ()
    for stripe in tl.static_range(FORMAT.codes_per_word // 2):
        if stripe == 0 or (FORMAT.kind != "fp8" and 32 * stripe % FORMAT.scale_columns == 0):
            columns = dequantize.stripe_column(tl.minimum(quads, QUADS - 1), stripe, FORMAT)
            scale_words = dequantize.load_scale_words(
                row_scales, plane_groups, columns.to(tl.uint32), LAYOUT.groups, FORMAT
            )
        by_stripe += (scale_words,)  # type: ignore[assignment]
    return codes, by_stripe


@triton.jit
def _load_inputs(input_rows, quads, LAYOUT: tl.constexpr):
    """Returns 4 pairs of inputs for each stripe."""
    FORMAT: tl.constexpr = LAYOUT.format
    stripes, rows = (), input_rows.to(tl.pointer_type(tl.int32))[:, None]
    for stripe in tl.static_range(FORMAT.codes_per_word // 2):
        column = dequantize.stripe_column(quads, stripe, FORMAT)
        offsets = tl.multiple_of(column // 2, 4)[:, None] + tl.arange(0, 4)[None, :]
        values = tl.load(rows + offsets, offsets < LAYOUT.columns // 2, 0)
        stripes += (pairs.split_four(values),)  # type: ignore[assignment]
    return stripes


@triton.jit
def _load_all_inputs(input_rows, quads, LAYOUT: tl.constexpr):
    inputs = ()
    for tile in tl.static_range(len(input_rows)):
        inputs += (_load_inputs(input_rows[tile], quads, LAYOUT),)  # type: ignore[assignment]
    return inputs


@triton.jit
def _load_chunks(matrix, row_ids, quads, LAYOUT: tl.constexpr, CHUNKS: tl.constexpr):
    """Returns the upper and the lower chunk of one tile of rows, and then those of another."""
    chunks = ()
    for index in tl.static_range(4):
        chunk = _load_chunk(matrix, row_ids[index % 2], quads, index // 2 * 8 // CHUNKS, LAYOUT)
        chunks += (chunk,)  # type: ignore[assignment]
    return chunks


@triton.jit
def _stripe_pairs(
    chunk, STRIPE: tl.constexpr, SCALED: tl.constexpr, DTYPE: tl.constexpr, FORMAT: tl.constexpr
):
    """Returns a thread's 4 pairs of one stripe: weights if SCALED, and otherwise `pair_steps`."""
    codes, scale_words = chunk
    scale, zero = dequantize.scale_and_zero(scale_words[STRIPE], FORMAT)
    words, result = pairs.split_four(codes), ()
    for index in tl.static_range(4):
        if FORMAT.kind == "fp8":
            steps = dequantize.pair_steps(words[2 * STRIPE + index // 2], zero, index % 2, DTYPE, FORMAT)
        else:
            steps = dequantize.pair_steps(words[index], zero, STRIPE, DTYPE, FORMAT)
        if SCALED:
            steps = dequantize.scale_pairs(steps, scale, DTYPE)
        result += (steps,)  # type: ignore[assignment]
    return result


@triton.jit
def _accumulate_tile(acc, upper, lower, inputs, DTYPE: tl.constexpr, FORMAT: tl.constexpr):
    """Adds the product of the inputs with a tile, whose two halves are `upper` and `lower`."""
    # A scale that the whole chunk shares is applied once, to the sums.
    SCALES_PAIRS: tl.constexpr = FORMAT.scale_columns < 16 * FORMAT.codes_per_word
    zeros = tl.zeros_like(acc[0])
    sums = acc if SCALES_PAIRS else (zeros, zeros, zeros, zeros)
    for stripe in tl.static_range(len(inputs)):
        top = _stripe_pairs(upper, stripe, SCALES_PAIRS, DTYPE, FORMAT)
        bottom, values = _stripe_pairs(lower, stripe, SCALES_PAIRS, DTYPE, FORMAT), inputs[stripe]
        sums = pairs.mma((top[0], bottom[0], top[1], bottom[1]), (values[0], values[1]), sums, DTYPE)
        sums = pairs.mma((top[2], bottom[2], top[3], bottom[3]), (values[2], values[3]), sums, DTYPE)
    if not SCALES_PAIRS:
        above = dequantize.scale_and_zero(upper[1][0], FORMAT)[0] * (1 / dequantize.STEP)
        below = dequantize.scale_and_zero(lower[1][0], FORMAT)[0] * (1 / dequantize.STEP)
        sums = (
            acc[0] + sums[0] * above, acc[1] + sums[1] * above,
            acc[2] + sums[2] * below, acc[3] + sums[3] * below,
        )  # fmt: skip
    return sums[0], sums[1], sums[2], sums[3]


@triton.jit
def _accumulate(acc, chunks, inputs, DTYPE: tl.constexpr, FORMAT: tl.constexpr):
    """`acc` has both tiles of rows for each tile of inputs. The compiler dequantizes a chunk only once."""
    sums = ()
    for tile in tl.static_range(len(acc)):
        upper, lower, values = chunks[tile % 2 * 2], chunks[tile % 2 * 2 + 1], inputs[tile // 2]
        sums += (_accumulate_tile(acc[tile], upper, lower, values, DTYPE, FORMAT),)  # type: ignore[assignment]
    return sums


@triton.jit
def _join_all(values):
    """Joins a tuple whose length is a power of two. Reshaping the new dimensions into one gives its order."""
    if len(values) == 1:
        return values[0]
    else:  # noqa: RET505 (Triton compiles what follows a return)
        even, odd = (), ()
        for index in tl.static_range(0, len(values), 2):
            even += (values[index],)  # type: ignore[assignment]
            odd += (values[index + 1],)  # type: ignore[assignment]
        return tl.join(_join_all(even), _join_all(odd))


@triton.jit
def _reduce(acc, CHUNKS: tl.constexpr):
    """Turns the threads' accumulators into a flat [token, row of a run, run]."""
    WARPS: tl.constexpr = acc[0][0].shape[0] // 32
    SIDE: tl.constexpr = 8 // CHUNKS  # Half a tile has this many rows and this many tokens.
    registers = ()
    for tile in tl.static_range(len(acc)):
        registers += acc[tile]
    # The dimensions are warp, row of 8, pair of columns, half of a tile, and column of the pair.
    sums = tl.permute(tl.reshape(_join_all(registers), (WARPS, 8, 4, 2 * len(acc), 2)), (0, 1, 3, 2, 4))
    sums, chunks = tl.reshape(sums, (WARPS * SIDE, CHUNKS, 2 * len(acc) * SIDE, CHUNKS)), tl.arange(0, CHUNKS)
    sums = tl.sum(tl.sum(tl.where(chunks[None, :, None, None] == chunks, sums, 0.0), 3), 1)
    # Now they are warp, row, tile of inputs, tile of rows, run, and token.
    sums = tl.permute(tl.reshape(sums, (WARPS, SIDE, len(acc) // 2, 2, 2, SIDE)), (2, 5, 3, 1, 4, 0))
    return pairs.sum_warps(tl.reshape(sums, (2 * len(acc) * SIDE * SIDE, WARPS)))


@triton.jit(
    do_not_specialize=["num_tokens", "num_outputs", "output_stride"],
    do_not_specialize_on_alignment=["bias", "output"],
)
def skinny_gemm(
    inputs, matrix, bias, output, num_tokens, num_outputs, output_stride, LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr,
    AHEAD: tl.constexpr,
):  # fmt: skip
    """One program per two runs of rows. With an ACTIVATION, they are the gate's and the up projection's.

    One run fills the upper halves of two tiles, and the other the lower halves. With AHEAD, a warp loads its
    next operands while it multiplies. Prefetching them into L2 is slower, even before `pdl_wait`.
    """
    FORMAT: tl.constexpr = LAYOUT.format
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    RUN: tl.constexpr = 16 // CHUNKS
    OUTPUTS: tl.constexpr = RUN if ACTIVATION is not None else 2 * RUN
    STEP_QUADS: tl.constexpr = 4 * CHUNKS * WARPS
    # The last program may repeat some outputs of the one before, so no row needs a mask.
    first = tl.minimum(tl.program_id(0) * OUTPUTS, num_outputs - OUTPUTS)
    second = first + (num_outputs if ACTIVATION is not None else RUN)
    threads = tl.arange(0, 32 * WARPS)
    lane_rows, quads = threads % 32 // (4 * CHUNKS), threads // 32 * 4 * CHUNKS + threads % (4 * CHUNKS)
    row_ids, zeros = (first + lane_rows, second + lane_rows), tl.zeros(threads.shape, tl.float32)
    input_rows, acc = (), ()
    for token in tl.static_range(0, TOKENS, 8 // CHUNKS):
        input_rows += (inputs + tl.minimum(token + lane_rows, num_tokens - 1) * LAYOUT.columns,)  # type: ignore[assignment]
        acc += ((zeros, zeros, zeros, zeros), (zeros, zeros, zeros, zeros))  # type: ignore[assignment]
    chunks = _load_chunks(matrix, row_ids, quads, LAYOUT, CHUNKS)
    pdl_wait()

    values = _load_all_inputs(input_rows, quads, LAYOUT)
    for _ in range(tl.cdiv(LAYOUT.width, 4 * FORMAT.codes_per_word * STEP_QUADS)):
        quads += STEP_QUADS
        if not AHEAD:
            acc = _accumulate(acc, chunks, values, DTYPE, FORMAT)
        next_values = _load_all_inputs(input_rows, quads, LAYOUT)
        next_chunks = _load_chunks(matrix, row_ids, quads, LAYOUT, CHUNKS)
        if AHEAD and num_tokens > 0:  # Without a branch, ptxas moves the loads behind the arithmetic.
            acc = _accumulate(acc, chunks, values, DTYPE, FORMAT)
        chunks, values = next_chunks, next_values

    results = _reduce(acc, CHUNKS)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(results, (TOKENS * OUTPUTS, 2)))
        results = gated_activation(gate, up, ACTIVATION)
    index = tl.arange(0, TOKENS * OUTPUTS)
    output_ids = first + (index % RUN if ACTIVATION is not None else index % 2 * RUN + index // 2 % RUN)
    if bias is not None:
        results += tl.load(bias + output_ids).to(tl.float32)
    tl.store(output + index // OUTPUTS * output_stride + output_ids, results, index // OUTPUTS < num_tokens)


class SkinnyTiles(NamedTuple):
    tokens: int
    chunks: int  # that each token has among a tensor core's 8 columns
    warps: int
    loads_ahead: bool


def skinny_tiles(num_tokens: int, rows: int, row_words: int, num_sms: int) -> SkinnyTiles:
    """Keeps as many loads in flight as the registers can hold.

    It is best if all programs run at once, and load ahead. If that leaves a third of the registers unused,
    twice the warps fit without loading ahead. Programs that must queue are kept short, since the last few run
    on an idle GPU. More than 8 tokens leave no registers to load ahead.
    """
    tokens = next(size for size in SKINNY_TOKEN_TILES if num_tokens <= size)
    chunks = 2 if tokens == 4 else 1
    fitting = _RESIDENT_WARPS * num_sms / math.ceil(rows * chunks / _PROGRAM_ROWS)
    warps = _floor_power_of_two(int(fitting))
    loads_ahead = tokens <= 8 and (warps >= _MAX_WARPS or 3 * warps >= 2 * fitting)
    if not loads_ahead:
        warps = max(2 * warps, _QUEUED_WARPS)
    busy_warps = _floor_power_of_two(math.ceil(row_words / (chunks * _CHUNK_WORDS)))
    return SkinnyTiles(tokens, chunks, min(warps, busy_warps, _MAX_WARPS), loads_ahead)


def _floor_power_of_two(at_most: int) -> int:
    return 1 << at_most.bit_length() >> 1


def is_skinny(num_tokens: int, matrix: PackedMatrix, itemsize: int) -> bool:
    """The kernel loads the inputs in pairs."""
    packing, is_few = matrix.packing, num_tokens <= SKINNY_TOKEN_TILES[-1]
    has_pairs = itemsize == 2 and (packing.columns % 2 == 0 or packing.orders > 0)
    return is_few and has_pairs and matrix.shape[0] >= _PROGRAM_ROWS and not packing.is_fp4


def skinny_product(
    inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, output: Tensor,
    activation: Activation | None, num_sms: int, pdl: bool,
) -> None:  # fmt: skip
    (tensors, layout), (rows, row_words) = operands(matrix), matrix.words.shape
    tiles = skinny_tiles(len(inputs), rows, row_words, num_sms)
    skinny_gemm[(math.ceil(rows * tiles.chunks / _PROGRAM_ROWS),)](
        inputs, tensors, bias, output, *output.shape, output.stride(0), layout, activation, *tiles,
        num_warps=tiles.warps, num_stages=1, launch_pdl=pdl,
    )  # fmt: skip
