"""Chooses a kernel and tile sizes for a product with quantized weights, and launches it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from backends.kernels.linear import dequantize_and_matmul
from backends.kernels.triton import matmul
from backends.kernels.triton.dense import DenseLinearOps
from backends.kernels.triton.hardware import LARGE_SHARED_MEMORY_BYTES, gemv_warps
from backends.kernels.triton.input_order import permute_inputs
from backends.kernels.triton.products import operands
from backends.kernels.triton.skinny import SKINNY_TOKEN_TILES, is_skinny, skinny_product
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

_TOKEN_TILES = (16, 32, 64, MAX_TILE_ROWS)
_BLOCK = 1024
_WAVE_ROWS = 1024  # with 2,048 tokens, the dense gated GEMM has about one tile of these for each SM
WARM_UP_TOKEN_COUNTS = (1, *SKINNY_TOKEN_TILES, *_TOKEN_TILES, MAX_FUSED_ROWS + 1)


class GemmTiles(NamedTuple):
    tokens: int
    rows: int
    warps: int
    stages: int
    splits: int


@dataclass(frozen=True)
class PackedLinearOps:
    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    @property
    def _dense(self) -> DenseLinearOps:
        return DenseLinearOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    def fuses_activation(self, num_tokens: int, gate_up: PackedMatrix) -> bool:
        """A fused product cannot split K across launches, and the GEMV has no fused form."""
        if len(gate_up.sections) > 1:
            return False
        if num_tokens > MAX_FUSED_ROWS:
            return self._fuses_dense(num_tokens, gate_up)
        if is_skinny(num_tokens, gate_up, itemsize=2):
            return True
        return num_tokens > 1 and self._tiles(num_tokens, gate_up, itemsize=2).splits == 1

    def gated(self, inputs: Tensor, gate_up: PackedMatrix, activation: Activation) -> Tensor:
        inputs = permute_inputs(inputs.contiguous(), gate_up)
        output = inputs.new_empty(len(inputs), gate_up.shape[0] // 2)
        if is_skinny(len(inputs), gate_up, inputs.element_size()):
            skinny_product(inputs, gate_up, None, output, activation, self.num_sms, self.hopper)
        elif len(inputs) > MAX_FUSED_ROWS and inputs.element_size() == 2:
            self._dense_gated(inputs, gate_up, output, activation)
        else:
            self._gemm(inputs, gate_up, None, output, activation)
        return output

    def linear_into(self, inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, output: Tensor) -> None:
        """`matrix` is one section. `output` may be some columns of a wider tensor."""
        inputs = permute_inputs(inputs, matrix)
        if is_skinny(len(inputs), matrix, inputs.element_size()):
            skinny_product(inputs, matrix, bias, output, None, self.num_sms, self.hopper)
        elif len(inputs) == 1:
            self._gemv(inputs, matrix, bias, output)
        elif len(inputs) <= MAX_FUSED_ROWS:
            self._gemm(inputs, matrix, bias, output, None)
        else:
            dequantize_and_matmul(inputs, matrix, output, _dequantize, CUBLAS_DEQUANT_ELEMENTS)
            if bias is not None:
                output += bias

    def _fuses_dense(self, num_tokens: int, gate_up: PackedMatrix) -> bool:
        packing, chunk_rows = gate_up.packing, _gated_chunk_rows(gate_up)
        is_aligned = gate_up.shape[0] % 16 == 0 and (packing.orders or packing.columns == packing.width)
        chunk = torch.empty(2 * chunk_rows, packing.width, dtype=torch.bfloat16, device="meta")
        return bool(chunk_rows and is_aligned) and self._dense.fuses_activation(num_tokens, chunk)

    def _dense_gated(
        self, inputs: Tensor, gate_up: PackedMatrix, output: Tensor, activation: Activation
    ) -> None:
        """Dequantizes a chunk of the gate's rows at a time, with the same rows of the up projection."""
        intermediate, step = output.shape[1], _gated_chunk_rows(gate_up)
        for start in range(0, intermediate, step):
            rows = min(step, intermediate - start)
            chunk = inputs.new_empty(2, rows, inputs.shape[1])
            for half, first in zip(chunk, (start, intermediate + start), strict=True):
                _dequantize_into(gate_up.part(Span(first, first + rows)), half)
            self._dense.gated_into(inputs, chunk.flatten(0, 1), activation, output[:, start : start + rows])
            del chunk, half

    def _gemv(self, inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, output: Tensor) -> None:
        (rows, row_words), (tensors, layout) = matrix.words.shape, operands(matrix)
        warps, block_rows = gemv_warps(row_words, 32 * 4), 8
        matmul.gemv[(math.ceil(rows / block_rows),)](
            inputs, tensors, bias, output, rows, layout, block_rows, 32 * warps,
            num_warps=warps, num_stages=1, launch_pdl=self.hopper,
        )  # fmt: skip

    def _gemm(
        self, inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, output: Tensor,
        activation: Activation | None,
    ) -> None:  # fmt: skip
        (num_tokens, rows), (tensors, layout) = output.shape, operands(matrix)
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

    def _tiles(self, num_tokens: int, matrix: PackedMatrix, itemsize: int) -> GemmTiles:
        sizes = num_tokens, matrix.shape[0], matrix.packing.width, itemsize
        return gemm_tiles(*sizes, self.num_sms, self.shared_memory_bytes)


def gemm_tiles(
    num_tokens: int, height: int, width: int, itemsize: int, num_sms: int, shared_memory_bytes: int
) -> GemmTiles:
    """A small batch leaves most SMs idle, so K is split. The split depends only on the tile size."""
    tokens = next((size for size in _TOKEN_TILES if num_tokens <= size), MAX_TILE_ROWS)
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


def _gated_chunk_rows(gate_up: PackedMatrix) -> int:
    rows = CUBLAS_DEQUANT_ELEMENTS // (2 * gate_up.packing.width)
    return min(rows - rows % _WAVE_ROWS, gate_up.shape[0] // 2)


def _dequantize(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    output = matrix.words.new_empty((matrix.shape[0], matrix.packing.width), dtype=dtype)
    _dequantize_into(matrix, output)
    return output


def _dequantize_into(matrix: PackedMatrix, output: Tensor) -> None:
    (tensors, layout), rows, block_rows = operands(matrix), len(output), 64
    matmul.dequantize[(math.ceil(layout.width / TILE_COLUMNS), math.ceil(rows / block_rows))](
        *tensors, output, rows, layout.width, layout.groups, layout.format, block_rows
    )
