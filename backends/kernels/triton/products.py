"""The inner loops of a product with weights of any format, for a row of inputs or a tile of them.

A kernel passes on the two values from `operands`, and need not know the format.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.triton import dequantize, ggml_decode, ggml_dots
from backends.kernels.triton.hardware import prefetch
from backends.quantization.ggml import GgmlMatrix
from backends.quantization.packed import PackedMatrix, Section


@dataclass(frozen=True)
class Layout:
    """The constants that a kernel is compiled for."""

    columns: int  # of the inputs
    width: int  # of the matrix, with its padding
    groups: int = 0
    format: dequantize.Format | ggml_decode.GgmlLayout | None = None  # None if the weights are not quantized


@triton.constexpr_function
def is_ggml(weight_format):
    return isinstance(weight_format, ggml_decode.GgmlLayout)


def operands(section: Section) -> tuple[tuple[Tensor, ...], Layout]:
    if isinstance(section, Tensor):
        return (section,), Layout(section.shape[-1], section.shape[-1])
    if isinstance(section, GgmlMatrix):
        planes, layout = ggml_decode.operands(section)
        return planes, Layout(layout.columns, layout.columns, format=layout)
    assert isinstance(section, PackedMatrix)
    packing = section.packing
    columns = packing.width if packing.orders else packing.columns
    tensors = section.words, section.scales, section.plane_groups if packing.uneven else section.scales
    return tensors, Layout(columns, packing.width, packing.groups.size, dequantize.format_of(packing))


@triton.jit
def prefetch_rows(matrix, first_row, num_rows, LAYOUT: tl.constexpr):
    FORMAT: tl.constexpr = LAYOUT.format
    if FORMAT is None:
        ROW_BYTES: tl.constexpr = LAYOUT.width * matrix[0].dtype.element_ty.primitive_bitwidth // 8
        prefetch(matrix[0] + first_row * LAYOUT.width, num_rows * ROW_BYTES)
    elif is_ggml(FORMAT):
        ggml_dots.prefetch_rows(matrix, first_row, num_rows, FORMAT)
    else:
        dequantize.prefetch_rows(
            matrix[0], matrix[1], first_row, num_rows, LAYOUT.width, LAYOUT.groups, FORMAT
        )


@triton.jit
def row_dots(inputs, matrix, row_ids, LAYOUT: tl.constexpr, THREADS: tl.constexpr):
    """Returns the products of one row of inputs with these rows, in float32. THREADS share each row."""
    FORMAT: tl.constexpr = LAYOUT.format
    if FORMAT is None:
        dots = _dense_dots(inputs, matrix[0], row_ids, LAYOUT.columns, 8 * THREADS)
    elif is_ggml(FORMAT):
        dots = ggml_dots.row_dots(inputs, matrix, row_ids, FORMAT, THREADS)
    else:
        dots = dequantize.row_dots(
            inputs, *matrix, row_ids, LAYOUT.columns, LAYOUT.width, LAYOUT.groups, FORMAT, THREADS
        )
    return dots


@triton.jit
def _dense_dots(inputs, matrix, row_ids, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr):
    acc = tl.zeros((row_ids.shape[0], BLOCK_K), tl.float32)
    for start in tl.range(0, COLUMNS, BLOCK_K, loop_unroll_factor=4):
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        mask = (columns < COLUMNS) | (COLUMNS % BLOCK_K == 0)
        weights = tl.load(
            matrix + row_ids[:, None] * COLUMNS + columns, mask, 0.0, eviction_policy="evict_first"
        )
        acc += weights.to(tl.float32) * tl.load(inputs + columns, mask, 0.0).to(tl.float32)
    return tl.sum(acc, 1)


@triton.jit
def tile_dots(input_rows, is_valid, matrix, row_ids, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr):
    """Returns float32 [rows, inputs]. With packed weights, BLOCK_K is a width that `load_tile` can give.

    The weights are the left operand, because tensor cores take that one from registers, where it is
    dequantized. The right operand's width can also follow the number of inputs more closely.
    """
    FORMAT: tl.constexpr = LAYOUT.format
    if is_ggml(FORMAT):
        dots = ggml_dots.tile_dots(input_rows, is_valid, matrix, row_ids, 0, LAYOUT.columns, FORMAT, BLOCK_K)
    else:
        dots = _tile_dots(input_rows, is_valid, matrix, row_ids, LAYOUT, BLOCK_K)
    return dots


@triton.jit
def _tile_dots(input_rows, is_valid, matrix, row_ids, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr):
    FORMAT: tl.constexpr = LAYOUT.format
    rows = row_ids[:, None]
    acc = tl.zeros((row_ids.shape[0], input_rows.shape[0]), tl.float32)
    for start in range(0, LAYOUT.width, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        in_row = (columns < LAYOUT.columns) | (LAYOUT.columns % BLOCK_K == 0)
        inputs = tl.load(input_rows[None, :] + columns[:, None], is_valid[None, :] & in_row[:, None], 0.0)
        if FORMAT is None:
            weights = tl.load(matrix[0] + rows * LAYOUT.width + columns[None, :], in_row[None, :], 0.0)
        else:
            weights = dequantize.load_tile(
                *matrix, rows, start, LAYOUT.width, LAYOUT.groups, inputs.dtype, FORMAT, BLOCK_K
            )
        acc = tl.dot(weights, inputs, acc, input_precision="ieee")
        if FORMAT is not None:
            dequantize.wait_for_wgmma()
    if FORMAT is not None:
        acc = dequantize.apply_row_scales(acc, matrix[1], rows, LAYOUT.width, LAYOUT.groups, FORMAT)
    return acc
