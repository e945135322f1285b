"""The reference matrix products in plain torch, for unquantized and quantized weights and for experts."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import linear

from backends.kernels.experts import reference_moe
from backends.kernels.interface import Experts, LinearInput, SharedExpert
from backends.kernels.reference import ReferenceKernels
from backends.quantization.exl3 import Exl3Matrix, exl3_matmul
from backends.quantization.ggml import GgmlMatrix, dequantize_ggml
from backends.quantization.packed import Matrix, PackedMatrix, dequantize_packed, sections
from loaders.models.ffn import Activation
from loaders.models.shard import Span
from loaders.planner.matrix_memory import REFERENCE_DEQUANT_ELEMENTS

_Quantized = TypeVar("_Quantized", PackedMatrix, GgmlMatrix)


class ReferenceLinearOps:
    """Tests the Triton kernels, and serves on CPUs and on GPUs older than Ampere."""

    def quantizes_inputs(self, num_tokens: int, matrix: Matrix) -> bool:
        return False

    def fuses_activation(self, num_tokens: int, gate_up: Matrix) -> bool:
        return False

    def gated(self, inputs: LinearInput, gate_up: Matrix, activation: Activation) -> Tensor:
        return ReferenceKernels().act_and_mul(self.linear(inputs, gate_up), activation)

    def linear(self, inputs: LinearInput, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        assert isinstance(inputs, Tensor)
        if isinstance(matrix, Tensor):
            return linear(inputs, matrix, bias)
        output = inputs.new_empty(len(inputs), matrix.shape[0])
        for rows, section in sections(matrix):
            if isinstance(section, Tensor):
                torch.mm(inputs, section.T, out=output[:, rows])
            elif isinstance(section, Exl3Matrix):
                exl3_matmul(inputs, section, output[:, rows])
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
        for chunk_ids, target in zip(
            torch.split(row_ids, max_rows), torch.split(output, max_rows), strict=True
        ):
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
