"""Hands each matrix product to the launcher for its weights' format.

No launcher synchronizes with the GPU or takes a shape from its data, so CUDA graphs can capture them all.
"""

from dataclasses import dataclass

from torch import Tensor

from backends.kernels.interface import Experts, SharedExpert
from backends.kernels.triton.dense import DenseLinearOps
from backends.kernels.triton.experts import ExpertOps, expert_token_counts
from backends.kernels.triton.packed import WARM_UP_TOKEN_COUNTS, PackedLinearOps
from backends.quantization.packed import Matrix, PackedMatrix, sections
from loaders.models.ffn import Activation
from loaders.models.spec import ModelSpec


def warm_up_token_counts(spec: ModelSpec, max_tokens: int) -> list[int]:
    """Returns step sizes that compile every kernel variant needed by a step of up to `max_tokens`."""
    is_quantized = spec.formats or any(layer.formats for layer in spec.layers)
    counts = {*(WARM_UP_TOKEN_COUNTS if is_quantized else ()), *expert_token_counts(spec, max_tokens)}
    return sorted({min(num_tokens, max_tokens) for num_tokens in counts})


@dataclass(frozen=True)
class TritonLinearOps:
    num_sms: int
    shared_memory_bytes: int  # the limit for one thread block
    hopper: bool = False  # or later, which brings TMA and programmatic dependent launch

    @property
    def _experts(self) -> ExpertOps:
        return ExpertOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    @property
    def _dense(self) -> DenseLinearOps:
        return DenseLinearOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    @property
    def _packed(self) -> PackedLinearOps:
        return PackedLinearOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    def fuses_activation(self, num_tokens: int, gate_up: Matrix) -> bool:
        if isinstance(gate_up, PackedMatrix):
            return self._packed.fuses_activation(num_tokens, gate_up)
        return isinstance(gate_up, Tensor) and self._dense.fuses_activation(num_tokens, gate_up)

    def gated(self, inputs: Tensor, gate_up: Matrix, activation: Activation) -> Tensor:
        if isinstance(gate_up, PackedMatrix):
            return self._packed.gated(inputs, gate_up, activation)
        assert isinstance(gate_up, Tensor)
        return self._dense.gated(inputs, gate_up, activation)

    def linear(self, inputs: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(matrix, Tensor):
            return self._dense.linear(inputs, matrix, bias)
        num_tokens = len(inputs)
        output = inputs.new_empty(num_tokens, matrix.shape[0])
        inputs = inputs.contiguous()
        for rows, section in sections(matrix) if num_tokens else ():
            target, section_bias = output[:, rows], None if bias is None else bias[rows]
            if isinstance(section, Tensor):
                self._dense.linear_into(inputs, section, section_bias, target)
            else:
                self._packed.linear_into(inputs, section, section_bias, target)
        return output

    def moe(
        self, inputs: Tensor, logits: Tensor, experts: Experts, shared: SharedExpert | None = None
    ) -> Tensor:
        return self._experts.moe(inputs, logits, experts, shared)
