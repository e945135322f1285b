"""`ModelSpec`: what a model's forward pass computes, and the formats of its weights and KV cache."""

from typing import Literal

import msgspec

from loaders.models.lora import LoraAdapter
from loaders.models.rope import Rope
from loaders.models.weight_format import WeightFormat

CacheFormat = Literal["FP16", "FP8", "Q8", "Q4"]  # FP16 means the model's dtype, whichever that is
Activation = Literal["silu", "gelu_tanh"]


class Family(msgspec.Struct, frozen=True):
    """What a `model_type` implies and its config.json does not say. The defaults are Llama's."""

    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"  # rms_plus_one multiplies by 1 + weight
    # `sandwich` also normalizes the outputs of attention and the MLP. `parallel` gives both the same input.
    layer_layout: Literal["sequential", "sandwich", "parallel"] = "sequential"
    interleaved_rope: bool = False  # GPT-J style rather than NeoX style
    scaled_embeddings: bool = False  # multiplied by sqrt(hidden_size)
    overflows_float16: bool = False
    fused_on_disk: bool = False  # the checkpoint has qkv_proj and gate_up_proj
    expert_names: tuple[str, str, str, str] | None = None  # the MoE module, and an expert's gate, up and down
    multimodal_type: str | None = None  # the model_type that has this language model as its text_config


class Experts(msgspec.Struct, frozen=True):
    num_experts: int
    top_k: int
    renormalize: bool = True  # the top-k weights are scaled to sum to 1

    def __post_init__(self) -> None:
        if self.top_k > self.num_experts:
            raise ValueError(f"num_experts_per_tok is {self.top_k}, of only {self.num_experts} experts")


class ModelSpec(msgspec.Struct, frozen=True):
    model_type: str
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int  # of one expert, in an MoE model
    vocab_size: int
    max_position_embeddings: int  # includes the extension by YaRN
    family: Family = Family()
    tie_word_embeddings: bool = False
    untied_by_checkpoint: bool = False  # config.json ties them, but the checkpoint has a different lm_head
    has_lm_head: bool = True  # A bare decoder only pools. It counts as tied, so that warm-up has logits.
    checkpoint_dtype: str = "bfloat16"
    norm_eps: float = 1e-5
    hidden_act: Activation = "silu"
    experts: Experts | None = None

    # Both kinds normalize each head separately. A shared weight is [head_dim], the other [heads, head_dim].
    qk_norm: Literal["shared", "per_head"] | None = None
    qkv_bias: bool = False
    o_proj_bias: bool = False
    query_pre_attn_scalar: float | None = None  # replaces head_dim in the attention scale
    attn_logit_softcapping: float = 0.0  # 0 turns a soft cap off
    final_logit_softcapping: float = 0.0
    logit_scale: float = 1.0
    rope: Rope = Rope()
    sliding_window: int = 0  # in tokens, the current one included
    sliding_layers: frozenset[int] = frozenset()
    sliding_rope: Rope | None = None  # set if the sliding layers have their own RoPE

    weight_format: WeightFormat | None = None
    cache_format: CacheFormat = "FP16"
    loras: tuple[LoraAdapter, ...] = ()
    draft: "ModelSpec | None" = None  # Each replica's leader holds all of it, and it shares the block tables.

    @property
    def num_queries_per_kv(self) -> int:
        return self.num_heads // self.num_kv_heads
