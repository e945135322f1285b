"""Matrix products and lookups for GGUF's block types, and their launcher."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.linear import dequantize_and_matmul
from backends.kernels.triton import routing
from backends.kernels.triton.dequantize import wait_for_wgmma
from backends.kernels.triton.ggml_decode import load_tile, operands, row_dots
from backends.kernels.triton.hardware import next_power_of_two, pdl_wait, prefetch
from backends.quantization.ggml import GgmlMatrix
from loaders.planner.ggml_packing import UNIT_COLUMNS
from loaders.planner.matrix_memory import (
    CUBLAS_DEQUANT_ELEMENTS,
    MAX_FUSED_ROWS,
    SPLIT_K_ELEMENTS,
    max_splits,
)


@triton.jit
def ggml_gemv(
    inputs, matrix, bias, output, rows, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr, THREADS: tl.constexpr
):
    first_row = tl.program_id(0) * BLOCK_N
    row_ids, num_rows = first_row + tl.arange(0, BLOCK_N), tl.minimum(BLOCK_N, rows - first_row)
    for index in tl.static_range(len(LAYOUT.planes)):
        prefetch(
            matrix[index] + first_row * LAYOUT.planes[index].words, 4 * num_rows * LAYOUT.planes[index].words
        )
    pdl_wait()
    total = row_dots(inputs, matrix, tl.minimum(row_ids, rows - 1), LAYOUT, THREADS)
    if bias is not None:
        total += tl.load(bias + row_ids, row_ids < rows).to(tl.float32)
    tl.store(output + row_ids, total, row_ids < rows)


@triton.jit(do_not_specialize=["num_tokens", "split_steps"])
def ggml_gemm(
    inputs, matrix, bias, output, output_stride, num_tokens, rows, split_steps, LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One program per tile of tokens, tile of the matrix's rows and split of K."""
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    row_ids = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    clamped_rows, first = tl.minimum(row_ids, rows - 1), tl.program_id(2) * split_steps
    pdl_wait()
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(first, tl.minimum(first + split_steps, (LAYOUT.columns + BLOCK_K - 1) // BLOCK_K)):
        weights = load_tile(matrix, clamped_rows, step, BLOCK_K, inputs.dtype.element_ty, LAYOUT)
        columns = step * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        mask = (tokens < num_tokens) & ((columns < LAYOUT.columns) | (LAYOUT.columns % BLOCK_K == 0))
        acc = tl.dot(
            weights,
            tl.load(inputs + tokens * LAYOUT.columns + columns, mask, 0.0),
            acc,
            input_precision="ieee",
        )
        wait_for_wgmma()
    if bias is not None:
        acc += tl.load(bias + clamped_rows).to(tl.float32)[:, None]
    offsets = (tokens * tl.num_programs(2) + tl.program_id(2)) * output_stride + row_ids[:, None]
    tl.store(output + offsets, acc, (tokens < num_tokens) & (row_ids[:, None] < rows))


@triton.jit(do_not_specialize=["rows"])
def ggml_dequantize(
    matrix, chosen_rows, output, rows, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Writes the first rows of the matrix, or those that `chosen_rows` lists."""
    row_ids = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    sources = tl.minimum(row_ids, rows - 1)
    if chosen_rows is not None:
        sources = tl.load(chosen_rows + sources).to(tl.int64)
    weights = load_tile(matrix, sources, tl.program_id(1), BLOCK_K, tl.float32, LAYOUT, True)
    columns = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    mask = (row_ids[:, None] < rows) & (columns < LAYOUT.columns)
    tl.store(output + row_ids[:, None] * LAYOUT.columns + columns, weights, mask)


@dataclass(frozen=True)
class GgmlLinearOps:
    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    def linear_into(self, inputs: Tensor, matrix: GgmlMatrix, bias: Tensor | None, output: Tensor) -> None:
        """`output` may be some columns of a wider tensor."""
        if len(inputs) == 1:
            self._gemv(inputs, matrix, bias, output)
        elif len(inputs) <= MAX_FUSED_ROWS:
            self._gemm(inputs, matrix, bias, output)
        else:
            dequantize_and_matmul(inputs, matrix, output, dequantize, CUBLAS_DEQUANT_ELEMENTS)
            if bias is not None:
                output += bias

    def _gemv(self, inputs: Tensor, matrix: GgmlMatrix, bias: Tensor | None, output: Tensor) -> None:
        (rows, columns), threads = matrix.shape, 128
        units = columns // UNIT_COLUMNS
        while threads > 32 and -units % threads > units // 6:  # too many would idle
            threads //= 2
        tensors, layout = operands(matrix)
        ggml_gemv[(math.ceil(rows / 8),)](
            inputs, tensors, bias, output, rows, layout, 8, threads,
            num_warps=threads // 32, num_stages=1, launch_pdl=self.hopper,
        )  # fmt: skip

    def _gemm(self, inputs: Tensor, matrix: GgmlMatrix, bias: Tensor | None, output: Tensor) -> None:
        """A small batch leaves most SMs idle, so K is split. The split depends only on the tile size."""
        num_tokens, (rows, columns) = len(inputs), matrix.shape
        block_m, block_n, block_k = min(64, max(16, next_power_of_two(num_tokens))), 64, 128
        row_tiles, steps = math.ceil(rows / block_n), math.ceil(columns / block_k)
        max_tokens = block_m if block_m < 64 else MAX_FUSED_ROWS
        splits = min(
            max_splits(columns), 4 * self.num_sms // row_tiles, SPLIT_K_ELEMENTS // (max_tokens * rows)
        )
        splits = max(1, splits)
        parts = output if splits == 1 else inputs.new_empty((num_tokens * splits, rows), dtype=torch.float32)
        tensors, layout = operands(matrix)
        ggml_gemm[(math.ceil(num_tokens / block_m), row_tiles, splits)](
            inputs, tensors, bias if splits == 1 else None, parts, parts.stride(0), num_tokens, rows,
            math.ceil(steps / splits), layout, block_m, block_n, block_k,
            num_warps=4, num_stages=2 if inputs.element_size() == 4 else 3, launch_pdl=self.hopper,
        )  # fmt: skip
        if splits > 1:
            routing.sum_partials[(num_tokens, math.ceil(rows / 1024))](
                parts, bias, output, output.stride(0), rows, splits, 1024
            )


def dequantize(matrix: GgmlMatrix, dtype: torch.dtype, chosen_rows: Tensor | None = None) -> Tensor:
    rows, columns = matrix.shape[0] if chosen_rows is None else len(chosen_rows), matrix.shape[1]
    output, (tensors, layout) = matrix.planes[0].new_empty((rows, columns), dtype=dtype), operands(matrix)
    ggml_dequantize[(math.ceil(rows / 4), math.ceil(columns / 1024))](
        tensors, chosen_rows, output, rows, layout, 4, 1024
    )
    return output
