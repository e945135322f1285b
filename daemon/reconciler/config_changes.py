"""Says, for the log, how one config differs from another."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from daemon.config.effective import effective_config
from daemon.config.schema import MODEL_PARTS, Config

# These go into prompts, so they may hold anything.
_PRIVATE_KEYS = ("template_vars_default", "template_vars_force", "reasoning_budget_message")
_MAX_VALUE_CHARACTERS = 120


def describe_changes(before: Config, after: Config) -> list[str]:
    """Returns a line for each key that differs. An entry of `models:` does not repeat what it inherits."""
    (old, old_models), (new, new_models) = _flatten(before), _flatten(after)
    lines = [f"{key}: {change}" for key, change in _changes(old, new)]
    inherited = {line.removeprefix("model.") for line in lines}
    lines += [f"models: {_show(name)} is removed" for name in old_models if name not in new_models]
    for name, settings in new_models.items():
        if name not in old_models:
            lines.append(f"models: {_show(name)} is added")
            continue
        own = (f"{key}: {change}" for key, change in _changes(old_models[name], settings))
        lines += [f"models[{_show(name)}].{line}" for line in own if line not in inherited]
    return lines


def _flatten(config: Config) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Returns the values of the sections by dotted key, and those of the entries of `models:` by id."""

    def dotted(sections: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        return {
            f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()
        }

    document, models = effective_config(config), {}
    for settings, entry in zip(config.models, document.pop("models"), strict=True):
        parts = {part: entry.pop(part) for part in MODEL_PARTS}
        models[settings.served_id] = entry | dotted(parts)
    return dotted(document), models


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in new.items():
        if value != old.get(key):
            yield (
                key,
                "changed" if key.endswith(_PRIVATE_KEYS) else f"{_show(old.get(key))} -> {_show(value)}",
            )


def _show(value: object) -> str:
    text = "unset" if value is None else json.dumps(value)
    return text if len(text) <= _MAX_VALUE_CHARACTERS else f"{text[:_MAX_VALUE_CHARACTERS]}..."
