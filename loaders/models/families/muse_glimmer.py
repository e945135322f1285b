"""Muse Glimmer, which has Gemma's four norms, gated attention, and RoPE only in its sliding layers."""

from msgspec.structs import replace

from loaders.models.families.llama import SLIDING, CountOrZero, LlamaConfig, SmallCount
from loaders.models.mixers import Attention, OutputGate
from loaders.models.rope import Count, Positive
from loaders.models.spec import Family, ModelSpec


class MuseGlimmerConfig(LlamaConfig):
    family = Family(
        norm="rms_plus_one",
        plain_final_norm=True,
        normalized_embeddings=True,
        multimodal_type="muse_glimmer",
        output_format="muse_glimmer",
    )
    norm_layout = "sandwich"

    max_position_embeddings: Count = 131072
    num_key_value_heads: SmallCount | None = 2
    head_dim: Count | None = 128
    hidden_activation: str = "silu"
    rms_norm_eps: Positive = 1e-5
    post_norm_eps: Positive = 1e-8
    sliding_window: CountOrZero | None = 2048
    layer_rope_theta: list[float] | None = None  # A layer with 0 has no RoPE.
    qk_scale_factor: Positive = 3.87
    output_multiplier: Positive = 26**-0.5
    final_logit_softcapping: Positive = 20.0

    def __post_init__(self) -> None:
        self.hidden_act, self.logit_scale = self.hidden_activation, self.output_multiplier

    def is_sliding(self, index: int) -> bool:
        return self.has_layer_type(index, SLIDING, self._is_local_by_default(index))

    def attention(self, index: int) -> Attention:
        if self.attention_bias:
            raise ValueError("attention_bias is not supported beside an output gate that has no bias")
        attention = super().attention(index)
        return replace(
            attention,
            scale=attention.scale * self.qk_scale_factor,
            uses_rope=bool(self.of_layer(index, "layer_rope_theta", self._is_local_by_default(index))),
            qk_norm="unweighted",
            output_gate=OutputGate("self_attn.gate_proj"),
        )

    def to_spec(self) -> ModelSpec:
        spec = super().to_spec()
        if set(self.layer_rope_theta or ()) - {0, spec.rope.rope_theta}:
            raise ValueError("each entry of layer_rope_theta must be 0 or rope_theta")
        return replace(
            spec, post_norm_eps=self.post_norm_eps, final_logit_softcapping=self.final_logit_softcapping
        )

    def _is_local_by_default(self, index: int) -> bool:
        """The last layer, and every fourth before it, is global."""
        return (self.num_hidden_layers - 1 - index) % 4 > 0
