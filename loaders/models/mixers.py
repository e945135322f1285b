"""The sublayers that mix information between tokens. Each states its weights, its cache and its work."""

from itertools import chain
from typing import ClassVar, Literal, NamedTuple

import msgspec

from loaders.models.indexer import Indexer
from loaders.models.shard import Axis, Shard, Span
from loaders.models.weights import Linear, Part, Slice, Vector, Weights


class KVCacheSpec(NamedTuple):
    """A layer's cache has a key and a value of this shape for each token."""

    num_kv_heads: int
    head_dim: int
    sliding_window: int
    indexer: Indexer | None = None  # set if the layer also caches an indexer's keys
    latent_dim: int = 0  # In MLA the value is a latent of this size, and the key is only the RoPE part.

    @property
    def widths(self) -> tuple[int, int]:
        return self.head_dim, self.latent_dim or self.head_dim


class StateSpec(NamedTuple):
    """A layer's cache has these two tensors for each sequence, however long it is."""

    conv_shape: tuple[int, int]  # the convolution's last inputs, in the model's dtype
    state_shape: tuple[int, int, int]  # float32


GateFunction = Literal["sigmoid", "softplus"]


class OutputGate(msgspec.Struct, frozen=True):
    """A function of a projection of the layer's input, which multiplies the heads' outputs."""

    module: str | None = None  # If None, q_proj has each head's gates after its queries.
    function: GateFunction = "sigmoid"
    per_head: bool = False  # A head has one gate, and not one for each channel.


