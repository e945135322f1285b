"""Validates a section with pydantic, and checks for values that contradict one another on any machine."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from daemon.config.key_names import nearest
from daemon.config.layer import Entry, Section
from daemon.config.problems import Origin, Problems
from daemon.config.yaml_tree import Node
from loaders.settings import Settings, VirtualGpu

SettingsT = TypeVar("SettingsT", bound=Settings)

_REMEDIES = {
    "greater_than": "write a number above {gt:g}",
    "greater_than_equal": "write {ge:g} or more",
    "less_than_equal": "write {le:.0f} or less",
    "literal_error": "write {expected}",
    "tuple_type": "write a list, in [brackets] or with a dash before each entry",
    "dict_type": "write names and values, as `name: value`",
    "model_type": "write keys and values, as in {{device: cpu, memory_gib: 1}}",
    "missing": "this key is required",
}
_BOOLEANS = {"true": True, "false": False}
_AMBIGUOUS_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


def validate(kind: type[SettingsT], section: Section, folder: Path, problems: Problems) -> SettingsT:
    """Records each bad value in `problems` and uses its default, so that later checks can still run."""
    values: dict[str, object] = {}
    for key, entry in section.items():
        if get_origin(kind.model_fields[key].annotation) is dict and entry.node is not None:
            values[key] = _infer_types(entry.node, entry.origin, problems)
        else:
            values[key] = entry.value
    try:
        settings = kind.model_validate(values)
    except ValidationError as error:
        for detail in error.errors():
            key = str(detail["loc"][0])
            _report(detail, section[key], problems)
            values.pop(key, None)
        settings = kind.model_validate(values)
    paths = {
        key: absolute_path(value, section[key].folder if key in section else folder)
        for key, value in settings
        if isinstance(value, Path)
    }
    return settings.model_copy(update=paths)


def absolute_path(path: Path, folder: Path) -> Path:
    try:
        return folder / path.expanduser()
    except RuntimeError:
        # As in a shell, ~name is an ordinary folder when there is no such user.
        return folder / path


def _report(detail: ErrorDetails, entry: Entry, problems: Problems) -> None:
    origin, node = entry.origin, entry.node
    for step in detail["loc"][1:]:
        if node and isinstance(node.value, list) and isinstance(step, int):
            node = node.value[step]
        elif node and isinstance(node.value, dict) and step in node.value:
            node = node.value[str(step)]
        key = f"{origin.key}[{step}]" if isinstance(step, int) else f"{origin.key}.{step}"
        origin = Origin(origin.source, origin.line and (node.line if node else origin.line), key)

    kind, context = detail["type"], detail.get("ctx", {})
    if kind == "extra_forbidden":
        meant = nearest(str(detail["loc"][-1]).lower(), VirtualGpu.model_fields, cutoff=0)
        problems.error(origin, f"unknown key; did you mean {meant}?")
        return
    remedy = str(context["error"]) if kind == "value_error" else detail["msg"]
    if kind in _REMEDIES:
        remedy = _REMEDIES[kind].format(**context).replace("'", "")
    # Prefer the value as it was written, because pydantic's input may already be partly converted.
    value = entry.value if len(detail["loc"]) == 1 else detail["input"]
    problems.error(origin, remedy, None if kind == "missing" else "" if value is None else value)


def _infer_types(node: Node, origin: Origin, problems: Problems) -> object:
    """Template variables have no schema, so here the spelling gives the type, much as in JSON."""
    origin = replace(origin, line=origin.line and node.line)
    if isinstance(node.value, list):
        return [_infer_types(item, origin, problems) for item in node.value]
    if isinstance(node.value, dict):
        return {
            key: _infer_types(item, replace(origin, key=f"{origin.key}.{key}"[:200]), problems)
            for key, item in node.value.items()
        }
    if node.value is None or node.quoted:
        return node.value
    word = node.value.lower()
    if word in _BOOLEANS:
        return _BOOLEANS[word]
    if word in _AMBIGUOUS_BOOLEANS:
        # As text, `no` would count as true in a template; but it may be meant as text, such as a language.
        truth = _AMBIGUOUS_BOOLEANS[word]
        problems.warn(origin, f"{node.value} is read as {str(truth).lower()}; quote it if you mean the word")
        return truth
    if re.fullmatch(r"[-+]?(0|[1-9][0-9]{0,99})", word):
        return int(word)
    if re.fullmatch(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?", word):
        return float(word) if math.isfinite(float(word)) else node.value
    return node.value
