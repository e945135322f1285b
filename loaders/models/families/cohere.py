"""Command R, which uses LayerNorm and runs attention and the MLP in parallel."""

from msgspec.structs import replace

from loaders.models.families.llama import LlamaConfig
from loaders.models.rope import Count, Positive
from loaders.models.spec import Family, ModelSpec


class CohereConfig(LlamaConfig):
    family = Family(norm="layer", layer_layout="parallel", interleaved_rope=True)

    max_position_embeddings: Count = 8192
    tie_word_embeddings: bool = True
    rope_theta: Positive = 5e5
    logit_scale: Positive = 0.0625
    layer_norm_eps: Positive = 1e-5
    use_qk_norm: bool = False

    def to_spec(self) -> ModelSpec:
        spec = replace(super().to_spec(), norm_eps=self.layer_norm_eps)
        return replace(spec, qk_norm="per_head") if self.use_qk_norm else spec
