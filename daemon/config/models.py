"""Resolves `model:` and `models:` into the settings of each served model.

`draft_model`, `lora` and `memory` are separate sections in the file, but nested parts of `ModelSettings`. The
functions here work on one flat set of keys that covers all four.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from daemon.config.keys import SHORTHANDS
from daemon.config.problems import ConfigError, Origin, Problem, Problems
from daemon.config.schema import MODEL_PARTS
from daemon.config.sources import Entry, ListedModel, Section
from daemon.config.validation import absolute_path, check_names, check_placement, validate
from loaders.files.folder_names import is_loadable, is_local_model, safe_relative_path
from loaders.files.yaml_file import MAX_EXPANDED_SIZE
from loaders.settings.model import ModelSettings
from loaders.settings.values import is_word, read_switch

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
        inside = safe_relative_path(str(name))
        if inside is None or not is_local_model(value_of(base, folder_key), inside):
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


NAME_KEYS = ("model_name", "id", "aliases")


@dataclass(frozen=True)
class _Model:
    settings: ModelSettings
    section: Section


def overlay(weaker: Section, stronger: Section) -> Section:
    """Merges key by key. `tensor_parallel` and `gpu_strategy` count as one key."""
    merged = weaker | stronger
    switch, strategy = merged.get("tensor_parallel"), merged.get("gpu_strategy")
    if switch and strategy:
        # `tensor_parallel: false` undoes `gpu_strategy: tensor`, and leaves any other strategy alone.
        decides = _is_on(switch) or is_word(strategy.value, "tensor")
        if "gpu_strategy" in stronger and "tensor_parallel" not in stronger:
            del merged["tensor_parallel"]
        elif "tensor_parallel" in stronger and "gpu_strategy" not in stronger and decides:
            del merged["gpu_strategy"]
    return merged


def resolve_models(
    shared: Section, listed: list[ListedModel], chosen: Entry | None, folder: Path, problems: Problems
) -> tuple[ModelSettings, tuple[ModelSettings, ...]]:
    """Returns `model` and `models`. If a flag or variable names a model (`chosen`), it is served alone."""
    inherited = {key: entry for key, entry in shared.items() if key not in (*NAME_KEYS, *PER_MODEL_KEYS)}
    own = {key: shared[key] for key in PER_MODEL_KEYS if key in shared}
    _check_inherited_size(inherited, len(listed))
    main = _build(shared, folder, problems)
    entries = []
    for model in listed:
        is_only_model = len(listed) == 1 and "model_name" not in shared
        section = overlay(inherited | (own if is_only_model else {}), model.source.model_keys())
        if "model_name" not in section:
            problems.error(model.origin, "add a model_name; names are not inherited from the model section")
        entries.append(_build(section, folder, problems))

    served = [model for model in (main, *entries) if model.settings.model_name]
    check_names([(model.settings, model.section) for model in served], problems)
    if chosen is not None:
        return _choose(chosen, served, inherited | own if served else shared, folder, problems), ()
    _report_unused(own, main.settings, [model.settings for model in served], problems)
    if entries and "model_name" not in shared:
        for key in ("id", "aliases"):
            if getattr(main.settings, key):
                problems.warn(shared[key].origin, "ignored, as names are not inherited; move it to an entry")
    return main.settings, tuple(model.settings for model in entries)


def apply_changes(
    settings: ModelSettings, changes: Section, source: str, problems: Problems
) -> ModelSettings:
    """Overrides validated settings by the file's rules. `source` names their origin in error messages."""
    values = given_values(settings)
    if switch := changes.get("force_enable_thinking"):
        # The old value of this shorthand is already folded into the variable, so remove it from there.
        forced = dict(settings.template_vars_force)
        if _is_on(switch) or forced.get("enable_thinking") is True:
            forced.pop("enable_thinking", None)
            values["template_vars_force"] = forced
    weaker = {key: Entry(value, Origin(source, key=key), settings.model_dir) for key, value in values.items()}
    revised = _build(overlay(weaker, changes), settings.model_dir, problems).settings
    return with_values(
        revised, {key: value_of(settings, key) for key in ("model_name", "model_dir", *FOLDER_KEYS)}
    )


def models_named(name: str, served: Sequence[ModelSettings]) -> list[ModelSettings]:
    """Matches by id or alias, which are unique, or else by model_name, which several models may share."""
    by_id = [settings for settings in served if name in (settings.served_id, *settings.aliases)]
    return by_id or [settings for settings in served if name == settings.model_name]


def _report_unused(
    own: Section, main: ModelSettings, served: Sequence[ModelSettings], problems: Problems
) -> None:
    for key, entry in own.items():
        value = value_of(main, key)
        if (
            value
            and key not in main.use_as_default
            and all(value_of(model, key) != value for model in served)
        ):
            remedy = "move it to its model's entry in `models:`" if served else "set model_name"
            problems.warn(entry.origin, f"this applies to no model; {remedy}, or name it in use_as_default")


