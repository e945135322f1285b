"""Overrides of one model's settings: first a load request's fields, then the folder's tabby_config.yml."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from backends.errors import RefusedChangeError
from daemon.config.keys import KNOWN_KEYS, SECTION_ALIASES, nearest_key
from daemon.config.load import LoadedConfig
from daemon.config.models import (
    FOLDER_KEYS,
    NAME_KEYS,
    apply_changes,
    find_outside_names,
    given_values,
    models_named,
    prefer_named_draft,
    value_of,
    without_per_model_keys,
)
from daemon.config.problems import ConfigError, Origin, Problem, Problems
from daemon.config.schema import MODEL_PARTS, Config, keys_of
from daemon.config.sources import Entry, FileReader, Section, Source, report_ignored_keys
from daemon.config.tree import parse_tree, read_config_text
from daemon.config.validation import absolute_path, validate
from loaders.checkpoint.gguf_file import is_gguf
from loaders.files.folder_names import is_local_model, safe_relative_path
from loaders.files.gguf_names import split_quantization
from loaders.files.text import MAX_FILE_BYTES
from loaders.settings.model import SERVER_WIDE_KEYS, ModelSettings
from loaders.sources.hub import describe_models

TABBY_CONFIG_FILE = "tabby_config.yml"

# A folder cannot set these keys: they are needed before it is read, and it may come from anyone.
_FIXED_KEYS = (
    *NAME_KEYS,
    "model_dir",
    *FOLDER_KEYS,
    "load",
    "idle_unload_s",
    *SERVER_WIDE_KEYS,
    *keys_of("memory"),
)
_SETTING_OF_SHORTHAND = {"tensor_parallel": "gpu_strategy", "force_enable_thinking": "template_vars_force"}


def tabby_config_folder(settings: ModelSettings, gguf_file: Path | None = None) -> Path:
    """Returns the folder that `model_name` names, unless a tabby_config.yml lies beside the GGUF file."""
    if gguf_file and os.path.lexists(gguf_file.with_name(TABBY_CONFIG_FILE)):
        return gguf_file.parent
    named = settings.model_dir / str(settings.model_name)
    if not os.path.lexists(named):
        named = settings.model_dir / split_quantization(str(settings.model_name))[0]
    return named.parent if is_gguf(named) else named


def apply_tabby_config(settings: ModelSettings, folder: Path) -> tuple[ModelSettings, tuple[str, ...]]:
    """Returns the settings overridden by the folder's tabby_config.yml, and warnings. Raises ConfigError."""
    path = folder / TABBY_CONFIG_FILE
    if not os.path.lexists(path):
        return settings, ()
    problems = Problems()
    root = parse_tree(read_config_text(path), str(path), problems)
    written, listed = FileReader(str(path), folder, problems).read(root)

    source = Source()
    ignored = [model.origin for model in listed]
    for dotted, entry in written.entries.items():
        section, _, key = dotted.partition(".")
        if section in ("model", *MODEL_PARTS) and key not in _FIXED_KEYS:
            source.entries[dotted] = entry
        else:
            ignored.append(entry.origin)
    for origin in ignored:
        problems.warn(origin, "ignored, as a model's own file cannot set this; move it to the config")
    report_ignored_keys(source, [], problems)

    changes = source.model_keys()
    given = given_values(settings)
    if "loras" in given and "loras" in changes:
        # Otherwise no route could load or unload an adapter of this model.
        problems.warn(changes.pop("loras").origin, "ignored, as the config or a request chooses the adapters")
    for key, problem in find_outside_names(changes, settings, settings).items():
        del changes[key]
        problems.warn(problem.origin, f"ignored; {problem.message}")
    prefer_named_draft(changes)
    revised = apply_changes(settings, changes, "the config or the request", problems)
    problems.raise_errors()
    for name, entry in changes.items():
        key = _SETTING_OF_SHORTHAND.get(name, name)
        before = given.get(key)
        if before not in (None, (), {}, "auto") and before != value_of(revised, key):
            problems.warn(entry.origin, f"this overrides the {key} that the config or the request sets")
    return revised, problems.warnings


MAX_FIELDS = 200

_SOURCE = "the request"
# TabbyAPI's clients send these values for a form field that was left empty.
_LEFT_EMPTY: Mapping[str, object] = {
    "gpu_split": [],
    "autosplit_reserve": [],
    **dict.fromkeys(("max_seq_len", "cache_size", "max_batch_size", "chunk_size"), 0),
}
_ZERO_IS_EMPTY = ("draft_rope_scale", "draft_rope_alpha", "draft_num_tokens", "ngram_match_min")


def resolve_load_request(
    loaded: LoadedConfig, fields: Mapping[str, Any]
) -> tuple[ModelSettings, tuple[str, ...]]:
    """Returns a load request's settings and warnings. Raises RefusedChangeError."""
    problems = Problems()
    try:
        if len(json.dumps(dict(fields), ensure_ascii=False)) > MAX_FILE_BYTES:
            raise _error("", f"its fields are past the limit of {MAX_FILE_BYTES // 1024} KiB")
        source = Source()
        _read_fields(fields, "model", "", source, loaded, problems)
        report_ignored_keys(source, [], problems)
        changes = source.model_keys()
        base = _choose_base(loaded, changes, problems)
        _drop_fixed_keys(base, changes, loaded, problems)
        _drop_empty_fields(base, changes, problems)
        for problem in find_outside_names(changes, base, loaded.config.model).values():
            problems.error(problem.origin, problem.message, problem.value)
        prefer_named_draft(changes)
        settings = apply_changes(base, changes, "the config", problems)
        problems.raise_errors()
    except ConfigError as error:
        raise RefusedChangeError("\n".join(map(str, error.problems))) from None
    if base.gpu_strategy == "tensor" != settings.gpu_strategy and "gpu_strategy" not in changes:
        problems.warn(changes["tensor_parallel"].origin, "false turns off the config's tensor parallelism")
    return settings, (*problems.warnings, *_tabby_config_warnings(settings))


