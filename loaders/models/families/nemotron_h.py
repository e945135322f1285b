"""Nemotron-H, Nemotron Nano 2 and Nemotron 3. Each layer is Mamba2, attention, an MLP or experts alone."""

from typing import Literal

from msgspec.structs import replace

from loaders.models.families.llama import LlamaConfig, SmallCount, SmallCountOrZero
from loaders.models.ffn import MLP, Activation, MoE, Scoring
from loaders.models.mixers import Attention, Mamba2
from loaders.models.rope import Count, Positive
from loaders.models.spec import Family, LayerSpec, ModelSpec

# The letters of hybrid_override_pattern, by the names that a list of layers may have for them.
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
_LETTERS |= {"moe": "E", "mlp": "-"}
_UNLIMITED = 1e38  # Configs spell infinity as Infinity, as 1e308, or as an object with the key __float__.


class NemotronHConfig(LlamaConfig, kw_only=True):
    """Time steps have no floor, as in NVIDIA's code. transformers 5.17 raises a prompt's to time_step_min."""

    family = Family(
        renames=(
            (r"^mtp\.fc\b", "mtp.layers.0.eh_proj"),
            (r"^mtp\.pre_fc_norm_([eh])\w+", r"mtp.layers.0.\1norm"),
            (r"^mtp\.norm\b", "mtp.layers.1.final_layernorm"),
            (r"^mtp\.layers\.0\.(?=mlp|post_attention)", "mtp.layers.1."),
            (r"\.(input|post_attention)_layernorm\b", ".norm"),
            (r"\.(mamba|self_attn|mlp)\b", ".mixer"),
            (r"\.embed_tokens\b", ".embeddings"),
            (r"^model\.norm\b", "model.norm_f"),
            (r"^model\.", "backbone."),
        ),
        output_format="think",
        end_tokens=("<|im_end|>", "<SPECIAL_12>", "</s>"),
    )

    num_hidden_layers: int = 0  # The pattern's length replaces it.
    hybrid_override_pattern: str = "ME*-"
    layers_block_type: list[str] | None = None
    num_nextn_predict_layers: SmallCountOrZero = 0
    mtp_hybrid_override_pattern: str = "*E"
    mtp_layers_block_type: list[str] | None = None
    intermediate_size: Count = 21504
    head_dim: Count | None = 128
    num_key_value_heads: SmallCount | None = 8
    max_position_embeddings: Count = 4096
    layer_norm_epsilon: Positive = 1e-5
    mamba_num_heads: SmallCount = 128
    mamba_head_dim: Count = 64
    n_groups: SmallCount = 8
    ssm_state_size: Count = 128
    conv_kernel: Count = 4
    use_conv_bias: bool = True
    n_routed_experts: SmallCount = 8
    num_experts_per_tok: SmallCount = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None
    n_group: SmallCount = 1
    topk_group: SmallCount = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0
    # The rest are read only to refuse other values.
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    use_bias: bool = False
    time_step_limit: tuple[float, float | dict[str, str]] | None = None

    def to_spec(self) -> ModelSpec:
        lowest, highest = self.time_step_limit or (0, _UNLIMITED)
        if self.use_bias or lowest or (isinstance(highest, float) and highest < _UNLIMITED):
            raise ValueError(f"{'use_bias' if self.use_bias else 'time_step_limit'} is not supported")
        pattern = _pattern(self.layers_block_type or self.layer_types, self.hybrid_override_pattern)
        if len(pattern) > 1024 or "*" not in pattern or not {"E", "-"} & set(pattern):
            raise ValueError("the layers must include attention and an FFN, and number at most 1,024")
        config = replace(self, hybrid_override_pattern=pattern, num_hidden_layers=len(pattern))
        return replace(LlamaConfig.to_spec(config), norm_eps=self.layer_norm_epsilon)

    @property
    def activation(self) -> Activation:
        return self.mlp_hidden_act

    def layer(self, index: int) -> LayerSpec:
        letter = self.hybrid_override_pattern[index]
        if letter in "M*":
            return LayerSpec(self.mamba() if letter == "M" else self.attention(index), None)
        return LayerSpec(None, self.moe() if letter == "E" else self.ffn(index))

    def mtp_layer(self) -> LayerSpec | None:
        """The head is stored as two layers."""
        if not self.num_nextn_predict_layers:
            return None
        if (pattern := _pattern(self.mtp_layers_block_type, self.mtp_hybrid_override_pattern)) != "*E":
            raise ValueError(f"an MTP head must be attention and then experts (*E), not {pattern!r:.40}")
        return LayerSpec(self.attention(0), self.moe())

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), uses_rope=False, qkv_bias=False, o_proj_bias=False)

    def mamba(self) -> Mamba2:
        sizes = self.n_groups, self.mamba_num_heads, self.ssm_state_size, self.mamba_head_dim
        return Mamba2(*sizes, self.conv_kernel, self.use_conv_bias)

    def moe(self) -> MoE:
        return MoE(
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            self.activation,
            self.norm_topk_prob,
            scoring=Scoring("sigmoid", self.n_group, self.topk_group, self.routed_scaling_factor),
            correction_bias="mlp.gate.e_score_correction_bias",
            shared=MLP(self.moe_shared_expert_intermediate_size, self.activation, "mlp.shared_experts"),
            latent_size=self.moe_latent_size or 0,
        )


def _pattern(names: list[str] | None, pattern: str) -> str:
    if unknown := set(names) - _LETTERS.keys() if names else set(pattern) - {*_LETTERS.values()}:
        raise ValueError(f"{min(unknown)!r:.40} is not a type of layer in nemotron_h")
    return "".join(map(_LETTERS.__getitem__, names)) if names else pattern