def _check_inherited_size(inherited: Section, num_entries: int) -> None:
    """Inheritance copies a value as a YAML alias does, so the same limit applies."""
    for entry in inherited.values():
        if entry.node and entry.node.size * num_entries > MAX_EXPANDED_SIZE:
            message = f"{num_entries} copies of this expand past the limit of {MAX_EXPANDED_SIZE // 1024} KiB"
            raise ConfigError(Problem(entry.origin, f"{message}; set it only in the entries that need it"))


def _choose(
    chosen: Entry, served: list[_Model], defaults: Section, folder: Path, problems: Problems
) -> ModelSettings:
    """A model that the file lists keeps its settings. Any other inherits from `model:`, except for names."""
    name = str(chosen.value).strip()
    matches = models_named(name, [model.settings for model in served])
    if len(matches) > 1:
        ids = ", ".join(match.served_id for match in matches)
        problems.error(chosen.origin, f"several models have this model_name; name one of {ids}", name)
    if matches:
        settings = _with_per_model_keys(matches[0], served, defaults, folder, problems)
    else:
        settings = _build(defaults | {"model_name": chosen}, folder, problems).settings
        if settings.model_name and _is_local_folder(settings.model_name, settings.model_dir, chosen.folder):
            location = os.path.normpath(chosen.folder / settings.model_name)
            settings = settings.model_copy(update={"model_name": location})
        check_names([(settings, defaults | {"model_name": chosen})], problems)

    unserved = [model for model in served if not matches or model.settings is not matches[0]]
    # Replacing the one plain model of a file is what the flag is for, so it gets no warning.
    if len(served) > 1 or any(model.settings.id or model.settings.aliases for model in unserved):
        ids = ", ".join(model.settings.served_id for model in unserved)
        problems.warn(chosen.origin, f"only {settings.served_id} is served, and not the file's {ids}")
    return settings


def _with_per_model_keys(
    settings: ModelSettings, served: list[_Model], defaults: Section, folder: Path, problems: Problems
) -> ModelSettings:
    """Gives the chosen model the top-level draft model and adapters, unless they belong to another model."""
    section = next(model.section for model in served if model.settings is settings)
    owned_by_main = served[0].section["model_name"].origin.key in ("model.model_name", "model_name")
    taken = {}
    for key in PER_MODEL_KEYS:
        if (entry := defaults.get(key)) is None or section.get(key) is entry or not entry.value:
            continue
        is_from_file = entry.origin.line is not None
        if key in section or (owned_by_main and is_from_file):
            problems.warn(entry.origin, f"this applies to no model, as only {settings.served_id} is served")
        else:
            taken[key] = value_of(validate_model({key: entry}, folder, problems), key)
    return with_values(settings, taken)


def _is_local_folder(name: str, model_dir: Path, working_folder: Path) -> bool:
    """True if a name typed in a shell is a path from the working directory, as tab completion writes it."""
    if name.split("/")[0] in (".", ".."):
        return True
    return is_loadable(working_folder, name) and not is_local_model(model_dir, name)


def _build(written: Section, folder: Path, problems: Problems) -> _Model:
    section = {key: entry for key, entry in written.items() if key not in SHORTHANDS}
    switches: dict[str, bool] = {}
    for key in SHORTHANDS:
        if entry := written.get(key):
            try:
                switches[key] = read_switch(entry.value)
            except ValueError as error:
                problems.error(entry.origin, str(error), entry.value)

    if switches.get("tensor_parallel"):
        switch, strategy = written["tensor_parallel"], written.get("gpu_strategy")
        if strategy and is_word(strategy.value, "replicas", "layers", "compact"):
            message = f"this contradicts tensor_parallel: true ({switch.origin.location}); keep only one"
            problems.error(strategy.origin, message, strategy.value)
        elif strategy is None or is_word(strategy.value, "auto"):
            section["gpu_strategy"] = replace(switch, value="tensor")

    settings = validate_model(section, folder, problems)

    draft = settings.draft_model
    if draft.draft_model_name and not draft.uses_model:
        problems.warn(section["draft_model_name"].origin, "ignored, as draft_mode is not `model`")
    if switches.get("gpu_split_auto") is False and not settings.gpu_split and settings.model_name:
        problems.warn(written["gpu_split_auto"].origin, "ignored, as there is no gpu_split to use instead")
    if switches.get("force_enable_thinking"):
        if "enable_thinking" in settings.template_vars_force:
            message = "template_vars_force sets enable_thinking too; keep one of the two"
            problems.error(written["force_enable_thinking"].origin, message)
        forced = settings.template_vars_force | {"enable_thinking": True}
        settings = settings.model_copy(update={"template_vars_force": forced})
    if settings.model_name and settings.model_name.startswith("~"):
        settings = settings.model_copy(
            update={"model_name": str(absolute_path(Path(settings.model_name), Path()))}
        )
    check_placement(settings, section, problems)
    return _Model(settings, section)


def _is_on(switch: Entry) -> bool:
    try:
        return read_switch(switch.value)
    except ValueError:
        return False
