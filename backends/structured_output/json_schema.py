"""Walks a client's unvalidated JSON Schema, and rewrites the parts that llguidance would refuse."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
# `lenient` skips these too, but a format that writes values in a notation of its own would fall back to JSON.
_UNENFORCEABLE = {
    "uniqueItems",
    "contains",
    "propertyNames",
    "dependentRequired",
    "not",
    "if",
    "then",
    "else",
}
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_APPLICATORS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_ANNOTATIONS = {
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
_MAX_TAGS_PER_BRANCH = 64  # many unions may share a branch, and each reads its tags
# Look-around, atomic groups, backreferences and word boundaries. Other escapes are matched to be skipped.
_BEYOND_REGULAR = re.compile(r"(\(\?(?:<?[=!]|>|P=)|\\[1-9kbB])|\\.")


def keywords(schema: Schema) -> set[str]:
    """Returns the keywords that may affect validation."""
    return {key for key in schema if key not in _ANNOTATIONS and not _is_unknown_annotation(key)}


def listed_values(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def is_pointer(reference: object) -> bool:
    """Whether a `$ref` is a path within its own schema."""
    return isinstance(reference, str) and reference.partition("/")[0] == "#"


def follow(root: Schema, reference: object) -> Schema:
    """Resolves a `$ref`. The result is empty if the reference leads nowhere."""
    node: Any = root if is_pointer(reference) else None
    for step in unquote(str(reference)).split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}


def copy_schema(schema: Mapping[str, Any]) -> Schema:
    """Unlike `deepcopy`, this leaves no shared objects, so each subschema can be changed alone."""
    copied: Schema = json.loads(json.dumps(schema))
    return copied


def subschemas(root: Schema) -> Iterator[Schema]:
    """Yields the root and each schema in it, but no property map or constant. The caller may change each."""
    stack: list[Any] = [root]
    while stack:
        node = stack.pop()
        if isinstance(node, list):
            stack += node
        elif isinstance(node, dict):
            yield node
            stack += [node[key] for key in _APPLICATORS if key in node]
            stack += [list(node[key].values()) for key in _SCHEMA_MAPS if isinstance(node.get(key), dict)]


def standalone(root: Schema, part: Any) -> Schema:
    """Returns a subschema of `root` as a schema of its own, in which references still resolve."""
    options = {"x-guidance": root.get("x-guidance", {})}  # llguidance reads these only at the top.
    schema = part if isinstance(part, dict) else {"allOf": [part]}
    if (moved := _move_references(schema)) == schema:
        return schema | options
    kept = keywords(root)
    targets = _move_references({key: value for key, value in root.items() if key in kept})
    return {"allOf": [moved], "$defs": {"root": targets}} | options


def _move_references(schema: Schema) -> Schema:
    moved = copy_schema(schema)
    for node in subschemas(moved):
        if is_pointer(node.get("$ref")):
            node["$ref"] = f"#/$defs/root{node['$ref'][1:]}"
    return moved


def for_llguidance(schema: Mapping[str, Any]) -> Schema:
    """llguidance treats an unknown keyword as a constraint, and cannot apply one to a recursive schema."""
    root = copy_schema(schema)
    for node in subschemas(root):
        _relax_tagged_union(node, root)
        if not node.keys().isdisjoint(("$ref", "allOf", "anyOf")):
            for key in [key for key in node if _is_unknown_annotation(key) and key != "x-guidance"]:
                del node[key]
    return root


def loosen(schema: Schema, *, is_last_resort: bool) -> Schema:
    """Leaves unenforced what llguidance cannot compile, such as `uniqueItems` or a pattern's look-ahead.

    As a last resort, it also drops every pattern, and all that relates the root's properties to one another.
    """

    def is_dropped(pattern: object) -> bool:
        return is_last_resort or any(found[1] for found in _BEYOND_REGULAR.finditer(str(pattern)))

    root = copy_schema(schema)
    for node in subschemas(root):
        for key in _UNENFORCEABLE & node.keys():
            del node[key]
        if "pattern" in node and is_dropped(node["pattern"]):
            del node["pattern"]
        if isinstance(patterns := node.get("patternProperties"), dict) and any(map(is_dropped, patterns)):
            del node["patternProperties"]
            node["additionalProperties"] = True
    if is_last_resort and (relations := keywords(root) - _PLAIN_OBJECT_KEYWORDS - {"$ref"}):
        root = {key: value for key, value in root.items() if key not in relations}
        if not relations.isdisjoint(("allOf", "anyOf", "oneOf")):  # These may have listed more properties.
            root.setdefault("additionalProperties", True)
    if isinstance(options := root.get("x-guidance", {}), dict):
        root["x-guidance"] = {"lenient": True} | options
    return root


def _is_unknown_annotation(key: str) -> bool:
    return key in ("deprecated", "discriminator") or key.startswith("x-")


def _relax_tagged_union(union: Schema, root: Schema) -> None:
    """Rewrites `oneOf` as `anyOf`, which is equivalent if each branch requires a distinct tag.

    pydantic does not list a tag with a default as required, yet cannot parse an object without it.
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
            is_usable = len(values) <= _MAX_TAGS_PER_BRANCH and isinstance(branch.get("required", []), list)
            if is_usable and not any(isinstance(value, list | dict) for value in values):
                return set(values)
    return set()
