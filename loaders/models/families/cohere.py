"""Command R, which uses LayerNorm and runs attention and the MLP in parallel, and Command R7B and A."""

from msgspec.structs import replace

from loaders.models.families.llama import SLIDING, CountOrZero, LlamaConfig
from loaders.models.mixers import Attention
from loaders.models.rope import Count, Positive
from loaders.models.spec import Family, ModelSpec


class CohereConfig(LlamaConfig):
    family = Family(norm="layer", interleaved_rope=True)
    norm_layout = "parallel"

    max_position_embeddings: Count = 8192
    tie_word_embeddings: bool = True
    rope_theta: Positive = 5e5
    logit_scale: Positive = 0.0625
    layer_norm_eps: Positive = 1e-5
    use_qk_norm: bool = False

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qk_norm="per_head" if self.use_qk_norm else None)

    def to_spec(self) -> ModelSpec:
        return replace(super().to_spec(), norm_eps=self.layer_norm_eps)


class Cohere2Config(CohereConfig):
    """Most layers have a sliding window, and only those have RoPE."""

    family = replace(CohereConfig.family, output_format="cohere")

    rope_theta: Positive = 1e4
    sliding_window: CountOrZero | None = 4096
    sliding_window_pattern: Count = 4  # the last layer of each such period has full attention

    def is_sliding(self, index: int) -> bool:
        return self.has_layer_type(index, SLIDING, (index + 1) % self.sliding_window_pattern > 0)

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        return replace(attention, uses_rope=attention.sliding_window > 0, qk_norm=None)
