"""GLM-4, which has four norms in a layer, and its successor GLM-4.5, which is a mixture of experts."""

from msgspec.structs import replace

from loaders.models.families.deepseek_moe import DeepseekMoeConfig
from loaders.models.families.llama import LlamaConfig, SmallCount, SmallCountOrZero
from loaders.models.ffn import MLP
from loaders.models.mixers import Attention
from loaders.models.rope import Count, Positive
from loaders.models.spec import Family

# A reply ends with the marker of the role that speaks next.
GLM_END_TOKENS = ("<|endoftext|>", "<|user|>", "<|observation|>")


class Glm4Config(LlamaConfig):
    family = Family(interleaved_rope=True, output_format="think", end_tokens=GLM_END_TOKENS)
    norm_layout = "glm_sandwich"

    max_position_embeddings: Count = 131072
    num_key_value_heads: SmallCount | None = 2
    head_dim: Count | None = 128
    rms_norm_eps: Positive = 1.5625e-7
    attention_bias: bool = True
    partial_rotary_factor: float | None = 0.5

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), o_proj_bias=False)

    def ffn(self, index: int) -> MLP:
        return MLP(self.intermediate_size, self.activation, fused_on_disk=True)


class Glm4MoeConfig(DeepseekMoeConfig, kw_only=True):
    family = Family(output_format="think", end_tokens=GLM_END_TOKENS)

    max_position_embeddings: Count = 131072
    num_key_value_heads: SmallCount | None = 8
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: float | None = 0.5
    use_qk_norm: bool = False
    moe_intermediate_size: Count = 1408
    n_routed_experts: SmallCount = 128
    n_group: SmallCount = 1
    topk_group: SmallCount = 1
    routed_scaling_factor: Positive = 1.0
    first_k_dense_replace: SmallCountOrZero = 1

    def attention(self, index: int) -> Attention:
        return replace(
            super().attention(index), qk_norm="shared" if self.use_qk_norm else None, o_proj_bias=False
        )
