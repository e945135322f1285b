"""The format of a record: facts of the form (subject, group, item), stored as nested YAML."""

import re
from pathlib import Path

import yaml

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/inputs.yml"))

# Clients branch on the values of these fields, so the values are recorded. Other fields record their type.
ENUMERATED_FIELDS = {
    *("object", "owned_by", "role", "type", "code", "param", "finish_reason", "eos_reason", "permission"),
    *("state", "status", "model_type", "strategy", "kind", "route", "dtype", "quantization", "cache_mode"),
    *("check", "measure", "unit"),
}


def read_inputs(release):
    return yaml.load((release / "inputs.yml").read_bytes(), yaml.BaseLoader)


def read_record(path):
    record = yaml.safe_load(path.read_bytes())
    return {
        (subject, group, item)
        for subject, groups in record.items()
        for group, items in groups.items()
        for item in items
    }


def write_record(path, facts):
    record = {}
    for subject, group, item in sorted(set(facts)):
        record.setdefault(subject, {}).setdefault(group, []).append(item)
    text = yaml.safe_dump(record, default_flow_style=None, width=110, allow_unicode=True)
    path.write_text(text, encoding="utf-8")


def assert_still_true(path, observed):
    recorded = read_record(path)
    assert recorded, f"{path} is empty"
    observed = set(observed)
    # A field that was null may have a value now.
    observed |= {(subject, group, re.sub(r"[=/].*", "/null", item)) for subject, group, item in observed}
    missing = sorted(recorded - observed)
    assert not missing, f"no longer true of {path.parent.name}:\n" + "\n".join(map(" | ".join, missing))


def json_fields(subject, value, path=()):
    """Yield a fact for each field at any depth of `value`. The entries of a list share their list's path."""
    if isinstance(value, list):
        for entry in value:
            yield from json_fields(subject, entry, path)
    elif isinstance(value, dict) and path[-2:] != ("logprobs", "top_logprobs"):  # whose keys are tokens
        for name, field in value.items():
            yield subject, ".".join(path) or "top level", _describe(name, field)
            yield from json_fields(subject, field, (*path, name))


def _describe(name, value):
    if name in ENUMERATED_FIELDS and isinstance(value, str):
        return f"{name}={value}"
    kinds = {bool: "bool", int: "number", float: "number", str: "text", list: "list", dict: "object"}
    return f"{name}/{kinds.get(type(value), 'null')}"
