"""Phi-3, whose checkpoints store qkv_proj and gate_up_proj fused."""

from collections.abc import Iterable

from loaders.models.families.llama import LlamaConfig
from loaders.models.rope import Count, Positive
from loaders.models.spec import Family


class Phi3Config(LlamaConfig):
    family = Family(fused_on_disk=True)

    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count | None = 4096
    rms_norm_eps: Positive = 1e-5

    def sliding_layers(self) -> Iterable[int]:
        return range(self.num_hidden_layers)
