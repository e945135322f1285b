"""Gemma 2 and 3, which have four norms in a layer and mix sliding and full attention."""

from collections.abc import Iterable

from msgspec.structs import replace

from loaders.models.families.llama import SLIDING, LlamaConfig, SmallCount, Window
from loaders.models.rope import Count, Positive
from loaders.models.spec import Family, ModelSpec


class Gemma2Config(LlamaConfig):
    family = Family(
        norm="rms_plus_one", layer_layout="sandwich", scaled_embeddings=True, overflows_float16=True
    )

    max_position_embeddings: Count = 8192
    num_attention_heads: SmallCount = 8
    num_key_value_heads: SmallCount | None = 4
    head_dim: Count | None = 256
    tie_word_embeddings: bool = True
    hidden_activation: str | None = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive | None = 256
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0
    sliding_window: Window | None = 4096
    sliding_window_pattern: Count = 2  # the last layer of each such period has full attention

    def __post_init__(self) -> None:
        self.hidden_act = self.hidden_activation or self.hidden_act

    def sliding_layers(self) -> Iterable[int]:
        layers = range(self.num_hidden_layers)
        return self.layer_types_or(layer for layer in layers if (layer + 1) % self.sliding_window_pattern)

    def to_spec(self) -> ModelSpec:
        return replace(
            super().to_spec(),
            query_pre_attn_scalar=self.query_pre_attn_scalar,
            attn_logit_softcapping=self.attn_logit_softcapping or 0.0,
            final_logit_softcapping=self.final_logit_softcapping or 0.0,
        )


class Gemma3Config(Gemma2Config):
    family = replace(Gemma2Config.family, multimodal_type="gemma3")

    max_position_embeddings: Count = 131072
    vocab_size: Count = 262208
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Count = 6
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4

    def to_spec(self) -> ModelSpec:
        spec = super().to_spec()
        rope = self.read_rope(self.rope_local_base_freq, self.rope_parameters_of(SLIDING), spec.head_dim)
        return replace(spec, qk_norm="shared", sliding_rope=rope)
