"""The feed-forward sublayers: an MLP, and mixtures of experts (MoE). Each states its weights."""

from typing import Literal

import msgspec

from loaders.models.shard import Axis, Shard, Span
from loaders.models.weights import ANY_EXPERT, Linear, Part, Routing, Vector, Weights

# `clamped_swiglu` is gpt-oss's: g * sigmoid(1.702 * g) * (u + 1), with g clamped to 7 and u to -7 and 7.
Activation = Literal["silu", "gelu_tanh", "clamped_swiglu", "relu2"]


def is_gated(activation: Activation) -> bool:
    """An MLP with `relu2` has no gate projection, so its `gate_up_proj` is the up projection alone."""
    return activation != "relu2"


def activated_width(gate_up_width: int, activation: Activation | None) -> int:
    return gate_up_width // 2 if activation and is_gated(activation) else gate_up_width


class MLP(msgspec.Struct, frozen=True, tag=True):
    intermediate_size: int
    activation: Activation = "silu"
    module: str = "mlp"
    fused_on_disk: bool = False  # the checkpoint has one gate_up_proj

    @property
    def axes(self) -> tuple[Axis]:
        return (Axis("intermediate", self.intermediate_size),)

    def weights(self, hidden_size: int, shard: Shard) -> Weights:
        size, channels = self.intermediate_size, shard.span(*self.axes)
        names = ("gate_proj", "up_proj") if is_gated(self.activation) else ("up_proj",)
        parts = [Part(f"{self.module}.{name}", size, (channels,)) for name in names]
        if self.fused_on_disk:
            halves = channels, channels.shifted(size)
            parts = [Part(f"{self.module}.gate_up_proj", 2 * size, (rows,)) for rows in halves]
        down = Part.whole(f"{self.module}.down_proj", hidden_size)
        return {"gate_up_proj": Linear.of(hidden_size, *parts), "down_proj": Linear((down,), channels, size)}


class Scoring(msgspec.Struct, frozen=True):
    """How a router's logits become scores. A token takes the best experts, weighted by their scores."""

    function: Literal["softmax", "sigmoid"] = "softmax"
    # Experts form equal groups, and only the `top_groups` whose best two experts add up to most take part.
    num_groups: int = 1
    top_groups: int = 1
    scaling_factor: float = 1.0  # multiplies the top-k weights after they are renormalized
    soft_cap: float = 0.0  # of the logits; 0 turns it off

    @property
    def is_grouped(self) -> bool:
        return self.top_groups < self.num_groups


class MoE(msgspec.Struct, frozen=True, tag=True):
    """Tensor parallelism splits the experts by index or by channel, and leaves the other axis whole."""

    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert
    activation: Activation = "silu"
    renormalize: bool = True  # the top-k weights are scaled to sum to 1
    bias: bool = False  # on the router and the experts
    scoring: Scoring = Scoring()
    # The name of a vector that is added to the scores to choose the experts, but not to weight them.
    correction_bias: str | None = None
    shared: MLP | None = None  # an expert for every token
    shared_gate: bool = False  # a sigmoid gate weights the shared expert
    latent_size: int = 0  # If set, the routed experts work in this width, between two projections.
    module: str = "mlp.experts"
    router_module: str = "mlp.gate"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def __post_init__(self) -> None:
        if self.top_k > self.num_experts:
            raise ValueError(f"num_experts_per_tok is {self.top_k}, of only {self.num_experts} experts")
        groups, top_groups = self.scoring.num_groups, self.scoring.top_groups
        if top_groups > groups:
            raise ValueError(f"topk_group is {top_groups}, but n_group is only {groups}")
        group_size, rest = divmod(self.num_experts, groups)
        if self.scoring.is_grouped and (rest or group_size < 2):
            raise ValueError(f"{self.num_experts} experts do not form {groups} equal groups of 2 or more")
        if self.top_k > self.max_top_k:
            raise ValueError(f"{top_groups} groups of {group_size} have fewer than {self.top_k} experts")

    @property
    def axes(self) -> tuple[Axis, ...]:
        own = Axis("experts", self.num_experts), Axis("expert_intermediate", self.intermediate_size)
        return own + (self.shared.axes if self.shared else ())

    @property
    def max_top_k(self) -> int:
        """The experts that are left to choose from in a token's groups."""
        return self.num_experts * self.scoring.top_groups // self.scoring.num_groups

    def held_experts(self, shard: Shard) -> Span:
        return shard.span(self.axes[0])

    def weights(self, hidden_size: int, shard: Shard) -> Weights:
        held, channels = self.held_experts(shard), shard.span(self.axes[1])
        gate, up, down = (f"{self.module}.{ANY_EXPERT}.{name}" for name in self.projections)
        size, routing = self.intermediate_size, Routing(held, self.num_experts, self.top_k)
        router = Part.whole(self.router_module, self.num_experts)
        width, names = self.latent_size or hidden_size, (gate, up) if is_gated(self.activation) else (up,)
        gate_up = Linear.of(width, *(Part(name, size, (channels,)) for name in names), bias=self.bias)
        weights: Weights = {
            "router": Linear.of(hidden_size, router, bias=self.bias, stays_packed=False),
            "experts_gate_up": gate_up._replace(routing=routing),
            "experts_down": Linear((Part.whole(down, width),), channels, size, self.bias, routing),
        }
        if self.latent_size:  # Every shard holds both whole, which saves an all-reduce.
            weights["to_latent"] = Linear.of(hidden_size, Part.whole("mlp.fc1_latent_proj", width))
            weights["from_latent"] = Linear.of(width, Part.whole("mlp.fc2_latent_proj", hidden_size))
        if self.correction_bias:
            weights["correction_bias"] = Vector.whole(self.correction_bias, self.num_experts)
        if self.shared:
            weights |= self.shared.weights(hidden_size, shard) | self._combining_weights(hidden_size)
        return weights

    def _combining_weights(self, hidden_size: int) -> Weights:
        gate = Part.whole("mlp.shared_expert_gate", 1)
        return {"shared_gate": Linear.of(hidden_size, gate, stays_packed=False)} if self.shared_gate else {}


class ParallelMoE(MoE, frozen=True):
    """Gemma 4's experts. `shared` is a dense MLP beside them, and each of the two has its own norms."""

    module: str = "experts"
    router_module: str = "router.proj"

    def _combining_weights(self, hidden_size: int) -> Weights:
        return {
            "router_scale": Vector.whole("router.scale", hidden_size),
            "expert_scales": Vector.whole("router.per_expert_scale", self.num_experts),
            "pre_experts_norm": Vector.norm("pre_feedforward_layernorm_2", hidden_size),
            "post_shared_norm": Vector.norm("post_feedforward_layernorm_1", hidden_size),
            "post_experts_norm": Vector.norm("post_feedforward_layernorm_2", hidden_size),
        }


FFN = MLP | MoE | ParallelMoE
