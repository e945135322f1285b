"""Overrides of one model's settings: first a load request's fields, then the folder's tabby_config.yml."""

import os
from pathlib import Path

from daemon.config.file_text import read_text
from daemon.config.layer import Source, report_ignored_keys
from daemon.config.layouts import FileReader
from daemon.config.model_parts import (
    FOLDER_KEYS,
    find_outside_names,
    given_values,
    prefer_named_draft,
    value_of,
)
from daemon.config.models import NAME_KEYS, apply_changes
from daemon.config.problems import Problems
from daemon.config.schema import MODEL_PARTS
from daemon.config.yaml_tree import parse_tree
from loaders.settings import SERVER_WIDE_KEYS, ModelSettings

TABBY_CONFIG_FILE = "tabby_config.yml"

# A folder cannot set these keys: they are needed before it is read, and it may come from anyone.
_FIXED_KEYS = (*NAME_KEYS, "model_dir", *FOLDER_KEYS, "load", "idle_unload_s", *SERVER_WIDE_KEYS)
_SETTING_OF_SHORTHAND = {"tensor_parallel": "gpu_strategy", "force_enable_thinking": "template_vars_force"}


def apply_model_file(settings: ModelSettings, folder: Path) -> tuple[ModelSettings, tuple[str, ...]]:
    """Returns the settings overridden by the folder's tabby_config.yml, and warnings. Raises ConfigError."""
    path = folder / TABBY_CONFIG_FILE
    if not os.path.lexists(path):
        return settings, ()
    problems = Problems()
    root = parse_tree(read_text(path), str(path), problems)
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
