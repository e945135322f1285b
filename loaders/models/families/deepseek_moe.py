"""DeepSeek-V3's mixture of experts and MTP head, whose config keys GLM and others have adopted."""

from typing import Literal

from msgspec.structs import replace

from loaders.models.families.llama import LlamaConfig, SmallCount, SmallCountOrZero
from loaders.models.ffn import FFN, MLP, MoE, Scoring
from loaders.models.rope import Count, Positive
from loaders.models.spec import LayerSpec, ModelSpec

_MTP_MODULES = {
    r"layers\.0": "",
    "fc": ".eh_proj",
    "pre_fc_norm_embedding": ".enorm",
    "pre_fc_norm_hidden": ".hnorm",
    "norm": ".shared_head.norm",
}


class DeepseekMoeConfig(LlamaConfig, kw_only=True):
    """The first layers are dense. The others have sigmoid routing and a shared expert without a gate."""

    moe_intermediate_size: Count = 2048
    n_routed_experts: SmallCount = 256
    n_shared_experts: SmallCountOrZero = 1
    num_experts_per_tok: SmallCount = 8
    n_group: SmallCount = 8
    topk_group: SmallCount = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    first_k_dense_replace: SmallCountOrZero = 3
    # The next two are read only to refuse other values, which transformers would ignore.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    def ffn(self, index: int) -> FFN:
        return super().ffn(index) if index < self.first_k_dense_replace else self.moe()

    def moe(self) -> MoE:
        size, shared = self.moe_intermediate_size, None
        if self.n_shared_experts:
            shared = MLP(self.n_shared_experts * size, self.activation, "mlp.shared_experts")
        return MoE(
            self.n_routed_experts,
            self.num_experts_per_tok,
            size,
            self.activation,
            self.norm_topk_prob,
            scoring=Scoring("sigmoid", self.n_group, self.topk_group, self.routed_scaling_factor),
            correction_bias="mlp.gate.e_score_correction_bias",
            shared=shared,
        )

    def mtp_layer(self) -> LayerSpec | None:
        return replace(self.layer(self.num_hidden_layers - 1), ffn=self.moe())

    def to_spec(self) -> ModelSpec:
        """The MTP head is stored as one more layer, beside copies of the embedding and of lm_head."""
        spec, layer = super().to_spec(), f"model.layers.{self.num_hidden_layers}"
        head = tuple((rf"^mtp\.{module}\b", layer + stored) for module, stored in _MTP_MODULES.items())
        return replace(spec, family=replace(spec.family, renames=spec.family.renames + head))