class Attention(msgspec.Struct, frozen=True, tag=True):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    sliding_window: int = 0  # in tokens, the current one included; 0 attends to the whole context
    soft_cap: float = 0.0  # 0 turns it off
    uses_rope: bool = True
    # A `shared` weight is [head_dim], and `per_head` is [heads, head_dim]. Each head is normalized by itself,
    # except with `all_heads`, where all queries form one vector and all keys another.
    qk_norm: Literal["unweighted", "shared", "per_head", "all_heads"] | None = None
    v_norm: bool = False  # an RMSNorm without a weight
    qkv_bias: bool = False
    o_proj_bias: bool = False
    sinks: bool = False  # Each head has a learned logit that takes part in the softmax and has no value.
    output_gate: OutputGate | None = None
    keys_are_values: bool = False  # There is no v_proj, so k_proj's rows are held twice.
    kv_source_layer: int | None = None  # set if the layer has only queries, and reads that layer's cache
    fused_on_disk: bool = False  # the checkpoint has one qkv_proj
    indexer: Indexer | None = None  # set if it attends only to the keys that this chooses

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"{self.num_heads} attention heads cannot share {self.num_kv_heads} KV heads evenly"
            )
        if self.head_dim % 2 or not 4 <= self.head_dim <= 512:
            raise ValueError(f"the head size is {self.head_dim}; it must be even, and from 4 to 512")

    @property
    def axes(self) -> tuple[Axis]:
        return (Axis("heads", self.num_heads, self.num_heads // self.num_kv_heads),)

    @property
    def gates_per_head(self) -> int:
        return 0 if not self.output_gate else 1 if self.output_gate.per_head else self.head_dim

    def heads(self, shard: Shard) -> Span:
        return shard.span(*self.axes)

    def kv_heads(self, shard: Shard) -> Span:
        heads, group = self.heads(shard), self.num_heads // self.num_kv_heads
        return Span(heads.start // group, -(-heads.stop // group))

    def cache(self, shard: Shard) -> KVCacheSpec | None:
        if self.kv_source_layer is not None:
            return None
        return KVCacheSpec(self.kv_heads(shard).size, self.head_dim, self.sliding_window, self.indexer)

    def weights(self, hidden_size: int, shard: Shard) -> Weights:
        heads, output = self.heads(shard), Part.whole("self_attn.o_proj", hidden_size)
        width = self.num_heads * self.head_dim
        weights: Weights = {
            "qkv_proj": Linear.of(hidden_size, *self._qkv_parts(shard), bias=self.qkv_bias),
            "o_proj": Linear((output,), heads.times(self.head_dim), width, self.o_proj_bias),
        }
        if self.qk_norm not in (None, "unweighted"):
            slices = [self._head_norm("q_norm", self.num_heads, heads)]
            if self.kv_source_layer is None:
                slices.append(self._head_norm("k_norm", self.num_kv_heads, self.kv_heads(shard)))
            weights["qk_norm"] = Vector(tuple(slices), is_norm=True)
        if self.indexer:
            weights |= self.indexer.weights(hidden_size)
        if self.sinks:
            weights["sinks"] = Vector((Slice("self_attn.sinks", (self.num_heads,), (heads,)),))
        return weights

    def _qkv_parts(self, shard: Shard) -> list[Part]:
        """Returns the queries, keys, values and output gates, in that order."""
        size, heads = self.head_dim, self.heads(shard)
        q_size, kv_size = self.num_heads * size, self.num_kv_heads * size
        q_rows, kv_rows = heads.times(size), self.kv_heads(shard).times(size)
        if self.fused_on_disk:
            spans = q_rows, kv_rows.shifted(q_size), kv_rows.shifted(q_size + kv_size)
            return [Part("self_attn.qkv_proj", q_size + 2 * kv_size, (rows,)) for rows in spans]
        kv_modules = ("self_attn.k_proj", "self_attn.k_proj" if self.keys_are_values else "self_attn.v_proj")
        kv_parts = [
            Part(module, kv_size, (kv_rows,)) for module in kv_modules if self.kv_source_layer is None
        ]
        queries, gate = Part("self_attn.q_proj", q_size, (q_rows,)), self.output_gate
        if not gate:
            return [queries, *kv_parts]
        if gate.module:
            width = self.gates_per_head
            gates = Part(gate.module, self.num_heads * width, (heads.times(width),), sensitive=gate.per_head)
        else:
            queries, gates = _deinterleave(queries.module, (size, size), heads, self.num_heads)
        return [queries, *kv_parts, gates]

    def _head_norm(self, module: str, num_heads: int, heads: Span) -> Slice:
        name = f"self_attn.{module}.weight"
        if self.qk_norm == "per_head":
            return Slice(name, (num_heads, self.head_dim), (heads,))
        if self.qk_norm == "all_heads":
            return Slice(name, (num_heads * self.head_dim,), (heads.times(self.head_dim),))
        return Slice(name, (self.head_dim,), (Span(0, self.head_dim),) * heads.size)


class MLA(msgspec.Struct, frozen=True, tag=True):
    """Multi-head latent attention: all heads' keys and values are projections of one cached latent.

    Every shard of a tensor split computes and caches the latent, like a KV head that it shares with others.
    """

    num_heads: int
    q_lora_rank: int  # 0 if the queries come straight from the hidden state
    kv_lora_rank: int
    nope_dim: int  # the channels of a query or a key that RoPE leaves alone
    rope_dim: int
    value_dim: int
    interleaved_rope: bool = True
    bias: bool = False

    num_kv_heads: ClassVar[int] = 1
    sliding_window: ClassVar[int] = 0
    norm_eps: ClassVar[float] = 1e-6  # of the latents; transformers does not apply rms_norm_eps to them

    def __post_init__(self) -> None:
        sizes = self.kv_lora_rank, self.head_dim, self.value_dim
        if any(size % 2 or size > 512 for size in sizes) or self.rope_dim > 128:
            raise ValueError(
                "kv_lora_rank and the sizes of a head must be even and at most 512, and qk_rope_head_dim at "
                "most 128"
            )
        if self.bias and not self.q_lora_rank:
            raise ValueError("attention_bias is supported only with a q_lora_rank")

    @property
    def head_dim(self) -> int:
        return self.nope_dim + self.rope_dim

    @property
    def expanded_dim(self) -> int:
        """A prefill pads its keys and values to this one size, for which the kernels have tiles."""
        return 1 << (max(self.head_dim, self.value_dim) - 1).bit_length()

    @property
    def axes(self) -> tuple[Axis]:
        return (Axis("heads", self.num_heads, self.num_heads),)

    def heads(self, shard: Shard) -> Span:
        return shard.span(*self.axes)

    def kv_heads(self, shard: Shard) -> Span:
        return Span(0, min(1, self.heads(shard).size))

    def cache(self, shard: Shard) -> KVCacheSpec:
        return KVCacheSpec(self.kv_heads(shard).size, self.rope_dim, 0, latent_dim=self.kv_lora_rank)

    def weights(self, hidden_size: int, shard: Shard) -> Weights:
        heads, rank, size = self.heads(shard), self.kv_lora_rank, self.nope_dim + self.value_dim
        latent = Part.whole("self_attn.kv_a_proj_with_mqa", rank + self.rope_dim)
        up = Part("self_attn.kv_b_proj", self.num_heads * size, (heads.times(size),))
        output, width = Part.whole("self_attn.o_proj", hidden_size), self.num_heads * self.value_dim
        weights: Weights = {
            "latent_norm": Vector.norm("self_attn.kv_a_layernorm", rank),
            # A decode multiplies by each head's part and by its transpose, which no packed format allows.
            "kv_b_proj": Linear.of(rank, up, stays_packed=False),
            "o_proj": Linear((output,), heads.times(self.value_dim), width, self.bias),
        }
        if not self.q_lora_rank:
            return weights | {"in_proj": Linear.of(hidden_size, latent, self._queries("q_proj", heads))}
        query_latent = Part.whole("self_attn.q_a_proj", self.q_lora_rank)
        return weights | {
            "in_proj": Linear.of(hidden_size, latent, query_latent, bias=self.bias),
            "query_norm": Vector.norm("self_attn.q_a_layernorm", self.q_lora_rank),
            "q_b_proj": Linear.of(self.q_lora_rank, self._queries("q_b_proj", heads)),
        }

    def _queries(self, module: str, heads: Span) -> Part:
        """Moves each head's RoPE channels to its front, where partial RoPE has them."""
        nope, rope = _deinterleave(
            f"self_attn.{module}", (self.nope_dim, self.rope_dim), heads, self.num_heads
        )
        return rope._replace(rows=tuple(chain.from_iterable(zip(rope.rows, nope.rows, strict=True))))


class LinearAttention(msgspec.Struct, frozen=True, tag=True):
    """A short causal convolution of queries, keys and values, and then a rule on a recurrent state."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(
                f"{self.num_value_heads} value heads cannot share {self.num_key_heads} key heads evenly"
            )
        if max(self.key_dim, self.value_dim) > 256 or not 2 <= self.conv_width <= 8:
            raise ValueError(
                "a linear attention head may have up to 256 channels, and a convolution 2 to 8 taps"
            )

    @property
    def axes(self) -> tuple[Axis]:
        return (Axis("linear_heads", self.num_key_heads),)

    def key_heads(self, shard: Shard) -> Span:
        (axis,) = self.axes
        return shard.span(axis).times(self.num_key_heads // axis.size)

    def value_heads(self, shard: Shard) -> Span:
        return self.key_heads(shard).times(self.num_value_heads // self.num_key_heads)

    def cache(self, shard: Shard) -> StateSpec:
        heads = self.value_heads(shard).size
        channels = 2 * self.key_heads(shard).size * self.key_dim + heads * self.value_dim
        return StateSpec((self.conv_width - 1, channels), (heads, self.key_dim, self.value_dim))

    @property
    def _conv_channels(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    def _recurrent_weights(
        self, module: str, conv_rows: tuple[Span, ...], hidden_size: int, shard: Shard
    ) -> Weights:
        """`conv_rows` are the stored channels of the shard's queries, keys and values."""
        heads, count = self.value_heads(shard), self.num_value_heads
        output = Part.whole(f"{module}.out_proj", hidden_size)
        conv_shape = self._conv_channels, 1, self.conv_width
        return {
            "out_proj": Linear((output,), heads.times(self.value_dim), count * self.value_dim),
            "conv_weight": Vector((Slice(f"{module}.conv1d.weight", conv_shape, conv_rows),)),
            "a_log": Vector((Slice(f"{module}.A_log", (count,), (heads,)),)),
            "dt_bias": Vector((Slice(f"{module}.dt_bias", (count,), (heads,)),)),
        }


class GatedDeltaNet(LinearAttention, frozen=True):
    fused_on_disk: bool = False  # the checkpoint has in_proj_qkvz and in_proj_ba, ordered by key head
    # A GGUF file orders out_proj's columns by value head and then by key head, and a quantized block may
    # span several key heads. That many key heads then keep the file's order, and stay in one shard.
    key_heads_per_block: int = 1
    sigmoid_gate: bool = False  # in place of SiLU, on the output

    @property
    def axes(self) -> tuple[Axis]:
        return (Axis("linear_heads", self.num_key_heads // self.key_heads_per_block),)

    @property
    def swapped_heads(self) -> tuple[int, int, int] | None:
        """The shape of a run of out_proj's inputs whose first two axes are swapped in its columns."""
        shape = self.key_heads_per_block, self.num_value_heads // self.num_key_heads, self.value_dim
        return shape if self.key_heads_per_block > 1 else None

    def weights(self, hidden_size: int, shard: Shard) -> Weights:
        return {
            "in_proj": Linear.of(hidden_size, *self._input_parts(shard)),
            **self._recurrent_weights("linear_attn", self._conv_rows(shard), hidden_size, shard),
            # Unlike the family's other norms, this one stores its weight as it is used.
            "output_norm": Vector.whole("linear_attn.norm.weight", self.value_dim),
        }

    def _conv_rows(self, shard: Shard) -> tuple[Span, Span, Span]:
        keys, key_size = self.key_heads(shard).times(self.key_dim), self.num_key_heads * self.key_dim
        return (
            keys,
            keys.shifted(key_size),
            self.value_heads(shard).times(self.value_dim).shifted(2 * key_size),
        )

    def _input_parts(self, shard: Shard) -> list[Part]:
        """Returns the queries, keys, values, output gates (z), write strengths (b) and decays (a)."""
        count, heads = self.num_value_heads, self.value_heads(shard)
        if self.fused_on_disk:
            group, key_heads = count // self.num_key_heads, (self.key_heads(shard), self.num_key_heads)
            sizes = self.key_dim, self.key_dim, group * self.value_dim, group * self.value_dim
            large = _deinterleave("linear_attn.in_proj_qkvz", sizes, *key_heads)
            small = _deinterleave("linear_attn.in_proj_ba", (group, group), *key_heads)
        else:
            large = [
                Part("linear_attn.in_proj_qkv", self._conv_channels, self._conv_rows(shard)),
                Part("linear_attn.in_proj_z", count * self.value_dim, (heads.times(self.value_dim),)),
            ]
            small = [Part(f"linear_attn.in_proj_{name}", count, (heads,)) for name in "ba"]
        return [*large, *(part._replace(sensitive=True) for part in small)]


class Mamba2(LinearAttention, frozen=True):
    """Groups are the key heads, and the state size is `key_dim`. C is the query, B the key, x the value."""

    conv_bias: bool = True

    def weights(self, hidden_size: int, shard: Shard) -> Weights:
        """in_proj stores the gates (z), the convolution's channels (x, B, C) and the time steps (dt)."""
        heads, count, channels = self.value_heads(shard), self.num_value_heads, self._conv_channels
        inner_size, values = count * self.value_dim, heads.times(self.value_dim)
        keys = self.key_heads(shard).times(self.key_dim).shifted(inner_size)
        conv_rows = keys.shifted(self.num_key_heads * self.key_dim), keys, values
        rows = *(span.shifted(inner_size) for span in conv_rows), values, heads.shifted(inner_size + channels)
        weights: Weights = {
            "in_proj": Linear.of(hidden_size, Part("mamba.in_proj", inner_size + channels + count, rows)),
            **self._recurrent_weights("mamba", conv_rows, hidden_size, shard),
            "skip": Vector((Slice("mamba.D", (count,), (heads,)),)),
            "output_norm": Vector((Slice("mamba.norm.weight", (inner_size,), (values,)),)),
        }
        if self.conv_bias:
            weights["conv_bias"] = Vector((Slice("mamba.conv1d.bias", (channels,), conv_rows),))
        return weights


AnyAttention = Attention | MLA
Mixer = AnyAttention | GatedDeltaNet | Mamba2


def _deinterleave(module: str, sizes: tuple[int, ...], heads: Span, num_heads: int) -> list[Part]:
    """Returns a part for each of `sizes`, of a matrix that stores one piece of each, head by head."""
    parts, offset, stride = [], 0, sum(sizes)
    for size in sizes:
        starts = range(heads.start * stride + offset, heads.stop * stride, stride)
        parts.append(Part(module, num_heads * stride, tuple(Span(start, start + size) for start in starts)))
        offset += size
    return parts
