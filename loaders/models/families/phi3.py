"""Phi-3, whose checkpoints store qkv_proj and gate_up_proj fused."""

from msgspec.structs import replace

from loaders.models.families.llama import LlamaConfig
from loaders.models.ffn import MLP
from loaders.models.mixers import Attention
from loaders.models.rope import Count, Positive


class Phi3Config(LlamaConfig):
    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count | None = 4096
    rms_norm_eps: Positive = 1e-5

    def is_sliding(self, index: int) -> bool:
        return True

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), fused_on_disk=True)

    def ffn(self, index: int) -> MLP:
        return MLP(self.intermediate_size, self.activation, fused_on_disk=True)
