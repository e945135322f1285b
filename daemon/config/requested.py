"""From the fields of a load request to a model's settings, by the rules of the config's `model:`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from backends.errors import RefusedChangeError
from daemon.config.key_names import KNOWN_KEYS, OTHER_PLACES, nearest_key
from daemon.config.layer import Entry, Layer, Section, report_inactive_keys
from daemon.config.load import LoadedConfig
from daemon.config.model_file import apply_model_file
from daemon.config.model_parts import FOLDER_KEYS, prefer_named_draft, stray_names, value_of, without_own_keys
from daemon.config.models import NAME_KEYS, models_named, revise
from daemon.config.problems import ConfigError, Findings, Origin, Problem
from daemon.config.schema import MODEL_PARTS, Config
from daemon.config.validation import absolute_path, validate
from loaders.folder_names import confine
from loaders.hub import describe_models
from loaders.saved_text import MAX_FILE_BYTES
from loaders.settings import SERVER_WIDE_KEYS, ModelSettings

MAX_FIELDS = 200

_SOURCE = "the request"
# What TabbyAPI's clients send for a box that was left empty.
_LEFT_EMPTY: Mapping[str, object] = {
    "gpu_split": [],
    "autosplit_reserve": [],
    **dict.fromkeys(("max_seq_len", "cache_size", "max_batch_size", "chunk_size"), 0),
}
_ZERO_IS_EMPTY = ("draft_rope_scale", "draft_rope_alpha", "draft_num_tokens", "ngram_match_min")


def resolve_request(loaded: LoadedConfig, fields: Mapping[str, Any]) -> tuple[ModelSettings, tuple[str, ...]]:
    """Settings and warnings, which depend only on the arguments and the disk. Raises RefusedChangeError."""
    findings = Findings()
    try:
        if len(json.dumps(dict(fields), ensure_ascii=False)) > MAX_FILE_BYTES:
            raise _refusal("", f"its fields are past the limit of {MAX_FILE_BYTES // 1024} KiB")
        layer = Layer()
        _read_fields(fields, "model", "", layer, loaded, findings)
        report_inactive_keys(layer, [], findings)
        changes = layer.model_keys()
        base = _choose_base(loaded, changes, findings)
        _drop_fixed_keys(base, changes, loaded, findings)
        _drop_empty_boxes(base, changes, findings)
        for stray in stray_names(changes, base, loaded.config.model).values():
            findings.error(stray.origin, stray.message, stray.value)
        prefer_named_draft(changes)
        settings = revise(base, changes, "the config", findings)
        findings.raise_errors()
    except ConfigError as error:
        raise RefusedChangeError("\n".join(map(str, error.problems))) from None
    if base.gpu_strategy == "tensor" != settings.gpu_strategy and "gpu_strategy" not in changes:
        findings.warn(changes["tensor_parallel"].origin, "false takes back the config's tensor split")
    return settings, (*findings.warnings, *_warnings_of_folder(settings))


def _warnings_of_folder(settings: ModelSettings) -> tuple[str, ...]:
    """The folder's own file is applied later, but the caller should hear now of what it will override."""
    try:
        return apply_model_file(settings, settings.model_dir / str(settings.model_name))[1]
    except ConfigError:
        return ()  # the load itself reports it


def _read_fields(
    fields: Mapping[str, Any],
    section: str,
    prefix: str,
    layer: Layer,
    loaded: LoadedConfig,
    findings: Findings,
) -> None:
    if len(fields) > MAX_FIELDS:
        raise _refusal(prefix.rstrip("."), f"{len(fields)} fields are past the limit of {MAX_FIELDS}")
    for name, value in fields.items():
        origin = Origin(_SOURCE, key=prefix + name)
        # Clients that serve old servers and new ones send both spellings.
        key = "model_name" if origin.key == "name" else name
        if value is None or (key != name and fields.get(key)) or (key in _ZERO_IS_EMPTY and value == 0):
            continue
        if nested := OTHER_PLACES.get(f"{section}.{key}"):
            if not isinstance(value, dict):
                findings.error(origin, "send an object, or leave it out", value)
            elif not (key == "draft" and fields.get("draft_model")):
                _read_fields(value, nested, f"{name}.", layer, loaded, findings)
        elif f"{section}.{key}" in KNOWN_KEYS:
            layer.put(section, key, Entry(value, origin, loaded.folder), findings)
        else:
            home, _, meant = (nearest_key(section, key) or "").partition(".")
            advice = f"; did you mean {meant}?" if home == section else ""
            if section == "model" and home in MODEL_PARTS:
                advice = f"; did you mean {meant}, inside {home}?"
            findings.warn(origin, f"ignored, as a load has no such field{advice}")


