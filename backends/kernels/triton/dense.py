"""Products by 16-bit and 32-bit matrices: through cuBLAS, except for the shapes where it is beaten."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear
from triton.tools.tensor_descriptor import TensorDescriptor

from backends.kernels.triton import gated, vector
from backends.kernels.triton.tiles import LARGEST_SHARED_MEMORY_BYTES, next_power_of_two
from loaders.model.architecture import Activation

_GATED_M, _GATED_N, _GATED_K = 256, 64, 64
_CUBLAS_TILE_ELEMENTS = 128 * 128  # smaller tiles starve the tensor cores
_MIN_SPLIT_K = 8192


@dataclass(frozen=True)
class DenseLinearOps:
    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    def linear(self, inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        num_tokens, (rows, columns) = len(inputs), matrix.shape
        if num_tokens == 1:
            output, block = inputs.new_empty(1, rows), min(4096, next_power_of_two(columns))
            vector.dense_gemv[(rows,)](
                inputs, matrix, bias, output, columns, block,
                num_warps=max(1, block // 512), num_stages=1, launch_pdl=self.hopper,
            )  # fmt: skip
            return output
        occupancy = num_tokens * rows / (_CUBLAS_TILE_ELEMENTS * self.num_sms)
        is_long_k = columns >= _MIN_SPLIT_K and columns % 16 == 0
        if self.hopper and is_long_k and 0.4 < occupancy <= 0.5 and bias is None:
            # cuBLAS would use only half of the SMs, so split K in two.
            halves = torch.bmm(
                inputs.view(num_tokens, 2, -1).transpose(0, 1), matrix.view(rows, 2, -1).permute(1, 2, 0)
            )
            return halves[0] + halves[1]
        return linear(inputs, matrix, bias)

    def fuses_gate(self, num_tokens: int, gate_up: Tensor) -> bool:
        """The kernel has one tile size, so it is faster only where those tiles keep most SMs busy."""
        intermediate, columns = len(gate_up) // 2, gate_up.shape[1]
        is_supported = self.hopper and self.shared_memory_bytes >= LARGEST_SHARED_MEMORY_BYTES
        if not (is_supported and gate_up.element_size() == 2 and intermediate % 8 == columns % 8 == 0):
            return False
        tiles = _gated_tiles(num_tokens, intermediate)
        fills_tiles = -num_tokens % _GATED_M < num_tokens / 10
        return fills_tiles and -tiles % self.num_sms < tiles / 5

    def gated(self, inputs: Tensor, gate_up: Tensor, activation: Activation) -> Tensor:
        (num_tokens, columns), intermediate = inputs.shape, len(gate_up) // 2
        output, describe = inputs.new_empty(num_tokens, intermediate), TensorDescriptor.from_tensor
        gated.gated_gemm[(min(self.num_sms, _gated_tiles(num_tokens, intermediate)),)](
            describe(inputs, [_GATED_M, _GATED_K]),
            describe(gate_up.view(2, intermediate, columns), [2, _GATED_N, _GATED_K]),
            describe(output, [_GATED_M, _GATED_N]), num_tokens, intermediate, columns,
            activation == "gelu_tanh", num_warps=8, num_stages=4, launch_pdl=True,
        )  # fmt: skip
        return output


def _gated_tiles(num_tokens: int, intermediate: int) -> int:
    return math.ceil(num_tokens / _GATED_M) * math.ceil(intermediate / _GATED_N)
