"""A blocked float32 product for a few tokens on a CPU, and the timing that decides when to use it.

On AMD's processors, MKL multiplies one token on one thread, and repacks the matrix for a few. Given the
matrix as the left operand, in a batch of blocks, it reads it once, in place, on every thread. On Intel's
processors plain `linear` is the faster, so each worker times both on its own weights.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

# The token counts that share a choice, by the count that is timed for them. Beyond these, arithmetic takes
# longer than reading the matrix.
_TOKEN_RANGES = {1: range(1, 2), 4: range(2, 9), 16: range(9, 33)}
_MAX_BLOCKS = 32
_TIMED_BYTES = 2**26  # more than most caches hold, since a decode step reads its weights from memory
_TIMED_PASSES = 3


def blocked_linear(inputs: Tensor, matrix: Tensor) -> Tensor:
    """`inputs` times the matrix's transpose, contiguous."""
    inputs = inputs.contiguous()
    if inputs.shape[0] == 1:
        return _transposed_product(inputs, matrix).view(1, -1)
    output = inputs.new_empty(inputs.shape[0], matrix.shape[0])
    # Half of the matrix at a time, so that the transposed result fits the scratch memory that was planned.
    for half, target in zip(matrix.chunk(2), output.chunk(2, dim=1), strict=True):
        target.copy_(_transposed_product(inputs, half).flatten(0, 1).T)
    return output


def token_counts_faster_in_blocks(matrices: Iterable[object]) -> frozenset[int]:
    """The token counts for which `blocked_linear` beats `linear` on the float32 CPU matrices among these."""
    timed: list[Tensor] = []
    room_bytes = _TIMED_BYTES
    for matrix in matrices:
        if isinstance(matrix, Tensor) and matrix.is_cpu and matrix.dtype == torch.float32:
            rows = matrix.flatten(0, -2)
            timed.append(rows[: max(1, room_bytes // rows[0].nbytes)])
            if (room_bytes := room_bytes - timed[-1].nbytes) <= 0:
                break
    faster: set[int] = set()
    for tokens, counts in _TOKEN_RANGES.items() if timed else ():
        # The two take turns, and the best pass of each counts, so a moment of other load decides nothing.
        passes = [
            [_pass_s(product, tokens, timed) for product in (blocked_linear, linear)]
            for _ in range(_TIMED_PASSES)
        ]
        blocked_s, plain_s = map(min, zip(*passes, strict=True))
        if blocked_s < plain_s:
            faster.update(counts)
    return frozenset(faster)


def _pass_s(product: Callable[[Tensor, Tensor], Tensor], tokens: int, matrices: Sequence[Tensor]) -> float:
    inputs = {matrix.shape[1]: matrix.new_ones(tokens, matrix.shape[1]) for matrix in matrices}
    started_s = time.perf_counter()
    for matrix in matrices:
        product(inputs[matrix.shape[1]], matrix)
    return time.perf_counter() - started_s


def _transposed_product(inputs: Tensor, matrix: Tensor) -> Tensor:
    """Returns [blocks, rows of the matrix in each block, tokens]."""
    rows, columns = matrix.shape
    blocks = math.gcd(rows, _MAX_BLOCKS)
    return torch.bmm(matrix.view(blocks, -1, columns), inputs.T.expand(blocks, -1, -1))
