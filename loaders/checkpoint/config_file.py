"""Reads a folder's `ModelSpec` from its config.json, and corrects it where the weights say otherwise."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from loaders.checkpoint.finder import find_weight, index_weights
from loaders.checkpoint.tensor_index import TensorIndex
from loaders.checkpoint.weight_files import read_floats, refuse_unsupported_folder
from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_json_object
from loaders.models.families import spec_from_config
from loaders.models.quantization_config import quantization_config_of, read_weight_format, with_side_file
from loaders.models.spec import ModelSpec
from loaders.models.tensor_info import FLOAT_DTYPES, TensorInfo
from loaders.models.tensors import EMBEDDING, LM_HEAD

_ROWS_PER_READ = 256


def read_model_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    refuse_unsupported_folder(folder)
    try:
        content = with_side_file(read_json_object(path), folder)
        spec = parse_model_spec(content)
    except msgspec.ValidationError as error:
        raise ModelFolderError(f"{path}: {error}. Download the file again.") from None
    except ValueError as error:
        raise ModelFolderError(f"{path}: {error}.") from None
    try:
        index = index_weights(folder, spec)
    except ModelFolderError:
        return spec  # A plan needs no weights, and a load reports what is wrong with them.
    return _with_stored_head(index, _with_float_expert_gates(index, spec), content.get("architectures"))


def parse_model_spec(content: dict[str, Any]) -> ModelSpec:
    spec = spec_from_config(content)
    return replace(spec, weight_format=read_weight_format(quantization_config_of(content), spec))


def _with_float_expert_gates(index: TensorIndex, spec: ModelSpec) -> ModelSpec:
    """A pattern for Mixtral's router, `gate`, also spared each w1 if the quantizer knew w1 as `gate_proj`."""
    if not (weight_format := spec.weight_format) or "w1" not in (spec.family.expert_names or ()):
        return spec
    dense = set(weight_format.dense)
    for layer in range(spec.num_layers):
        gate = find_weight(index, spec, f"model.layers.{layer}.block_sparse_moe.experts.0.w1.weight")
        if gate and gate.dtype in FLOAT_DTYPES:
            dense.add((layer, "gate_up_proj"))
    return replace(spec, weight_format=replace(weight_format, dense=frozenset(dense)))


def _with_stored_head(index: TensorIndex, spec: ModelSpec, class_names: object) -> ModelSpec:
    """Like transformers, believes the weights over `tie_word_embeddings`."""
    embedding, head = find_weight(index, spec, EMBEDDING), find_weight(index, spec, LM_HEAD)
    if head and head.dtype in FLOAT_DTYPES and head.shape != (spec.vocab_size, spec.hidden_size):
        return spec  # A tied model can do without such a leftover, and an untied one reports it.
    if spec.tie_word_embeddings and embedding and head and not _are_equal(embedding, head):
        return replace(spec, tie_word_embeddings=False, untied_by_checkpoint=True)
    # A causal LM's last shard often holds only the head, so a missing head may just be a missing file.
    is_base_model = isinstance(class_names, list) and any(str(name).endswith("Model") for name in class_names)
    is_bare = is_base_model or not f".{index.prefix}".endswith(".model.")
    if is_bare and embedding and not (head or spec.tie_word_embeddings or index.errors):
        return replace(spec, tie_word_embeddings=True, has_lm_head=False)
    return spec


@lru_cache(maxsize=64)  # Every reload asks again. A TensorInfo includes its file's size and mtime.
def _are_equal(first: TensorInfo, second: TensorInfo) -> bool:
    """Compares every value, because a fine-tune may have changed only the rows of a few added tokens."""
    if replace(first, name=second.name) == second:  # torch.save stores tied tensors once
        return True
    if first.shape != second.shape or len(first.shape) != 2 or {first.dtype, second.dtype} - {*FLOAT_DTYPES}:
        return False
    for start in range(0, first.shape[0], _ROWS_PER_READ):
        rows = start, min(start + _ROWS_PER_READ, first.shape[0])
        if not np.array_equal(read_floats(first.sliced(0, *rows)), read_floats(second.sliced(0, *rows))):
            return False
    return True
