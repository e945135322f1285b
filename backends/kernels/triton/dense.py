"""Products by 16-bit and 32-bit matrices: through cuBLAS, except for the shapes where it is beaten."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear
from triton.tools.tensor_descriptor import TensorDescriptor

from backends.kernels.triton import gated, vector
from backends.kernels.triton.tiles import LARGEST_SHARED_MEMORY_BYTES, power_of_two
from loaders.model.architecture import Activation

_GATED_INPUTS, _GATED_CHANNELS, _GATED_COLUMNS = 256, 64, 64
_CUBLAS_TILE_ELEMENTS = 128 * 128  # smaller tiles starve the matrix units
_LONG_SUM_COLUMNS = 8192


@dataclass(frozen=True)
class DenseProducts:
    multiprocessors: int
    shared_memory_bytes: int
    hopper: bool

    def linear(self, inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        count, (rows, columns) = len(inputs), matrix.shape
        if count == 1:
            output, block = inputs.new_empty(1, rows), min(4096, power_of_two(columns))
            vector.multiply_vector[(rows,)](
                inputs, matrix, bias, output, columns, block,
                num_warps=max(1, block // 512), num_stages=1, launch_pdl=self.hopper,
            )  # fmt: skip
            return output
        share_busy = count * rows / (_CUBLAS_TILE_ELEMENTS * self.multiprocessors)
        is_long = columns >= _LONG_SUM_COLUMNS and columns % 16 == 0
        if self.hopper and is_long and 0.4 < share_busy <= 0.5 and bias is None:
            # Whole tiles would fill half of the chip, so each half takes half of the columns.
            halves = torch.bmm(
                inputs.view(count, 2, -1).transpose(0, 1), matrix.view(rows, 2, -1).permute(1, 2, 0)
            )
            return halves[0] + halves[1]
        return linear(inputs, matrix, bias)

    def fuses_gate(self, count: int, gate_up: Tensor) -> bool:
        """The kernel has one tile, so it pays only where that leaves little of the chip idle."""
        channels, columns = len(gate_up) // 2, gate_up.shape[1]
        has_chip = self.hopper and self.shared_memory_bytes >= LARGEST_SHARED_MEMORY_BYTES
        if not (has_chip and gate_up.element_size() == 2 and channels % 8 == columns % 8 == 0):
            return False
        tiles = _gated_tiles(count, channels)
        is_full = -count % _GATED_INPUTS < count / 10
        return is_full and -tiles % self.multiprocessors < tiles / 5

    def gated(self, inputs: Tensor, gate_up: Tensor, activation: Activation) -> Tensor:
        (count, columns), channels = inputs.shape, len(gate_up) // 2
        output, describe = inputs.new_empty(count, channels), TensorDescriptor.from_tensor
        gated.multiply_gated[(min(self.multiprocessors, _gated_tiles(count, channels)),)](
            describe(inputs, [_GATED_INPUTS, _GATED_COLUMNS]),
            describe(gate_up.view(2, channels, columns), [2, _GATED_CHANNELS, _GATED_COLUMNS]),
            describe(output, [_GATED_INPUTS, _GATED_CHANNELS]),
            count, channels, columns, activation == "gelu_tanh", num_warps=8, num_stages=4, launch_pdl=True,
        )  # fmt: skip
        return output


def _gated_tiles(count: int, channels: int) -> int:
    return math.ceil(count / _GATED_INPUTS) * math.ceil(channels / _GATED_CHANNELS)
