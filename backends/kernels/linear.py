"""The reference matrix products in plain torch, for unquantized and quantized weights and for experts."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import linear

from backends.kernels.experts import reference_moe
from backends.kernels.interface import Experts, LinearInput, SharedExpert
from backends.kernels.reference import ReferenceKernels
from backends.quantization.ggml import GgmlMatrix, dequantize_ggml
from backends.quantization.packed import Matrix, PackedMatrix, dequantize_packed, sections
from loaders.models.ffn import Activation
from loaders.models.shard import Span
from loaders.planner.matrix_memory import REFERENCE_DEQUANT_ELEMENTS

# The token counts that share a choice, by the count that is timed for them. Beyond these, arithmetic takes
# longer than reading the matrix.
_TOKEN_RANGES = {1: range(1, 2), 4: range(2, 9), 16: range(9, 33)}
_MAX_BLOCKS = 32
_TIMED_BYTES = 2**26  # more than most caches hold, since a decode step reads its weights from memory
_TIMED_PASSES = 3

_Quantized = TypeVar("_Quantized", PackedMatrix, GgmlMatrix)


@dataclass(frozen=True)
class ReferenceLinearOps:
    """Tests the Triton kernels, and serves on CPUs and on GPUs older than Ampere."""

    blocked_token_counts: frozenset[int] = frozenset()  # for which `blocked_linear` was timed as faster

    def quantizes_inputs(self, num_tokens: int, matrix: Matrix) -> bool:
        return False

    def fuses_activation(self, num_tokens: int, gate_up: Matrix) -> bool:
        return False

    def gated(self, inputs: LinearInput, gate_up: Matrix, activation: Activation) -> Tensor:
        return ReferenceKernels().act_and_mul(self.linear(inputs, gate_up), activation)

    def linear(self, inputs: LinearInput, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        assert isinstance(inputs, Tensor)
        if isinstance(matrix, Tensor):
            if inputs.shape[0] not in self.blocked_token_counts or not matrix.numel():
                return linear(inputs, matrix, bias)
            output = blocked_linear(inputs, matrix)
            return output if bias is None else output.add_(bias)
        output = inputs.new_empty(len(inputs), matrix.shape[0])
        for rows, section in sections(matrix):
            if isinstance(section, Tensor):
                torch.mm(inputs, section.T, out=output[:, rows])
            elif isinstance(section, GgmlMatrix):
                dequantize_and_matmul(
                    inputs, section, output[:, rows], dequantize_ggml, REFERENCE_DEQUANT_ELEMENTS
                )
            else:
                permuted = _permute_inputs(inputs, section)
                dequantize_and_matmul(
                    permuted, section, output[:, rows], dequantize_packed, REFERENCE_DEQUANT_ELEMENTS
                )
                del permuted
        return output if bias is None else output.add_(bias)

    def embedding(self, row_ids: Tensor, table: GgmlMatrix, dtype: torch.dtype) -> Tensor:
        output = row_ids.new_empty((len(row_ids), table.shape[1]), dtype=dtype)
        max_rows = max(1, REFERENCE_DEQUANT_ELEMENTS // table.shape[1])
        for chunk_ids, target in zip(row_ids.split(max_rows), output.split(max_rows), strict=True):
            target.copy_(dequantize_ggml(table[chunk_ids], dtype))
        return output

    def moe(
        self, inputs: Tensor, logits: Tensor, experts: Experts, shared: SharedExpert | None = None
    ) -> Tensor:
        return reference_moe(self.linear, inputs, logits, experts, shared)


def dequantize_and_matmul(
    inputs: Tensor,
    section: _Quantized,
    output: Tensor,
    dequantize: Callable[[_Quantized, torch.dtype], Tensor],
    max_elements: int,
) -> None:
    """Dequantizes a bounded chunk of rows at a time for a dense product. `inputs` are in packed order."""
    rows, max_rows = section.shape[0], max(1, max_elements // section.packing.width)
    # Chunks are of similar size, and a multiple of the dense product's tile if they are large enough.
    unit = 256 if max_rows >= 256 else 1
    max_rows -= max_rows % unit
    step = unit * math.ceil(rows / math.ceil(rows / max_rows) / unit)
    for start in range(0, rows, step):
        chunk = dequantize(section.part(Span(start, min(start + step, rows))), inputs.dtype)
        torch.mm(inputs, chunk[:, : inputs.shape[1]].T, out=output[:, start : start + step])
        del chunk


def _permute_inputs(inputs: Tensor, section: PackedMatrix) -> Tensor:
    if not section.packing.orders:
        return inputs
    return inputs[:, section.orders[0]].masked_fill_(section.orders[0] < 0, 0)


def blocked_linear(inputs: Tensor, matrix: Tensor) -> Tensor:
    """Returns `inputs @ matrix.T` for a few float32 tokens on a CPU.

    On AMD's processors, MKL multiplies one token on one thread, and repacks the matrix for a few. Given the
    matrix as the left operand, in a batch of blocks, it reads it once, in place, on every thread. On Intel's
    processors plain `linear` is faster, so each worker times both on its own weights.
    """
    inputs = inputs.contiguous()
    if inputs.shape[0] == 1:
        return _transposed_product(inputs, matrix).view(1, -1)
    output = inputs.new_empty(inputs.shape[0], matrix.shape[0])
    # Half of the matrix at a time, so that the transposed result fits the scratch memory that was planned.
    for half, target in zip(matrix.chunk(2), output.chunk(2, dim=1), strict=True):
        target.copy_(_transposed_product(inputs, half).flatten(0, 1).T)
    return output


def tune_blocked_linear(matrices: Iterable[object]) -> frozenset[int]:
    """Returns the token counts for which `blocked_linear` beats `linear` on these matrices."""
    timed: list[Tensor] = []
    remaining_bytes = _TIMED_BYTES
    for matrix in matrices:
        if isinstance(matrix, Tensor) and matrix.is_cpu and matrix.dtype == torch.float32:
            rows = matrix.flatten(0, -2)
            timed.append(rows[: max(1, remaining_bytes // rows[0].nbytes)])
            if (remaining_bytes := remaining_bytes - timed[-1].nbytes) <= 0:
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
