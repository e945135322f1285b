"""A few rows of float32 times a matrix on a CPU, at the speed at which memory gives the matrix.

On AMD's processors, MKL multiplies one row on one thread, and repacks the matrix for a few. Given the matrix
as the left operand, and as a batch of blocks, it reads it once, in place, on every thread.
"""

import math

import torch
from torch import Tensor

MOST_ROWS = 32  # beyond it, arithmetic takes longer than reading does
_MOST_BLOCKS = 32


def suits_few_rows(inputs: Tensor, matrix: Tensor) -> bool:
    """Without MKL, as on Arm, torch takes a batch's products one after another."""
    return (
        matrix.is_cpu
        and matrix.dtype == torch.float32
        and 0 < inputs.shape[0] <= MOST_ROWS
        and matrix.numel() > 0
        and torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
    )


def multiply_few_rows(inputs: Tensor, matrix: Tensor) -> Tensor:
    """`inputs` times the matrix's transpose, contiguous."""
    inputs = inputs.contiguous()
    if inputs.shape[0] == 1:
        return _turned_product(inputs, matrix).view(1, -1)
    output = inputs.new_empty(inputs.shape[0], matrix.shape[0])
    # By halves: a result that waits to be turned back then fits the room that the plan has for an activation.
    for half, target in zip(matrix.chunk(2), output.chunk(2, dim=1), strict=True):
        target.copy_(_turned_product(inputs, half).flatten(0, 1).T)
    return output


def _turned_product(inputs: Tensor, matrix: Tensor) -> Tensor:
    """[block, the block's row of the matrix, row of inputs]"""
    rows, columns = matrix.shape
    blocks = math.gcd(rows, _MOST_BLOCKS)
    return torch.bmm(matrix.view(blocks, -1, columns), inputs.T.expand(blocks, -1, -1))
