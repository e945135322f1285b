"""Quantizes activations to FP8, and launches the products with FP8 weights on GPUs from Ada on."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from backends.kernels.interface import Fp8Activations, LinearInput
from backends.kernels.triton import elementwise, fp8_kernels, matmul
from backends.kernels.triton.hardware import LARGEST_SHARED_MEMORY_BYTES, next_power_of_two
from backends.quantization.packed import PackedMatrix
from loaders.models.ffn import Activation, activated_width
from loaders.models.spec import ModelSpec
from loaders.planner.matrix_memory import SPLIT_K_ELEMENTS, TILE_COLUMNS

_GEMV_ROWS, _GEMV_COLUMNS = 4, 4096
_MAX_SPLITS = 4
_SUM_BLOCK = 1024
_MIN_SCALED_MM_TOKENS = 65  # from here on, each program of ours would read more inputs than weights


class _Tiles(NamedTuple):
    tokens: int
    rows: int
    warps: int
    stages: int
    programs_per_sm: int  # K is split until there are this many


# By the most tokens that they serve. A step with more takes `_LARGE_TILES`.
_TILES = {
    16: _Tiles(16, 64, 4, 5, 3),
    32: _Tiles(32, 64, 4, 4, 3),
    64: _Tiles(64, 64, 4, 4, 3),
    256: _Tiles(128, 64, 4, 3, 2),
}
_LARGE_TILES = _Tiles(128, 128, 8, 3, 0)


def fp8_token_counts(spec: ModelSpec) -> tuple[int, ...]:
    """Returns a step size for each choice of kernel and tiles."""
    return (1, *_TILES, max(_TILES) + 1) if spec.fp8_activations else ()


def empty_activations(like: Tensor, columns: int) -> Fp8Activations:
    codes = like.new_empty((len(like), columns + -columns % TILE_COLUMNS), dtype=torch.float8_e4m3fn)
    return Fp8Activations(codes, like.new_empty(len(like), dtype=torch.float32), like.dtype)


def quantize_rows(inputs: Tensor, activation: Activation | None, hopper: bool) -> Fp8Activations:
    """With an activation, this quantizes what `act_and_mul` makes of the inputs."""
    columns = activated_width(inputs.shape[1], activation)
    output = empty_activations(inputs, columns)
    block = next_power_of_two(width := output.codes.shape[1])
    elementwise.quantize_fp8[(len(inputs),)](
        inputs.contiguous(), output.codes, output.scales, columns, width, block, activation,
        num_warps=min(32, max(1, block // 1024)), launch_pdl=hopper,
    )  # fmt: skip
    return output


@dataclass(frozen=True)
class Fp8LinearOps:
    """Every matrix must pass `is_fp8_operand`."""

    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    def fuses_activation(self, num_tokens: int, gate_up: PackedMatrix) -> bool:
        """More tokens need a kernel that quantizes whole rows, and that one applies the activation."""
        return num_tokens == 1

    def gated(self, inputs: LinearInput, gate_up: PackedMatrix, activation: Activation) -> Tensor:
        output = gate_up.words.new_empty((1, gate_up.shape[0] // 2), dtype=inputs.dtype)
        self._gemv(inputs, gate_up, None, output, activation)
        return output

    def linear(self, inputs: LinearInput, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
        if self._uses_scaled_mm(inputs, matrix):
            quantized, (weights, scales) = self._quantized(inputs), _operands(matrix)
            return torch._scaled_mm(
                quantized.codes, weights.T, quantized.scales[:, None], scales.view(1, -1), bias,
                out_dtype=inputs.dtype, use_fast_accum=True,
            )  # fmt: skip
        output = matrix.words.new_empty((len(inputs), matrix.shape[0]), dtype=inputs.dtype)
        self.linear_into(inputs, matrix, bias, output)
        return output

    def linear_into(
        self, inputs: LinearInput, matrix: PackedMatrix, bias: Tensor | None, output: Tensor
    ) -> None:
        """`output` may be some columns of a wider tensor."""
        if len(inputs) == 1:
            self._gemv(inputs, matrix, bias, output, None)
        elif len(inputs):
            self._gemm(self._quantized(inputs), matrix, bias, output)

    def _uses_scaled_mm(self, inputs: LinearInput, matrix: PackedMatrix) -> bool:
        """Every release of torch supports row scales on data center GPUs, but not on the others."""
        has_row_scales = not matrix.packing.group_size and matrix.shape[0] % 16 == 0
        is_supported = (
            self.shared_memory_bytes >= LARGEST_SHARED_MEMORY_BYTES and inputs.dtype == torch.bfloat16
        )
        return is_supported and has_row_scales and len(inputs) >= _MIN_SCALED_MM_TOKENS

    def _quantized(self, inputs: LinearInput) -> Fp8Activations:
        return quantize_rows(inputs, None, self.hopper) if isinstance(inputs, Tensor) else inputs

    def _gemv(
        self,
        inputs: LinearInput,
        matrix: PackedMatrix,
        bias: Tensor | None,
        output: Tensor,
        activation: Activation | None,
    ) -> None:
        assert isinstance(inputs, Tensor) and len(inputs) == 1
        packing = matrix.packing
        block = min(_GEMV_COLUMNS, next_power_of_two(packing.width))
        fp8_kernels.fp8_gemv[(math.ceil(matrix.shape[0] / _GEMV_ROWS),)](
            inputs.contiguous(), *_operands(matrix), bias, output, output.shape[1], packing.columns,
            packing.width, bool(packing.group_size), activation, _GEMV_ROWS, block,
            num_warps=max(1, block // 1024), num_stages=1, launch_pdl=self.hopper,
        )  # fmt: skip

    def _gemm(
        self, inputs: Fp8Activations, matrix: PackedMatrix, bias: Tensor | None, output: Tensor
    ) -> None:
        packing, (num_tokens, rows) = matrix.packing, output.shape
        tiles, splits = self._tiles(num_tokens, matrix)
        parts = output if splits == 1 else inputs.scales.new_empty(num_tokens * splits, rows)
        fp8_kernels.fp8_gemm[(math.ceil(num_tokens / tiles.tokens) * math.ceil(rows / tiles.rows), splits)](
            inputs.codes, inputs.scales, *_operands(matrix), bias if splits == 1 else None, parts,
            parts.stride(0), num_tokens, rows, packing.width // TILE_COLUMNS, bool(packing.group_size),
            tiles.tokens, tiles.rows, num_warps=tiles.warps, num_stages=tiles.stages, launch_pdl=self.hopper,
        )  # fmt: skip
        if splits > 1:
            matmul.sum_splits[(num_tokens, math.ceil(rows / _SUM_BLOCK))](
                parts, bias, output, output.stride(0), rows, splits, _SUM_BLOCK, launch_pdl=self.hopper
            )

    def _tiles(self, num_tokens: int, matrix: PackedMatrix) -> tuple[_Tiles, int]:
        """Also returns the splits of K. They depend only on the tiles, so warm-up meets every choice."""
        max_tokens = next((limit for limit in _TILES if num_tokens <= limit), num_tokens)
        tiles, rows = _TILES.get(max_tokens, _LARGE_TILES), matrix.shape[0]
        programs = math.ceil(max_tokens / tiles.tokens) * math.ceil(rows / tiles.rows)
        limits = _MAX_SPLITS, matrix.packing.max_splits, SPLIT_K_ELEMENTS // (max_tokens * rows)
        return tiles, max(1, min(tiles.programs_per_sm * self.num_sms // programs, *limits))


def _operands(matrix: PackedMatrix) -> tuple[Tensor, Tensor]:
    return matrix.words.view(torch.float8_e4m3fn), matrix.scales.view(torch.float32)
