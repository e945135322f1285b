"""The product of 2 to 8 tokens with integer or FP8 weights, in one launch.

A program takes 32 rows of the matrix, and its warps divide K among them, so no second launch sums their
results. The weights go from global memory to registers to tensor cores, with no shared memory or barrier on
the way. `tl.dot` cannot express that, so the code is written for single threads: every flat tensor has one
element for each thread, and `pairs.mma` says which lane holds what.

A warp reads a chunk of 16 words from each row at a time, in which each of four lanes has 8 adjacent columns
of every stripe. That is not the order in which a tensor core counts columns, but any order gives the same sum
as long as the inputs are in it too.
"""

import triton
import triton.language as tl

from backends.kernels.triton import dequantize, pairs
from backends.kernels.triton.elementwise import gated_activation
from backends.kernels.triton.hardware import pdl_wait, prefetch_lines

ROWS = 32
MMA_TOKENS = 8
CHUNK_WORDS = 16
_HALF_ROWS = tl.constexpr(ROWS // 2)
_PREFETCHED_STEPS = tl.constexpr(3)


@triton.jit
def _load_chunk(matrix, row_ids, quads, LAYOUT: tl.constexpr):
    """Returns a thread's 4 words, and each stripe's scale words. `quads` counts such loads along the row."""
    FORMAT: tl.constexpr = LAYOUT.format
    ROW_WORDS: tl.constexpr = LAYOUT.width // FORMAT.codes_per_word
    words, scales, plane_groups = matrix
    addresses = (words + row_ids * ROW_WORDS + 4 * quads)[:, None] + tl.arange(0, 4)[None, :]
    codes = tl.load(addresses, (quads < ROW_WORDS // 4)[:, None], eviction_policy="evict_first")
    row_scales, by_stripe = scales + row_ids * (LAYOUT.groups * FORMAT.scale_words), ()
    for stripe in tl.static_range(FORMAT.codes_per_word // 2):
        if stripe == 0 or (FORMAT.kind != "fp8" and 32 * stripe % FORMAT.scale_columns == 0):
            columns = dequantize.stripe_column(tl.minimum(quads, ROW_WORDS // 4 - 1), stripe, FORMAT)
            scale_words = dequantize.load_scale_words(
                row_scales, plane_groups, columns, LAYOUT.groups, FORMAT
            )
        by_stripe += (scale_words,)  # type: ignore[assignment]
    return codes, by_stripe


@triton.jit
def _load_chunks(matrix, row_ids, quads, LAYOUT: tl.constexpr):
    chunks = ()
    for index in tl.static_range(len(row_ids)):
        chunks += (_load_chunk(matrix, row_ids[index], quads, LAYOUT),)  # type: ignore[assignment]
    return chunks


@triton.jit
def _load_inputs(input_rows, quads, LAYOUT: tl.constexpr):
    """Returns 4 pairs of inputs for each stripe."""
    FORMAT: tl.constexpr = LAYOUT.format
    stripes, rows = (), input_rows.to(tl.pointer_type(tl.int32))[:, None]
    for stripe in tl.static_range(FORMAT.codes_per_word // 2):
        first = tl.multiple_of(dequantize.stripe_column(quads, stripe, FORMAT) // 2, 4)
        offsets = first[:, None] + tl.arange(0, 4)[None, :]
        values = tl.load(rows + offsets, offsets < LAYOUT.columns // 2, 0)
        stripes += (pairs.split_four(values),)  # type: ignore[assignment]
    return stripes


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
def _accumulate(acc, upper, lower, inputs, DTYPE: tl.constexpr, FORMAT: tl.constexpr):
    """Adds the product of the inputs with a chunk of 16 rows, of which `upper` has 8 and `lower` has 8."""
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
    return sums


@triton.jit
def _prefetch_step(tensor, row_ids, step, ROW_WORDS: tl.constexpr):
    """Each thread asks for 16 words of its row, so that together they cover a step of all 32 rows."""
    WARPS: tl.constexpr = row_ids.shape[0] // 32
    offsets = 16 * (step * WARPS + tl.arange(0, 32 * WARPS) % WARPS)
    if 16 * step * WARPS < ROW_WORDS:
        prefetch_lines(tensor + row_ids * ROW_WORDS + tl.minimum(offsets, ROW_WORDS - 1))


@triton.jit
def _dots(input_rows, matrix, first, second, rows, LAYOUT: tl.constexpr):
    """Returns two float32 [8, 16]: the products of 8 tokens with 16 rows from `first` and 16 from `second`.

    `input_rows` points to each thread's token. This calls `pdl_wait` once it has asked for the first weights.
    """
    FORMAT: tl.constexpr = LAYOUT.format
    DTYPE: tl.constexpr = input_rows.dtype.element_ty
    THREADS: tl.constexpr = input_rows.shape[0]
    WARPS: tl.constexpr = THREADS // 32
    ROW_WORDS: tl.constexpr = LAYOUT.width // FORMAT.codes_per_word
    SCALE_WORDS: tl.constexpr = LAYOUT.groups * FORMAT.scale_words
    threads, row_ids = tl.arange(0, THREADS), ()
    for index in tl.static_range(4):
        start = (second if index % 2 else first) + index // 2 * 8
        row_ids += (tl.minimum(start + threads // 4 % 8, rows - 1),)  # type: ignore[assignment]
    quads = threads // 32 * 4 + threads % 4
    chunks = _load_chunks(matrix, row_ids, quads, LAYOUT)
    prefetched = threads // WARPS
    prefetched = tl.minimum(tl.where(prefetched < 16, first, second - 16) + prefetched, rows - 1)
    for part in range(tl.cdiv(SCALE_WORDS, 16 * WARPS)):
        _prefetch_step(matrix[1], prefetched, part, SCALE_WORDS)
    for ahead in tl.static_range(1, _PREFETCHED_STEPS + 1):
        _prefetch_step(matrix[0], prefetched, ahead, ROW_WORDS)
    pdl_wait()

    zeros = tl.zeros((THREADS,), tl.float32)
    acc, next_acc = (zeros, zeros, zeros, zeros), (zeros, zeros, zeros, zeros)
    for step in range(tl.cdiv(ROW_WORDS, 16 * WARPS)):
        inputs = _load_inputs(input_rows, quads + step * 4 * WARPS, LAYOUT)
        next_chunks = _load_chunks(matrix, row_ids, quads + (step + 1) * 4 * WARPS, LAYOUT)
        _prefetch_step(matrix[0], prefetched, step + 1 + _PREFETCHED_STEPS, ROW_WORDS)
        acc = _accumulate(acc, chunks[0], chunks[1], inputs, DTYPE, FORMAT)
        next_acc = _accumulate(next_acc, chunks[2], chunks[3], inputs, DTYPE, FORMAT)
        chunks = next_chunks

    # The dimensions are warp, row of 8, pair of tokens, token, `first` or `second`, and which 8 rows.
    sums = tl.sum(tl.reshape(tl.join(_join_four(acc), _join_four(next_acc)), (WARPS, 8, 4, 2, 2, 2)), 0)
    return tl.split(tl.reshape(tl.permute(sums, (1, 2, 4, 0, 3)), (8, 16, 2)))


@triton.jit
def _join_four(values):
    return tl.join(tl.join(values[0], values[1]), tl.join(values[2], values[3]))


@triton.jit(
    do_not_specialize=["num_tokens", "rows", "output_stride"],
    do_not_specialize_on_alignment=["bias", "output"],
)
def skinny_gemm(
    inputs, matrix, bias, output, num_tokens, rows, output_stride, LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    """One program per 32 rows. With an ACTIVATION, half are the gate's and half the up projection's."""
    first = tl.program_id(0) * (_HALF_ROWS if ACTIVATION is not None else 2 * _HALF_ROWS)
    second = first + (rows // 2 if ACTIVATION is not None else _HALF_ROWS)
    input_rows = inputs + tl.minimum(tl.arange(0, 32 * WARPS) // 4 % 8, num_tokens - 1) * LAYOUT.columns
    halves = _dots(input_rows, matrix, first, second, rows, LAYOUT)
    tokens, row_ids = tl.arange(0, 8)[:, None], first + tl.arange(0, _HALF_ROWS)[None, :]
    output += tokens * output_stride
    if ACTIVATION is not None:
        values = gated_activation(halves[0], halves[1], ACTIVATION)
        tl.store(output + row_ids, values, (tokens < num_tokens) & (row_ids < rows // 2))
    else:
        for half in tl.static_range(2):
            values = halves[half]
            if bias is not None:
                values += tl.load(bias + row_ids, row_ids < rows).to(tl.float32)
            tl.store(output + row_ids, values, (tokens < num_tokens) & (row_ids < rows))
            row_ids += _HALF_ROWS
