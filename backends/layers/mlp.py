"""The feed-forward part of a layer: an MLP, or a mixture of experts (MoE)."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from backends.kernels.interface import Experts, LinearInput, Norm, SharedExpert
from backends.layers.context import ForwardContext
from backends.layers.lora import LayerLora
from backends.quantization.packed import Matrix
from loaders.models.ffn import Activation, is_gated


@dataclass(frozen=True)
class MLP:
    gate_up_proj: Matrix  # [2 * intermediate, hidden], or the up projection alone if there is no gate
    down_proj: Matrix  # [hidden, intermediate]
    activation: Activation

    def forward(self, hidden: LinearInput, context: ForwardContext, lora: LayerLora) -> Tensor:
        ops, kernels = context.ops, context.kernels
        gated: LinearInput
        may_fuse = is_gated(self.activation) and "gate_up_proj" not in lora.matrices
        if may_fuse and ops.fuses_activation(len(hidden), self.gate_up_proj):
            gated = ops.gated(hidden, self.gate_up_proj, self.activation)
        else:
            gate_up = lora.add("gate_up_proj", hidden, ops.linear(hidden, self.gate_up_proj))
            if "down_proj" not in lora.matrices and ops.quantizes_inputs(len(hidden), self.down_proj):
                gated = kernels.act_and_mul_fp8(gate_up, self.activation)
            else:
                gated = kernels.act_and_mul(gate_up, self.activation)
            del gate_up  # the memory plan does not count it during the down projection
        return lora.add("down_proj", gated, ops.linear(gated, self.down_proj))


@dataclass(frozen=True, kw_only=True)
class RoutedExperts:
    """They take no LoRA, because adapters that target experts are refused when they are read."""

    router: Matrix  # [experts, hidden]
    router_bias: Tensor | None
    experts: Experts

    def forward(
        self,
        hidden: Tensor,
        router_input: Tensor,
        context: ForwardContext,
        shared: SharedExpert | None = None,
    ) -> Tensor:
        logits = context.ops.linear(router_input, self.router, self.router_bias)
        try:
            return context.ops.moe(hidden, logits, self.experts, shared)
        finally:  # The engine goes on after a step that ran out of memory.
            if cache := self.experts.weights.cache:
                cache.release()


@dataclass(frozen=True)
class MoE:
    experts: RoutedExperts
    mlp: MLP | None = None  # the shared expert
    mlp_gate: Tensor | None = None  # [1, hidden]

    def forward(self, hidden: Tensor, context: ForwardContext, lora: LayerLora) -> Tensor:
        shared = SharedExpert(self.mlp.forward(hidden, context, lora), self.mlp_gate) if self.mlp else None
        return self.experts.forward(hidden, hidden, context, shared)


@dataclass(frozen=True, kw_only=True)
class LatentMoE(MoE):
    """The routed experts work in a narrower space than the router and the shared expert."""

    to_latent: Matrix
    from_latent: Matrix

    def forward(self, hidden: Tensor, context: ForwardContext, lora: LayerLora) -> Tensor:
        latent = lora.add("to_latent", hidden, context.ops.linear(hidden, self.to_latent))
        latent = self.experts.forward(latent, hidden, context)
        output = lora.add("from_latent", latent, context.ops.linear(latent, self.from_latent))
        del latent
        return output.add_(self.mlp.forward(hidden, context, lora)) if self.mlp else output


@dataclass(frozen=True, kw_only=True)
class ParallelMoE:
    """Gemma 4's experts beside a dense MLP. Each output is normalized, so each has its own all-reduce."""

    experts: RoutedExperts
    mlp: MLP
    router_norm: Norm
    pre_experts_norm: Norm
    post_experts_norm: Norm
    post_mlp_norm: Norm

    def forward(self, normed: Tensor, residual: Tensor, context: ForwardContext, lora: LayerLora) -> Tensor:
        """Unlike the other FFNs, returns the sum over all shards."""
        normalize = partial(context.kernels.add_and_norm, residual, None)
        routed = self.experts.forward(normalize(self.pre_experts_norm), normalize(self.router_norm), context)
        routed = context.all_reduce(routed, self.post_experts_norm)
        return routed.add_(context.all_reduce(self.mlp.forward(normed, context, lora), self.post_mlp_norm))
