"""Everything that decides what a forward pass computes, and how its weights and cache are held."""

from typing import Literal

import msgspec

from loaders.models.families import FAMILIES, Family
from loaders.models.lora import LoraAdapter
from loaders.models.rope import Rope
from loaders.models.weight_format import WeightFormat

CacheFormat = Literal["FP16", "FP8", "Q8", "Q4"]  # FP16 stands for the model's dtype, whichever that is
Activation = Literal["silu", "gelu_tanh"]


class Experts(msgspec.Struct, frozen=True):
    num_experts: int
    top_k: int
    renormalize: bool = True  # the shares of the chosen ones add up to 1


class ModelSpec(msgspec.Struct, frozen=True):
    model_type: str
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int  # of each expert, if there are experts
    vocab_size: int
    max_position_embeddings: int
    tie_word_embeddings: bool = False
    untied_by_checkpoint: bool = False  # config.json ties them, but the checkpoint has a different lm_head
    has_lm_head: bool = True  # A bare decoder only pools. It counts as tied, so that warm-ups have logits.
    checkpoint_dtype: str = "bfloat16"
    norm_eps: float = 1e-5
    hidden_act: Activation = "silu"
    experts: Experts | None = None

    qk_norm: Literal["shared", "per_head"] | None = None
    qkv_bias: bool = False
    o_proj_bias: bool = False
    query_pre_attn_scalar: float | None = (
        None  # the square of what divides attention scores, if not head_size
    )
    attn_logit_softcapping: float = 0.0  # a soft bound by tanh; 0 is none
    final_logit_softcapping: float = 0.0
    logit_scale: float = 1.0

    rope: Rope = Rope()
    sliding_window: int = 0  # how far back the windowed layers see, the token itself included
    sliding_layers: frozenset[int] = frozenset()
    sliding_rope: Rope | None = None  # if those layers have their own

    weight_format: WeightFormat | None = None
    cache_format: CacheFormat = "FP16"

    loras: tuple[LoraAdapter, ...] = ()
    draft: "ModelSpec | None" = None  # held whole by each replica's leader, with a page for each page

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def num_queries_per_kv(self) -> int:
        return self.num_heads // self.num_kv_heads
