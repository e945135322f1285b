"""Launches the product of a batch of tokens with quantized weights.

Up to MAX_FUSED_ROWS tokens take a GEMM that dequantizes in registers. For more, the matrix is dequantized a
chunk at a time, for a dense product.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from backends.kernels.linear import dequantize_and_matmul
from backends.kernels.triton import matmul
from backends.kernels.triton.dense import DenseLinearOps
from backends.kernels.triton.hardware import LARGE_SHARED_MEMORY_BYTES
from backends.kernels.triton.products import Layout, operands
from backends.quantization.ggml import GgmlMatrix
from backends.quantization.packed import PackedMatrix
from loaders.models.ffn import Activation
from loaders.models.shard import Span
from loaders.planner.matrix_memory import (
    CUBLAS_DEQUANT_ELEMENTS,
    MAX_FUSED_ROWS,
    MAX_TILE_ROWS,
    SPLIT_K_ELEMENTS,
    TILE_COLUMNS,
    max_splits,
)

TOKEN_TILES = (16, 32, 64, MAX_TILE_ROWS)
_BLOCK = 1024
_WAVE_ROWS = 1024  # with 2,048 tokens, the dense gated GEMM has about one tile of these for each SM
_Quantized = TypeVar("_Quantized", PackedMatrix, GgmlMatrix)


class GemmTiles(NamedTuple):
    tokens: int
    rows: int
    warps: int
    stages: int
    splits: int


@dataclass(frozen=True)
class BatchedLinearOps(ABC, Generic[_Quantized]):
    """A format's launcher adds its kernels for a few tokens."""

    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    @abstractmethod
    def _dequantize_into(self, matrix: _Quantized, output: Tensor) -> None: ...

    def _gemm_operands(self, matrix: _Quantized) -> tuple[tuple[Tensor, ...], Layout]:
        return operands(matrix)

    def _tiles(self, num_tokens: int, matrix: _Quantized, itemsize: int) -> GemmTiles:
        sizes = num_tokens, matrix.shape[0], matrix.packing.width, itemsize
        return gemm_tiles(*sizes, self.num_sms, self.shared_memory_bytes)

    @property
    def _dense(self) -> DenseLinearOps:
        return DenseLinearOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    def _fuses_batch(self, num_tokens: int, gate_up: _Quantized) -> bool:
        """The activation needs whole sums, so a GEMM fuses it only if K would not be split."""
        if num_tokens <= MAX_FUSED_ROWS:
            return self._tiles(num_tokens, gate_up, itemsize=2).splits == 1
        layout, chunk_rows = operands(gate_up)[1], _gated_chunk_rows(gate_up.shape[0], gate_up.packing.width)
        is_aligned = gate_up.shape[0] % 16 == 0 and layout.columns == layout.width
        chunk = torch.empty(2 * chunk_rows, layout.width, dtype=torch.bfloat16, device="meta")
        return bool(chunk_rows and is_aligned) and self._dense.fuses_activation(num_tokens, chunk)

    def _multiply_batch(
        self, inputs: Tensor, matrix: _Quantized, bias: Tensor | None, output: Tensor,
        activation: Activation | None,
    ) -> None:  # fmt: skip
        if len(inputs) <= MAX_FUSED_ROWS or (activation and inputs.element_size() == 4):
            self._gemm(inputs, matrix, bias, output, activation)
        elif activation:
            self._dense_gated(inputs, matrix, output, activation)
        else:
            dequantize_and_matmul(inputs, matrix, output, self._dequantize, CUBLAS_DEQUANT_ELEMENTS)
            if bias is not None:
                output += bias

    def _gemm(
        self, inputs: Tensor, matrix: _Quantized, bias: Tensor | None, output: Tensor,
        activation: Activation | None,
    ) -> None:  # fmt: skip
        (num_tokens, rows), (tensors, layout) = output.shape, self._gemm_operands(matrix)
        tiles = self._tiles(num_tokens, matrix, inputs.element_size())
        splits = 1 if activation else tiles.splits
        parts = output if splits == 1 else inputs.new_empty((num_tokens * splits, rows), dtype=torch.float32)
        matmul.gemm[(math.ceil(num_tokens / tiles.tokens) * math.ceil(matrix.shape[0] / tiles.rows), splits)](
            inputs, tensors, bias if splits == 1 else None, parts, parts.stride(0), num_tokens, rows,
            layout.columns, layout.width, layout.groups, math.ceil(layout.width / (splits * TILE_COLUMNS)),
            layout.format, activation, tiles.tokens, tiles.rows,
            num_warps=tiles.warps, num_stages=tiles.stages, launch_pdl=self.hopper,
        )  # fmt: skip
        if splits > 1:
            matmul.sum_splits[(num_tokens, math.ceil(rows / _BLOCK))](
                parts, bias, output, output.stride(0), rows, splits, _BLOCK, launch_pdl=self.hopper
            )

    def _dense_gated(
        self, inputs: Tensor, gate_up: _Quantized, output: Tensor, activation: Activation
    ) -> None:
        """Dequantizes a chunk of the gate's rows at a time, with the same rows of the up projection."""
        intermediate, step = output.shape[1], _gated_chunk_rows(gate_up.shape[0], inputs.shape[1])
        for start in range(0, intermediate, step):
            rows = min(step, intermediate - start)
            chunk = inputs.new_empty(2, rows, inputs.shape[1])
            for half, first in zip(chunk, (start, intermediate + start), strict=True):
                self._dequantize_into(gate_up.part(Span(first, first + rows)), half)
            self._dense.gated_into(inputs, chunk.flatten(0, 1), activation, output[:, start : start + rows])
            del chunk, half

    def _dequantize(self, matrix: _Quantized, dtype: torch.dtype) -> Tensor:
        output = operands(matrix)[0][0].new_empty((matrix.shape[0], matrix.packing.width), dtype=dtype)
        self._dequantize_into(matrix, output)
        return output


def gemm_tiles(
    num_tokens: int, height: int, width: int, itemsize: int, num_sms: int, shared_memory_bytes: int
) -> GemmTiles:
    """A small batch leaves most SMs idle, so K is split. The split depends only on the tile size."""
    tokens = next((size for size in TOKEN_TILES if num_tokens <= size), MAX_TILE_ROWS)
    if itemsize == 4:  # tensor cores do not multiply float32 exactly
        rows, warps, stages = 32, 4 if tokens <= 32 else 8, 2
    elif tokens <= 64:
        rows, warps, stages = 64, 4, 4 if tokens < 64 else 3
    else:
        rows, warps, stages = 128, 8, 3 if shared_memory_bytes >= LARGE_SHARED_MEMORY_BYTES else 2
    programs, max_tokens = 4 * num_sms, tokens
    if tokens == MAX_TILE_ROWS:  # one such program fills an SM
        programs, max_tokens = num_sms, MAX_FUSED_ROWS
    splits = min(
        max_splits(width),
        programs // math.ceil(height / rows),
        SPLIT_K_ELEMENTS // (max_tokens * height),
    )
    return GemmTiles(tokens, rows, warps, stages, max(1, splits))


def _gated_chunk_rows(height: int, width: int) -> int:
    rows = CUBLAS_DEQUANT_ELEMENTS // (2 * width)
    return min(rows - rows % _WAVE_ROWS, height // 2)
