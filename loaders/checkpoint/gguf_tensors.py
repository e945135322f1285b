"""Presents a GGUF file's tensors under transformers' names, and in its order of rows and columns.

llama.cpp's converter renames every tensor, stacks the experts, may join projections that have one input, and
reorders the channels of some heads. The views made here undo all that without copying anything.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from math import prod

from msgspec.structs import replace

from loaders.checkpoint.gguf_file import ROPE_TENSORS, GgufModel
from loaders.checkpoint.gguf_header import block_size
from loaders.errors import ModelFolderError
from loaders.models.mixers import MLA, Attention, GatedDeltaNet, Mixer
from loaders.models.ngram_embedding import NGRAM_TABLE
from loaders.models.quantization_config import with_formats
from loaders.models.spec import EMBEDDING, LM_HEAD, LayerSpec, ModelSpec
from loaders.models.tensor_info import Checkpoint, IndexView, StoredTensor, TensorInfo
from loaders.models.tensors import TensorSpec, model_tensors, with_stored_dtypes
from loaders.models.weight_format import WeightFormat, ggml_format

_LANE_MODULES = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_OUTER_MODULES = {
    EMBEDDING: "token_embd",
    LM_HEAD: "output",
    "model.norm": "output_norm",
    **{f"model.hyper_connection_mixer.{name}": f"output_hc_{own}" for name, own in _LANE_MODULES.items()},
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
_MLP_SUFFIXES = {"mlp": "", "mlp.shared_expert": "_shexp", "mlp.shared_experts": "_shexp", "experts": "_exps"}
# These are relative to a layer. The MTP head is stored as one more layer.
_LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_self_attn_layernorm": "post_attention_norm",
    "post_mlp_layernorm": "post_ffw_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "qkv")},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in ("q_a", "q_b", "kv_b")},
    **{f"self_attn.{name}_a_layernorm": f"attn_{name}_a_norm" for name in ("q", "kv")},
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.o_proj": "attn_output",
    **dict.fromkeys(("self_attn.gate_proj", "self_attn.g_proj"), "attn_gate"),
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "mamba.in_proj": "ssm_in",
    **dict.fromkeys(("linear_attn.conv1d", "mamba.conv1d"), "ssm_conv1d"),
    **dict.fromkeys(("linear_attn.norm", "mamba.norm"), "ssm_norm"),
    **dict.fromkeys(("linear_attn.out_proj", "mamba.out_proj"), "ssm_out"),
    "mlp.fc1_latent_proj": "ffn_latent_down",
    "mlp.fc2_latent_proj": "ffn_latent_up",
    "mlp.gate_up_proj": "ffn_up",
    **{
        f"{module}.{name}_proj": f"ffn_{name}{suffix}"
        for module, suffix in _MLP_SUFFIXES.items()
        for name in ("gate", "up", "down")
    },
    "experts.w1": "ffn_gate_exps",
    "experts.w3": "ffn_up_exps",
    "experts.w2": "ffn_down_exps",
    **dict.fromkeys(("mlp.gate", "mlp.router", "router.proj", "block_sparse_moe.gate"), "ffn_gate_inp"),
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    **{
        f"{module}_hyper_connection.{name}": f"hc_{sublayer}_{own}"
        for module, sublayer in (("attn", "attn"), ("mlp", "ffn"))
        for name, own in (_LANE_MODULES | {"block_inject_weight": "inject"}).items()
    },
    **{f"self_attn.indexer.{name}_proj": f"indexer.{name}_proj" for name in "qk"},
    **{f"self_attn.indexer.{name}_layernorm": f"indexer.{name}_norm" for name in "qk"},
    **{f"ple.{name}_proj": f"ple_{name}" for name in ("key", "value")},
    **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{f"hyper_connection_mixer.{name}": f"nextn.hc_head_{own}" for name, own in _LANE_MODULES.items()},
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}
_LAYER_TENSORS = {
    "self_attn.sinks": "attn_sinks.weight",
    **dict.fromkeys(("linear_attn.A_log", "mamba.A_log"), "ssm_a"),
    **dict.fromkeys(("linear_attn.dt_bias", "mamba.dt_bias"), "ssm_dt.bias"),
    "mamba.D": "ssm_d",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
}
# The modules whose rows a file may hold one after the other, in a module of this name.
_JOINED: Mapping[str, tuple[str, ...]] = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    **{f"hc_{own}_down_inject": (f"hc_{own}_down", f"hc_{own}_inject") for own in ("attn", "ffn")},
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ssm_ba": ("ssm_beta", "ssm_alpha"),  # This one alternates them by key head.
}
_NAME = re.compile(
    r"(?:model\.layers\.(?P<layer>[0-9]+)|mtp(?:\.layers\.0)?)\."
    r"(?:(?:\w+\.)?experts\.(?P<expert>[0-9]+)\.)?(?P<rest>.+)"
)
_STORED_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(.*)")
_PERMUTED_ROPE = ("llama", "mistral3", "muse-glimmer", "nemotron_h", "nemotron_h_moe", "smollm3")
_TILED_VALUE_HEADS = ("qwen35", "qwen35moe", "qwen4exp")


class GgufTensors:
    def __init__(self, model: GgufModel, spec: ModelSpec) -> None:
        self._model, self._spec = model, spec
        self._architecture = model.metadata["general.architecture"]

    def with_stored_formats(self) -> ModelSpec:
        """Returns the spec with the format of each matrix. It refuses a file that lacks one."""

        def type_name(module: str) -> str:
            return self._model.tensors[self._holder(self._translate(f"{module}.weight"))][1].type_name

        spec = self._spec.map_layers(self._with_whole_blocks)
        spec = with_formats(spec, lambda matrix: ggml_format(type_name(matrix.module(0))))
        return with_stored_dtypes(spec, type_name)

    def checkpoint(self) -> Checkpoint:
        needed = model_tensors(self._spec)
        names = {name: self._translate(name) for name in needed}
        by_translated = {names[name]: expected for name, expected in needed.items()}
        views = {name: self._view(name, by_translated) for name in by_translated}
        used = {own.values.name for view in views.values() for own in (view, view.transposed_keys) if own}
        for name in self._model.tensors:
            if name not in used and not self._is_harmless(name):
                raise ModelFolderError(
                    f"{self._model.name} holds {name!r:.200}, which gpuloom's {self._architecture} does not "
                    "use, so it would compute a different model. Use a file from llama.cpp's converter."
                )
        return {name: _select_expert(name, views[translated]) for name, translated in names.items()}

    def _translate(self, name: str) -> str:
        """Returns the name that the converter gives a tensor if it joins it with no other."""
        if not (match := _NAME.fullmatch(name)):
            return f"{_OUTER_MODULES[name.removesuffix('.weight')]}.weight"
        prefix, rest = f"blk.{match['layer'] or self._spec.num_layers}.", match["rest"]
        if rest == f"{NGRAM_TABLE}.weight":
            return "per_layer_token_embd.weight"
        if rest in _LAYER_TENSORS:
            return prefix + _LAYER_TENSORS[rest]
        module, _, kind = rest.rpartition(".")
        if kind == "e_score_correction_bias":
            return f"{prefix}exp_probs_b.bias"
        # Where this norm comes before the FFN, its name depends on the architecture.
        if module == "post_attention_layernorm" and self._spec.layers[0].norm_layout != "sandwich":
            has_mixer = not match["layer"] or self._spec.layers[int(match["layer"])].mixer
            modules = ("ffn_norm", "post_attention_norm") if has_mixer else ("attn_norm",)
            names = [f"{prefix}{own}.{kind}" for own in modules]
            return next(filter(self._model.tensors.__contains__, names), names[0])
        return f"{prefix}{_LAYER_MODULES[f'experts.{module}' if match['expert'] else module]}.{kind}"

    def _holder(self, name: str) -> str:
        """Returns the stored tensor that has the rows of a translated name."""
        if name in self._model.tensors:
            return name
        module = _module(name)
        for joined, members in _JOINED.items():
            if module in members and (holder := name.replace(module, joined)) in self._model.tensors:
                return holder
        raise ModelFolderError(
            f"{self._model.name} lacks the tensor {name}. Use a file from a current llama.cpp's converter."
        )

    def _view(self, name: str, needed: Mapping[str, TensorSpec]) -> StoredTensor:
        """Takes translated names. The values of experts are left stacked."""
        if _module(name) == "attn_kv_b" and name.replace("kv_b", "k_b") in self._model.tensors:
            return self._split_heads(name, needed[name].shape)
        expected, holder, members = needed[name], self._holder(name), [name]
        if holder != name:
            members = [name.replace(_module(name), member) for member in _JOINED[_module(holder)]]
        sizes = [needed[member].shape[0] if member in needed else 0 for member in members]
        is_stacked = _module(name).endswith("_exps") and not name.endswith(".scale")
        experts = (self._spec.moe.num_experts,) if self._spec.moe and is_stacked else ()
        stored_shape = (*experts, sum(sizes), *expected.shape[1:])
        values, weight_format = self._stored(holder, stored_shape, is_matrix=expected.linear is not None)
        view = StoredTensor(expected.shape, values, weight_format)

        layer = self._spec.mtp if expected.layer is None else self._spec.layers[expected.layer]
        mixer = layer.mixer if layer else None
        start, rows = sum(sizes[: members.index(name)]), expected.shape[0]
        if isinstance(mixer, GatedDeltaNet) and holder != name and _module(holder) == "ssm_ba":
            keys, group = mixer.num_key_heads, rows // mixer.num_key_heads
            return replace(view, row_order=(IndexView(start // keys, (keys, group), (2 * group, 1)),))
        values = values.sliced(len(experts), start, start + rows)
        return self._in_models_order(replace(view, values=values), _module(name), mixer)

    def _split_heads(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """Newer files hold MLA's kv_b_proj as two stacks of heads, and each head's keys are transposed."""
        mla = self._spec.attention
        assert isinstance(mla, MLA)

        def stack(module: str, rows: int, columns: int) -> StoredTensor:
            stored_shape = mla.num_heads, rows, columns
            info, weight_format = self._stored(name.replace("kv_b", module), stored_shape, is_matrix=True)
            info = replace(info, shape=(mla.num_heads * rows, info.shape[2]), strides=info.strides[1:])
            return StoredTensor((info.shape[0], columns), info, weight_format)

        keys = stack("k_b", mla.kv_lora_rank, mla.nope_dim)
        return replace(stack("v_b", mla.value_dim, mla.kv_lora_rank), shape=shape, transposed_keys=keys)

    def _in_models_order(self, view: StoredTensor, module: str, mixer: Mixer | None) -> StoredTensor:
        if isinstance(mixer, Attention) and self._architecture in _PERMUTED_ROPE:
            view = replace(view, row_order=_rope_order(mixer, module, view.shape[0]))
        elif isinstance(mixer, GatedDeltaNet) and self._architecture in _TILED_VALUE_HEADS:
            columns = _output_order(mixer, view.values.shape[1]) if module == "ssm_out" else ()
            view = replace(
                view, row_order=_value_head_order(mixer, module, view.shape[0]), column_order=columns
            )
        return replace(view, negated_exp=module == "ssm_a")

    def _stored(
        self, name: str, shape: tuple[int, ...], is_matrix: bool
    ) -> tuple[TensorInfo, WeightFormat | None]:
        index, entry = self._model.tensors[name]
        path, version, _ = self._model.parts[index]
        # GGUF drops dimensions of size 1, and gives Mamba2's norm a row for each group.
        stored_shape = (prod(entry.shape),) if _module(name) == "ssm_norm" else entry.shape
        if [size for size in stored_shape if size != 1] != [size for size in shape if size != 1]:
            raise ModelFolderError(
                f"{path}: {name} is {list(entry.shape)}, but the metadata calls for {list(shape)}. "
                "Download or convert it again."
            )
        if weight_format := ggml_format(entry.type_name):
            if not is_matrix:
                raise ModelFolderError(
                    f"{path}: {name} is {entry.type_name}, but only matrices may be quantized."
                )
            block = block_size(entry.type_name)
            assert block
            shape = (*shape[:-1], shape[-1] // block[0] * block[1])
        strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
        dtype = "U8" if weight_format else entry.type_name
        return TensorInfo(path, version, name, dtype, entry.offset_bytes, shape, strides), weight_format

    def _with_whole_blocks(self, layer: LayerSpec) -> LayerSpec:
        mixer = layer.mixer
        if not isinstance(mixer, GatedDeltaNet) or self._architecture not in _TILED_VALUE_HEADS:
            return layer
        if (count := mixer.num_key_heads) == mixer.num_value_heads:
            return layer
        divisors = (heads for heads in range(1, count) if count % heads == 0)
        heads = next((own for own in divisors if own * mixer.value_dim % self._output_block == 0), count)
        return replace(layer, mixer=replace(mixer, key_heads_per_block=heads))

    @cached_property
    def _output_block(self) -> int:
        """The columns of the largest block among DeltaNet's output projections. All are powers of two."""
        entries = (entry for name, (_, entry) in self._model.tensors.items() if _module(name) == "ssm_out")
        return max((block[0] for entry in entries if (block := block_size(entry.type_name))), default=1)

    def _is_harmless(self, name: str) -> bool:
        if not (match := _STORED_LAYER.fullmatch(name)):
            return name in ROPE_TENSORS
        if int(match[1]) >= self._spec.num_layers:
            return bool(self._model.metadata.get(f"{self._architecture}.nextn_predict_layers"))
        # Gemma 4 has key and value weights even in the layers that read another layer's cache.
        mixer = self._spec.layers[int(match[1])].mixer
        shares_cache = isinstance(mixer, Attention) and mixer.kv_source_layer is not None
        return shares_cache and _module(name) in ("attn_k", "attn_v", "attn_k_norm")


