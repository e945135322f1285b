"""Matrix products and lookups for GGUF's block types, and their launcher."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.linear import dequantize_and_matmul
from backends.kernels.triton.ggml_decode import GgmlLayout, operands
from backends.kernels.triton.ggml_dots import load_tile, row_dots, tile_dots
from backends.kernels.triton.hardware import gemv_warps, pdl_wait
from backends.kernels.triton.matmul import sum_splits
from backends.kernels.triton.tile_order import MMA_RUN, activate, tile_rows
from backends.quantization.ggml import GgmlMatrix
from loaders.models.ffn import Activation
from loaders.models.ggml_types import GGML_TYPES
from loaders.models.quantization_config import weight_kinds
from loaders.models.spec import ModelSpec
from loaders.planner.ggml_packing import UNIT_COLUMNS
from loaders.planner.matrix_memory import (
    CUBLAS_DEQUANT_ELEMENTS,
    MAX_FUSED_ROWS,
    SPLIT_K_ELEMENTS,
    max_splits,
)

_TOKEN_TILES = (16, 32, 64)
_SUMMED_COLUMNS = 512  # by one program of `sum_splits`
_PIECE_COLUMNS = 512  # No plane of such a row has padding.


@triton.jit
def _finish(products, bias, row_ids, RUN: tl.constexpr, ACTIVATION: tl.constexpr):
    """`products` is [rows, tokens]."""
    if bias is not None:
        products += tl.load(bias + row_ids).to(tl.float32)[:, None]
    return activate(products, RUN, ACTIVATION)


@triton.jit(do_not_specialize=["width"])
def ggml_gemv(
    inputs, matrix, bias, output, width, LAYOUT: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    OUTPUTS: tl.constexpr = BLOCK_N if ACTIVATION is None else BLOCK_N // 2
    row_ids = tile_rows(tl.program_id(0) * OUTPUTS, width, OUTPUTS, 1, ACTIVATION)
    products = row_dots(inputs, matrix, row_ids, LAYOUT, THREADS, WAITS=True)[:, None]
    columns = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    tl.store(output + columns, _finish(products, bias, row_ids, 1, ACTIVATION), columns < width)


@triton.jit(do_not_specialize=["num_tokens", "pieces", "split_steps"])
def ggml_gemm(
    inputs, matrix, bias, output, output_stride, num_tokens, width, pieces, split_steps,
    LAYOUT: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One program per tile of tokens, tile of the matrix's rows and split of K. See `_in_pieces`."""
    OUTPUTS: tl.constexpr = BLOCK_N if ACTIVATION is None else BLOCK_N // 2
    tokens, split = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(2)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    row_ids = tile_rows(tl.program_id(1) * OUTPUTS, width, OUTPUTS, MMA_RUN, ACTIVATION)
    first = split * split_steps * BLOCK_K
    last = tl.minimum(first + split_steps * BLOCK_K, pieces * LAYOUT.columns)
    pdl_wait()
    input_rows, is_valid = inputs + tokens * pieces * LAYOUT.columns, tokens < num_tokens
    products = tile_dots(input_rows, is_valid, matrix, row_ids * pieces, first, last, LAYOUT, BLOCK_K)
    targets = output + ((tokens * tl.num_programs(2) + split) * output_stride)[None, :] + columns[:, None]
    mask = is_valid[None, :] & (columns[:, None] < width)
    tl.store(targets, _finish(products, bias, row_ids, MMA_RUN, ACTIVATION), mask)


