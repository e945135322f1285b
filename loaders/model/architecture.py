"""Everything that decides what a forward pass computes, and how its weights and cache are held."""

from typing import Literal

import msgspec

from loaders.model.adapter import Adapter
from loaders.model.families import FAMILIES, Family
from loaders.model.rope import Rope
from loaders.model.weight_format import WeightFormat

CacheFormat = Literal["FP16", "FP8", "Q8", "Q4"]  # FP16 stands for the model's dtype, whichever that is
Activation = Literal["silu", "gelu_tanh"]


class Experts(msgspec.Struct, frozen=True):
    count: int
    per_token: int
    renormalized: bool = True  # the shares of the chosen ones add up to 1


class Architecture(msgspec.Struct, frozen=True):
    model_type: str
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_channels: int  # of each expert, if there are experts
    vocab_size: int
    context_tokens: int
    tied_embeddings: bool = False
    untied_by_checkpoint: bool = False  # config.json ties them, but the checkpoint has a different lm_head
    has_head: bool = True  # A bare decoder only pools. It counts as tied, so that warm-ups have logits.
    stored_dtype: str = "bfloat16"
    norm_epsilon: float = 1e-5
    activation: Activation = "silu"
    experts: Experts | None = None

    head_norm: Literal["shared", "per_head"] | None = None
    query_key_value_bias: bool = False
    attention_output_bias: bool = False
    score_divisor: float | None = None  # the square of what divides attention scores, if not head_size
    score_cap: float = 0.0  # a soft bound by tanh; 0 is none
    logit_cap: float = 0.0
    logit_scale: float = 1.0

    rope: Rope = Rope()
    window_tokens: int = 0  # how far back the windowed layers see, the token itself included
    windowed_layers: frozenset[int] = frozenset()
    windowed_rope: Rope | None = None  # if those layers have their own

    weight_format: WeightFormat | None = None
    cache_format: CacheFormat = "FP16"

    adapters: tuple[Adapter, ...] = ()
    draft: "Architecture | None" = None  # held whole by each replica's leader, with a page for each page

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def heads_per_kv_head(self) -> int:
        return self.heads // self.kv_heads
