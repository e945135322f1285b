"""Validates a section with pydantic, and checks for values that contradict one another on any machine."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from daemon.config.keys import nearest
from daemon.config.problems import Origin, Problems
from daemon.config.sources import Entry, Section
from daemon.config.tree import Node
from loaders.settings.hardware import VirtualGpu
from loaders.settings.model import SERVER_WIDE_KEYS, ModelSettings
from loaders.settings.values import Settings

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


_DEGREE_OF_STRATEGY = {
    "tensor": "tensor_parallel_size",
    "layers": "pipeline_parallel_size",
    "replicas": "replicas",
}


def check_names(models: Sequence[tuple[ModelSettings, Section]], problems: Problems) -> None:
    taken: dict[str, Origin] = {}
    for settings, section in models:
        _check_server_wide_keys(section, problems)
        id_origin = section["id" if settings.id else "model_name"].origin
        if not settings.served_id:
            problems.error(id_origin, "name a model's folder, or add an id", settings.model_name)
        names = dict.fromkeys(settings.aliases, section["aliases"].origin) if settings.aliases else {}
        names[settings.served_id] = id_origin
        for name, origin in names.items():
            if first := taken.get(name):
                remedy = "give one of the two another id or alias"
                problems.error(
                    origin, f"the name {name} is taken by {first.key} ({first.location}); {remedy}"
                )
            taken.setdefault(name, origin)


def _check_server_wide_keys(section: Section, problems: Problems) -> None:
    """Keys that decide how unknown model names are handled apply to the whole server, not to one model."""
    for key in SERVER_WIDE_KEYS:
        if key in section and section[key].origin.key.startswith("models["):
            problems.error(section[key].origin, "this key is for the whole server; move it under `model:`")


def check_placement(settings: ModelSettings, section: Section, problems: Problems) -> None:
    degrees = {key: degree for key in _DEGREE_OF_STRATEGY.values() if (degree := getattr(settings, key))}
    own_degree = _DEGREE_OF_STRATEGY.get(settings.gpu_strategy)
    if own_degree and degrees.get(own_degree) == 1:
        asked = section["gpu_strategy"].origin
        message = f"{asked.key} ({asked.location}) asks for more than one; raise this, or remove either key"
        problems.error(section[own_degree].origin, message, 1)

    allowed = _allowed_devices(settings, section, problems)
    needed = math.prod(degrees.values())
    if allowed and needed > allowed:
        product = " x ".join(f"{key} {degree}" for key, degree in degrees.items())
        limit = section["gpus" if settings.gpus else "gpu_split"].origin
        message = (
            f"{product} needs {needed} devices, but {limit.key} ({limit.location}) leaves {allowed}; "
            "lower it, or allow more devices"
        )
        largest = max(degrees, key=lambda key: degrees[key])
        problems.error(section[largest].origin, message, degrees[largest])


def _allowed_devices(settings: ModelSettings, section: Section, problems: Problems) -> int | None:
    """Returns how many devices the model may use, or None if that depends on the machine."""
    if not settings.gpus and not settings.gpu_split:
        return None
    excluded_by: dict[int | str, str] = {}
    candidates = settings.gpus or range(len(settings.gpu_split))
    for device in candidates:
        if not isinstance(device, int):
            continue
        if settings.gpu_split and not any(settings.gpu_split[device : device + 1]):
            excluded_by[device] = "gpu_split"
        elif device < len(settings.autosplit_reserve) and settings.autosplit_reserve[device] < 0:
            excluded_by[device] = "autosplit_reserve"

    allowed = len(candidates) - len(excluded_by)
    if excluded_by and (settings.gpus or not allowed):
        device, key = next(reversed(excluded_by.items()))
        message = (
            f"{key} ({section[key].origin.location}) excludes device {device}; its entries go by the number "
            "of each visible device, from 0, so give that device an entry that leaves it some memory"
        )
        entry = section["gpus" if settings.gpus else "gpu_split"]
        if allowed:
            problems.warn(entry.origin, message)
        else:
            problems.error(entry.origin, message, entry.value)
    return allowed