def _tabby_config_warnings(settings: ModelSettings) -> tuple[str, ...]:
    """tabby_config.yml is applied later, but the reply should already warn about what it will override."""
    try:
        return apply_tabby_config(settings, tabby_config_folder(settings))[1]
    except ConfigError:
        return ()  # The load itself reports the error.


def _read_fields(
    fields: Mapping[str, Any],
    section: str,
    prefix: str,
    source: Source,
    loaded: LoadedConfig,
    problems: Problems,
) -> None:
    if len(fields) > MAX_FIELDS:
        raise _error(prefix.rstrip("."), f"{len(fields)} fields are past the limit of {MAX_FIELDS}")
    for name, value in fields.items():
        origin = Origin(_SOURCE, key=prefix + name)
        # Clients that support both old and new servers send both spellings.
        key = "model_name" if origin.key == "name" else name
        if value is None or (key != name and fields.get(key)) or (key in _ZERO_IS_EMPTY and value == 0):
            continue
        if nested := SECTION_ALIASES.get(f"{section}.{key}"):
            if not isinstance(value, dict):
                problems.error(origin, "send an object, or leave it out", value)
            elif not (key == "draft" and fields.get("draft_model")):
                _read_fields(value, nested, f"{name}.", source, loaded, problems)
        elif f"{section}.{key}" in KNOWN_KEYS:
            source.put(section, key, Entry(value, origin, loaded.folder), problems)
        else:
            home, _, meant = (nearest_key(section, key) or "").partition(".")
            advice = f"; did you mean {meant}?" if home == section else ""
            if section == "model" and home in MODEL_PARTS:
                advice = f"; did you mean {meant}, inside {home}?"
            problems.warn(origin, f"ignored, as a load has no such field{advice}")


def _choose_base(loaded: LoadedConfig, changes: Section, problems: Problems) -> ModelSettings:
    """A model in the config keeps its settings. Any other inherits from `model:`, except for names."""
    config = loaded.config
    names = {key: changes[key] for key in NAME_KEYS if key in changes}
    asked = validate(ModelSettings, names, loaded.folder, problems)
    problems.raise_errors()
    if asked.model_name is None:
        raise _error("model_name", f"this field is required. {describe_models(config.model.model_dir)}")
    key = changes.pop("model_name").origin.key

    name = safe_relative_path(asked.model_name)
    matches = models_named(asked.model_name, config.served_models)
    matches = matches or models_named(name or "", config.served_models)
    if len(matches) > 1:
        ids = ", ".join(match.served_id for match in matches)
        matches = [match for match in matches if match.served_id == asked.id]
        if not matches:
            raise _error(key, f"several models have this model_name; name one of {ids}", asked.model_name)
    if not matches:
        return _folder_model(config, key, asked.model_name)
    # Under another id it is a second model, which cannot share the aliases of the first.
    is_renamed = asked.id not in (None, matches[0].served_id)
    return matches[0].model_copy(update={"aliases": ()}) if is_renamed else matches[0]


def _folder_model(config: Config, key: str, written: str) -> ModelSettings:
    model_dir = config.model.model_dir
    name = safe_relative_path(written)
    if name is None:
        remedy = "name a folder inside model_dir, with no leading / and no `..`, or a model of the config"
        raise _error(key, remedy, written)
    if not is_local_model(model_dir, name):
        raise _error(key, f"there is no such folder. {describe_models(model_dir)}", written)
    return without_per_model_keys(config.model).model_copy(
        update={"model_name": name, "id": None, "aliases": ()}
    )


def _drop_fixed_keys(base: ModelSettings, changes: Section, loaded: LoadedConfig, problems: Problems) -> None:
    for key in (*FOLDER_KEYS, "use_as_default"):
        if entry := changes.pop(key, None):
            sent = (
                tuple(entry.value)
                if isinstance(entry.value, list)
                else absolute_path(Path(str(entry.value)), loaded.folder)
            )
            if sent != value_of(base, key):
                problems.warn(entry.origin, "ignored, as only the config can change this")
    fixed = {key: changes.pop(key) for key in ("model_dir", *SERVER_WIDE_KEYS) if key in changes}
    asked = validate(ModelSettings, fixed, loaded.folder, problems)
    problems.raise_errors()
    for key, entry in fixed.items():
        if getattr(asked, key) != getattr(base, key):
            problems.error(entry.origin, "only the config can change this; leave it out", entry.value)


def _drop_empty_fields(base: ModelSettings, changes: Section, problems: Problems) -> None:
    for key, empty in _LEFT_EMPTY.items():
        if key in changes and changes[key].value == empty:
            origin = changes.pop(key).origin
            if getattr(base, key) != ModelSettings.model_fields[key].default:
                problems.warn(origin, "left empty, so the config's value applies")


def _error(key: str, message: str, value: object = None) -> ConfigError:
    return ConfigError(Problem(Origin(_SOURCE, key=key), message, value))