def _module(stored_name: str) -> str:
    match = _STORED_LAYER.fullmatch(stored_name)
    return (match[2] if match else stored_name).partition(".")[0]


def _select_expert(name: str, view: StoredTensor) -> StoredTensor:
    match = _NAME.fullmatch(name)
    return (
        replace(view, values=view.values.select(int(match["expert"]))) if match and match["expert"] else view
    )


def _rope_order(mixer: Attention, module: str, rows: int) -> tuple[IndexView, ...]:
    """RoPE pairs a head's first half with its second half, and the file has each pair side by side."""
    size = mixer.head_dim
    return (
        (IndexView(0, (rows // size, 2, size // 2), (size, 1, 2)),) if module in ("attn_q", "attn_k") else ()
    )


def _value_head_order(mixer: GatedDeltaNet, module: str, rows: int) -> tuple[IndexView, ...]:
    """The file has the first value head of every key head, then the second of every key head, and so on."""
    if module in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
        size = 1
    elif module in ("attn_qkv", "attn_gate", "ssm_conv1d"):
        size = mixer.value_dim
    else:
        return ()
    keys, start = mixer.num_key_heads, rows - mixer.num_value_heads * size
    values = IndexView(start, (keys, mixer.num_value_heads // keys, size), (size, keys * size, 1))
    return IndexView(0, (start,), (1,)), values  # Queries and keys may come before the values.


def _output_order(mixer: GatedDeltaNet, stored_columns: int) -> tuple[IndexView, ...]:
    """Like `_value_head_order`, but moves `key_heads_per_block` heads together, which keeps blocks whole."""
    runs, group = (
        mixer.num_key_heads // mixer.key_heads_per_block,
        mixer.num_value_heads // mixer.num_key_heads,
    )
    if 1 in (runs, group):
        return ()
    size = stored_columns // (runs * group)
    return (IndexView(0, (runs, group, size), (size, runs * size, 1)),)
