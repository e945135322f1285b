"""Reads a `ModelSpec` from a folder's config.json, as its weights correct it."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from loaders.checkpoint.finder import index_weights
from loaders.checkpoint.ngram_table import with_stored_tables
from loaders.checkpoint.quantized import stored_format
from loaders.checkpoint.tensor_index import VALUES_NAMES, TensorIndex
from loaders.checkpoint.weight_files import read_floats, refuse_unsupported_folder
from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_json_object
from loaders.models.families import spec_from_config
from loaders.models.ffn import MLP
from loaders.models.mixers import Attention
from loaders.models.quantization_config import (
    QuantizationConfig,
    read_quantization_config,
    with_formats,
    with_side_file,
)
from loaders.models.spec import EMBEDDING, LM_HEAD, MTP_PROJECTIONS, LayerSpec, ModelSpec
from loaders.models.tensor_info import FLOAT_DTYPES, TensorInfo
from loaders.models.tensors import name_variants, with_stored_dtypes

_ROWS_PER_READ = 256


def read_model_spec(folder: Path, with_mtp: bool = False) -> ModelSpec:
    path = folder / "config.json"
    refuse_unsupported_folder(folder)
    try:
        content = with_side_file(read_json_object(path), folder)
        spec, config = _spec_and_quantization(content, with_mtp)
    except msgspec.ValidationError as error:
        raise ModelFolderError(f"{path}: {error}. Download the file again.") from None
    except ValueError as error:
        raise ModelFolderError(f"{path}: {error}.") from None
    try:
        index = index_weights(folder, spec)
    except ModelFolderError:
        # A plan needs no weights, and a load reports what is wrong with them.
        return with_formats(spec, partial(config.declared_format, spec)) if config else spec
    spec = with_stored_tables(index, _with_stored_head(index, spec, content.get("architectures")))
    if spec.mtp and not (index.errors or any(_find_values(index, module) for module in MTP_PROJECTIONS)):
        spec = replace(spec, mtp=None)  # transformers drops the head, so most fine-tunes lack it.
    spec = with_formats(spec, partial(stored_format, index, config)) if config else spec
    return with_stored_dtypes(spec, lambda module: getattr(_find_values(index, module), "dtype", None))


def parse_model_spec(content: dict[str, Any], with_mtp: bool = False) -> ModelSpec:
    spec, config = _spec_and_quantization(content, with_mtp)
    return with_formats(spec, partial(config.declared_format, spec)) if config else spec


def _spec_and_quantization(
    content: dict[str, Any], with_mtp: bool
) -> tuple[ModelSpec, QuantizationConfig | None]:
    spec, config = spec_from_config(content, with_mtp), read_quantization_config(content)
    return spec.map_layers(_with_separate_projections) if config and config.is_exl3 else spec, config


def _with_separate_projections(layer: LayerSpec) -> LayerSpec:
    """ExLlamaV3 splits the qkv_proj and gate_up_proj of Phi-3."""
    mixer = replace(layer.mixer, fused_on_disk=False) if isinstance(layer.mixer, Attention) else layer.mixer
    ffn = replace(layer.ffn, fused_on_disk=False) if isinstance(layer.ffn, MLP) else layer.ffn
    return replace(layer, mixer=mixer, ffn=ffn)


def _with_stored_head(index: TensorIndex, spec: ModelSpec, class_names: object) -> ModelSpec:
    """Like transformers, believes the weights over `tie_word_embeddings`."""
    embedding, head = _find_values(index, EMBEDDING), _find_values(index, LM_HEAD)
    if head and head.dtype in FLOAT_DTYPES and head.shape != (spec.vocab_size, spec.hidden_size):
        return spec  # A tied model can do without such a leftover, and an untied one reports it.
    if spec.tie_word_embeddings and embedding and head and not _are_equal(embedding, head):
        # ExLlamaV3 always adds a quantized copy of a tied head, so that is no contradiction to report.
        return replace(
            spec, tie_word_embeddings=False, untied_by_checkpoint=not head.name.endswith(".trellis")
        )
    # A causal LM's last shard often holds only the head, so a missing head may just be a missing file.
    is_base_model = isinstance(class_names, list) and any(str(name).endswith("Model") for name in class_names)
    is_bare = is_base_model or not f".{index.prefix}".endswith((".model.", ".backbone."))
    if is_bare and embedding and not (head or spec.tie_word_embeddings or index.errors):
        return replace(spec, tie_word_embeddings=True, has_lm_head=False)
    return spec


def _find_values(index: TensorIndex, module: str) -> TensorInfo | None:
    return next(
        filter(None, (index.peek(name, VALUES_NAMES) for name in name_variants(index.spec, module))), None
    )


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
