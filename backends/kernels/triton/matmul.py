"""Matrix products with quantized weights of any format, for one token or for tiles of tokens."""

import triton
import triton.language as tl

from backends.kernels.triton import ggml_dots, products
from backends.kernels.triton.dequantize import apply_row_scales, load_tile, wait_for_wgmma
from backends.kernels.triton.hardware import pdl_wait, prefetch_lines
from backends.kernels.triton.tile_order import MMA_RUN, activate, tile_rows
from loaders.planner.matrix_memory import MAX_SPLITS, TILE_COLUMNS

_TILE = tl.constexpr(TILE_COLUMNS)
_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_PREFETCHED_LINES = tl.constexpr(4)  # of each row


@triton.jit
def gemv(
    inputs, matrix, bias, output, rows, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr, THREADS: tl.constexpr
):
    """One program per tile of the matrix's rows."""
    first_row = tl.program_id(0) * BLOCK_N
    row_ids = first_row + tl.arange(0, BLOCK_N)
    products.prefetch_rows(matrix, first_row, tl.minimum(BLOCK_N, rows - first_row), LAYOUT)
    if bias is not None:  # Loading it first hides its latency.
        biases = tl.load(bias + row_ids, row_ids < rows, 0.0)
    pdl_wait()
    total = products.row_dots(inputs, matrix, tl.minimum(row_ids, rows - 1), LAYOUT, THREADS)
    if bias is not None:
        total += biases.to(tl.float32)
    tl.store(output + row_ids, total, row_ids < rows)


@triton.jit(do_not_specialize=["num_tokens", "groups", "split_tiles"])
def gemm(
    inputs, matrix, bias, output, output_stride, num_tokens, rows, columns, width, groups, split_tiles,
    FORMAT: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """One program per tile of tokens, tile of the matrix's rows and split of K.

    The weights are the left operand, because tensor cores take that one from registers, where it is
    dequantized. `rows` counts the output's columns, so with an ACTIVATION the matrix has twice as many.
    """
    OUTPUTS: tl.constexpr = BLOCK_N // 2 if ACTIVATION is not None else BLOCK_N
    token_tiles = tl.cdiv(num_tokens, BLOCK_M)
    tokens = tl.program_id(0) % token_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    first_row, first_tile = tl.program_id(0) // token_tiles * OUTPUTS, tl.program_id(1) * split_tiles
    row_ids = tile_rows(first_row, rows, OUTPUTS, MMA_RUN, ACTIVATION)
    last_tile = tl.minimum(first_tile + split_tiles, tl.cdiv(width, _TILE))
    input_rows, is_valid = inputs + tokens.to(tl.int64) * columns, tokens < num_tokens
    if products.is_ggml(FORMAT):
        pdl_wait()
        acc = ggml_dots.tile_dots(
            input_rows, is_valid, matrix, row_ids * (width // FORMAT.columns), first_tile * _TILE,
            last_tile * _TILE, FORMAT, _TILE,
        )  # fmt: skip
    else:
        acc = _packed_dots(
            input_rows,
            is_valid,
            matrix,
            row_ids[:, None],
            first_tile,
            last_tile,
            columns,
            width,
            groups,
            FORMAT,
        )
    if bias is not None:
        acc += tl.load(bias + row_ids).to(tl.float32)[:, None]
    output += (tokens.to(tl.int64) * tl.num_programs(1) + tl.program_id(1))[None, :] * output_stride
    output_ids = first_row + tl.arange(0, OUTPUTS)[:, None]
    tl.store(output + output_ids, activate(acc, MMA_RUN, ACTIVATION), is_valid[None, :] & (output_ids < rows))


@triton.jit
def _packed_dots(
    input_rows, is_valid, matrix, row_ids, first_tile, last_tile, columns, width, groups, FORMAT: tl.constexpr
):
    """This calls `pdl_wait` once it has asked for the first weights."""
    words, scales, plane_groups = matrix
    row_words = width // FORMAT.codes_per_word
    lines = first_tile * (_TILE // FORMAT.codes_per_word) + 32 * tl.arange(0, _PREFETCHED_LINES)[None, :]
    prefetch_lines(words + row_ids * row_words + tl.minimum(lines, row_words - 1))
    pdl_wait()
    acc = tl.zeros((row_ids.shape[0], input_rows.shape[0]), tl.float32)
    for tile in range(first_tile, last_tile):
        start = tile * _TILE
        weights = load_tile(
            words, scales, plane_groups, row_ids, start, width, groups, input_rows.dtype.element_ty, FORMAT
        )
        column_ids = start + tl.arange(0, _TILE)[:, None]
        values = tl.load(input_rows[None, :] + column_ids, is_valid[None, :] & (column_ids < columns), 0.0)
        acc = tl.dot(weights, values, acc, input_precision="ieee")
        wait_for_wgmma()
    return apply_row_scales(acc, scales, row_ids, width, groups, FORMAT)


@triton.jit(do_not_specialize=["splits"])
def sum_splits(parts, bias, output, output_stride, width, splits, BLOCK: tl.constexpr):
    """Reduces [tokens, splits, width] to [tokens, width], in a fixed order so that results are repeatable."""
    token = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < width
    total = tl.zeros((BLOCK,), tl.float32) if bias is None else tl.load(bias + offsets, mask).to(tl.float32)
    pdl_wait()
    for split in tl.static_range(_MAX_SPLITS):
        total += tl.load(parts + (token * splits + split) * width + offsets, mask & (split < splits), 0.0)
    tl.store(output + token * output_stride + offsets, total, mask)


@triton.jit(do_not_specialize=["rows", "groups"], do_not_specialize_on_alignment=["scales"])
def dequantize(
    words, scales, plane_groups, output, rows, width, groups, FORMAT: tl.constexpr, BLOCK_N: tl.constexpr
):
    """One program per tile of columns and tile of rows."""
    start = tl.program_id(0) * _TILE
    row_ids = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    clamped_rows, columns = tl.minimum(row_ids, rows - 1), start + tl.arange(0, _TILE)[None, :]
    DTYPE: tl.constexpr = output.dtype.element_ty
    values = load_tile(words, scales, plane_groups, clamped_rows, start, width, groups, DTYPE, FORMAT)
    values = apply_row_scales(values.to(tl.float32), scales, clamped_rows, width, groups, FORMAT)
    tl.store(output + row_ids * width + columns, values, (row_ids < rows) & (columns < width))
