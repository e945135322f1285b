"""Mistral, which adds a sliding window to Llama, and its mixture of experts, Mixtral."""

from collections.abc import Iterable

from msgspec.structs import replace

from loaders.models.families.llama import LlamaConfig, SmallCount, Window
from loaders.models.rope import Count, Positive
from loaders.models.spec import Experts, Family, ModelSpec


class MistralConfig(LlamaConfig):
    max_position_embeddings: Count = 131072
    num_key_value_heads: SmallCount | None = 8
    sliding_window: Window | None = 4096

    def sliding_layers(self) -> Iterable[int]:
        # transformers reads a Mistral config that has layer_types as Ministral.
        return self.layer_types_or(range(self.num_hidden_layers))


class MixtralConfig(MistralConfig):
    family = Family(expert_names=("block_sparse_moe", "w1", "w3", "w2"))

    sliding_window: Window | None = None
    rope_theta: Positive = 1e6
    rms_norm_eps: Positive = 1e-5
    num_local_experts: SmallCount = 8
    num_experts_per_tok: SmallCount = 2

    def sliding_layers(self) -> Iterable[int]:
        return range(self.num_hidden_layers)

    def to_spec(self) -> ModelSpec:
        return replace(super().to_spec(), experts=Experts(self.num_local_experts, self.num_experts_per_tok))
