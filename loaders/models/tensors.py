"""Lists a model's tensors by their names in an unquantized checkpoint, and says how they are sharded."""

from typing import NamedTuple

from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.models.weight_format import Role

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
LM_HEAD = "lm_head.weight"

ROLES: tuple[Role, ...] = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")
_UNIFORM_EXPERT_NAMES = ("mlp", "gate_proj", "up_proj", "down_proj")  # transformers 5 uses these for any MoE


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    layer: int | None = None
    role: Role | None = None  # set for the linear layers, which may be quantized


class MatrixSlice(NamedTuple):
    """A shard of a fused matrix: row ranges of several tensors, stacked, with one range of columns."""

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
    """Maps each norm's position in a decoder layer to its module name."""
    parts = {"pre_attn_norm": "input_layernorm"}
    if spec.family.layer_layout == "sequential":
        parts["pre_mlp_norm"] = "post_attention_layernorm"
    elif spec.family.layer_layout == "sandwich":
        parts["post_attn_norm"] = "post_attention_layernorm"
        parts["pre_mlp_norm"] = "pre_feedforward_layernorm"
        parts["post_mlp_norm"] = "post_feedforward_layernorm"
    return parts


def matrix_slice(spec: ModelSpec, shard: Shard, layer: int, role: Role, expert: int = 0) -> MatrixSlice:
    hidden, intermediate = Span(0, spec.hidden_size), shard.intermediate
    q_rows, kv_rows = shard.heads.times(spec.head_dim), shard.kv_heads.times(spec.head_dim)
    gate, up, down = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
    if names := spec.family.expert_names:
        gate, up, down = (f"{names[0]}.experts.{expert}.{name}" for name in names[1:])

    def stack(columns: Span, *parts: tuple[str, Span]) -> MatrixSlice:
        return MatrixSlice([(layer_tensor(layer, module), rows) for module, rows in parts], columns)

    def shifted(rows: Span, offset: int) -> Span:
        return Span(rows.start + offset, rows.stop + offset)

    match role, spec.family.fused_on_disk:
        case "qkv_proj", False:
            q, k, v = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
            return stack(hidden, (q, q_rows), (k, kv_rows), (v, kv_rows))
        case "qkv_proj", True:
            k_rows = shifted(kv_rows, spec.num_heads * spec.head_dim)
            v_rows = shifted(k_rows, spec.num_kv_heads * spec.head_dim)
            return stack(hidden, *(("self_attn.qkv_proj", rows) for rows in (q_rows, k_rows, v_rows)))
        case "gate_up_proj", False:
            return stack(hidden, (gate, intermediate), (up, intermediate))
        case "gate_up_proj", True:
            up_rows = shifted(intermediate, spec.intermediate_size)
            return stack(hidden, ("mlp.gate_up_proj", intermediate), ("mlp.gate_up_proj", up_rows))
        case "o_proj", _:
            return stack(q_rows, ("self_attn.o_proj", hidden))
    return stack(intermediate, (down, hidden))


def num_matrices(spec: ModelSpec, role: Role) -> int:
    """Returns how many matrices of this role a layer has: one for each expert, or else one."""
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
    hidden, full = spec.hidden_size, Shard.full(spec)
    norms = norm_modules(spec).values()
    tensors = {layer_tensor(layer, norm): TensorSpec((hidden,), layer) for norm in norms}
    for role in ROLES:
        has_bias = (role == "qkv_proj" and spec.qkv_bias) or (role == "o_proj" and spec.o_proj_bias)
        for expert in range(num_matrices(spec, role)):
            matrix = matrix_slice(spec, full, layer, role, expert)
            for name, rows in matrix.parts:  # The last part of a fused tensor ends at its last row.
                tensors[name] = TensorSpec((rows.stop, matrix.columns.size), layer, role)
                if has_bias:
                    tensors[bias_of(name)] = TensorSpec((rows.stop,), layer)
    if spec.qk_norm:
        for norm, num_heads in (("q_norm", spec.num_heads), ("k_norm", spec.num_kv_heads)):
            shape = (num_heads, spec.head_dim) if spec.qk_norm == "per_head" else (spec.head_dim,)
            tensors[layer_tensor(layer, f"self_attn.{norm}")] = TensorSpec(shape, layer)
    if spec.experts:
        tensors[router_tensor(spec, layer)] = TensorSpec((spec.experts.num_experts, hidden), layer)
    return tensors


def name_variants(spec: ModelSpec, name: str) -> list[str]:
    """Returns `name`, followed by the other names that checkpoints use for the same tensor or module."""
    names, expert_names = [name], spec.family.expert_names
    if expert_names and expert_names != _UNIFORM_EXPERT_NAMES and f".{expert_names[0]}." in name:
        uniform = dict(zip(expert_names, _UNIFORM_EXPERT_NAMES, strict=True))
        names.append(name.replace(expert_names[0], _UNIFORM_EXPERT_NAMES[0]))
        names.append(".".join(uniform.get(part, part) for part in name.split(".")))
    if spec.family.multimodal_type:
        names += [f"language_model.{name}", name.replace("model.", "model.language_model.", 1)]
    return names