def _choose_base(loaded: LoadedConfig, changes: Section, findings: Findings) -> ModelSettings:
    """A model of the config keeps its own settings. Any other takes those of `model:`, but not its names."""
    config = loaded.config
    names = {key: changes[key] for key in NAME_KEYS if key in changes}
    asked = validate(ModelSettings, names, loaded.folder, findings)
    findings.raise_errors()
    if asked.model_name is None:
        raise _refusal("model_name", f"this field is required. {describe_models(config.model.model_dir)}")
    key = changes.pop("model_name").origin.key

    name = confine(asked.model_name)
    matches = models_named(asked.model_name, config.served_models)
    matches = matches or models_named(name or "", config.served_models)
    if len(matches) > 1:
        ids = ", ".join(match.served_id for match in matches)
        matches = [match for match in matches if match.served_id == asked.id]
        if not matches:
            raise _refusal(key, f"several models have this model_name; name one of {ids}", asked.model_name)
    if not matches:
        return _folder_model(config, key, asked.model_name)
    # Under another id it is a second model, which cannot share the aliases of the first.
    is_renamed = asked.id not in (None, matches[0].served_id)
    return matches[0].model_copy(update={"aliases": ()}) if is_renamed else matches[0]


def _folder_model(config: Config, key: str, written: str) -> ModelSettings:
    model_dir = config.model.model_dir
    name = confine(written)
    if name is None:
        remedy = "name a folder inside model_dir, with no leading / and no `..`, or a model of the config"
        raise _refusal(key, remedy, written)
    # Unlike Path's method, this answers False for a name that is too long or may not be read.
    if not os.path.isdir(model_dir / name):  # noqa: PTH112
        raise _refusal(key, f"there is no such folder. {describe_models(model_dir)}", written)
    return without_own_keys(config.model).model_copy(update={"model_name": name, "id": None, "aliases": ()})


def _drop_fixed_keys(base: ModelSettings, changes: Section, loaded: LoadedConfig, findings: Findings) -> None:
    for key in (*FOLDER_KEYS, "use_as_default"):
        if entry := changes.pop(key, None):
            sent = (
                tuple(entry.value)
                if isinstance(entry.value, list)
                else absolute_path(Path(str(entry.value)), loaded.folder)
            )
            if sent != value_of(base, key):
                findings.warn(entry.origin, "ignored, as only the config can change this")
    fixed = {key: changes.pop(key) for key in ("model_dir", *SERVER_WIDE_KEYS) if key in changes}
    asked = validate(ModelSettings, fixed, loaded.folder, findings)
    findings.raise_errors()
    for key, entry in fixed.items():
        if getattr(asked, key) != getattr(base, key):
            findings.error(entry.origin, "only the config can change this; leave it out", entry.value)


def _drop_empty_boxes(base: ModelSettings, changes: Section, findings: Findings) -> None:
    for key, empty in _LEFT_EMPTY.items():
        if key in changes and changes[key].value == empty:
            origin = changes.pop(key).origin
            if getattr(base, key) != ModelSettings.model_fields[key].default:
                findings.warn(origin, "left empty, so the config's value applies")


def _refusal(key: str, message: str, value: object = None) -> ConfigError:
    return ConfigError(Problem(Origin(_SOURCE, key=key), message, value))
