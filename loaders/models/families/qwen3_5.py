"""Qwen3.5 to 3.8 and Qwen3-Next, whose layers are mostly Gated DeltaNet, with gated attention in between."""

from typing import ClassVar, Literal

from msgspec.structs import replace

from loaders.models.families.llama import LlamaConfig, SmallCount
from loaders.models.ffn import FFN, MLP, MoE
from loaders.models.mixers import Attention, GatedDeltaNet, OutputGate
from loaders.models.rope import Count
from loaders.models.spec import Family, LayerSpec

LINEAR = "linear_attention"


class Qwen35Config(LlamaConfig, kw_only=True):
    """For text, M-RoPE gives its three sections the same position, so it is plain RoPE."""

    family = Family(
        norm="rms_plus_one",
        multimodal_type="qwen3_5",
        output_format="think",
        end_tokens=("<|im_end|>", "<|endoftext|>"),
    )
    fused_on_disk: ClassVar[bool] = False

    max_position_embeddings: Count = 32768
    head_dim: Count | None = 256
    num_key_value_heads: SmallCount | None = 4
    partial_rotary_factor: float | None = 0.25
    full_attention_interval: Count = 4
    linear_num_key_heads: SmallCount = 16
    linear_num_value_heads: SmallCount = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    # The next three are read only to refuse other values, which transformers would ignore.
    attn_output_gate: bool = True
    output_gate_type: Literal["swish", "silu"] = "swish"
    hidden_act: Literal["silu", "swish"] = "silu"

    def layer(self, index: int) -> LayerSpec:
        if not self.has_layer_type(index, LINEAR, (index + 1) % self.full_attention_interval > 0):
            return super().layer(index)
        mixer = GatedDeltaNet(
            self.linear_num_key_heads,
            self.linear_num_value_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
            self.linear_conv_kernel_dim,
            self.fused_on_disk,
        )
        return LayerSpec(mixer, self.ffn(index))

    def mtp_layer(self) -> LayerSpec:
        return super().layer(0)

    def attention(self, index: int) -> Attention:
        if not self.attn_output_gate:
            raise ValueError("attn_output_gate: false is not supported")
        return replace(super().attention(index), qk_norm="shared", output_gate=OutputGate())


class Qwen35MoeConfig(Qwen35Config, kw_only=True):
    family = replace(Qwen35Config.family, multimodal_type="qwen3_5_moe")

    intermediate_size: Count = 5632  # Only Qwen3-Next's dense layers use it.
    num_key_value_heads: SmallCount | None = 2
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: SmallCount = 256
    num_experts_per_tok: SmallCount = 8

    def ffn(self, index: int) -> FFN:
        shared = MLP(self.shared_expert_intermediate_size, module="mlp.shared_expert")
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return MoE(*sizes, shared=shared, shared_gate=True)


class Qwen3NextConfig(Qwen35MoeConfig, kw_only=True):
    family = replace(Qwen35Config.family, multimodal_type=None)
    fused_on_disk = True

    num_experts: SmallCount = 512
    num_experts_per_tok: SmallCount = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()

    def ffn(self, index: int) -> FFN:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return MLP(self.intermediate_size)
        return replace(super().ffn(index), renormalize=self.norm_topk_prob)
