"""Chooses a kernel and tile sizes for a product with quantized weights, and launches it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from backends.kernels.linear import dequantize_and_matmul
from backends.kernels.triton import matmul, routing
from backends.kernels.triton.dequantize import format_of
from backends.kernels.triton.hardware import LARGE_SHARED_MEMORY_BYTES
from backends.quantization.packed import PackedMatrix
from loaders.models.ffn import Activation
from loaders.planner.matrix_memory import (
    CUBLAS_DEQUANT_ELEMENTS,
    MAX_FUSED_ROWS,
    MAX_TILE_ROWS,
    SPLIT_K_ELEMENTS,
    TILE_COLUMNS,
)

_INPUT_TILES = (16, 32, 64, MAX_TILE_ROWS)
_BLOCK = 1024
WARM_UP_TOKEN_COUNTS = (1, *_INPUT_TILES, MAX_FUSED_ROWS + 1)


@dataclass(frozen=True)
class PackedLinearOps:
    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    def fuses_activation(self, num_tokens: int, gate_up: PackedMatrix) -> bool:
        return False

    def gated(self, inputs: Tensor, gate_up: PackedMatrix, activation: Activation) -> Tensor:
        raise NotImplementedError

    def linear_into(self, inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, output: Tensor) -> None:
        """`matrix` is one section. `output` may be some columns of a wider tensor."""
        inputs = _permute_inputs(inputs, matrix)
        if len(inputs) == 1:
            self._gemv(inputs, matrix, bias, output)
        elif len(inputs) <= MAX_FUSED_ROWS:
            self._gemm(inputs, matrix, bias, output)
        else:
            dequantize_and_matmul(inputs, matrix, output, _dequantize, CUBLAS_DEQUANT_ELEMENTS)
            if bias is not None:
                output += bias

    def _gemv(self, inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, output: Tensor) -> None:
        packing, rows, warps = matrix.packing, output.shape[1], 4
        row_words, warp_words = packing.width // packing.planes, 32 * 4
        while warps > 1 and -row_words % (warps * warp_words) > row_words // 6:  # too many would idle
            warps //= 2
        matmul.gemv[(math.ceil(rows / 8), 1)](
            inputs, *_tensors(matrix), None, bias, output, 0, 0, 0, 0, output.stride(0), 0, 1, rows,
            inputs.shape[1], packing.width, packing.groups.size, format_of(packing), 1, 8, warps * warp_words,
            num_warps=warps, num_stages=1, launch_pdl=self.hopper,
        )  # fmt: skip

    def _gemm(self, inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, output: Tensor) -> None:
        """A small batch leaves most SMs idle, so K is split. The split depends only on the tile size."""
        packing, (num_tokens, rows) = matrix.packing, output.shape
        tile_inputs = next((size for size in _INPUT_TILES if num_tokens <= size), MAX_TILE_ROWS)
        tile_rows, warps, stages = self._tiles(tile_inputs, inputs)
        target_programs, max_inputs = 4 * self.num_sms, tile_inputs
        if tile_inputs == MAX_TILE_ROWS:  # one such program fills an SM
            target_programs, max_inputs = self.num_sms, MAX_FUSED_ROWS
        row_tiles = math.ceil(rows / tile_rows)
        splits = min(
            packing.max_splits, target_programs // row_tiles, SPLIT_K_ELEMENTS // (max_inputs * rows)
        )
        splits = max(1, splits)
        parts = output if splits == 1 else inputs.new_empty((num_tokens * splits, rows), dtype=torch.float32)
        matmul.gemm[(math.ceil(num_tokens / tile_inputs) * row_tiles, splits)](
            inputs, *_tensors(matrix), None, None, bias if splits == 1 else None, parts, 0, 0, 0, 0,
            parts.stride(0), num_tokens, rows, inputs.shape[1], packing.width, packing.groups.size, 1,
            math.ceil(packing.width / (splits * TILE_COLUMNS)) * TILE_COLUMNS, format_of(packing),
            tile_inputs, tile_rows, TILE_COLUMNS, num_warps=warps, num_stages=stages,
        )  # fmt: skip
        if splits > 1:
            matmul.sum_splits[(num_tokens, math.ceil(rows / _BLOCK))](
                parts, bias, output, output.stride(0), rows, splits, _BLOCK, launch_pdl=self.hopper
            )

    def _tiles(self, inputs: int, like: Tensor) -> tuple[int, int, int]:
        if like.element_size() == 4:  # tensor cores do not multiply float32 exactly
            return 32, 4 if inputs <= 32 else 8, 2
        if inputs <= 64:
            return 64, 4, 4 if inputs < 64 else 3
        return 128, 8, 3 if self.shared_memory_bytes >= LARGE_SHARED_MEMORY_BYTES else 2


def _permute_inputs(inputs: Tensor, matrix: PackedMatrix) -> Tensor:
    if not matrix.packing.orders:
        return inputs
    width = matrix.packing.width
    output = inputs.new_empty(len(inputs), width)
    routing.permute_columns[(len(output), math.ceil(width / _BLOCK))](
        inputs, matrix.orders, None, output, 0, 0, 1, 1, inputs.shape[1], width, _BLOCK
    )
    return output


def _dequantize(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    packing, rows, block_rows = matrix.packing, matrix.shape[0], 64
    output = matrix.words.new_empty((rows, packing.width), dtype=dtype)
    matmul.dequantize[(math.ceil(packing.width / TILE_COLUMNS), math.ceil(rows / block_rows))](
        *_tensors(matrix), output, rows, packing.width, packing.groups.size, format_of(packing), block_rows
    )
    return output


def _tensors(matrix: PackedMatrix) -> tuple[Tensor, Tensor, Tensor | None]:
    return matrix.words, matrix.scales, matrix.plane_groups if matrix.packing.uneven else None
