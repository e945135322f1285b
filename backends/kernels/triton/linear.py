"""Hands each matrix product to the launcher for its weights' format.

No launcher synchronizes with the GPU or takes a shape from its data, so CUDA graphs can capture them all.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from backends.kernels.fp8 import is_fp8_operand, multiplies_in_fp8
from backends.kernels.interface import Experts, LinearInput, SharedExpert
from backends.kernels.triton.dense import DENSE_TOKEN_TILES, DenseLinearOps
from backends.kernels.triton.exl3 import Exl3LinearOps
from backends.kernels.triton.experts import ExpertOps, expert_token_counts
from backends.kernels.triton.fp8 import Fp8LinearOps, fp8_token_counts
from backends.kernels.triton.ggml import GgmlLinearOps, dequantize_rows
from backends.kernels.triton.packed import WARM_UP_TOKEN_COUNTS, PackedLinearOps
from backends.quantization.exl3 import Exl3Matrix
from backends.quantization.ggml import GgmlMatrix
from backends.quantization.packed import Matrix, PackedMatrix, sections
from loaders.models.ffn import Activation
from loaders.models.spec import ModelSpec


def warm_up_token_counts(spec: ModelSpec, max_tokens: int) -> list[int]:
    """Returns step sizes that compile every kernel variant needed by a step of up to `max_tokens`."""
    is_quantized = spec.formats or any(layer.formats for layer in spec.layers)
    counts = {*(WARM_UP_TOKEN_COUNTS if is_quantized else ()), *expert_token_counts(spec, max_tokens)}
    counts.update(DENSE_TOKEN_TILES, fp8_token_counts(spec))
    return sorted({min(num_tokens, max_tokens) for num_tokens in counts})


@dataclass(frozen=True)
class TritonLinearOps:
    num_sms: int
    shared_memory_bytes: int  # the limit for one thread block
    hopper: bool = False  # or later, which brings TMA and programmatic dependent launch
    fp8_activations: bool = False  # from Ada on

    @property
    def _experts(self) -> ExpertOps:
        return ExpertOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    @property
    def _dense(self) -> DenseLinearOps:
        return DenseLinearOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    @property
    def _packed(self) -> PackedLinearOps:
        return PackedLinearOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    @property
    def _fp8(self) -> Fp8LinearOps:
        return Fp8LinearOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    @property
    def _ggml(self) -> GgmlLinearOps:
        return GgmlLinearOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    @property
    def _exl3(self) -> Exl3LinearOps:
        return Exl3LinearOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    def embedding(self, row_ids: Tensor, table: GgmlMatrix, dtype: torch.dtype) -> Tensor:
        return dequantize_rows(table, row_ids, row_ids.new_empty((len(row_ids), table.shape[1]), dtype=dtype))

    def quantizes_inputs(self, num_tokens: int, matrix: Matrix) -> bool:
        return self.fp8_activations and multiplies_in_fp8(num_tokens, matrix)

    def fuses_activation(self, num_tokens: int, gate_up: Matrix) -> bool:
        if self.fp8_activations and is_fp8_operand(gate_up):
            return self._fp8.fuses_activation(num_tokens, gate_up)
        if isinstance(gate_up, PackedMatrix):
            return self._packed.fuses_activation(num_tokens, gate_up)
        if isinstance(gate_up, GgmlMatrix):
            return self._ggml.fuses_activation(num_tokens, gate_up)
        return isinstance(gate_up, Tensor) and self._dense.fuses_activation(num_tokens, gate_up)

    def gated(self, inputs: LinearInput, gate_up: Matrix, activation: Activation) -> Tensor:
        if self.fp8_activations and is_fp8_operand(gate_up):
            return self._fp8.gated(inputs, gate_up, activation)
        assert isinstance(inputs, Tensor)
        if isinstance(gate_up, PackedMatrix):
            return self._packed.gated(inputs, gate_up, activation)
        if isinstance(gate_up, GgmlMatrix):
            return self._ggml.gated(inputs, gate_up, activation)
        assert isinstance(gate_up, Tensor)
        return self._dense.gated(inputs, gate_up, activation)

    def linear(self, inputs: LinearInput, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if self.fp8_activations and is_fp8_operand(matrix):
            return self._fp8.linear(inputs, matrix, bias)
        assert isinstance(inputs, Tensor)
        if isinstance(matrix, Tensor):
            return self._dense.linear(inputs, matrix, bias)
        num_tokens = len(inputs)
        output = inputs.new_empty(num_tokens, matrix.shape[0])
        inputs = inputs.contiguous()
        for rows, section in sections(matrix) if num_tokens else ():
            target, section_bias = output[:, rows], None if bias is None else bias[rows]
            if isinstance(section, Tensor):
                self._dense.linear_into(inputs, section, section_bias, target)
            elif isinstance(section, Exl3Matrix):
                self._exl3.linear_into(inputs, section, section_bias, target)
            elif isinstance(section, GgmlMatrix):
                self._ggml.linear_into(inputs, section, section_bias, target)
            elif self.fp8_activations and is_fp8_operand(section):
                self._fp8.linear_into(inputs, section, section_bias, target)
            else:
                self._packed.linear_into(inputs, section, section_bias, target)
        return output

    def moe(
        self, inputs: Tensor, logits: Tensor, experts: Experts, shared: SharedExpert | None = None
    ) -> Tensor:
        return self._experts.moe(inputs, logits, experts, shared)
