"""Keys for which a bad value is only a warning, because older files with such values must load.

A reader returns the value to validate, or None to drop the key. If it raises ValueError, the message becomes
the warning and the key is dropped.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import get_args

from loaders.settings.model import MAX_DRAFT_TOKENS, TOOL_FORMAT_NAMES, ToolFormat, read_tool_format
from loaders.settings.values import (
    MAX_FACTOR,
    is_word,
    read_exact_text,
    read_marker,
    read_number,
    read_scaling,
    read_switch,
    read_text,
    read_whole_number,
)

Warn = Callable[[str], None]
Reader = Callable[[object, Warn], object]

_MAX_ENTRY_WARNINGS = 10


def read_leniently(dotted: str, value: object, warn: Warn) -> object:
    if dotted not in LENIENT_KEYS:
        return value
    try:
        return LENIENT_KEYS[dotted](value, warn)
    except ValueError as error:
        warn(f"ignored; {error}")
        return None


def _or_ignored(read: Callable[[object], object]) -> Reader:
    return lambda value, _: read(value)


def _read_name(value: object) -> str:
    # Unlike Path's method, this leaves ~name as it is when there is no such user.
    return os.path.expanduser(read_text(value))  # noqa: PTH111


def _read_key_names(value: object) -> list[str]:
    names = value if isinstance(value, list) else read_text(value).split(",")
    return [read_text(name) for name in names if name is not None and str(name).strip()]


def _read_tool_format(value: object, warn: Warn) -> object:
    name = read_tool_format(value)
    if not is_word(name, "auto", *TOOL_FORMAT_NAMES):
        formats = ", ".join(get_args(ToolFormat))
        warn(f"no such format, so it is detected from the chat template; the formats are {formats}")
        return "auto"
    return name


def _count_up_to(maximum: int | None) -> Reader:
    def read(value: object, warn: Warn) -> object:
        try:
            count = read_whole_number(value)
        except ValueError:
            return value
        if count < 1:
            raise ValueError("write 1 or more, or `draft_mode: disabled` for no speculative decoding")
        if maximum is not None and count > maximum:
            warn(f"lowered to the limit of {maximum}")
            return maximum
        return value

    return read


def _read_amount(value: object, _: Warn) -> object:
    try:
        amount = read_whole_number(value)
    except ValueError:
        return value
    if amount < 0:
        raise ValueError("write 0 or more")
    return value


def _read_rope_factor(value: object, _: Warn) -> object:
    try:
        factor = read_number(value, {}, "a number")
    except ValueError:
        return value
    if not 0 < factor <= MAX_FACTOR:
        raise ValueError(f"write a number above 0 and at most {MAX_FACTOR}")
    return value


def _read_adapters(value: object, warn: Warn) -> object:
    if isinstance(value, str):
        value = [name for name in value.split(",") if name.strip()]
    adapters: dict[PurePosixPath, dict[str, object]] = {}
    warnings: list[str] = []
    for number, entry in enumerate(value if isinstance(value, list | tuple) else [value], start=1):
        fields = entry if isinstance(entry, dict) else {"name": entry}
        try:
            if fields.get("name") in (None, ""):
                raise ValueError("give it a name, as in `- name: FOLDER`")
            name = _read_name(fields["name"])
            if PurePosixPath(name) in adapters:
                raise ValueError("an earlier entry has the same name")
        except ValueError as error:
            warnings.append(f"entry {number} is ignored; {error}")
            continue
        options, reasons = _read_adapter_options(fields)
        adapters[PurePosixPath(name)] = {"name": name, **options}
        warnings += (f"in entry {number}, {reason}" for reason in reasons)
    for warning in warnings[:_MAX_ENTRY_WARNINGS]:
        warn(warning)
    if len(warnings) > _MAX_ENTRY_WARNINGS:
        warn(f"{len(warnings) - _MAX_ENTRY_WARNINGS} further entries or keys are ignored")
    return list(adapters.values())


def _read_adapter_options(fields: Mapping[str, object]) -> tuple[dict[str, object], list[str]]:
    readers = {"scaling": read_scaling, "active": read_switch}
    options: dict[str, object] = {}
    reasons = []
    for key, value in fields.items():
        if key == "name" or value in (None, ""):
            continue
        try:
            if key not in readers:
                raise ValueError("the keys are name, scaling and active")
            options[key] = readers[key](value)
        except ValueError as error:
            reasons.append(f"{key[:40]} is ignored; {error}")
    return options, reasons


LENIENT_KEYS: Mapping[str, Reader] = {
    "network.reasoning_parser": _or_ignored(read_switch),
    "network.reasoning_start_token": _or_ignored(read_marker),
    "network.reasoning_end_token": _or_ignored(read_marker),
    "model.use_as_default": _or_ignored(_read_key_names),
    "model.cpu_moe_offload_layers": _read_amount,
    "model.tool_format": _read_tool_format,
    "model.reasoning_start_token": _or_ignored(read_marker),
    "model.reasoning_end_token": _or_ignored(read_marker),
    "model.reasoning_budget_message": _or_ignored(read_exact_text),
    "draft_model.draft_model_dir": _or_ignored(read_text),
    "draft_model.draft_model_name": _or_ignored(_read_name),
    "draft_model.draft_rope_scale": _read_rope_factor,
    "draft_model.draft_rope_alpha": _read_rope_factor,
    "draft_model.draft_num_tokens": _count_up_to(MAX_DRAFT_TOKENS),
    "draft_model.ngram_match_min": _count_up_to(None),
    "lora.lora_dir": _or_ignored(read_text),
    "lora.loras": _read_adapters,
    "memory.sysmem_kv_cache": _read_amount,
    "memory.sysmem_recurrent_cache": _read_amount,
    "embeddings.embedding_model_dir": _or_ignored(read_text),
    "embeddings.embedding_model_name": _or_ignored(_read_name),
}
