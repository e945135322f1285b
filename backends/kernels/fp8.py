"""FP8 arithmetic (W8A8): which products use it, and its reference in plain torch."""

from typing import TypeGuard

import torch
from torch import Tensor

from backends.kernels.interface import LinearInput
from backends.kernels.linear import ReferenceLinearOps
from backends.kernels.reference import quantize_activations
from backends.quantization.packed import Matrix, MixedMatrix, PackedMatrix, dequantize_packed
from loaders.planner.matrix_memory import TILE_COLUMNS


def is_fp8_operand(matrix: Matrix) -> TypeGuard[PackedMatrix]:
    """Whether FP8 tensor cores can read the matrix as it is stored."""
    if not isinstance(matrix, PackedMatrix):
        return False
    packing = matrix.packing
    return packing.kind == "fp8" and packing.group_size in (0, TILE_COLUMNS) and not packing.orders


def multiplies_in_fp8(num_tokens: int, matrix: Matrix) -> bool:
    """One token's product takes as long as reading the weights, so quantizing it would only add error."""
    return num_tokens > 1 and is_fp8_operand(matrix)


class SimulatedFp8LinearOps(ReferenceLinearOps):
    """Rounds the inputs as the FP8 kernels do. It tests them and measures the loss, and never serves."""

    def quantizes_inputs(self, num_tokens: int, matrix: Matrix) -> bool:
        return multiplies_in_fp8(num_tokens, matrix)

    def linear(self, inputs: LinearInput, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(matrix, MixedMatrix):
            output = torch.cat([self.linear(inputs, segment) for segment in matrix.segments], dim=1)
            return output if bias is None else output.add_(bias)
        if not multiplies_in_fp8(len(inputs), matrix):
            return super().linear(inputs, matrix, bias)
        assert isinstance(matrix, PackedMatrix)
        if isinstance(inputs, Tensor):
            inputs = quantize_activations(inputs)
        rounded = inputs.codes.float().mul_(inputs.scales[:, None])
        output = rounded @ dequantize_packed(matrix, torch.float32).T
        return (output if bias is None else output.add_(bias)).to(inputs.dtype)
