"""The language models of Qwen2.5-VL and Qwen3-VL. For text, M-RoPE is plain RoPE."""

from typing import Any

from loaders.models.families.llama import SmallCount
from loaders.models.families.qwen import Qwen2Config, Qwen3Config, Qwen3MoeConfig
from loaders.models.rope import Count, Positive, Rope
from loaders.models.spec import Family


class Qwen25VlConfig(Qwen2Config):
    family = Family(multimodal_type="qwen2_5_vl")
    may_lack_text_config = True

    num_key_value_heads: SmallCount | None = 8
    max_window_layers: int = 80
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6

    def read_rope(self, theta: float, parameters: dict[str, Any], head_dim: int) -> Rope:
        """It was published with the rope_type `mrope`, which scales nothing."""
        plain = {key: value for key, value in parameters.items() if value != "mrope"}
        return super().read_rope(theta, plain, head_dim)


class Qwen3VlConfig(Qwen3Config):
    family = Family(multimodal_type="qwen3_vl")

    max_position_embeddings: Count = 128000
    rope_theta: Positive = 5e5


class Qwen3VlMoeConfig(Qwen3MoeConfig):
    family = Family(multimodal_type="qwen3_vl_moe")

    max_position_embeddings: Count = 128000
    rope_theta: Positive = 5e5
    tie_word_embeddings: bool = True
    moe_intermediate_size: Count = 1408
    num_experts: SmallCount = 60
    num_experts_per_tok: SmallCount = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.norm_topk_prob, self.use_sliding_window = True, False
