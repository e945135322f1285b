"""SmolLM3, which is Llama without RoPE in every fourth layer."""

from msgspec.structs import replace

from loaders.models.families.llama import SLIDING, LlamaConfig, SmallCount
from loaders.models.mixers import Attention
from loaders.models.rope import Count, Positive
from loaders.models.spec import Family


class SmolLM3Config(LlamaConfig):
    family = Family(output_format="think", end_tokens=("<|im_end|>",))

    max_position_embeddings: Count = 32768
    num_key_value_heads: SmallCount | None = 4
    tie_word_embeddings: bool = True
    rope_theta: Positive = 2e6
    use_sliding_window: bool = False
    no_rope_layers: list[int] | None = None  # Despite the name, a 1 marks a layer that has RoPE.
    no_rope_layer_interval: Count = 4

    def is_sliding(self, index: int) -> bool:
        return self.has_layer_type(index, SLIDING, not self._uses_rope(index))

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), uses_rope=self._uses_rope(index))

    def _uses_rope(self, index: int) -> bool:
        return bool(self.of_layer(index, "no_rope_layers", (index + 1) % self.no_rope_layer_interval))
