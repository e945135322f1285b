"""The tensors that a model consists of, by their names in an unquantized checkpoint."""

from typing import NamedTuple

from loaders.models.families import TEXT_TYPES
from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.models.weight_format import Role

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
LM_HEAD = "lm_head.weight"

ROLES: tuple[Role, ...] = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    layer: int | None = None
    role: Role | None = None  # None for what is never quantized


class MatrixSlice(NamedTuple):
    """Rows of several tensors, one below the other, and the same columns of each."""

    parts: list[tuple[str, Span]]
    columns: Span

    @property
    def rows(self) -> int:
        return sum(rows.size for _, rows in self.parts)


def layer_tensor(layer: int, part: str) -> str:
    return f"model.layers.{layer}.{part}.weight"


def bias_of(weight_name: str) -> str:
    return weight_name.removesuffix("weight") + "bias"


def router_tensor(spec: ModelSpec, layer: int) -> str:
    assert spec.family.expert_names
    return layer_tensor(layer, f"{spec.family.expert_names[0]}.gate")


def norm_modules(spec: ModelSpec) -> dict[str, str]:
    """A layer's norms, from their place in the forward pass to their name."""
    parts = {"attention_input": "input_layernorm"}
    if spec.family.block == "sequential":
        parts["mlp_input"] = "post_attention_layernorm"
    elif spec.family.block == "sandwich":
        parts["attention_result"] = "post_attention_layernorm"
        parts["mlp_input"] = "pre_feedforward_layernorm"
        parts["mlp_result"] = "post_feedforward_layernorm"
    return parts


def matrix_slice(spec: ModelSpec, shard: Shard, layer: int, role: Role, expert: int = 0) -> MatrixSlice:
    family, size, hidden = spec.family, spec.head_dim, Span(0, spec.hidden_size)
    queries, keys, channels = shard.heads.times(size), shard.kv_heads.times(size), shard.intermediate
    gate, up, down = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
    if family.expert_names:
        gate, up, down = (
            f"{family.expert_names[0]}.experts.{expert}.{name}" for name in family.expert_names[1:]
        )

    def of(columns: Span, *parts: tuple[str, Span]) -> MatrixSlice:
        return MatrixSlice([(layer_tensor(layer, part), rows) for part, rows in parts], columns)

    def fused(part: str, rows: Span, offset: int) -> tuple[str, Span]:
        return part, Span(rows.start + offset, rows.stop + offset)

    match role, family.fused_on_disk:
        case "qkv_proj", False:
            return of(
                hidden, ("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)
            )
        case "qkv_proj", True:
            offsets = (0, spec.num_heads * size, (spec.num_heads + spec.num_kv_heads) * size)
            return of(hidden, *map(fused, ["self_attn.qkv_proj"] * 3, (queries, keys, keys), offsets))
        case "gate_up_proj", False:
            return of(hidden, (gate, channels), (up, channels))
        case "gate_up_proj", True:
            return of(
                hidden, *(fused("mlp.gate_up_proj", channels, at) for at in (0, spec.intermediate_size))
            )
        case "o_proj", _:
            return of(queries, ("self_attn.o_proj", hidden))
    return of(channels, (down, hidden))


def num_matrices(spec: ModelSpec, role: Role) -> int:
    """How many matrices of that role a layer has."""
    return spec.experts.num_experts if spec.experts and role in ("gate_up_proj", "down_proj") else 1


def model_tensors(spec: ModelSpec) -> dict[str, TensorSpec]:
    hidden = spec.hidden_size
    tensors = {EMBEDDING: TensorSpec((spec.vocab_size, hidden)), FINAL_NORM: TensorSpec((hidden,))}
    if not spec.tie_word_embeddings:
        tensors[LM_HEAD] = tensors[EMBEDDING]
    for layer in range(spec.num_layers):
        tensors |= _layer_tensors(spec, layer)
    return tensors


def _layer_tensors(spec: ModelSpec, layer: int) -> dict[str, TensorSpec]:
    hidden, whole = spec.hidden_size, Shard.full(spec)
    biased = {
        "qkv_proj": spec.qkv_bias,
        "o_proj": spec.o_proj_bias,
    }
    tensors = {
        layer_tensor(layer, part): TensorSpec((hidden,), layer) for part in norm_modules(spec).values()
    }
    for role in ROLES:
        for expert in range(num_matrices(spec, role)):
            matrix = matrix_slice(spec, whole, layer, role, expert)
            for name, rows in matrix.parts:  # a fused tensor's last part ends where the tensor does
                tensors[name] = TensorSpec((rows.stop, matrix.columns.size), layer, role)
                if biased.get(role):
                    tensors[bias_of(name)] = TensorSpec((rows.stop,), layer)
    if spec.qk_norm:
        for part, heads in (
            ("self_attn.q_norm", spec.num_heads),
            ("self_attn.k_norm", spec.num_kv_heads),
        ):
            shape = (heads, spec.head_dim)
            tensors[layer_tensor(layer, part)] = TensorSpec(
                shape if spec.qk_norm == "per_head" else shape[1:], layer
            )
    if spec.experts:
        tensors[router_tensor(spec, layer)] = TensorSpec((spec.experts.num_experts, hidden), layer)
    return tensors


_UNIFORM_EXPERT_NAMES = ("mlp", "gate_proj", "up_proj", "down_proj")  # transformers 5's, for every family


def name_variants(spec: ModelSpec, name: str) -> list[str]:
    """`name` comes first."""
    names = [name]
    own = spec.family.expert_names
    if own and own != _UNIFORM_EXPERT_NAMES and f".{own[0]}." in name:
        uniform = dict(zip(own, _UNIFORM_EXPERT_NAMES, strict=True))
        names.append(name.replace(own[0], uniform[own[0]]))
        names.append(".".join(uniform.get(part, part) for part in name.split(".")))
    if spec.model_type in TEXT_TYPES.values():  # it may have been saved beside an image encoder
        names += [f"language_model.{name}", name.replace("model.", "model.language_model.", 1)]
    return names
