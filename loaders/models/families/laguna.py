"""Laguna, whose sliding layers have their own RoPE and number of heads. Attention has a softplus gate."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from loaders.models.families.llama import FULL, SLIDING, CountOrZero, LlamaConfig, SmallCount
from loaders.models.ffn import FFN, MLP, MoE, Scoring
from loaders.models.mixers import Attention, OutputGate
from loaders.models.rope import Count, Positive
from loaders.models.spec import Family, ModelSpec


class LagunaConfig(LlamaConfig):
    family = Family(
        renames=((r"\.shared_expert\.", ".shared_experts."), (r"\.mlp\.experts$", ".mlp.gate")),
        output_format="think",
        end_tokens=("〈|EOS|〉", "</assistant>"),
    )

    max_position_embeddings: Count = 131072
    num_key_value_heads: SmallCount | None = 8
    num_attention_heads_per_layer: list[SmallCount] | None = None
    head_dim: Count | None = 128
    sliding_window: CountOrZero | None = 512
    swa_rope_parameters: dict[str, Any] | None = None  # the first configs' name for the sliding layers' RoPE
    gating: bool | Literal["per-head", "per-element"] = True
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: SmallCount = 256
    num_experts_per_tok: SmallCount = 8
    norm_topk_prob: bool = True
    moe_routed_scaling_factor: Positive = 1.0
    moe_router_logit_softcapping: Annotated[float, msgspec.Meta(ge=0, lt=1e30)] = 0.0
    moe_apply_router_weight_on_input: bool = False

    def __post_init__(self) -> None:
        if self.moe_apply_router_weight_on_input or self.attention_bias or not self.gating:
            raise ValueError(
                "Laguna runs only with gating, and without attention_bias or moe_apply_router_weight_on_input"
            )
        if not self.rope_parameters:
            full = {"rope_theta": 5e5, "partial_rotary_factor": 0.5}
            self.rope_parameters = {FULL: full, SLIDING: {"rope_theta": 1e4, "partial_rotary_factor": 1.0}}

    def is_sliding(self, index: int) -> bool:
        return self.has_layer_type(index, SLIDING, False)

    def num_heads(self, index: int) -> int:
        return self.of_layer(index, "num_attention_heads_per_layer", self.num_attention_heads)

    def attention(self, index: int) -> Attention:
        gate = OutputGate("self_attn.g_proj", "softplus", per_head=self.gating != "per-element")
        return replace(super().attention(index), qk_norm="shared", output_gate=gate)

    def ffn(self, index: int) -> FFN:
        if self.of_layer(index, "mlp_layer_types", "sparse" if index else "dense") == "dense":
            return super().ffn(index)
        scale, cap = self.moe_routed_scaling_factor, self.moe_router_logit_softcapping
        return MoE(
            self.num_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            self.activation,
            self.norm_topk_prob,
            scoring=Scoring("sigmoid", scaling_factor=scale, soft_cap=cap),
            correction_bias="mlp.experts.e_score_correction_bias",
            shared=MLP(self.shared_expert_intermediate_size, self.activation, "mlp.shared_expert"),
        )

    def to_spec(self) -> ModelSpec:
        spec = super().to_spec()
        if parameters := self.swa_rope_parameters or self.rope_parameters_of(SLIDING):
            return replace(spec, sliding_rope=self.read_rope(1e4, parameters, spec.attention.head_dim))
        return spec
