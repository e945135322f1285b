"""Matrix products on a CPU, in float32, for matrices that may be held in 16 bits.

Decoding is bound by reading the weights, so keeping a checkpoint's 16 bits halves its work, and widening
them in registers changes no result. torch has no such product, and for a few float32 tokens its BLAS uses
one thread on AMD's processors. Numba compiles this one for the processor at hand.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy
import torch
from numpy import float32, uint32
from torch import Tensor

from backends.kernels.interface import LinearInput
from backends.kernels.linear import ReferenceLinearOps
from backends.quantization.packed import Matrix

_MAX_TOKENS = 32  # With more, the arithmetic dominates, and BLAS is better at it.
_MIN_ELEMENTS = 2**18  # A smaller matrix is not worth waking the threads, or compiling the kernel.
_WIDENED_ELEMENTS = 2**22  # weights that are widened for BLAS at one time


def _from_bfloat16(bits: Any) -> Any:
    return uint32(uint32(bits) << uint32(16)).view(float32)


def _from_float16(bits: Any) -> Any:
    """Numba has no float16, and not every processor has an instruction to convert it."""
    magnitude = uint32(bits & 0x7FFF)
    exponent_offset = uint32(255 - 31 if magnitude >= 0x7C00 else 127 - 15)
    normal = uint32((magnitude << 13) + (exponent_offset << 23)).view(float32)
    value = normal if magnitude >= 0x400 else float32(magnitude) * float32(2.0**-24)
    return -value if bits & 0x8000 else value


def _kernel(to_float32: Callable[[Any], Any]) -> Callable[..., None]:
    widen = numba.njit(inline="always")(to_float32)

    def product(inputs: Any, matrix: Any, output: Any) -> None:
        for row in numba.prange(matrix.shape[0]):
            for token in range(inputs.shape[0]):
                total = float32(0)
                for column in range(matrix.shape[1]):
                    total += widen(matrix[row, column]) * inputs[token, column]
                output[token, row] = total

    # Reassociation lets the sum be vectorized. Unlike full fast math, it keeps NaN and infinity.
    kernel: Callable[..., None] = numba.njit(
        product, parallel=True, nogil=True, fastmath={"reassoc", "contract"}
    )
    return kernel


# For each type of matrix, the type as which numpy sees it, and the kernel, which compiles on first use.
_KERNELS = {
    torch.bfloat16: (torch.uint16, _kernel(_from_bfloat16)),
    torch.float16: (torch.uint16, _kernel(_from_float16)),
    torch.float32: (torch.float32, _kernel(lambda value: value)),
}


class CpuLinearOps(ReferenceLinearOps):
    def __init__(self) -> None:
        # Both use OpenMP's threads, and Numba would raise their number to that of the logical cores.
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.get_num_threads()))
        torch.set_num_threads(threads)

    def linear(self, inputs: LinearInput, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if not (isinstance(inputs, Tensor) and isinstance(matrix, Tensor) and inputs.dtype == torch.float32):
            return super().linear(inputs, matrix, bias)
        if inputs.shape[0] <= _MAX_TOKENS and matrix.numel() >= _MIN_ELEMENTS:
            output = _few_tokens_product(inputs, matrix)
        elif matrix.dtype != torch.float32:
            output = _widened_product(inputs, matrix)
        else:
            return super().linear(inputs, matrix, bias)
        return output if bias is None else output.add_(bias)


def _few_tokens_product(inputs: Tensor, matrix: Tensor) -> Tensor:
    seen_as, product = _KERNELS[matrix.dtype]
    output = numpy.empty((inputs.shape[0], matrix.shape[0]), float32)
    product(inputs.contiguous().numpy(), matrix.view(seen_as).numpy(), output)
    return torch.from_numpy(output)


def _widened_product(inputs: Tensor, matrix: Tensor) -> Tensor:
    output = inputs.new_empty(inputs.shape[0], matrix.shape[0])
    max_rows = max(1, _WIDENED_ELEMENTS // max(1, matrix.shape[1]))
    for chunk, target in zip(
        torch.split(matrix, max_rows), torch.split(output, max_rows, dim=1), strict=True
    ):
        torch.mm(inputs, chunk.float().T, out=target)
    return output
