"""DeepSeek-V3, and the families that share its multi-head latent attention: GLM-4.7-Flash and Mistral 4."""

from typing import Any, Literal

from msgspec.structs import replace

from loaders.models.families.deepseek_moe import DeepseekMoeConfig
from loaders.models.families.glm4 import GLM_END_TOKENS
from loaders.models.families.llama import LlamaConfig, SmallCount, SmallCountOrZero
from loaders.models.ffn import FFN, MLP, MoE
from loaders.models.mixers import MLA
from loaders.models.rope import Count, Positive, Rope, rotary_share
from loaders.models.spec import Family, LayerSpec


class DeepseekV3Config(DeepseekMoeConfig, kw_only=True):
    family = Family(output_format="think")

    max_position_embeddings: Count = 4096
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True

    def layer(self, index: int) -> LayerSpec:
        mixer = MLA(
            self.num_attention_heads,
            self.q_lora_rank or 0,
            self.kv_lora_rank,
            self.qk_nope_head_dim,
            self.qk_rope_head_dim,
            self.v_head_dim,
            self.rope_interleave,
            self.attention_bias,
        )
        return LayerSpec(mixer, self.ffn(index))

    def read_rope(self, theta: float, parameters: dict[str, Any], head_dim: int) -> Rope:
        share = rotary_share(self.qk_rope_head_dim, head_dim)
        return super().read_rope(theta, parameters | {"partial_rotary_factor": share}, head_dim)


class Glm4MoeLiteConfig(DeepseekV3Config, kw_only=True):
    family = Family(output_format="think", end_tokens=GLM_END_TOKENS)

    max_position_embeddings: Count = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    moe_intermediate_size: Count = 1536
    n_routed_experts: SmallCount = 64
    num_experts_per_tok: SmallCount = 4
    n_group: SmallCount = 1
    topk_group: SmallCount = 1
    routed_scaling_factor: Positive = 1.8
    first_k_dense_replace: SmallCountOrZero = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def ffn(self, index: int) -> FFN:
        default = "dense" if index < self.first_k_dense_replace else "sparse"
        is_dense = self.of_layer(index, "mlp_layer_types", default) == "dense"
        return MLP(self.intermediate_size, self.activation) if is_dense else self.moe()


class Mistral4Config(DeepseekV3Config, kw_only=True):
    family = Family(multimodal_type="mistral3", output_format="mistral")

    max_position_embeddings: Count = 1048576
    q_lora_rank: Count | None = 1024
    kv_lora_rank: Count = 256
    qk_nope_head_dim: Count = 64
    n_routed_experts: SmallCount = 128
    num_experts_per_tok: SmallCount = 4
    n_group: SmallCount = 1
    topk_group: SmallCount = 1
    routed_scaling_factor: Positive = 1.0
    first_k_dense_replace: SmallCountOrZero = 0

    def __post_init__(self) -> None:
        if not (self.rope_parameters or self.rope_scaling):
            self.rope_parameters = {
                "rope_type": "yarn",
                "factor": 128.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "original_max_position_embeddings": 8192,
                "llama_4_scaling_beta": 0.1,
            }

    def moe(self) -> MoE:
        moe = super().moe()
        return replace(moe, scoring=replace(moe.scoring, function="softmax"), correction_bias=None)

    mtp_layer = LlamaConfig.mtp_layer  # It has no MTP head.
