"""Reads PEFT LoRA folders, from headers alone. Whatever would change the result unapplied is refused."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loaders.checkpoint.lora_config import MERGE_IT, ranks_and_scales, read_adapter_config
from loaders.checkpoint.weight_files import list_tensors, read_floats
from loaders.errors import ModelFolderError
from loaders.files.folder_names import safe_relative_path
from loaders.models.lora import MAX_LORAS, MAX_TOTAL_RANK, LoraAdapter, LoraPair
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec
from loaders.models.tensor_info import FLOAT_DTYPES, TensorInfo
from loaders.models.tensors import ROLES, matrix_slice
from loaders.settings.model import LoraChoice, LoraSettings

CONFIG_FILE = "adapter_config.json"

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in peft's order of preference
_LISTED_ADAPTERS = 20
_LARGEST_SCALE = 65504.0  # float16's largest number
_PAIR_HALF = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Before `layers` stands the path to the decoder, which depends on the class that was trained.
_IN_A_LAYER = re.compile(r"(?:(?:model|language_model)\.){0,3}layers\.(0|[1-9][0-9]{0,5})\.(.+)")
_IMAGE_ENCODER = re.compile(r"(?:^|\.)(?:vision_tower|multi_modal_projector)\.")  # text never passes it
_UNAPPLIED = (
    ("lora_magnitude_vector", "DoRA"),
    ("embed_tokens", "changes to the embedding (embed_tokens)"),
    ("lm_head", "changes to the output head (lm_head)"),
    (".bias", "biases"),
    ("experts.", "LoRA on experts"),
    (".gate.", "LoRA on the router of experts"),
)


class _Module(NamedTuple):
    layer: int
    target: str
    shape: tuple[int, int]
    halves: dict[str, TensorInfo]  # A and B


def read_loras(settings: LoraSettings, spec: ModelSpec) -> tuple[LoraAdapter, ...]:
    if len(settings.loras) > MAX_LORAS:
        raise ModelFolderError(
            f"loras lists {len(settings.loras)} adapters, and the limit is {MAX_LORAS}. List fewer."
        )
    for name, count in Counter(choice.name for choice in settings.loras).items():
        if count > 1:
            raise ModelFolderError(f"loras lists {name!r} {count} times. List it once, with one scaling.")
    adapters = tuple(
        read_lora(locate_lora(settings.lora_dir, choice.name).resolve(), choice, spec)
        for choice in settings.loras
    )
    _check_total_rank(adapters)
    return adapters


def locate_lora(lora_dir: Path, name: str) -> Path:
    if (confined := safe_relative_path(name)) is None:
        raise ModelFolderError(
            f"The adapter {name!r:.80} is not a name inside lora_dir ({lora_dir}). "
            "Set lora_dir to the folder that holds it, and give its own folder's name."
        )
    if os.path.isdir(folder := lora_dir / confined):  # noqa: PTH112 - this one never raises
        return folder
    names = list_lora_folders(lora_dir)
    more = f" and {len(names) - _LISTED_ADAPTERS} more" if len(names) > _LISTED_ADAPTERS else ""
    held = f"holds: {', '.join(names[:_LISTED_ADAPTERS])}{more}" if names else "holds no adapter"
    raise ModelFolderError(f"There is no adapter folder {folder}. lora_dir ({lora_dir}) {held}.")


def list_lora_folders(lora_dir: Path) -> list[str]:
    names = (path.parent.name for path in lora_dir.glob(f"*/{CONFIG_FILE}"))
    return sorted(name for name in names if name.isprintable() and not name.startswith("."))


def read_lora(folder: Path, choice: LoraChoice, spec: ModelSpec) -> LoraAdapter:
    if not os.path.lexists(config_path := folder / CONFIG_FILE):
        raise ModelFolderError(f"{folder} has no {CONFIG_FILE}. Name a folder that peft saved an adapter to.")
    config = read_adapter_config(config_path)
    path = next((folder / name for name in _WEIGHT_FILES if os.path.lexists(folder / name)), None)
    if path is None:
        raise ModelFolderError(f"{folder} has no {' or '.join(_WEIGHT_FILES)}. Download the adapter again.")
    modules = _find_modules(path, list_tensors(path), spec)
    adapted = ranks_and_scales(config_path, config, {name: each.layer for name, each in modules.items()})
    if not adapted:
        raise ModelFolderError(
            f"{path} holds no LoRA matrix that {CONFIG_FILE} applies to a layer of the language model. "
            "Check target_modules and layers_to_transform, or save the adapter again."
        )
    pairs = tuple(_pair(path, name, modules[name], *adapted[name]) for name in sorted(adapted))
    if len({pair.target for pair in pairs}) < len(pairs):
        raise ModelFolderError(f"{path} adapts one matrix under two names. Save the adapter again.")
    if (scale := max(abs(pair.scale * choice.scaling) for pair in pairs)) > _LARGEST_SCALE:
        raise ModelFolderError(
            f"{folder}: lora_alpha and scaling multiply the adapter by {scale:g}, and the limit is "
            f"{_LARGEST_SCALE:g}. Lower scaling."
        )
    adapter = LoraAdapter(choice.name, choice.scaling, choice.active, path.stat().st_mtime_ns, pairs)
    _check_total_rank((adapter,))
    return adapter


def _find_modules(path: Path, places: Mapping[str, TensorInfo], spec: ModelSpec) -> dict[str, _Module]:
    shapes = _adaptable_shapes(spec)
    modules: dict[str, _Module] = {}
    for name, place in places.items():
        if _IMAGE_ENCODER.search(name):
            continue
        half = _PAIR_HALF.fullmatch(name)
        where = half and _IN_A_LAYER.fullmatch(half[1])
        if not (half and where and where[2] in shapes and int(where[1]) < spec.num_layers):
            raise _unapplied_error(path, name, is_lora=half is not None)
        target = f"model.layers.{where[1]}.{where[2]}.weight"
        module = modules.setdefault(half[1], _Module(int(where[1]), target, shapes[where[2]], {}))
        if module.halves.setdefault(half[2], place) is not place:
            raise ModelFolderError(f"{path} adapts one matrix under two names. Save the adapter again.")
    return modules


def _adaptable_shapes(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    """By the module's name within a layer. A fused tensor's last part ends where the tensor does."""
    roles = ROLES[:2] if spec.experts else ROLES
    matrices = (matrix_slice(spec, Shard.full(spec), 0, role) for role in roles)
    return {
        name.removeprefix("model.layers.0.").removesuffix(".weight"): (rows.stop, matrix.columns.size)
        for matrix in matrices
        for name, rows in matrix.parts
    }


def _unapplied_error(path: Path, name: str, is_lora: bool) -> ModelFolderError:
    what = next((what for mark, what in _UNAPPLIED if mark in name), None)
    if what is None and is_lora:
        return ModelFolderError(
            f"{path} holds {name!r:.120}, and the model has no such matrix. "
            "The adapter was trained for another model: load it with that one."
        )
    what = what or "anything but LoRA pairs"
    return ModelFolderError(f"{path} holds {name!r:.120}, and gpuloom does not apply {what}. {MERGE_IT}")


def _pair(path: Path, name: str, module: _Module, rank: int, scale: float) -> LoraPair:
    if missing := {"A", "B"} - module.halves.keys():
        raise ModelFolderError(f"{path} lacks {name}.lora_{missing.pop()}.weight. Save the adapter again.")
    down, up, (rows, columns) = module.halves["A"], module.halves["B"], module.shape
    for place in (down, up):
        if place.dtype not in FLOAT_DTYPES or len(place.shape) != 2 or not all(place.shape):
            raise ModelFolderError(
                f"{path}: {place.name} is {place.dtype} {list(place.shape)}, not a matrix of "
                f"{' or '.join(FLOAT_DTYPES)}. Save the adapter again, with its weights gathered."
            )
    if (up.shape[0], down.shape[1]) != module.shape:
        raise ModelFolderError(
            f"{path}: {name} adapts a matrix of {up.shape[0]} x {down.shape[1]}, and the model's is "
            f"{rows} x {columns}. The adapter was trained for another model: load it with that one."
        )
    if (down.shape[0], up.shape[1]) != (rank, rank):
        raise ModelFolderError(
            f"{path}: {name} has A {list(down.shape)} and B {list(up.shape)}, but r and rank_pattern in "
            f"{CONFIG_FILE} give it rank {rank}. The two files do not belong together: download both again."
        )
    return LoraPair(module.layer, module.target, down, up, scale)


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
    """Reads the whole adapter, one matrix at a time."""
    for place in (place for pair in adapter.pairs for place in (pair.lora_a, pair.lora_b)):
        if not np.isfinite(read_floats(place)).all():
            raise ModelFolderError(
                f"{place.path} holds values that are not finite, in {place.name}. "
                "Use an earlier checkpoint of its training, or download it again."
            )
