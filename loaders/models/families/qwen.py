"""Qwen2 has a QKV bias. Qwen3 has QK norm instead, and Qwen3-MoE adds experts."""

from collections.abc import Iterable

from msgspec.structs import replace

from loaders.models.families.llama import LlamaConfig, SmallCount, Window
from loaders.models.rope import Count
from loaders.models.spec import Experts, Family, ModelSpec


class _QwenConfig(LlamaConfig):
    max_position_embeddings: Count = 32768
    sliding_window: Window | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def sliding_layers(self) -> Iterable[int]:
        return self.layer_types_or(range(max(self.max_window_layers, 0), self.num_hidden_layers))


class Qwen2Config(_QwenConfig):
    def to_spec(self) -> ModelSpec:
        return replace(super().to_spec(), qkv_bias=True, o_proj_bias=False)


class Qwen3Config(_QwenConfig):
    head_dim: Count | None = 128

    def to_spec(self) -> ModelSpec:
        return replace(super().to_spec(), qk_norm="shared")


class Qwen3MoeConfig(Qwen3Config):
    family = Family(expert_names=("mlp", "gate_proj", "up_proj", "down_proj"))

    head_dim: Count | None = None
    num_key_value_heads: SmallCount | None = 4
    moe_intermediate_size: Count = 768
    num_experts: SmallCount = 128
    num_local_experts: SmallCount | None = None  # transformers 5 saves num_experts under this name
    num_experts_per_tok: SmallCount = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] = ()

    def sliding_layers(self) -> Iterable[int]:
        return range(self.num_hidden_layers)

    def to_spec(self) -> ModelSpec:
        if self.decoder_sparse_step != 1 or self.mlp_only_layers:
            raise ValueError("dense layers (decoder_sparse_step, mlp_only_layers) are not supported")
        count = self.num_local_experts or self.num_experts
        experts = Experts(count, self.num_experts_per_tok, self.norm_topk_prob)
        return replace(super().to_spec(), experts=experts, intermediate_size=self.moe_intermediate_size)
