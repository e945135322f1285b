"""Gemma 2 and 3, which have four norms in a layer and mix sliding and full attention."""

from msgspec.structs import replace

from loaders.models.families.llama import SLIDING, CountOrZero, LlamaConfig, SmallCount
from loaders.models.mixers import Attention
from loaders.models.rope import Count, Positive
from loaders.models.spec import Family, ModelSpec


class Gemma2Config(LlamaConfig):
    family = Family(norm="rms_plus_one", scaled_embeddings=True, overflows_float16=True)
    norm_layout = "sandwich"

    max_position_embeddings: Count = 8192
    num_attention_heads: SmallCount = 8
    num_key_value_heads: SmallCount | None = 4
    head_dim: Count | None = 256
    tie_word_embeddings: bool = True
    hidden_activation: str | None = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive | None = 256
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0
    sliding_window: CountOrZero | None = 4096
    sliding_window_pattern: Count = 2  # the last layer of each such period has full attention

    def __post_init__(self) -> None:
        self.hidden_act = self.hidden_activation or self.hidden_act

    def is_sliding(self, index: int) -> bool:
        return self.has_layer_type(index, SLIDING, (index + 1) % self.sliding_window_pattern > 0)

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        scale = (self.query_pre_attn_scalar or attention.head_dim) ** -0.5
        return replace(attention, scale=scale, soft_cap=self.attn_logit_softcapping or 0.0)

    def to_spec(self) -> ModelSpec:
        return replace(super().to_spec(), final_logit_softcapping=self.final_logit_softcapping or 0.0)


class Gemma3Config(Gemma2Config):
    family = replace(Gemma2Config.family, multimodal_type="gemma3")

    max_position_embeddings: Count = 131072
    vocab_size: Count = 262208
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Count = 6
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qk_norm="shared")

    def to_spec(self) -> ModelSpec:
        spec, parameters = super().to_spec(), self.rope_parameters_of(SLIDING)
        head_dim = self.head_dim or spec.attention.head_dim
        return replace(spec, sliding_rope=self.read_rope(self.rope_local_base_freq, parameters, head_dim))
