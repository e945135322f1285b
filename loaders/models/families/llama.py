"""Llama. Every other family subclasses its config and states only what differs."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

import msgspec

from loaders.models.rope import Count, Positive, Rope, read_rope
from loaders.models.spec import Activation, Family, ModelSpec

FULL, SLIDING = "full_attention", "sliding_attention"
SmallCount = Annotated[int, msgspec.Meta(gt=0, le=1024)]
Window = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu"}
_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


class LlamaConfig(msgspec.Struct, kw_only=True):
    """The fields are the keys of config.json, with transformers' defaults."""

    family: ClassVar[Family] = Family()

    model_type: str
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: SmallCount
    num_attention_heads: SmallCount
    vocab_size: Count
    num_key_value_heads: SmallCount | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    tie_word_embeddings: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    is_causal: bool = True
    use_bidirectional_attention: bool = False
    logit_scale: Positive = 1.0
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Count | None = None
    sliding_window: Window | None = None
    use_sliding_window: bool = True
    layer_types: list[str] | None = None

    def to_spec(self) -> ModelSpec:
        num_heads = self.num_attention_heads
        num_kv_heads = self.num_key_value_heads or num_heads
        head_dim = self.head_dim or self.hidden_size // num_heads
        if self.hidden_act not in _ACTIVATIONS:
            raise ValueError(f"the activation {self.hidden_act!r} is not one of {', '.join(_ACTIVATIONS)}")
        if self.mlp_bias:
            raise ValueError("mlp_bias is not supported")
        if self.use_bidirectional_attention or not self.is_causal:
            key = "use_bidirectional_attention" if self.is_causal else "is_causal: false"
            raise ValueError(f"{key} makes this an encoder. Load it as embeddings.embedding_model_name")
        if num_heads % num_kv_heads:
            raise ValueError(f"{num_heads} attention heads cannot share {num_kv_heads} KV heads evenly")
        if head_dim % 2 or not 4 <= head_dim <= 256:
            raise ValueError(f"the head size is {head_dim}; it must be even, and from 4 to 256")

        full = self.rope_parameters_of(FULL)
        rope = self.read_rope(full.get("rope_theta", self.rope_theta), self.rope_scaling or full, head_dim)
        window = (self.use_sliding_window and self.sliding_window) or 0
        sliding_layers = frozenset(self.sliding_layers() if window else ())
        return ModelSpec(
            model_type=self.model_type,
            family=self.family,
            num_layers=self.num_hidden_layers,
            hidden_size=self.hidden_size,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            intermediate_size=self.intermediate_size,
            vocab_size=self.vocab_size,
            max_position_embeddings=max(self.max_position_embeddings, rope.extended_context),
            tie_word_embeddings=self.tie_word_embeddings,
            checkpoint_dtype=self.dtype or self.torch_dtype or "bfloat16",
            norm_eps=self.rms_norm_eps,
            hidden_act=_ACTIVATIONS[self.hidden_act],
            qkv_bias=self.attention_bias,
            o_proj_bias=self.attention_bias,
            logit_scale=self.logit_scale,
            rope=rope,
            sliding_window=window if sliding_layers else 0,
            sliding_layers=sliding_layers,
        )

    def sliding_layers(self) -> Iterable[int]:
        """Returns the layers that use `sliding_window`. It is only asked if there is a window."""
        return ()

    def layer_types_or(self, default: Iterable[int]) -> Iterable[int]:
        """Returns the sliding layers that `layer_types` lists, or `default` if the key is absent."""
        types, count = self.layer_types, self.num_hidden_layers
        if types is not None and (len(types) < count or not set(types) <= {FULL, SLIDING}):
            raise ValueError(f"layer_types must have {FULL} or {SLIDING} for each of {count} layers")
        return default if types is None else (layer for layer in range(count) if types[layer] == SLIDING)

    def rope_parameters_of(self, layer_type: str) -> dict[str, Any]:
        given = self.rope_parameters or {}
        by_layer_type = given if FULL in given or SLIDING in given else {FULL: given}
        return msgspec.convert(by_layer_type.get(layer_type) or {}, dict[str, Any])

    def read_rope(self, theta: float, parameters: dict[str, Any], head_dim: int) -> Rope:
        values = {"rope_theta": theta, "partial_rotary_factor": self.partial_rotary_factor} | parameters
        if self.original_max_position_embeddings:
            values["original_max_position_embeddings"] = self.original_max_position_embeddings
        return read_rope(values, self.max_position_embeddings, head_dim)
