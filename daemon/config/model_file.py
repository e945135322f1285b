"""A model folder's own tabby_config.yml, which ranks above the config and above a load request."""

import os
from pathlib import Path

from daemon.config.file_text import read_text
from daemon.config.layer import Layer, report_inactive_keys
from daemon.config.layouts import LayoutReader
from daemon.config.model_parts import FOLDER_KEYS, given_values, prefer_named_draft, stray_names, value_of
from daemon.config.models import NAME_KEYS, revise
from daemon.config.problems import Findings
from daemon.config.schema import MODEL_PARTS
from daemon.config.yaml_tree import parse_tree
from loaders.settings import SERVER_WIDE_KEYS, ModelSettings

MODEL_FILE = "tabby_config.yml"

# These are needed before the folder is found or read, and a folder may have come from anyone.
_FIXED_KEYS = (*NAME_KEYS, "model_dir", *FOLDER_KEYS, "load", "idle_unload_s", *SERVER_WIDE_KEYS)
_SETTING_OF_SHORTHAND = {"tensor_parallel": "gpu_strategy", "force_enable_thinking": "template_vars_force"}


def apply_model_file(settings: ModelSettings, folder: Path) -> tuple[ModelSettings, tuple[str, ...]]:
    """The settings with the folder's file laid over them, and warnings. Raises ConfigError."""
    path = folder / MODEL_FILE
    if not os.path.lexists(path):
        return settings, ()
    findings = Findings()
    root = parse_tree(read_text(path), str(path), findings)
    written, listed = LayoutReader(str(path), folder, findings).read(root)

    layer = Layer()
    ignored = [model.origin for model in listed]
    for dotted, entry in written.entries.items():
        section, _, key = dotted.partition(".")
        if section in ("model", *MODEL_PARTS) and key not in _FIXED_KEYS:
            layer.entries[dotted] = entry
        else:
            ignored.append(entry.origin)
    for origin in ignored:
        findings.warn(origin, "ignored, as a model's own file cannot set this; move it to the config")
    report_inactive_keys(layer, [], findings)

    changes = layer.model_keys()
    given = given_values(settings)
    if "loras" in given and "loras" in changes:
        # Otherwise no route could load or unload an adapter of this model.
        findings.warn(changes.pop("loras").origin, "ignored, as the config or a request chooses the adapters")
    for key, stray in stray_names(changes, settings, settings).items():
        del changes[key]
        findings.warn(stray.origin, f"ignored; {stray.message}")
    prefer_named_draft(changes)
    revised = revise(settings, changes, "the config or the request", findings)
    findings.raise_errors()
    for name, entry in changes.items():
        key = _SETTING_OF_SHORTHAND.get(name, name)
        before = given.get(key)
        if before not in (None, (), {}, "auto") and before != value_of(revised, key):
            findings.warn(entry.origin, f"this overrides the {key} that the config or the request sets")
    return revised, findings.warnings
