"""Resolves `model:` and `models:` into the settings of each served model.

`draft_model` and `lora` are separate sections in the file, but nested parts of `ModelSettings`. The functions
here work on one flat set of keys that covers all three.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from daemon.config.layer import Section
from daemon.config.problems import Origin, Problem, Problems
from daemon.config.schema import MODEL_PARTS
from daemon.config.validation import validate
from loaders.folder_names import confine
from loaders.settings import ModelSettings

# A draft model or a LoRA adapter fits only one base model, so other models do not inherit these keys.
PER_MODEL_KEYS = ("draft_model_name", "loras")
FOLDER_KEYS = ("draft_model_dir", "lora_dir")

_PART_OF_KEY = {key: part for part, kind in MODEL_PARTS.items() for key in kind.model_fields}


def validate_model(section: Section, folder: Path, problems: Problems) -> ModelSettings:
    def keys_in(part: str | None) -> Section:
        return {key: entry for key, entry in section.items() if _PART_OF_KEY.get(key) == part}

    parts = {part: validate(kind, keys_in(part), folder, problems) for part, kind in MODEL_PARTS.items()}
    return validate(ModelSettings, keys_in(None), folder, problems).model_copy(update=parts)


def value_of(settings: ModelSettings, key: str) -> Any:
    return getattr(getattr(settings, _PART_OF_KEY[key]) if key in _PART_OF_KEY else settings, key)


def given_values(settings: ModelSettings) -> dict[str, Any]:
    """Returns the keys that some source has set, including those of the parts."""
    return {
        key: value
        for holder in (settings, *(getattr(settings, part) for part in MODEL_PARTS))
        for key, value in holder
        if key in holder.model_fields_set and key not in MODEL_PARTS
    }


def with_values(settings: ModelSettings, values: dict[str, Any]) -> ModelSettings:
    """Returns a copy with `values` set. They are not validated."""
    update = {key: value for key, value in values.items() if key not in _PART_OF_KEY}
    for part in MODEL_PARTS:
        changes = {key: value for key, value in values.items() if _PART_OF_KEY.get(key) == part}
        update[part] = getattr(settings, part).model_copy(update=changes)
    return settings.model_copy(update=update)


def without_per_model_keys(settings: ModelSettings) -> ModelSettings:
    """Returns the settings that a model loaded through the admin API inherits from `model:`."""
    dropped = set(PER_MODEL_KEYS) - set(settings.use_as_default)
    parts = {}
    for part, kind in MODEL_PARTS.items():
        held = getattr(settings, part)
        parts[part] = kind.model_construct(
            **{key: getattr(held, key) for key in held.model_fields_set - dropped}
        )
    return settings.model_copy(update=parts)


def prefer_named_draft(changes: Section) -> None:
    """Turns on `draft_mode: model` if the changes name a draft model, whichever mode the config has."""
    if entry := changes.get("draft_model_name"):
        changes.setdefault("draft_mode", replace(entry, value="model", node=None))


def find_outside_names(
    changes: Section, base: ModelSettings, configured: ModelSettings
) -> dict[str, Problem]:
    """Finds, by key, a draft model or adapter that is neither in the config nor inside its configured folder.

    Only the config may point at other paths, or start a download.
    """
    outside: dict[str, Problem] = {}

    def check(key: str, origin: Origin, name: object, folder_key: str) -> None:
        inside = confine(str(name))
        # Unlike Path's method, this answers False for a name that is too long or may not be read.
        if inside is None or not os.path.isdir(value_of(base, folder_key) / inside):  # noqa: PTH112
            remedy = f"name a folder that is inside {folder_key}, with no leading / and no `..`"
            outside.setdefault(key, Problem(origin, remedy, name))

    drafts = {settings.draft_model.draft_model_name for settings in (base, configured)}
    if (entry := changes.get("draft_model_name")) and entry.value not in drafts:
        check("draft_model_name", entry.origin, entry.value, "draft_model_dir")
    adapters = {choice.name for settings in (base, configured) for choice in settings.lora.loras}
    if (entry := changes.get("loras")) and isinstance(entry.value, list):
        for choice in entry.value:
            if choice["name"] not in adapters:
                check("loras", entry.origin, choice["name"], "lora_dir")
    return outside
