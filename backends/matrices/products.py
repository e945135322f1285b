"""Multiplying by matrices, in whichever form they are held."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear

from backends.kernels.twins import TorchKernels
from backends.matrices.few_rows import blocked_linear
from backends.matrices.packed import Matrix, PackedMatrix, expand
from loaders.model.architecture import Activation
from loaders.planning.matrix_memory import TWIN_BLOCK_ELEMENTS
from loaders.planning.plan import Span


class Products(Protocol):
    def linear(self, inputs: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        """[rows, columns] times the matrix's transpose. The result is contiguous."""

    def fuses_gate(self, count: int, gate_up: Matrix) -> bool:
        """Whether `gated` is faster, for that many rows, than a product and then an activation."""

    def gated(self, inputs: Tensor, gate_up: Matrix, activation: Activation) -> Tensor:
        """activation(inputs times the matrix's first half) * (inputs times its second half)."""

    def experts(
        self,
        inputs: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: Matrix,
        down: Matrix,
        activate: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Each row through its chosen experts' MLPs, summed by their shares.

        `chosen` is int64 and `shares` float32, both [rows, experts per token]. `activate` takes rows of gate
        and up side by side.
        """


@dataclass(frozen=True)
class TorchProducts:
    """The oracle of the kernels, and the path for CPUs and for cards older than Ampere."""

    blocked_token_counts: frozenset[int] = frozenset()  # for which `blocked_linear` was timed as the faster

    def fuses_gate(self, count: int, gate_up: Matrix) -> bool:
        return False

    def gated(self, inputs: Tensor, gate_up: Matrix, activation: Activation) -> Tensor:
        return TorchKernels().act_and_mul(self.linear(inputs, gate_up), activation)

    def linear(self, inputs: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(matrix, Tensor):
            if inputs.shape[0] not in self.blocked_token_counts or not matrix.numel():
                return linear(inputs, matrix, bias)
            output = blocked_linear(inputs, matrix)
            return output if bias is None else output.add_(bias)
        output = inputs.new_empty(len(inputs), matrix.shape[0])
        for order, rows in enumerate(matrix.sections):
            section = matrix.part(rows, order)
            target = output[:, rows.start : rows.stop]
            dequantize_and_matmul(_moved(inputs, section), section, target, expand, TWIN_BLOCK_ELEMENTS)
        return output if bias is None else output.add_(bias)

    def experts(
        self,
        inputs: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: Matrix,
        down: Matrix,
        activate: Callable[[Tensor], Tensor],
    ) -> Tensor:
        output = torch.zeros_like(inputs, dtype=torch.float32)
        for expert in topk_ids.flatten().bincount().nonzero()[:, 0].tolist():
            rows, places = torch.where(topk_ids == expert)
            result = self.linear(activate(self.linear(inputs[rows], gate_up[expert])), down[expert])
            output.index_add_(0, rows, result.float().mul_(topk_weights[rows, places, None]))
            del result
        return output.to(inputs.dtype)


def dequantize_and_matmul(
    inputs: Tensor,
    section: PackedMatrix,
    output: Tensor,
    expand_block: Callable[[PackedMatrix, torch.dtype], Tensor],
    block_elements: int,
) -> None:
    """Expands a bounded number of rows at a time for a dense product. `inputs` are in packed order."""
    rows, most = section.shape[0], max(1, block_elements // section.packing.width)
    # Blocks of like size, in whole tiles of the dense product where there is room for that.
    unit = 256 if most >= 256 else 1
    most -= most % unit
    step = unit * math.ceil(rows / math.ceil(rows / most) / unit)
    for start in range(0, rows, step):
        block = expand_block(section.part(Span(start, min(start + step, rows))), inputs.dtype)
        torch.mm(inputs, block[:, : inputs.shape[1]].T, out=output[:, start : start + step])
        del block


def _moved(inputs: Tensor, section: PackedMatrix) -> Tensor:
    if not section.packing.orders:
        return inputs
    return inputs[:, section.orders[0]].masked_fill_(section.orders[0] < 0, 0)
