"""The metadata of a GGUF file that describes its model. The defaults are those of llama.cpp."""

from typing import Annotated, Literal

import msgspec
from msgspec import field

from loaders.models.families.llama import CountOrZero, SmallCount
from loaders.models.rope import Count, Positive


class GgufKeys(msgspec.Struct, kw_only=True):
    """The metadata under the architecture's name. A list has a value for each layer."""

    block_count: SmallCount
    context_length: Count
    embedding_length: Count
    feed_forward_length: CountOrZero | list[CountOrZero] = 0
    nextn_predict_layers: CountOrZero = 0
    pooling_type: int = 0
    logit_scale: Positive = 1.0
    attn_logit_softcapping: float = 50.0
    final_logit_softcapping: float | None = None
    embedding_length_per_layer_input: CountOrZero = 0
    full_attention_interval: Count = 4
    expert_count: CountOrZero = 0
    expert_used_count: CountOrZero = 0
    expert_feed_forward_length: CountOrZero = 0
    expert_shared_feed_forward_length: CountOrZero = 0
    expert_shared_count: CountOrZero = 0
    expert_group_count: CountOrZero = 0
    expert_group_used_count: CountOrZero = 0
    expert_weights_scale: float = 0.0
    expert_weights_norm: bool = False
    moe_latent_size: CountOrZero = 0
    leading_dense_block_count: CountOrZero = 0

    head_count: SmallCount | Annotated[list[SmallCount], msgspec.Meta(min_length=1)] = field(
        name="attention.head_count"
    )
    head_count_kv: SmallCount | list[CountOrZero] | None = field(name="attention.head_count_kv", default=None)
    key_length: Count | None = field(name="attention.key_length", default=None)
    key_length_swa: Count | None = field(name="attention.key_length_swa", default=None)
    value_length: Count | None = field(name="attention.value_length", default=None)
    key_length_mla: Count | None = field(name="attention.key_length_mla", default=None)
    value_length_mla: Count | None = field(name="attention.value_length_mla", default=None)
    q_lora_rank: CountOrZero = field(name="attention.q_lora_rank", default=0)
    kv_lora_rank: CountOrZero = field(name="attention.kv_lora_rank", default=0)
    rms_epsilon: Positive | None = field(name="attention.layer_norm_rms_epsilon", default=None)
    layer_norm_epsilon: Positive | None = field(name="attention.layer_norm_epsilon", default=None)
    causal: bool = field(name="attention.causal", default=True)
    sliding_window: CountOrZero | None = field(name="attention.sliding_window", default=None)
    sliding_pattern: Count | list[bool] | None = field(name="attention.sliding_window_pattern", default=None)
    shared_kv_layers: CountOrZero = field(name="attention.shared_kv_layers", default=0)
    recurrent_layers: list[bool] | None = field(name="attention.recurrent_layers", default=None)
    temperature_scale: float = field(name="attention.temperature_scale", default=0.0)

    rotary_dim: Count | None = field(name="rope.dimension_count", default=None)
    rotary_dim_swa: Count | None = field(name="rope.dimension_count_swa", default=None)
    rope_sections: list[int] = field(name="rope.dimension_sections", default=[])
    freq_base: Positive | None = field(name="rope.freq_base", default=None)
    freq_base_swa: Positive = field(name="rope.freq_base_swa", default=1e4)
    scale_linear: float = field(name="rope.scale_linear", default=0.0)  # the old name of the factor
    scaling: Literal["none", "linear", "yarn", "longrope"] = field(name="rope.scaling.type", default="linear")
    factor: float = field(name="rope.scaling.factor", default=0.0)
    original_context: Count | None = field(name="rope.scaling.original_context_length", default=None)
    attn_factor: Positive = field(name="rope.scaling.attn_factor", default=1.0)
    yarn_attn_factor: Positive | None = field(name="rope.scaling.yarn_attn_factor", default=None)
    yarn_beta_fast: Positive | None = field(name="rope.scaling.yarn_beta_fast", default=None)
    yarn_beta_slow: Positive | None = field(name="rope.scaling.yarn_beta_slow", default=None)
    yarn_log_multiplier: float = field(name="rope.scaling.yarn_log_multiplier", default=0.0)
    yarn_truncate: bool | None = field(name="rope.scaling.yarn_truncate", default=None)

    conv_kernel: CountOrZero = field(name="ssm.conv_kernel", default=0)
    state_size: CountOrZero = field(name="ssm.state_size", default=0)
    group_count: CountOrZero = field(name="ssm.group_count", default=0)
    time_step_rank: Count = field(name="ssm.time_step_rank", default=1)
    inner_size: CountOrZero = field(name="ssm.inner_size", default=0)

    lane_count: CountOrZero = field(name="hyper_connection.count", default=0)
    lane_rank: CountOrZero = field(name="hyper_connection.low_rank", default=0)
    indexer_heads: CountOrZero = field(name="attention.indexer.head_count", default=0)
    indexer_key_length: CountOrZero = field(name="attention.indexer.key_length", default=0)
    indexer_top_k: CountOrZero = field(name="attention.indexer.top_k", default=0)
    compress_ratios: list[CountOrZero] = field(name="attention.compress_ratios", default=[])
    ngram_layers: list[CountOrZero] = field(name="ple.layers", default=[])
    ngram_multipliers: list[int] = field(name="ple.layer_multipliers", default=[])
    ngram_head_rows: list[Count] = field(name="ple.head_vocab_sizes", default=[])
    heads_per_ngram: CountOrZero = field(name="ple.heads_per_ngram", default=0)
    ngram_conv_kernel: CountOrZero = field(name="ple.conv_kernel", default=0)
    ngram_end_token: CountOrZero | None = field(name="ple.eos_token_id", default=None)

    @property
    def num_layers(self) -> int:
        return self.block_count - self.nextn_predict_layers

    @property
    def num_heads(self) -> int:
        """The first layer's, if the layers differ."""
        return self.head_count[0] if isinstance(self.head_count, list) else self.head_count

    @property
    def head_dim(self) -> int:
        return self.key_length or max(1, self.embedding_length // self.num_heads)
