"""Values that are each valid, but cannot hold together on any machine."""

import math
from collections.abc import Sequence

from daemon.config.layer import Section
from daemon.config.problems import Origin, Problems
from loaders.settings import SERVER_WIDE_KEYS, ModelSettings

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
