"""Writes out the effective config for `gpuloom check`. Loading the YAML gives the same config again."""

from typing import Any

import yaml

from daemon.config.models import NAME_KEYS, PER_MODEL_KEYS
from daemon.config.schema import MODEL_PARTS, SECTIONS, Config
from loaders.settings.model import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_CHUNK_SIZE,
    DEFAULT_DRAFT_TOKENS,
    SERVER_WIDE_KEYS,
)

# Unset, these keys depend on the model. Scripts expect a value in the JSON, so it has that of most models.
_USUAL_VALUES = {
    "max_batch_size": DEFAULT_BATCH_SIZE,
    "chunk_size": DEFAULT_CHUNK_SIZE,
    "draft_num_tokens": DEFAULT_DRAFT_TOKENS,
    "reasoning": False,
    "reasoning_start_token": "<think>",
    "reasoning_end_token": "</think>",
}


def effective_config(config: Config) -> dict[str, Any]:
    """Returns the config as JSON data. It is safe to print, because the schema holds no secrets."""
    document = _document(config)
    for holder in (document, *document["models"]):
        for section in (holder.get("model", holder), holder["draft_model"]):
            section |= {key: value for key, value in _USUAL_VALUES.items() if section.get(key, value) is None}
    return document


def _document(config: Config) -> dict[str, Any]:
    sections = config.model_dump(mode="json", exclude={"models"})
    sections |= {part: sections["model"].pop(part) for part in MODEL_PARTS}
    document: dict[str, Any] = {name: sections[name] for name in SECTIONS}
    document["models"] = [
        model.model_dump(mode="json", exclude=set(SERVER_WIDE_KEYS)) for model in config.models
    ]
    for entry in document["models"]:
        _spell_out_unset(entry, document["model"])
        for part in MODEL_PARTS:
            _spell_out_unset(entry[part], document[part])
    return document


def _spell_out_unset(entry: dict[str, Any], inherited: dict[str, Any]) -> None:
    """Writes `auto` where an entry resets an inherited key, since a blank value would inherit it again."""
    for key, value in entry.items():
        if value is None and key not in (*NAME_KEYS, *PER_MODEL_KEYS) and inherited[key] is not None:
            entry[key] = "auto"


def effective_yaml(config: Config) -> str:
    document = _document(config)
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=float("inf"))


class _Dumper(yaml.SafeDumper):
    def represent_data(self, data: Any) -> yaml.Node:
        node: yaml.Node = super().represent_data(data)
        if isinstance(node, yaml.MappingNode):
            # The config's reader takes a colon in an unquoted key for a missing space.
            for key, _ in node.value:
                key.style = '"' if ":" in key.value else key.style
        elif isinstance(node, yaml.SequenceNode):
            node.flow_style = all(isinstance(item, yaml.ScalarNode) for item in node.value)
        elif isinstance(data, str) and isinstance(node, yaml.ScalarNode) and _needs_quotes(data):
            node.style = '"'
        return node

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _needs_quotes(text: str) -> bool:
    """True for text with invisible characters, or that would be read back as a number or a boolean."""
    try:
        float(text)
    except ValueError:
        return not text.isprintable() or text.lower() in ("true", "false", "yes", "no", "on", "off")
    return True
