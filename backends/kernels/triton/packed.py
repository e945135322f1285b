"""Chooses the kernel for a product with integer, FP8 or FP4 weights, and launches it."""

import math

from torch import Tensor

from backends.kernels.triton import matmul
from backends.kernels.triton.batched import TOKEN_TILES, BatchedLinearOps
from backends.kernels.triton.hardware import gemv_warps
from backends.kernels.triton.input_order import permute_inputs
from backends.kernels.triton.products import operands
from backends.kernels.triton.skinny import SKINNY_TOKEN_TILES, is_skinny, skinny_product
from backends.quantization.packed import PackedMatrix
from loaders.models.ffn import Activation
from loaders.planner.matrix_memory import MAX_FUSED_ROWS, TILE_COLUMNS

WARM_UP_TOKEN_COUNTS = (1, *SKINNY_TOKEN_TILES, *TOKEN_TILES, MAX_FUSED_ROWS + 1)


class PackedLinearOps(BatchedLinearOps[PackedMatrix]):
    def fuses_activation(self, num_tokens: int, gate_up: PackedMatrix) -> bool:
        """The GEMV has no fused form."""
        if len(gate_up.sections) > 1:
            return False
        if is_skinny(num_tokens, gate_up, itemsize=2):
            return True
        return num_tokens > 1 and self._fuses_batch(num_tokens, gate_up)

    def gated(self, inputs: Tensor, gate_up: PackedMatrix, activation: Activation) -> Tensor:
        inputs = permute_inputs(inputs.contiguous(), gate_up)
        output = inputs.new_empty(len(inputs), gate_up.shape[0] // 2)
        if is_skinny(len(inputs), gate_up, inputs.element_size()):
            skinny_product(inputs, gate_up, None, output, activation, self.num_sms, self.hopper)
        else:
            self._multiply_batch(inputs, gate_up, None, output, activation)
        return output

    def linear_into(self, inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, output: Tensor) -> None:
        """`matrix` is one section. `output` may be some columns of a wider tensor."""
        inputs = permute_inputs(inputs, matrix)
        if is_skinny(len(inputs), matrix, inputs.element_size()):
            skinny_product(inputs, matrix, bias, output, None, self.num_sms, self.hopper)
        elif len(inputs) == 1:
            self._gemv(inputs, matrix, bias, output)
        else:
            self._multiply_batch(inputs, matrix, bias, output, None)

    def _gemv(self, inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, output: Tensor) -> None:
        (rows, row_words), (tensors, layout) = matrix.words.shape, operands(matrix)
        warps, block_rows = gemv_warps(row_words, 32 * 4), 8
        matmul.gemv[(math.ceil(rows / block_rows),)](
            inputs, tensors, bias, output, rows, layout, block_rows, 32 * warps,
            num_warps=warps, num_stages=1, launch_pdl=self.hopper,
        )  # fmt: skip

    def _dequantize_into(self, matrix: PackedMatrix, output: Tensor) -> None:
        (tensors, layout), rows, block_rows = operands(matrix), len(output), 64
        matmul.dequantize[(math.ceil(layout.width / TILE_COLUMNS), math.ceil(rows / block_rows))](
            *tensors, output, rows, layout.width, layout.groups, layout.format, block_rows
        )
