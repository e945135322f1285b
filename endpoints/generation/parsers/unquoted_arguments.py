"""Arguments that are written one by one and without quotes, so that only the schema tells their types.

A schema that no grammar was made of has not been checked, and may hold anything.
"""

from typing import Any

import msgspec

from backends.structured_output.json_schema import (
    copy_schema,
    follow,
    is_pointer,
    keywords,
    listed_values,
    subschemas,
)
from endpoints.generation.parsers.lark import SchemaError
from endpoints.generation.parsers.tool_format import write_json

_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_OPTIONS = "x-guidance"  # llguidance reads them only at the top of a schema
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the templates write them
_TYPE_NAMES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_MOST_BRANCHES = 64  # references may run in a circle


class BareValues:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._root = schema
        properties = schema.get("properties")
        self._properties: dict[str, Any] = properties if isinstance(properties, dict) else {}

    @property
    def takes_anything(self) -> bool:
        return not self._properties and self._root.get("additionalProperties", True) is True

    def as_json(self, key: str, text: str) -> str:
        """A string's quotes are its own. Text of another type stays a string, for the client to judge."""
        if text != "null" and text in self.words(key):
            return write_json(text)
        spelled = _PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            value = msgspec.json.decode(spelled)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return write_json(text)
        types = set().union(*map(_types, self._branches(key)))
        fits = not isinstance(value, str) and (not types or types & _TYPE_NAMES[type(value)])
        return spelled if fits else write_json(text)

    def names(self) -> dict[str, bool]:
        """Whether each parameter is required."""
        if others := sorted(keywords(self._root) - _PLAIN_OBJECT):
            raise SchemaError(f"this model writes parameters one by one, which rules out {others[0][:64]!r}")
        required = self._root.get("required", [])
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            raise SchemaError("`required` must be a list of names")
        allowed = {key: False for key, schema in self._properties.items() if schema is not False}
        return allowed | dict.fromkeys(required, True)

    def is_free_text(self, key: str) -> bool:
        """Any string will do, and nothing else but perhaps null."""
        branches = self._branches(key)
        is_bare = all(keywords(branch) == {"type"} for branch in branches)
        return is_bare and set().union(*map(_types, branches)) - {"null"} == {"string"}

    def words(self, key: str) -> list[str]:
        """The values of a parameter that is one of some strings, or null."""
        values: list[Any] = []
        for branch in self._branches(key):
            listed = [None] if branch.get("type") == "null" else listed_values(branch)
            if not listed or not keywords(branch) <= {"type", "enum", "const"}:
                return []
            types = _types(branch)
            values += [value for value in listed if types & _TYPE_NAMES[type(value)]]
        if not all(value is None or (isinstance(value, str) and "</" not in value) for value in values):
            return []
        return ["null" if value is None else value for value in values]

    def standalone_schema(self, key: str) -> dict[str, Any]:
        schema = self._schema_of(key)
        options = {_OPTIONS: self._root.get(_OPTIONS, {})}
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        if (moved := _move_references(schema)) == schema:
            return schema | options
        root = {name: value for name, value in self._root.items() if name in _PLAIN_OBJECT}
        return {"allOf": [moved], "$defs": {"root": _move_references(root)}} | options

    def _schema_of(self, key: str) -> Any:
        return self._properties.get(key, self._root.get("additionalProperties", True))

    def _branches(self, key: str) -> list[dict[str, Any]]:
        branches, waiting = [], [self._schema_of(key)]
        for _ in range(_MOST_BRANCHES):
            schema: Any = waiting.pop()
            keys = keywords(schema) if isinstance(schema, dict) else set()
            if keys == {"$ref"}:
                waiting.append(follow(self._root, schema["$ref"]))
            elif keys in ({"anyOf"}, {"oneOf"}) and isinstance(options := schema[keys.pop()], list):
                waiting += options
            elif keys == {"allOf"} and isinstance(parts := schema["allOf"], list) and len(parts) == 1:
                waiting += parts  # older pydantic wraps a reference that has a description
            else:
                branches.append(schema if isinstance(schema, dict) else {})
            if not waiting:
                return branches
        return [{}]


def _types(schema: dict[str, Any]) -> set[str]:
    if (stated := schema.get("type")) is None:
        return set().union(*(_TYPE_NAMES[type(value)] for value in listed_values(schema)))
    return set(map(str, stated if isinstance(stated, list) else [stated]))


def _move_references(schema: dict[str, Any]) -> dict[str, Any]:
    moved = copy_schema(schema)
    for node in subschemas(moved):
        if is_pointer(node.get("$ref")):
            node["$ref"] = f"#/$defs/root{node['$ref'][1:]}"
    return moved
