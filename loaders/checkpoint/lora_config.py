"""Reads a PEFT adapter_config.json: which modules are adapted, and by what rank and scale."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import regex  # type: ignore[import-untyped]

from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_json_object

MERGE_ADVICE = "Merge the adapter into its model with peft's merge_and_unload, and serve the result."

_MAX_CONFIG_BYTES = 2**20
_MATCHING_TIMEOUT_S = 2.0  # Adapters are untrusted, and a regex can backtrack for years.
_MAX_PATTERN_LENGTH = 2**16
_VARIANTS = {
    "use_dora": "DoRA",
    "modules_to_save": "whole replaced modules",
    "lora_bias": "biases",
    "trainable_token_indices": "retrained tokens",
    "layer_replication": "repeated layers",
    "target_parameters": "LoRA on experts or other bare parameters",
}
# peft names its variants use_* or *_config. These few leave the forward pass as it is.
_HARMLESS_KEYS = {
    *("use_rslora", "runtime_config", "megatron_config", "velora_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_INITS_THAT_ALTER_THE_BASE = ("pissa", "olora", "corda", "astra", "lora_ga", "loftq")

_Rank = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class LoraConfig(msgspec.Struct):
    """The fields are the keys of adapter_config.json, with peft's defaults."""

    r: _Rank = 8
    lora_alpha: float = 8.0
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []


def read_lora_config(path: Path) -> LoraConfig:
    if path.is_file() and path.stat().st_size > _MAX_CONFIG_BYTES:
        raise ModelFolderError(f"{path} is larger than 1 MiB, so peft did not write it. Download it again.")
    given = {key: value for key, value in read_json_object(path).items() if value is not None}
    _refuse_variants(path, given)
    try:
        config = msgspec.convert(given, LoraConfig)
    except msgspec.ValidationError as error:
        raise ModelFolderError(f"{path}: {error}. Correct it, or download the file again.") from None
    alphas = {"lora_alpha": [config.lora_alpha], "alpha_pattern": [*config.alpha_pattern.values()]}
    for key, values in alphas.items():
        if not all(map(math.isfinite, values)):
            raise ModelFolderError(f"{path}: {key} is not a finite number. Set it as it was in training.")
    return config


def _refuse_variants(path: Path, given: Mapping[str, Any]) -> None:
    if (kind := given.get("peft_type", "LORA")) != "LORA":
        raise ModelFolderError(f"{path}: peft_type is {kind!r:.40}, not LORA. {MERGE_ADVICE}")
    for key in (key for key, value in given.items() if value and key not in _HARMLESS_KEYS):
        if key == "alora_invocation_tokens":
            raise ModelFolderError(f"{path} sets {key}, but Activated LoRA is not supported. Use plain LoRA.")
        if key in _VARIANTS or key.startswith("use_") or key.endswith("_config"):
            what = _VARIANTS.get(key, "that variant of LoRA")
            raise ModelFolderError(f"{path} sets {key:.60}: gpuloom does not apply {what}. {MERGE_ADVICE}")
    if (init := str(given.get("init_lora_weights")).lower()).startswith(_INITS_THAT_ALTER_THE_BASE):
        raise ModelFolderError(
            f"{path}: init_lora_weights is {init!r:.40}, so the adapter belongs to altered base weights. "
            f"Save it with path_initial_model_for_weight_conversion, if peft allows. Or: {MERGE_ADVICE}"
        )


def ranks_and_scales(
    path: Path, config: LoraConfig, layers: Mapping[str, int]
) -> dict[str, tuple[int, float]]:
    """Returns the rank and scale of each module that peft would adapt. `layers` maps modules to layers."""
    deadline = time.monotonic() + _MATCHING_TIMEOUT_S

    def matching(pattern: str, modules: Collection[str]) -> list[str]:
        try:
            if not pattern.isprintable() or _unrolled_length(pattern) > _MAX_PATTERN_LENGTH:
                raise OverflowError("it is too long")
            match = regex.compile(pattern, cache_pattern=False).fullmatch
            return [name for name in modules if match(name, timeout=max(0, deadline - time.monotonic()))]
        except (regex.error, TimeoutError, RecursionError, OverflowError, ValueError) as error:
            raise ModelFolderError(
                f"{path}: the pattern {pattern!r:.80} cannot be matched ({error}). List the modules by name."
            ) from None

    by_suffix: dict[str, list[str]] = {}
    for module in layers:
        parts = module.split(".")
        for start in range(len(parts)):
            by_suffix.setdefault(".".join(parts[start:]), []).append(module)

    def named(names: list[str] | str) -> set[str]:
        if isinstance(names, str):
            return set(matching(names, layers))
        return {module for name in names for module in by_suffix.get(name, ())}

    def by_module(patterns: Mapping[str, Any]) -> dict[str, Any]:
        """The first key that matches decides. Most are plain names, and there may be one for each module."""
        return {
            module: value
            for key, value in reversed(list(patterns.items()))
            for module in by_suffix.get(key) or matching(rf"(.*\.)?({key})", layers)
        }

    ranks, alphas = by_module(config.rank_pattern), by_module(config.alpha_pattern)
    found = {}
    for module in _targeted(config, layers, named) - named(config.exclude_modules):
        rank, alpha = ranks.get(module, config.r), alphas.get(module, config.lora_alpha)
        found[module] = rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)
    return found


def _unrolled_length(pattern: str) -> int:
    """Bounds the compiled size, because compiling unrolls each counted repeat and has no timeout."""
    length = len(pattern)
    for counts in regex.findall(r"\{([\d, ]++)", pattern):
        length *= max(1, *(int(count or 0) for count in counts.replace(" ", "").split(",")))
        if length > _MAX_PATTERN_LENGTH:
            break
    return length


def _targeted(
    config: LoraConfig, layers: Mapping[str, int], named: Callable[[list[str] | str], set[str]]
) -> set[str]:
    targets, selected = config.target_modules, config.layers_to_transform
    if isinstance(targets, str) and targets.lower() != "all-linear":
        return named(targets)
    modules = named(targets) if isinstance(targets, list) else set(layers)
    indices = {selected} if isinstance(selected, int) else set(selected)
    full_names = set(targets or ())  # peft adapts a module that is named in full, whatever its layer
    return {name for name in modules if not indices or layers[name] in indices or name in full_names}
