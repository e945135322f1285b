"""Llama. Every other family subclasses its config and states only what differs."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from loaders.models.ffn import FFN, MLP, Activation
from loaders.models.mixers import AnyAttention, Attention
from loaders.models.rope import Count, Positive, Rope, read_rope
from loaders.models.spec import Family, LayerSpec, ModelSpec, NormLayout

FULL, SLIDING = "full_attention", "sliding_attention"
SmallCount = Annotated[int, msgspec.Meta(gt=0, le=1024)]
SmallCountOrZero = Annotated[int, msgspec.Meta(ge=0, le=1024)]
CountOrZero = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu"}
_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}

T = TypeVar("T")


class LlamaConfig(msgspec.Struct, kw_only=True):
    """The fields are the keys of config.json, with transformers' defaults."""

    family: ClassVar[Family] = Family()
    may_lack_text_config: ClassVar[bool] = False  # Its multimodal config.json may have these keys at the top.
    norm_layout: ClassVar[NormLayout] = "sequential"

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
    use_bidirectional_attention: bool | Literal["all", "vision"] = False  # "vision" leaves text causal
    logit_scale: Positive = 1.0
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Count | None = None
    sliding_window: CountOrZero | None = None
    use_sliding_window: bool = True
    layer_types: list[str] | None = None

    def to_spec(self) -> ModelSpec:
        if self.mlp_bias:
            raise ValueError("mlp_bias is not supported")
        if self.use_bidirectional_attention in (True, "all") or not self.is_causal:
            key = "use_bidirectional_attention" if self.is_causal else "is_causal: false"
            raise ValueError(f"{key} makes this an encoder. Load it as embeddings.embedding_model_name")
        spec = ModelSpec(
            model_type=self.model_type,
            family=self.family,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            hidden_size=self.hidden_size,
            vocab_size=self.vocab_size,
            max_position_embeddings=self.max_position_embeddings,
            tie_word_embeddings=self.tie_word_embeddings,
            checkpoint_dtype=self.dtype or self.torch_dtype or "bfloat16",
            norm_eps=self.rms_norm_eps,
            logit_scale=self.logit_scale,
        )
        if not any(isinstance(layer.mixer, AnyAttention) for layer in spec.layers):
            raise ValueError("layer_types has no attention layer")
        full = self.rope_parameters_of(FULL)
        theta = full.get("rope_theta", self.rope_theta)
        rope = self.read_rope(theta, self.rope_scaling or full, spec.attention.head_dim)
        context = max(self.max_position_embeddings, rope.extended_context)
        return replace(spec, rope=rope, max_position_embeddings=context)

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention(index), self.ffn(index), self.norm_layout)

    def attention(self, index: int) -> Attention:
        num_heads = self.num_heads(index)
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        window = (self.use_sliding_window and self.sliding_window) or 0
        return Attention(
            num_heads,
            self.num_key_value_heads or num_heads,
            head_dim,
            scale=max(head_dim, 1) ** -0.5,
            sliding_window=window if window and self.is_sliding(index) else 0,
            qkv_bias=self.attention_bias,
            o_proj_bias=self.attention_bias,
        )

    def ffn(self, index: int) -> FFN:
        return MLP(self.intermediate_size, self.activation)

    def mtp_layer(self) -> LayerSpec | None:
        """Returns the layer of the multi-token prediction head that the family's checkpoints may have."""
        return None

    def num_heads(self, index: int) -> int:
        return self.num_attention_heads

    def is_sliding(self, index: int) -> bool:
        """Whether the layer uses `sliding_window`. It is only asked if there is a window."""
        return False

    @property
    def activation(self) -> Activation:
        if self.hidden_act not in _ACTIVATIONS:
            raise ValueError(f"the activation {self.hidden_act!r} is not one of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[self.hidden_act]

    def has_layer_type(self, index: int, layer_type: str, default: bool) -> bool:
        """Whether `layer_types` gives the layer this type rather than full attention, if that key is set."""
        types, count = self.layer_types, self.num_hidden_layers
        if types is not None and (len(types) < count or not set(types) <= {FULL, layer_type}):
            raise ValueError(f"layer_types must have {FULL} or {layer_type} for each of {count} layers")
        return default if types is None else types[index] == layer_type

    def of_layer(self, index: int, key: str, default: T) -> T:
        """Returns the layer's entry in the list `key`, or `default` if that key is not set."""
        values: list[T] | None = getattr(self, key)
        if values is not None and len(values) < self.num_hidden_layers:
            raise ValueError(f"{key} must have an entry for each of {self.num_hidden_layers} layers")
        return default if values is None else values[index]

    def rope_parameters_of(self, layer_type: str) -> dict[str, Any]:
        given = self.rope_parameters or {}
        by_layer_type = given if FULL in given or SLIDING in given else {FULL: given}
        return msgspec.convert(by_layer_type.get(layer_type) or {}, dict[str, Any])

    def read_rope(self, theta: float, parameters: dict[str, Any], head_dim: int) -> Rope:
        values = {"rope_theta": theta, "partial_rotary_factor": self.partial_rotary_factor} | parameters
        if self.original_max_position_embeddings:
            values["original_max_position_embeddings"] = self.original_max_position_embeddings
        return read_rope(values, self.max_position_embeddings, head_dim)
