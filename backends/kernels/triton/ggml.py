"""The one-token product and the lookup for GGUF's block types, and the launcher of all their products."""

import math
from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.triton.batched import BatchedLinearOps, GemmTiles
from backends.kernels.triton.ggml_decode import GgmlLayout, operands
from backends.kernels.triton.ggml_dots import load_tile, row_dots
from backends.kernels.triton.hardware import gemv_warps
from backends.kernels.triton.products import Layout
from backends.kernels.triton.tile_order import activate, tile_rows
from backends.quantization.ggml import GgmlMatrix
from loaders.models.ffn import Activation
from loaders.planner.ggml_packing import UNIT_COLUMNS

_PIECE_COLUMNS = 512  # No plane of such a row has padding.
_MAX_STAGES = 3  # A fourth is slower on an H100, as it leaves less L1 cache for the small planes.


@triton.jit(do_not_specialize=["width"])
def ggml_gemv(
    inputs, matrix, bias, output, width, LAYOUT: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    OUTPUTS: tl.constexpr = BLOCK_N if ACTIVATION is None else BLOCK_N // 2
    row_ids = tile_rows(tl.program_id(0) * OUTPUTS, width, OUTPUTS, 1, ACTIVATION)
    products = row_dots(inputs, matrix, row_ids, LAYOUT, THREADS, WAITS=True)[:, None]
    if bias is not None:
        products += tl.load(bias + row_ids).to(tl.float32)[:, None]
    columns = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    tl.store(output + columns, activate(products, 1, ACTIVATION), columns < width)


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


class GgmlLinearOps(BatchedLinearOps[GgmlMatrix]):
    def linear_into(self, inputs: Tensor, matrix: GgmlMatrix, bias: Tensor | None, output: Tensor) -> None:
        """`output` may be some columns of a wider tensor."""
        self._multiply(inputs, matrix, bias, output, None)

    def fuses_activation(self, num_tokens: int, gate_up: GgmlMatrix) -> bool:
        return num_tokens == 1 or (num_tokens > 1 and self._fuses_batch(num_tokens, gate_up))

    def gated(self, inputs: Tensor, gate_up: GgmlMatrix, activation: Activation) -> Tensor:
        output = inputs.new_empty(len(inputs), gate_up.shape[0] // 2)
        self._multiply(inputs.contiguous(), gate_up, None, output, activation)
        return output

    def _multiply(
        self, inputs: Tensor, matrix: GgmlMatrix, bias: Tensor | None, output: Tensor,
        activation: Activation | None,
    ) -> None:  # fmt: skip
        if len(inputs) > 1:
            self._multiply_batch(inputs, matrix, bias, output, activation)
            return
        (rows, columns), (tensors, layout) = matrix.shape, operands(matrix)
        block_rows, threads = 8, 32 * gemv_warps(columns // UNIT_COLUMNS, 32)
        ggml_gemv[(math.ceil(rows / block_rows),)](
            inputs, tensors, bias, output, output.shape[1], layout, activation, block_rows, threads,
            num_warps=threads // 32, num_stages=1, launch_pdl=self.hopper,
        )  # fmt: skip

    def _dequantize_into(self, matrix: GgmlMatrix, output: Tensor) -> None:
        dequantize_rows(matrix, None, output)

    def _gemm_operands(self, matrix: GgmlMatrix) -> tuple[tuple[Tensor, ...], Layout]:
        tensors, layout = _in_pieces(matrix)
        return tensors, Layout(matrix.shape[1], matrix.shape[1], format=layout)

    def _tiles(self, num_tokens: int, matrix: GgmlMatrix, itemsize: int) -> GemmTiles:
        tiles = super()._tiles(num_tokens, matrix, itemsize)
        return tiles._replace(stages=min(tiles.stages, _MAX_STAGES))


def _in_pieces(matrix: GgmlMatrix) -> tuple[tuple[Tensor, ...], GgmlLayout]:
    """A row of several whole pieces is laid out like as many rows of one, so one kernel serves all widths."""
    if matrix.shape[1] % _PIECE_COLUMNS == 0:
        matrix = replace(matrix, packing=matrix.packing._replace(columns=_PIECE_COLUMNS))
    return operands(matrix)


def dequantize_rows(matrix: GgmlMatrix, chosen_rows: Tensor | None, output: Tensor) -> Tensor:
    (rows, columns), (tensors, layout) = output.shape, _in_pieces(matrix)
    ggml_dequantize[(math.ceil(rows / 8), math.ceil(columns / _PIECE_COLUMNS))](
        tensors, chosen_rows, output, rows, columns // layout.columns, layout, 8, _PIECE_COLUMNS
    )
    return output
