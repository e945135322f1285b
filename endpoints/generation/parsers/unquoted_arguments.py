"""Tool arguments that are written one by one without quotes, so that only the schema gives their types.

A schema is validated only when it is compiled to a grammar, so this code must tolerate any JSON.
"""

from contextlib import suppress
from typing import Any

import msgspec

from backends.structured_output.json_schema import follow, keywords, listed_values, standalone
from endpoints.generation.parsers.lark import SchemaError
from endpoints.generation.parsers.lenient_json import PYTHON_WORDS, Write, escape, mend, write_json
from endpoints.generation.parsers.tool_format import NotACallError

_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_TYPE_NAMES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_FIRST_CHARACTERS = {"object": "{", "array": "[", "integer": "-0123456789", "number": "-0123456789"}
_LONGEST_WORD = len("false")
_MAX_BRANCHES = 64  # References can be circular.


class UnquotedArguments:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._root = schema
        properties = schema.get("properties")
        self._properties: dict[str, Any] = properties if isinstance(properties, dict) else {}

    @property
    def takes_anything(self) -> bool:
        return not self._properties and self._root.get("additionalProperties", True) is True

    def may_have(self, key: str) -> bool:
        return key in self._properties or not self._properties

    def types(self, key: str) -> set[str]:
        """Returns an empty set if the schema states no type."""
        return set().union(*map(_types, self._branches(key)))

    def as_json(self, key: str, text: str) -> str:
        """Quotes in a string are literal. Text that does not fit its type is passed on as a string."""
        if text != "null" and text in self.enum_values(key):
            return write_json(text)
        normalized = PYTHON_WORDS.get(text.strip(), text.strip())
        types = self.types(key)
        if types & {"array", "object"} and "string" not in types:
            with suppress(NotACallError):
                normalized = mend(normalized)
        try:
            value = msgspec.json.decode(normalized)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return write_json(text)
        fits = not isinstance(value, str) and (not types or types & _TYPE_NAMES[type(value)])
        return normalized if fits else write_json(text)

    def names(self) -> dict[str, bool]:
        """Maps each parameter's name to whether it is required."""
        if others := sorted(keywords(self._root) - _PLAIN_OBJECT):
            raise SchemaError(f"this model writes parameters one by one, which rules out {others[0][:64]!r}")
        required = self._root.get("required", [])
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            raise SchemaError("`required` must be a list of names")
        allowed = {key: False for key, schema in self._properties.items() if schema is not False}
        return allowed | dict.fromkeys(required, True)

    def is_free_text(self, key: str) -> bool:
        """Whether the parameter accepts any string, and nothing else except perhaps null."""
        branches = self._branches(key)
        is_bare = all(keywords(branch) == {"type"} for branch in branches)
        return is_bare and set().union(*map(_types, branches)) - {"null"} == {"string"}

    def enum_values(self, key: str) -> list[str]:
        """Returns the allowed values if the parameter is an enum of strings or null, and otherwise []."""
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
        return standalone(self._root, self._schema_of(key))

    def _schema_of(self, key: str) -> Any:
        return self._properties.get(key, self._root.get("additionalProperties", True))

    def _branches(self, key: str) -> list[dict[str, Any]]:
        branches, waiting = [], [self._schema_of(key)]
        for _ in range(_MAX_BRANCHES):
            schema: Any = waiting.pop()
            keys = keywords(schema) if isinstance(schema, dict) else set()
            if keys == {"$ref"}:
                waiting.append(follow(self._root, schema["$ref"]))
            elif keys in ({"anyOf"}, {"oneOf"}) and isinstance(options := schema[keys.pop()], list):
                waiting += options
            elif keys == {"allOf"} and isinstance(parts := schema["allOf"], list) and len(parts) == 1:
                waiting += parts  # pydantic 1 wraps a reference that has a description.
            else:
                branches.append(schema if isinstance(schema, dict) else {})
            if not waiting:
                return branches
        return [{}]


class UnquotedValue:
    """Writes one value as JSON: a string while it arrives, and anything else once it is whole.

    `padding` is a line break if one at either end belongs to the tags around the value, and otherwise empty.
    """

    def __init__(self, arguments: UnquotedArguments, key: str, write: Write, padding: str) -> None:
        self.has_own_lines = False
        self.is_at_line_start = False
        self._arguments = arguments
        self._key = key
        self._write = write
        self._padding = padding
        self._types = arguments.types(key)
        self._parts: list[str] = []
        self._held = ""  # A last line break is part of the value only if more follows.
        self._is_string: bool | None = None

    def add(self, text: str) -> None:
        if not text:
            return
        self.is_at_line_start = text.endswith("\n")
        if not self._parts:
            self.has_own_lines = text.startswith("\n")
            text = text.removeprefix(self._padding)
        text, self._held = self._held + text.removesuffix(self._padding), self._padding * text.endswith("\n")
        self._parts.append(text)
        if self._is_string:
            self._write(escape(text))
        elif self._is_string is None and text.strip():
            start = "".join(self._parts)
            self._is_string = self._starts_string(start.strip())
            if self._is_string:
                self._write(f'"{escape(start)}')

    def finish(self) -> str:
        """Returns the value's text."""
        text = "".join(self._parts)
        self._write('"' if self._is_string else self._arguments.as_json(self._key, text))
        return text

    def _starts_string(self, start: str) -> bool | None:
        """Whether `as_json` gives a string however the text goes on. None: it is too early to say."""
        if self._types == {"string"}:
            return True
        if any(start[0] in _FIRST_CHARACTERS.get(name, "") for name in self._types or _FIRST_CHARACTERS):
            return False
        return True if len(start) > _LONGEST_WORD else None


def _types(schema: dict[str, Any]) -> set[str]:
    if (stated := schema.get("type")) is None:
        return set().union(*(_TYPE_NAMES[type(value)] for value in listed_values(schema)))
    return set(map(str, stated if isinstance(stated, list) else [stated]))
