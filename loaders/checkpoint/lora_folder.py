"""Reads PEFT LoRA folders. An adapter is refused if it has any part that gpuloom would not apply."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loaders.checkpoint.finder import is_unread_kv_weight
from loaders.checkpoint.lora_config import MERGE_ADVICE, ranks_and_scales, read_lora_config
from loaders.checkpoint.tensor_index import OUTSIDE_THE_DECODER
from loaders.checkpoint.weight_files import list_tensors, read_floats
from loaders.errors import ModelFolderError
from loaders.files.folder_names import abbreviate, safe_relative_path
from loaders.models.lora import MAX_LORAS, MAX_TOTAL_RANK, LoraAdapter, LoraPair
from loaders.models.spec import LayerSpec, ModelSpec
from loaders.models.tensor_info import FLOAT_DTYPES, TensorInfo
from loaders.models.tensors import layer_prefix, name_variants
from loaders.models.weights import Linear
from loaders.settings.model import LoraChoice, LoraSettings

CONFIG_FILE = "adapter_config.json"

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in peft's order of preference
_MAX_SCALE = 65504.0  # float16's largest number
_LORA_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# The path to the decoder depends on the class that was trained.
_LAYER_MODULE = re.compile(r"(?:(?:model|language_model|backbone)\.){0,3}layers\.(0|[1-9][0-9]{0,5})\.(.+)")
_UNSUPPORTED = (
    ("lora_magnitude_vector", "DoRA"),
    ("embed_tokens", "changes to the embedding (embed_tokens)"),
    (".embeddings.", "changes to the embedding (embeddings)"),
    ("lm_head", "changes to the output head (lm_head)"),
    (".bias", "biases"),
    ("experts.", "LoRA on experts"),
    (".gate.", "LoRA on the router of experts"),
    (".router.", "LoRA on the router of experts"),
    ("shared_expert_gate", "LoRA on the shared expert's gate (shared_expert_gate)"),
    ("per_layer_model_projection", "LoRA on per_layer_model_projection"),
    ("conv1d", "LoRA on a convolution (conv1d)"),
    ("hyper_connection", "LoRA on the gates of residual lanes (hyper_connection)"),
    (".indexer.", "LoRA on the indexer of sparse attention"),
    (".ple.", "LoRA on the n-gram embedding (ple)"),
)


class _Module(NamedTuple):
    layer: int
    target: str
    shape: tuple[int, int]
    matrices: dict[str, TensorInfo]  # keyed by "A" and "B"


def read_loras(settings: LoraSettings, spec: ModelSpec) -> tuple[LoraAdapter, ...]:
    if len(settings.loras) > MAX_LORAS:
        raise ModelFolderError(f"loras lists {len(settings.loras)} adapters, and the limit is {MAX_LORAS}.")
    for name, count in Counter(choice.name for choice in settings.loras).items():
        if count > 1:
            raise ModelFolderError(f"loras lists {name!r} {count} times. List it once, with one scaling.")
    folders = ((locate_lora(settings.lora_dir, choice.name).resolve(), choice) for choice in settings.loras)
    adapters = tuple(read_lora(folder, choice, spec) for folder, choice in folders)
    _check_total_rank(adapters)
    return adapters


def locate_lora(lora_dir: Path, name: str) -> Path:
    if (relative := safe_relative_path(name)) is None:
        raise ModelFolderError(
            f"The adapter {name!r:.80} is not a name inside lora_dir ({lora_dir}). "
            "Set lora_dir to the folder that holds it, and give its own folder's name."
        )
    if os.path.isdir(folder := lora_dir / relative):  # noqa: PTH112 - this one never raises
        return folder
    names = list_lora_folders(lora_dir)
    held = f"holds: {abbreviate(names)}" if names else "holds no adapter"
    raise ModelFolderError(f"There is no adapter folder {folder}. lora_dir ({lora_dir}) {held}.")


def list_lora_folders(lora_dir: Path) -> list[str]:
    names = (path.parent.name for path in lora_dir.glob(f"*/{CONFIG_FILE}"))
    return sorted(name for name in names if name.isprintable() and not name.startswith("."))


def read_lora(folder: Path, choice: LoraChoice, spec: ModelSpec) -> LoraAdapter:
    if not os.path.lexists(config_path := folder / CONFIG_FILE):
        raise ModelFolderError(f"{folder} has no {CONFIG_FILE}. Name a folder that peft saved an adapter to.")
    config = read_lora_config(config_path)
    path = next((folder / name for name in _WEIGHT_FILES if os.path.lexists(folder / name)), None)
    if path is None:
        raise ModelFolderError(f"{folder} has no {' or '.join(_WEIGHT_FILES)}. Download the adapter again.")
    modules = _find_modules(path, list_tensors(path), spec)
    adapted = ranks_and_scales(config_path, config, {name: modules[name].layer for name in modules})
    if not adapted:
        raise ModelFolderError(
            f"{path} holds no LoRA matrix that {CONFIG_FILE} applies to a layer of the language model. "
            "Check target_modules and layers_to_transform, or save the adapter again."
        )
    pairs = tuple(_make_pair(path, name, modules[name], *adapted[name]) for name in sorted(adapted))
    if len({pair.target for pair in pairs}) < len(pairs):
        raise ModelFolderError(f"{path} adapts one matrix under two names. Save the adapter again.")
    if (scale := max(abs(pair.scale * choice.scaling) for pair in pairs)) > _MAX_SCALE:
        raise ModelFolderError(
            f"{folder}: lora_alpha and scaling multiply the adapter by {scale:g}, and the limit is "
            f"{_MAX_SCALE:g}. Lower scaling."
        )
    adapter = LoraAdapter(choice.name, choice.scaling, choice.active, pairs)
    _check_total_rank((adapter,))
    return adapter


def _find_modules(path: Path, tensors: Mapping[str, TensorInfo], spec: ModelSpec) -> dict[str, _Module]:
    adaptable = [_adaptable_matrices(spec, layer) for layer in spec.layers]
    modules: dict[str, _Module] = {}
    for name, tensor in tensors.items():
        if OUTSIDE_THE_DECODER.search(name):
            continue
        lora = _LORA_TENSOR.fullmatch(name)
        where = lora and _LAYER_MODULE.fullmatch(lora[1])
        if not (lora and where and (layer := int(where[1])) < spec.num_layers):
            raise _unsupported_error(path, name, is_lora=lora is not None)
        if is_unread_kv_weight(spec.layers[layer], name):
            continue
        if where[2] not in adaptable[layer]:
            raise _unsupported_error(path, name, is_lora=True)
        target, shape = adaptable[layer][where[2]]
        module = modules.setdefault(
            lora[1], _Module(layer, f"{layer_prefix(layer)}{target}.weight", shape, {})
        )
        if module.matrices.setdefault(lora[2], tensor) is not tensor:
            raise ModelFolderError(f"{path} adapts one matrix under two names. Save the adapter again.")
    return modules


def _adaptable_matrices(spec: ModelSpec, layer: LayerSpec) -> dict[str, tuple[str, tuple[int, int]]]:
    """Maps each name within a layer to its module and shape. Experts and their routers cannot be adapted."""
    prefix = layer_prefix(0)
    return {
        name.removeprefix(prefix): (part.module, (part.stored_rows, linear.stored_columns))
        for role, linear in layer.weights(spec.hidden_size, spec.full_shard).items()
        if isinstance(linear, Linear) and (linear.stays_packed or role == "kv_b_proj") and not linear.routing
        for part in linear.parts
        for name in name_variants(spec, prefix + part.module)
    }


def _unsupported_error(path: Path, name: str, is_lora: bool) -> ModelFolderError:
    what = next((what for marker, what in _UNSUPPORTED if marker in name), None)
    if what is None and is_lora:
        return ModelFolderError(
            f"{path} holds {name!r:.120}, and the model has no such matrix. "
            "The adapter was trained for another model: load it with that one."
        )
    what = what or "anything but LoRA pairs"
    return ModelFolderError(f"{path} holds {name!r:.120}, and gpuloom does not apply {what}. {MERGE_ADVICE}")


def _make_pair(path: Path, name: str, module: _Module, rank: int, scale: float) -> LoraPair:
    if missing := {"A", "B"} - module.matrices.keys():
        raise ModelFolderError(f"{path} lacks {name}.lora_{missing.pop()}.weight. Save the adapter again.")
    lora_a, lora_b, (rows, columns) = module.matrices["A"], module.matrices["B"], module.shape
    for tensor in (lora_a, lora_b):
        if tensor.dtype not in FLOAT_DTYPES or len(tensor.shape) != 2 or not all(tensor.shape):
            raise ModelFolderError(
                f"{path}: {tensor.name} is {tensor.dtype} {list(tensor.shape)}, not a matrix of "
                f"{' or '.join(FLOAT_DTYPES)}. Save the adapter again, with its weights gathered."
            )
    if (lora_b.shape[0], lora_a.shape[1]) != module.shape:
        raise ModelFolderError(
            f"{path}: {name} adapts a matrix of {lora_b.shape[0]} x {lora_a.shape[1]}, and the model's is "
            f"{rows} x {columns}. The adapter was trained for another model: load it with that one."
        )
    if (lora_a.shape[0], lora_b.shape[1]) != (rank, rank):
        raise ModelFolderError(
            f"{path}: {name} has A {list(lora_a.shape)} and B {list(lora_b.shape)}, but r and rank_pattern "
            f"in {CONFIG_FILE} give it rank {rank}. The two files do not match: download both again."
        )
    return LoraPair(module.layer, module.target, lora_a, lora_b, scale)


def _check_total_rank(adapters: tuple[LoraAdapter, ...]) -> None:
    totals: Counter[str] = Counter()
    for pair in (pair for adapter in adapters for pair in adapter.pairs):
        totals[pair.target] += pair.lora_a.shape[0]
    for target, rank in totals.most_common(1):
        if rank > MAX_TOTAL_RANK:
            raise ModelFolderError(
                f"The ranks of {', '.join(adapter.name for adapter in adapters)} add up to {rank:,} on "
                f"{target}, and the limit is {MAX_TOTAL_RANK:,}. Load fewer, or merge one into the model."
            )


def require_finite_values(adapter: LoraAdapter) -> None:
    """Detects a diverged training run before the workers drop their current adapters for it."""
    for tensor in (tensor for pair in adapter.pairs for tensor in (pair.lora_a, pair.lora_b)):
        if not np.isfinite(read_floats(tensor)).all():
            raise ModelFolderError(
                f"{tensor.path} holds values that are not finite, in {tensor.name}. "
                "Use an earlier checkpoint of its training, or download it again."
            )
