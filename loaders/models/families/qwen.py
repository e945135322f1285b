"""Qwen2 has a QKV bias. Qwen3 has QK norm instead, and Qwen3-MoE adds experts."""

from msgspec.structs import replace

from loaders.models.families.llama import SLIDING, LlamaConfig, SmallCount, Window
from loaders.models.ffn import FFN, MoE
from loaders.models.mixers import Attention
from loaders.models.rope import Count


class _QwenConfig(LlamaConfig):
    max_position_embeddings: Count = 32768
    sliding_window: Window | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def is_sliding(self, index: int) -> bool:
        return self.has_layer_type(index, SLIDING, index >= self.max_window_layers)


class Qwen2Config(_QwenConfig):
    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qkv_bias=True, o_proj_bias=False)


class Qwen3Config(_QwenConfig):
    head_dim: Count | None = 128

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qk_norm="shared")


class Qwen3MoeConfig(Qwen3Config):
    head_dim: Count | None = None
    num_key_value_heads: SmallCount | None = 4
    moe_intermediate_size: Count = 768
    num_experts: SmallCount = 128
    num_local_experts: SmallCount | None = None  # transformers 5 saves num_experts under this name
    num_experts_per_tok: SmallCount = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()

    def is_sliding(self, index: int) -> bool:
        return True

    def ffn(self, index: int) -> FFN:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return super().ffn(index)
        count, size = self.num_local_experts or self.num_experts, self.moe_intermediate_size
        return MoE(count, self.num_experts_per_tok, size, self.activation, self.norm_topk_prob)
