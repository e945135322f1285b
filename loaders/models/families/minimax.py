"""MiniMax-M2, which has Mixtral's experts with sigmoid routing, and normalizes all heads together."""

from typing import Literal

from msgspec.structs import replace

from loaders.models.families.llama import SmallCount
from loaders.models.families.mistral import MixtralConfig
from loaders.models.ffn import MoE, Scoring
from loaders.models.mixers import Attention
from loaders.models.rope import Count, Positive, rotary_share


class MiniMaxM2Config(MixtralConfig):
    family = replace(MixtralConfig.family, output_format="think", end_tokens=("[e~[",))

    max_position_embeddings: Count = 196608
    head_dim: Count | None = 128
    rope_theta: Positive = 5e6
    rms_norm_eps: Positive = 1e-6
    num_local_experts: SmallCount = 256
    num_experts_per_tok: SmallCount = 8
    rotary_dim: Count | None = None  # The published configs have only this, which transformers overlooks.
    # The rest are read only to refuse other values, which transformers would ignore.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    qk_norm_type: Literal["per_layer"] = "per_layer"
    shared_intermediate_size: Literal[0] = 0

    def __post_init__(self) -> None:
        if self.rotary_dim and self.head_dim and not self.partial_rotary_factor:
            self.partial_rotary_factor = rotary_share(self.rotary_dim, self.head_dim)

    def is_sliding(self, index: int) -> bool:
        return False

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qk_norm="all_heads")

    def ffn(self, index: int) -> MoE:
        bias = "block_sparse_moe.e_score_correction_bias"
        return replace(super().ffn(index), scoring=Scoring("sigmoid"), correction_bias=bias)
