"""The product of up to 16 tokens with integer, FP8 or 16-bit weights, in one launch.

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
_CHUNK_BYTES = 64
_MAX_WARPS = 8
_RESIDENT_WARPS = 16  # on one SM, which has 128 registers for each of their threads
_QUEUED_WARPS = 2  # of a program, if not all programs can run at once


@triton.constexpr_function
def _row_quads(layout):
    """A quad is the 4 words of one load."""
    return layout.width // (4 * (layout.format.codes_per_word if layout.format else 2))


@triton.jit
def _load_scales(matrix, row_ids, quads, ROW: tl.constexpr, LAYOUT: tl.constexpr):
    """Returns each stripe's scale words."""
    FORMAT: tl.constexpr = LAYOUT.format
    SCALE_WORDS: tl.constexpr = LAYOUT.groups * FORMAT.scale_words
    row_scales, by_stripe = matrix[1] + row_ids * SCALE_WORDS + ROW * SCALE_WORDS, ()
    for stripe in tl.static_range(FORMAT.codes_per_word // 2):
        if stripe == 0 or (FORMAT.kind != "fp8" and 32 * stripe % FORMAT.scale_columns == 0):
            columns = dequantize.stripe_column(tl.minimum(quads, _row_quads(LAYOUT) - 1), stripe, FORMAT)
            scale_words = dequantize.load_scale_words(
                row_scales, matrix[2], columns.to(tl.uint32), LAYOUT.groups, FORMAT
            )
        by_stripe += (scale_words,)  # type: ignore[assignment]
    return by_stripe


@triton.jit
def _load_chunk(matrix, row_ids, quads, ROW: tl.constexpr, LAYOUT: tl.constexpr):
    """Returns a thread's quad of row `row_ids + ROW`, and its scales. A constant ROW costs no register."""
    QUADS: tl.constexpr = _row_quads(LAYOUT)
    words = matrix[0].to(tl.pointer_type(tl.int32)) + row_ids.to(tl.int64) * (4 * QUADS) + 4 * quads
    addresses, mask = (words + ROW * 4 * QUADS)[:, None] + tl.arange(0, 4)[None, :], (quads < QUADS)[:, None]
    chunk = (tl.load(addresses, mask, 0, eviction_policy="evict_first"),)
    if LAYOUT.format is not None:
        chunk += (_load_scales(matrix, row_ids, quads, ROW, LAYOUT),)  # type: ignore[assignment]
    return chunk


@triton.jit
def _load_inputs(input_rows, quads, LAYOUT: tl.constexpr):
    """Returns 4 pairs of inputs for each stripe."""
    FORMAT: tl.constexpr = LAYOUT.format
    stripes, rows = (), input_rows.to(tl.pointer_type(tl.int32))[:, None]
    for stripe in tl.static_range(1 if FORMAT is None else FORMAT.codes_per_word // 2):
        column = 8 * quads if FORMAT is None else dequantize.stripe_column(quads, stripe, FORMAT)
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
    scale, zero = dequantize.scale_and_zero(chunk[1][STRIPE], FORMAT)
    words, result = pairs.split_four(chunk[0]), ()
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
def _multiply(acc, top, bottom, values, DTYPE: tl.constexpr):
    acc = pairs.mma((top[0], bottom[0], top[1], bottom[1]), (values[0], values[1]), acc, DTYPE)
    acc = pairs.mma((top[2], bottom[2], top[3], bottom[3]), (values[2], values[3]), acc, DTYPE)
    return acc[0], acc[1], acc[2], acc[3]


@triton.jit
def _accumulate_codes(acc, upper, lower, inputs, DTYPE: tl.constexpr, FORMAT: tl.constexpr):
    """Adds the product of the inputs with a tile, whose two halves are `upper` and `lower`."""
    # A scale that the whole chunk shares is applied once, to the sums.
    SCALES_PAIRS: tl.constexpr = FORMAT.scale_columns < 16 * FORMAT.codes_per_word
    zeros = tl.zeros_like(acc[0])
    sums = acc if SCALES_PAIRS else (zeros, zeros, zeros, zeros)
    for stripe in tl.static_range(len(inputs)):
        top = _stripe_pairs(upper, stripe, SCALES_PAIRS, DTYPE, FORMAT)
        bottom = _stripe_pairs(lower, stripe, SCALES_PAIRS, DTYPE, FORMAT)
        sums = _multiply(sums, top, bottom, inputs[stripe], DTYPE)
    if not SCALES_PAIRS:
        above = dequantize.scale_and_zero(upper[1][0], FORMAT)[0] * (1 / dequantize.STEP)
        below = dequantize.scale_and_zero(lower[1][0], FORMAT)[0] * (1 / dequantize.STEP)
        sums = (
            acc[0] + sums[0] * above, acc[1] + sums[1] * above,
            acc[2] + sums[2] * below, acc[3] + sums[3] * below,
        )  # fmt: skip
    return sums


@triton.jit
def _accumulate(acc, chunks, inputs, DTYPE: tl.constexpr, FORMAT: tl.constexpr):
    """`acc` has both tiles of rows for each tile of inputs. The compiler dequantizes a chunk only once."""
    sums = ()
    for tile in tl.static_range(len(acc)):
        upper, lower, values = chunks[tile % 2 * 2], chunks[tile % 2 * 2 + 1], inputs[tile // 2]
        if FORMAT is None:
            total = _multiply(
                acc[tile], pairs.split_four(upper[0]), pairs.split_four(lower[0]), values[0], DTYPE
            )
        else:
            total = _accumulate_codes(acc[tile], upper, lower, values, DTYPE, FORMAT)
        sums += (total,)  # type: ignore[assignment]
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

    One run fills the upper halves of two tiles, and the other the lower halves.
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
    for _ in range(tl.cdiv(_row_quads(LAYOUT), STEP_QUADS)):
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
    loads_ahead: bool  # whether registers are left for the next step's operands


def skinny_tiles(num_tokens: int, rows: int, row_bytes: int, num_sms: int) -> SkinnyTiles:
    """Takes as many warps as let all programs run at once.

    If there are too many programs for that, they are kept short, since the last few run on an idle GPU.
    """
    tokens = next(size for size in SKINNY_TOKEN_TILES if num_tokens <= size)
    chunks = 2 if tokens == 4 else 1
    fitting = _RESIDENT_WARPS * num_sms // math.ceil(rows * chunks / _PROGRAM_ROWS)
    warps = min(fitting or _QUEUED_WARPS, _MAX_WARPS, math.ceil(row_bytes / (chunks * _CHUNK_BYTES)))
    return SkinnyTiles(tokens, chunks, 1 << warps.bit_length() - 1, tokens <= 8)


def is_skinny(num_tokens: int, matrix: Tensor | PackedMatrix, itemsize: int) -> bool:
    """The kernel loads the inputs in pairs, and the weights in quads."""
    rows, columns = matrix.shape
    if isinstance(matrix, PackedMatrix):
        is_aligned = not matrix.packing.is_fp4 and (columns % 2 == 0 or matrix.packing.orders > 0)
    else:
        is_aligned = columns > 0 and columns % 8 == 0
    return 0 < num_tokens <= SKINNY_TOKEN_TILES[-1] and itemsize == 2 and rows >= _PROGRAM_ROWS and is_aligned


def skinny_product(
    inputs: Tensor, matrix: Tensor | PackedMatrix, bias: Tensor | None, output: Tensor,
    activation: Activation | None, num_sms: int, pdl: bool,
) -> None:  # fmt: skip
    (tensors, layout), rows = operands(matrix), matrix.shape[0]
    tiles = skinny_tiles(len(inputs), rows, tensors[0].nbytes // rows, num_sms)
    skinny_gemm[(math.ceil(rows * tiles.chunks / _PROGRAM_ROWS),)](
        inputs, tensors, bias, output, *output.shape, output.stride(0), layout, activation, *tiles,
        num_warps=tiles.warps, num_stages=1, launch_pdl=pdl,
    )  # fmt: skip