@triton.jit(do_not_specialize=["rows", "pieces"])
def ggml_dequantize(
    matrix, chosen_rows, output, rows, pieces, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Writes the first rows of the matrix, or those that `chosen_rows` lists."""
    row_ids = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    sources = tl.minimum(row_ids, rows - 1)
    if chosen_rows is not None:
        sources = tl.load(chosen_rows + sources).to(tl.int64)
    weights = load_tile(matrix, sources * pieces, tl.program_id(1), BLOCK_K, tl.float32, LAYOUT, True)
    columns = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    mask = (row_ids[:, None] < rows) & (columns < pieces * LAYOUT.columns)
    tl.store(output + row_ids[:, None] * pieces * LAYOUT.columns + columns, weights, mask)


def ggml_token_counts(spec: ModelSpec) -> tuple[int, ...]:
    """Returns step sizes that compile every variant of these kernels that a step can need."""
    return (1, *_TOKEN_TILES, MAX_FUSED_ROWS + 1) if weight_kinds(spec) & GGML_TYPES.keys() else ()


class _Tiles(NamedTuple):
    tokens: int
    rows: int
    columns: int
    warps: int
    stages: int


@dataclass(frozen=True)
class GgmlLinearOps:
    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    def linear_into(self, inputs: Tensor, matrix: GgmlMatrix, bias: Tensor | None, output: Tensor) -> None:
        """`output` may be some columns of a wider tensor."""
        if len(inputs) <= MAX_FUSED_ROWS:
            self._multiply(inputs, matrix, bias, None, output)
            return
        dequantize_and_matmul(inputs, matrix, output, dequantize, CUBLAS_DEQUANT_ELEMENTS)
        if bias is not None:
            output += bias

    def fuses_activation(self, num_tokens: int, gate_up: GgmlMatrix) -> bool:
        """The activation needs whole sums, so it is fused only if K would not be split."""
        if not 1 < num_tokens <= MAX_FUSED_ROWS:
            return num_tokens == 1
        return self._splits(self._tiles(num_tokens, 2), gate_up) == 1

    def gated(self, inputs: Tensor, gate_up: GgmlMatrix, activation: Activation) -> Tensor:
        output = inputs.new_empty(len(inputs), gate_up.shape[0] // 2)
        self._multiply(inputs.contiguous(), gate_up, None, activation, output)
        return output

    def _multiply(
        self,
        inputs: Tensor,
        matrix: GgmlMatrix,
        bias: Tensor | None,
        activation: Activation | None,
        output: Tensor,
    ) -> None:
        (num_tokens, width), (rows, columns) = output.shape, matrix.shape
        if num_tokens == 1:
            tensors, layout = operands(matrix)
            block_rows, threads = 8, 32 * gemv_warps(columns // UNIT_COLUMNS, 32)
            ggml_gemv[(math.ceil(rows / block_rows),)](
                inputs, tensors, bias, output, width, layout, activation, block_rows, threads,
                num_warps=threads // 32, num_stages=1, launch_pdl=self.hopper,
            )  # fmt: skip
            return
        tiles, (tensors, layout) = self._tiles(num_tokens, inputs.element_size()), _in_pieces(matrix)
        splits = 1 if activation else self._splits(tiles, matrix)
        parts = output if splits == 1 else inputs.new_empty((num_tokens * splits, rows), dtype=torch.float32)
        ggml_gemm[(math.ceil(num_tokens / tiles.tokens), math.ceil(rows / tiles.rows), splits)](
            inputs, tensors, bias if splits == 1 else None, parts, parts.stride(0), num_tokens, width,
            columns // layout.columns, math.ceil(columns / (tiles.columns * splits)), layout, activation,
            *tiles[:3], num_warps=tiles.warps, num_stages=tiles.stages, launch_pdl=self.hopper,
        )  # fmt: skip
        if splits > 1:
            sum_splits[(num_tokens, math.ceil(rows / _SUMMED_COLUMNS))](
                parts, bias, output, output.stride(0), rows, splits, _SUMMED_COLUMNS, launch_pdl=self.hopper
            )

    def _tiles(self, num_tokens: int, itemsize: int) -> _Tiles:
        tokens = next((size for size in _TOKEN_TILES if num_tokens <= size), _TOKEN_TILES[-1])
        if itemsize == 4:  # Tensor cores do not multiply float32 exactly.
            return _Tiles(tokens, 32, 128, 4, 2)
        return _Tiles(tokens, 64, 128, 4, 4 if tokens < 64 else 3)

    def _splits(self, tiles: _Tiles, matrix: GgmlMatrix) -> int:
        """A small batch leaves most SMs idle, so K is split. The split depends only on the tile size."""
        (rows, columns), max_tokens = matrix.shape, tiles.tokens if tiles.tokens < 64 else MAX_FUSED_ROWS
        to_fill = 4 * self.num_sms // math.ceil(rows / tiles.rows)
        return max(1, min(max_splits(columns), to_fill, SPLIT_K_ELEMENTS // (max_tokens * rows)))


def _in_pieces(matrix: GgmlMatrix) -> tuple[tuple[Tensor, ...], GgmlLayout]:
    """A row of several whole pieces is laid out like as many rows of one, so one kernel serves all widths."""
    if matrix.shape[1] % _PIECE_COLUMNS == 0:
        matrix = replace(matrix, packing=matrix.packing._replace(columns=_PIECE_COLUMNS))
    return operands(matrix)


def dequantize(matrix: GgmlMatrix, dtype: torch.dtype, chosen_rows: Tensor | None = None) -> Tensor:
    rows, columns = matrix.shape[0] if chosen_rows is None else len(chosen_rows), matrix.shape[1]
    output, (tensors, layout) = matrix.planes[0].new_empty((rows, columns), dtype=dtype), _in_pieces(matrix)
    ggml_dequantize[(math.ceil(rows / 8), math.ceil(columns / _PIECE_COLUMNS))](
        tensors, chosen_rows, output, rows, columns // layout.columns, layout, 8, _PIECE_COLUMNS
    )
    return output
