"""Turns a tool's JSON Schema into a grammar for Gemma 4's notation of arguments.

Objects, arrays, strings, unions and references are written out here. Any other part of a schema is left to
llguidance as JSON, which is the same notation for numbers, booleans and null. So is a malformed part, which
llguidance then refuses with its cause.
"""

import re
from typing import Any

from backends.structured_output.json_schema import (
    Schema,
    follow,
    for_llguidance,
    keywords,
    listed_values,
    standalone,
)
from endpoints.generation.parsers.lark import Lark, either, literal

QUOTE = '<|"|>'
BARE_KEY = re.compile(r"[\w$@./-]+( [\w$@./-]+)*")

_ANY_KEY = "/[a-zA-Z0-9_$@.-]+/"
_ANY_TYPE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_KEYWORDS_BY_TYPE = {
    "string": {"minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}


def arguments_rule(lark: Lark, schema: Schema) -> str:
    return _Compiler(lark, for_llguidance(schema)).compile()


class _Compiler:
    """Each method returns an expression in Lark, or "" for a schema that it cannot enforce."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root
        self._names: dict[int, str] = {}  # The rules of the schemas that can recur, by their identity.
        self._undefined: list[tuple[str, Schema]] = []

    def compile(self) -> str:
        start = self._reference(self._root)
        while self._undefined:
            name, schema = self._undefined.pop()
            self._lark.define(name, self._value(schema))
        return start

    def _reference(self, schema: Schema) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = self._lark.declare()
            self._undefined.append((self._names[id(schema)], schema))
        return self._names[id(schema)]

    def _value(self, schema: Any) -> str:
        schema = {} if schema is True else schema
        native = self._native(schema) if isinstance(schema, dict) else ""
        return self._lark.rule(native) if native else self._json(schema)

    def _json(self, schema: Any) -> str:
        return self._lark.json(standalone(self._root, schema))

    def _native(self, schema: Schema) -> str:
        keys = keywords(schema) - {"$defs", "definitions"}
        match {key: schema[key] for key in keys}:
            case {"$ref": reference, **rest} if not rest:
                return self._reference(target) if (target := follow(self._root, reference)) else ""
            case {"anyOf": [_, *_] as options, **rest} | {"allOf": [_] as options, **rest} if not rest:
                return either(map(self._value, options))
        if not keys:
            return self._reference(_ANY_TYPE)
        stated = schema.get("type", "object" if "properties" in keys else [])
        types = stated if isinstance(stated, list) else [stated]
        if keys - {"type"} in ({"enum"}, {"const"}):
            return self._enum(listed_values(schema), types)
        if not types or not all(isinstance(name, str) for name in types):
            return ""
        return either(
            self._typed(schema, name, keys) or self._json(schema | {"type": name}) for name in types
        )

    def _typed(self, schema: Schema, name: str, keys: set[str]) -> str:
        if name not in _KEYWORDS_BY_TYPE or not keys - {"type"} <= _KEYWORDS_BY_TYPE[name]:
            return ""
        return {"string": self._string, "array": self._array, "object": self._object}[name](schema)

    def _enum(self, values: list[Any], types: list[Any]) -> str:
        options = []
        for value in values:
            is_string = isinstance(value, str) and QUOTE not in value
            if not (is_string or value is None) or (
                types and ("string" if is_string else "null") not in types
            ):
                return ""
            options.append(self._quoted(literal(value) if value else "") if is_string else '"null"')
        return either(options) if options else ""

    def _string(self, schema: Schema) -> str:
        if (bounds := _bounds(schema, "minLength", "maxLength")) is None:
            return ""
        least, most = bounds
        text = self._lark.text_without(QUOTE, f"{{{max(least, 1)},{'' if most is None else most}}}")
        return self._quoted(text if least else f"{text}?")

    def _quoted(self, text: str) -> str:
        """A quote that is ordinary text joins the string's terminal, which would otherwise swallow it."""
        if token := self._lark.token(QUOTE):
            return f"{token} {text} {token}"
        return self._lark.terminal(f"{literal(QUOTE)} {text} {literal(QUOTE)}")

    def _array(self, schema: Schema) -> str:
        bounds, item = _bounds(schema, "minItems", "maxItems"), schema.get("items", True)
        if bounds is None or not (item is True or isinstance(item, dict)):
            return ""
        return f'"[" {_separated(self._value(item), *bounds)} "]"'

    def _object(self, schema: Schema) -> str:
        """An object with `properties` gets no others. They are sorted, as the template shows them."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            return ""
        if not all(isinstance(key, str) and key in properties for key in required):
            return ""
        others = schema.get("additionalProperties", not properties)
        if others is not False:
            if properties:
                return ""
            key = either([_ANY_KEY, self._string({})])
            member = self._lark.rule(f'{key} ":" {self._value(others)}')
            return f'"{{" {_separated(member, 0, None)} "}}"'
        if any(QUOTE in key for key in properties):
            return ""

        # Going backwards, `first` matches the members from here on, and `later` does so after another member.
        first, later, needed = "", "", set(required)
        for key in sorted(properties, key=str.lower)[::-1]:
            if properties[key] is False and key not in needed:
                continue
            name = literal(key) if BARE_KEY.fullmatch(key) else self._quoted(literal(key) if key else "")
            member = self._lark.rule(f'{name} ":" {self._value(properties[key])}')
            is_optional = key not in needed
            first = self._lark.rule(f"{member} {later}" + (f" | {first}" if is_optional and first else ""))
            later = self._lark.rule(f'("," {member}){"?" if is_optional else ""} {later}')
        return f'"{{" {first}{"?" if first and not needed else ""} "}}"'


def _bounds(schema: Schema, lower: str, upper: str) -> tuple[int, int | None] | None:
    least, most = schema.get(lower, 0), schema.get(upper)
    if type(least) is not int or least < 0:
        return None
    return (least, most) if most is None or (type(most) is int and most >= max(least, 1)) else None


def _separated(item: str, least: int, most: int | None) -> str:
    more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
    return f"({item} {more}){'' if least else '?'}"
