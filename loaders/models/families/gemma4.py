"""Gemma 4. Its full-attention layers have larger and fewer KV heads than its sliding ones.

The 26B has experts beside each MLP. E2B and E4B have per-layer embeddings, and their last layers reuse the KV
cache of earlier ones.
"""

import msgspec
from msgspec.structs import replace

from loaders.models.families.gemma import Gemma3Config
from loaders.models.families.llama import FULL, SLIDING, CountOrZero, SmallCount
from loaders.models.ffn import FFN, MLP, ParallelMoE
from loaders.models.mixers import Attention
from loaders.models.rope import Count
from loaders.models.spec import Family, LayerSpec, PerLayerEmbedding


class _LayerOverrides(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: SmallCount | None = None


class Gemma4Config(Gemma3Config):
    family = Family(
        scaled_embeddings=True,
        overflows_float16=True,
        multimodal_type="gemma4",
        output_format="gemma4",
        end_tokens=("<eos>", "<turn|>", "<|tool_response>"),
    )

    vocab_size: Count = 262144
    sliding_window: CountOrZero | None = 512
    global_head_dim: Count = 512
    num_global_key_value_heads: SmallCount | None = None
    per_layer_config: dict[str, _LayerOverrides] | None = None  # transformers saves the last two in this form
    attention_k_eq_v: bool = False
    num_kv_shared_layers: CountOrZero = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: CountOrZero = 256
    vocab_size_per_layer_input: Count = 262144
    enable_moe_block: bool = False
    num_experts: SmallCount | None = None
    top_k_experts: SmallCount | None = None
    moe_intermediate_size: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rope_parameters:
            self.rope_parameters = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
        if not (self.sliding_window and self.use_sliding_window):
            raise ValueError("Gemma 4 needs a sliding_window, which selects each layer's head size and RoPE")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must equal vocab_size")

    def layer(self, index: int) -> LayerSpec:
        size = self.hidden_size_per_layer_input
        embedding = PerLayerEmbedding(size, self.activation) if size else None
        return replace(super().layer(index), per_layer_embedding=embedding, output_scalar=True)

    def is_sliding(self, index: int) -> bool:
        return super().is_sliding(index) and index < self.num_hidden_layers - 1

    def attention(self, index: int) -> Attention:
        attention, overrides = super().attention(index), self._overrides(index)
        return replace(
            attention,
            head_dim=overrides.head_dim or attention.head_dim,
            num_kv_heads=overrides.num_key_value_heads or attention.num_kv_heads,
            scale=1.0,
            soft_cap=0.0,
            v_norm=True,
            keys_are_values=self.attention_k_eq_v and not self.is_sliding(index),
            kv_source_layer=self._kv_source_layer(index),
        )

    def ffn(self, index: int) -> FFN:
        is_wide = self.use_double_wide_mlp and self._kv_source_layer(index) is not None
        mlp = MLP(self.intermediate_size * (2 if is_wide else 1), self.activation)
        if not self.enable_moe_block:
            return mlp
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        sizes = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        return ParallelMoE(*sizes, self.activation, shared=mlp)

    def _overrides(self, index: int) -> _LayerOverrides:
        if self.per_layer_config is not None:
            by_index = {int(key): overrides for key, overrides in self.per_layer_config.items()}
            return by_index.get(index, _LayerOverrides())
        if self.is_sliding(index):
            return _LayerOverrides()
        num_kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _LayerOverrides(self.global_head_dim, num_kv_heads)

    def _kv_source_layer(self, index: int) -> int | None:
        """A layer without keys and values reads those of the last layer of its type that has them."""
        first_shared = self.num_hidden_layers - self.num_kv_shared_layers
        if index < first_shared:
            return None
        for source in reversed(range(first_shared)):
            if self.is_sliding(source) == self.is_sliding(index):
                return source
        layer_type = SLIDING if self.is_sliding(index) else FULL
        raise ValueError(f"num_kv_shared_layers leaves no {layer_type} layer with its own keys and values")


class Gemma4UnifiedConfig(Gemma4Config):
    family = replace(Gemma4Config.family, multimodal_type="gemma4_unified")

    max_position_embeddings: Count = 262144
    sliding_window: CountOrZero | None = 1024
    hidden_size_per_layer_input: CountOrZero = 0
