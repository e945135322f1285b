"""The feed-forward part of a layer: a gated MLP, or a mixture of experts (MoE)."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from backends.kernels.interface import Kernels, LinearOps
from backends.layers.lora import LayerLora
from backends.quantization.packed import Matrix
from loaders.models.spec import Activation, Experts


@dataclass(frozen=True)
class MLP:
    gate_up_proj: Matrix  # [2 * intermediate, hidden]
    down_proj: Matrix  # [hidden, intermediate]
    activation: Activation

    def forward(self, hidden: Tensor, kernels: Kernels, ops: LinearOps, lora: LayerLora) -> Tensor:
        if "gate_up_proj" not in lora.matrices and ops.fuses_activation(len(hidden), self.gate_up_proj):
            gated = ops.gated(hidden, self.gate_up_proj, self.activation)
        else:
            gate_up = lora.add("gate_up_proj", hidden, ops.linear(hidden, self.gate_up_proj))
            gated = kernels.act_and_mul(gate_up, self.activation)
            del gate_up  # the memory plan does not count it during the down projection
        return lora.add("down_proj", gated, ops.linear(gated, self.down_proj))


@dataclass(frozen=True)
class MoE:
    gate_up_proj: Matrix  # [experts, 2 * intermediate, hidden]
    down_proj: Matrix  # [experts, hidden, intermediate]
    activation: Activation
    router: Tensor  # [experts, hidden]
    experts: Experts

    def forward(self, hidden: Tensor, kernels: Kernels, ops: LinearOps, lora: LayerLora) -> Tensor:
        """`lora` is unused, because adapters that target experts are refused when they are read."""
        topk_weights, topk_ids = (
            ops.linear(hidden, self.router).softmax(1, torch.float32).topk(self.experts.top_k)
        )
        if self.experts.renormalize:
            topk_weights /= topk_weights.sum(1, keepdim=True)
        activate = partial(kernels.act_and_mul, activation=self.activation)
        return ops.experts(hidden, topk_ids, topk_weights, self.gate_up_proj, self.down_proj, activate)
