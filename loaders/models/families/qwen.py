"""Qwen2 has a QKV bias. Qwen3 has QK norm instead. Each has a version with experts."""

from msgspec.structs import replace

from loaders.models.families.llama import SLIDING, CountOrZero, LlamaConfig, SmallCount
from loaders.models.ffn import FFN, MLP, MoE
from loaders.models.mixers import Attention
from loaders.models.rope import Count


class _QwenConfig(LlamaConfig):
    max_position_embeddings: Count = 32768
    sliding_window: CountOrZero | None = 4096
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


class _QwenMoeConfig(_QwenConfig):
    moe_intermediate_size: Count = 768
    num_experts: SmallCount = 128
    num_experts_per_tok: SmallCount = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()

    def ffn(self, index: int) -> FFN:
        is_dense = index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step
        return super().ffn(index) if is_dense else self.moe()

    def moe(self) -> MoE:
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return MoE(*sizes, self.activation, self.norm_topk_prob)


class Qwen2MoeConfig(_QwenMoeConfig):
    num_key_value_heads: SmallCount | None = 16
    qkv_bias: bool = True
    moe_intermediate_size: Count = 1408
    shared_expert_intermediate_size: Count = 5632
    num_experts: SmallCount = 60
    num_experts_per_tok: SmallCount = 4

    def is_sliding(self, index: int) -> bool:
        return self.has_layer_type(index, SLIDING, index % 2 == 0 and index < self.max_window_layers)

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qkv_bias=self.qkv_bias, o_proj_bias=False)

    def moe(self) -> MoE:
        shared = MLP(self.shared_expert_intermediate_size, self.activation, "mlp.shared_expert")
        return replace(super().moe(), shared=shared, shared_gate=True)


class Qwen3MoeConfig(_QwenMoeConfig):
    num_key_value_heads: SmallCount | None = 4
    num_local_experts: SmallCount | None = None  # transformers 5 saves num_experts under this name

    def __post_init__(self) -> None:
        self.num_experts = self.num_local_experts or self.num_experts

    def is_sliding(self, index: int) -> bool:
        return True

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qk_norm="shared")
