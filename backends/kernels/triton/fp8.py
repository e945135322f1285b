"""Quantizes activations to FP8, and launches the products with FP8 weights on GPUs from Ada on."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from backends.kernels.interface import Fp8Activations, LinearInput
from backends.kernels.triton import elementwise, fp8_kernels
from backends.kernels.triton.hardware import next_power_of_two
from backends.quantization.packed import PackedMatrix
from loaders.models.ffn import Activation
from loaders.models.quantization_config import weight_kinds
from loaders.models.spec import ModelSpec
from loaders.planner.matrix_memory import TILE_COLUMNS


def fp8_token_counts(spec: ModelSpec) -> tuple[int, ...]:
    """Returns a step size for each choice of kernel and tiles."""
    return (1, 2) if spec.fp8_activations and "fp8" in weight_kinds(spec) else ()


def empty_activations(like: Tensor, columns: int) -> Fp8Activations:
    codes = like.new_empty((len(like), columns + -columns % TILE_COLUMNS), dtype=torch.float8_e4m3fn)
    return Fp8Activations(codes, like.new_empty(len(like), dtype=torch.float32), like.dtype)


def quantize_rows(inputs: Tensor, activation: Activation | None, hopper: bool) -> Fp8Activations:
    """With an activation, the inputs are gate and up projections, and their product is quantized."""
    columns = inputs.shape[1] // (2 if activation else 1)
    output = empty_activations(inputs, columns)
    block = next_power_of_two(width := output.codes.shape[1])
    elementwise.quantize_fp8[(len(inputs),)](
        inputs, output.codes, output.scales, inputs.stride(0), columns, width, block, activation,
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
        return True

    def gated(self, inputs: LinearInput, gate_up: PackedMatrix, activation: Activation) -> Tensor:
        output = gate_up.words.new_empty((len(inputs), gate_up.shape[0] // 2), dtype=inputs.dtype)
        self._multiply(inputs, gate_up, None, output, activation)
        return output

    def linear(self, inputs: LinearInput, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
        output = matrix.words.new_empty((len(inputs), matrix.shape[0]), dtype=inputs.dtype)
        self.linear_into(inputs, matrix, bias, output)
        return output

    def linear_into(
        self, inputs: LinearInput, matrix: PackedMatrix, bias: Tensor | None, output: Tensor
    ) -> None:
        """`output` may be some columns of a wider tensor."""
        self._multiply(inputs, matrix, bias, output, None)

    def _multiply(
        self,
        inputs: LinearInput,
        matrix: PackedMatrix,
        bias: Tensor | None,
        output: Tensor,
        activation: Activation | None,
    ) -> None:
        if isinstance(inputs, Tensor):
            inputs = quantize_rows(inputs, None, self.hopper)
        (num_tokens, rows), codes = output.shape, matrix.words.view(torch.float8_e4m3fn)
        fp8_kernels.fp8_gemm[(math.ceil(num_tokens / 64) * math.ceil(rows / (32 if activation else 64)),)](
            inputs.codes, inputs.scales, codes, matrix.scales.view(torch.float32), bias, output,
            output.stride(0), num_tokens, rows, codes.shape[1], activation, 64, 64, TILE_COLUMNS,
            launch_pdl=self.hopper,
        )  # fmt: skip
