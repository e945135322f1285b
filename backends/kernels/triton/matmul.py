"""Matrix products for quantized weights and for stacked experts."""

import triton
import triton.language as tl

from backends.kernels.triton.dequantize import (
    apply_row_scales,
    load_tile,
    prefetch_rows,
    row_dots,
    wait_for_wgmma,
)
from backends.kernels.triton.hardware import pdl_wait
from backends.kernels.triton.routing import local_expert
from loaders.planner.matrix_memory import MAX_SPLITS, TILE_COLUMNS

_TILE = tl.constexpr(TILE_COLUMNS)
_MAX_SPLITS = tl.constexpr(MAX_SPLITS)


@triton.jit
def _dense_dots(inputs, matrix, row_ids, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr):
    acc = tl.zeros((row_ids.shape[0], BLOCK_K), tl.float32)
    for start in range(0, COLUMNS, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        mask = (columns < COLUMNS) | (COLUMNS % BLOCK_K == 0)
        weights = tl.load(
            matrix + row_ids[:, None] * COLUMNS + columns, mask, 0.0, eviction_policy="evict_first"
        )
        acc += weights.to(tl.float32) * tl.load(inputs + columns, mask, 0.0).to(tl.float32)
    return tl.sum(acc, 1)


@triton.jit(do_not_specialize=["first_expert", "num_held"])
def gemv(
    inputs, words, scales, plane_groups, topk_ids, bias, output,
    words_stride, scales_stride, plane_groups_stride, bias_stride, output_stride, first_expert, num_held,
    rows, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, FORMAT: tl.constexpr,
    FAN_OUT: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_WORDS: tl.constexpr,
):  # fmt: skip
    """One program per tile of the matrix's rows and row of the output.

    With `topk_ids`, each output row is a pair and uses its expert's matrix, which may be unquantized. FAN_OUT
    consecutive output rows have the same input.
    """
    output_id, first_row = tl.program_id(1), tl.program_id(0) * BLOCK_N
    row_ids, num_rows = first_row + tl.arange(0, BLOCK_N), tl.minimum(BLOCK_N, rows - first_row)
    inputs += output_id // FAN_OUT * COLUMNS
    if topk_ids is None:
        prefetch_rows(words, scales, first_row, num_rows, WIDTH, GROUPS, FORMAT)
    pdl_wait()
    if topk_ids is not None:
        expert = local_expert(tl.load(topk_ids + output_id), first_expert, num_held)
        if expert == num_held:
            return
        words += expert * words_stride
        if FORMAT is not None:
            scales += expert * scales_stride
        if plane_groups is not None:
            plane_groups += expert * plane_groups_stride
        if bias is not None:
            bias += expert * bias_stride
        if FORMAT is not None and FORMAT.is_fp4:
            prefetch_rows(words, scales, first_row, num_rows, WIDTH, GROUPS, FORMAT)
    if bias is not None:  # Loading it first hides its latency.
        biases = tl.load(bias + row_ids, row_ids < rows, 0.0)

    if FORMAT is None:
        total = _dense_dots(inputs, words, tl.minimum(row_ids, rows - 1), COLUMNS, BLOCK_WORDS)
    else:
        total = row_dots(
            inputs, words, scales, plane_groups, tl.minimum(row_ids, rows - 1), COLUMNS, WIDTH, GROUPS,
            FORMAT, BLOCK_WORDS // 4,
        )  # fmt: skip
    if bias is not None:
        total += biases.to(tl.float32)
    tl.store(output + output_id * output_stride + row_ids, total, row_ids < rows)


@triton.jit(do_not_specialize=["num_inputs", "groups", "fan_out", "split_k_size"])
def gemm(
    inputs, words, scales, plane_groups, sorted_pairs, tile_experts, bias, output,
    words_stride, scales_stride, plane_groups_stride, bias_stride, output_stride,
    num_inputs, rows, columns, width, groups, fan_out, split_k_size,
    FORMAT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One program per tile of inputs, tile of the matrix's rows and split of K.

    The weights are the left operand, because tensor cores take that one from registers, where it is
    dequantized. With `sorted_pairs` this is a grouped GEMM: a tile computes the pairs that it lists, with the
    matrix of its expert.
    """
    input_tiles = tl.cdiv(num_inputs, BLOCK_M)
    # Grouped launch order: concurrent programs share weights, and few enough inputs that those stay in L2.
    band_programs = 8 * tl.cdiv(rows, BLOCK_N)
    band_start = tl.program_id(0) // band_programs * 8
    in_band, band_tiles = tl.program_id(0) % band_programs, tl.minimum(input_tiles - band_start, 8)
    tile = band_start + in_band % band_tiles
    row_ids = in_band // band_tiles * BLOCK_N + tl.arange(0, BLOCK_N)

    output_ids = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    if sorted_pairs is not None:
        if tl.load(sorted_pairs + tile * BLOCK_M) < 0:
            return
        output_ids = tl.load(sorted_pairs + output_ids)
        is_valid = output_ids >= 0
        input_ids = output_ids // fan_out
        expert = tl.load(tile_experts + tile).to(tl.int64)
        words += expert * words_stride
        if FORMAT is not None:
            scales += expert * scales_stride
        if plane_groups is not None:
            plane_groups += expert * plane_groups_stride
        if bias is not None:
            bias += expert * bias_stride
    else:
        is_valid = output_ids < num_inputs
        input_ids = output_ids
    input_rows = inputs + input_ids.to(tl.int64)[None, :] * columns
    clamped_rows = tl.minimum(row_ids, rows - 1)[:, None]

    first = tl.program_id(1) * split_k_size
    steps = tl.cdiv(tl.minimum(split_k_size, width - first), BLOCK_K)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(steps):
        start = (first // BLOCK_K + step) * BLOCK_K
        column_ids = start + tl.arange(0, BLOCK_K)
        if FORMAT is None:
            weights = tl.load(
                words + clamped_rows * width + column_ids[None, :], column_ids[None, :] < columns, 0.0
            )
        else:
            weights = load_tile(
                words, scales, plane_groups, clamped_rows, start, width, groups, inputs.dtype.element_ty,
                FORMAT,
            )  # fmt: skip
        input_tile = tl.load(
            input_rows + column_ids[:, None], is_valid[None, :] & (column_ids[:, None] < columns), 0.0
        )
        acc = tl.dot(weights, input_tile, acc, input_precision="ieee")
        if FORMAT is not None:
            wait_for_wgmma()

    if FORMAT is not None:
        acc = apply_row_scales(acc, scales, clamped_rows, width, groups, FORMAT)
    if bias is not None:
        acc += tl.load(bias + clamped_rows).to(tl.float32)
    offsets = (output_ids.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * output_stride
    tl.store(output + offsets[None, :] + row_ids[:, None], acc, is_valid[None, :] & (row_ids[:, None] < rows))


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
