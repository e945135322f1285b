"""Reads a client's JSON Schema, which may hold anything, and respells what llguidance would refuse."""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_IN_PLACE = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_REMARKS = {
    "title",
    "description",
    "default",
    "examples",
    "readOnly",
    "writeOnly",
    "$comment",
    "$schema",
    "$id",
}
_MOST_TAGS_PER_BRANCH = 64  # many unions may share a branch, and each reads its tags


def keywords(schema: Schema) -> set[str]:
    """Those that may bear on what is valid."""
    return {key for key in schema if key not in _REMARKS and not _is_unknown_remark(key)}


def listed_values(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def is_pointer(reference: object) -> bool:
    """Whether a `$ref` is a path within its own schema."""
    return isinstance(reference, str) and reference.partition("/")[0] == "#"


def follow(root: Schema, reference: object) -> Schema:
    """Empty if the reference leads nowhere."""
    node: Any = root if is_pointer(reference) else None
    for step in unquote(str(reference)).split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}


def copy_schema(schema: Mapping[str, Any]) -> Schema:
    """No part of the copy is in two places, so each can be changed alone."""
    copied: Schema = json.loads(json.dumps(schema))
    return copied


def subschemas(root: Schema) -> Iterator[Schema]:
    """The root and each schema in it, but no property's name or constant. The caller may change each."""
    waiting: list[Any] = [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            yield node
            waiting += [node[key] for key in _IN_PLACE if key in node]
            waiting += [list(node[key].values()) for key in _BY_NAME if isinstance(node.get(key), dict)]


def for_llguidance(schema: Mapping[str, Any]) -> Schema:
    """llguidance takes a keyword that it does not know for a constraint, and can put none on a recursion."""
    root = copy_schema(schema)
    for node in subschemas(root):
        _open_tagged_union(node, root)
        if not node.keys().isdisjoint(("$ref", "allOf", "anyOf")):
            for key in [key for key in node if _is_unknown_remark(key) and key != "x-guidance"]:
                del node[key]
    return root


def _is_unknown_remark(key: str) -> bool:
    return key in ("deprecated", "discriminator") or key.startswith("x-")


def _open_tagged_union(union: Schema, root: Schema) -> None:
    """Where each branch must have a tag of its own, `oneOf` means `anyOf`.

    pydantic does not list a tag with a default as required, yet cannot read an answer without it.
    """
    match union:
        case {"oneOf": [*options], "discriminator": {"propertyName": str(name)}} if "anyOf" not in union:
            branches = [_branch(option, root) for option in options]
        case _:
            return
    tags = [_tags(branch, name) for branch in branches]
    if all(tags) and len(set().union(*tags)) == sum(map(len, tags)):
        for branch in branches:
            if name not in branch.setdefault("required", []):
                branch["required"].append(name)
        union["anyOf"] = union.pop("oneOf")


def _branch(option: object, root: Schema) -> Schema:
    if not isinstance(option, dict):
        return {}
    return follow(root, option["$ref"]) if "$ref" in option else option


def _tags(branch: Schema, name: str) -> set[object]:
    match branch:
        case {"type": "object", "properties": dict(properties)} if isinstance(properties.get(name), dict):
            values = listed_values(properties[name])
            is_usable = len(values) <= _MOST_TAGS_PER_BRANCH and isinstance(branch.get("required", []), list)
            if is_usable and not any(isinstance(value, list | dict) for value in values):
                return set(values)
    return set()
