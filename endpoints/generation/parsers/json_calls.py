"""Parsing and grammar rules for the tool-call formats that write JSON."""

import re

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.lark import Lark, either, literal
from endpoints.generation.parsers.lenient_json import (
    mend,
    read_arguments,
    read_key,
    read_text,
    read_value,
    write_json,
)
from endpoints.generation.parsers.tool_format import CallWriter, NotACallError, Schemas, expect

_FIELDS = {
    **dict.fromkeys(("name", "function", "tool_name"), "name"),
    **dict.fromkeys(("arguments", "parameters"), "arguments"),
}
_IGNORED_FIELDS = ("type", "id", "tool_call_id")
_STRAY_BRACES = re.compile(r"[\s}]*")


def read_call_object(cursor: Cursor, call: CallWriter, closer: str = "") -> Parse[bool]:
    """Reads `{"name": "f", "arguments": {}}`, in any order. Returns whether the arguments were stated.

    After the arguments, models lose count of their braces. One too few is accepted only before `closer`.
    """
    yield from expect(cursor, "{")
    seen: set[str] = set()
    while True:
        key = yield from read_key(cursor)
        field = _FIELDS.get(key, key)
        if field in seen or not (key in _FIELDS or key in _IGNORED_FIELDS):
            raise NotACallError
        seen.add(field)
        yield from _read_field(cursor, field, call)
        yield from cursor.consume()
        has_comma = yield from cursor.accept(",")
        yield from cursor.consume()
        if (yield from cursor.accept("}")) or (
            closer and field == "arguments" and (yield from cursor.peek(closer))
        ):
            break
        if not has_comma:
            raise NotACallError
    if field == "arguments":
        yield from skip_stray_braces(cursor)
    return "arguments" in seen


def read_listed_call(cursor: Cursor, call: CallWriter, opener: str) -> Parse[bool]:
    """Reads the next call in the JSON array that follows `opener`. Returns whether the array has another."""
    if (yield from cursor.accept(opener)):
        yield from expect(cursor, "[")
    yield from read_call_object(cursor, call)
    yield from cursor.consume()
    if cursor.is_exhausted or (yield from expect(cursor, ",", "]")) == "]":
        return False
    yield from cursor.consume()
    return not (yield from cursor.accept("]"))


def skip_stray_braces(cursor: Cursor) -> Parse[None]:
    """If a key follows, a brace closed the arguments too early."""
    yield from cursor.consume(_STRAY_BRACES)
    if (yield from cursor.accept(',"', ', "')):
        raise NotACallError


def _read_field(cursor: Cursor, field: str, call: CallWriter) -> Parse[None]:
    if field in _IGNORED_FIELDS:
        yield from read_value(cursor, lambda text: None)
    elif field == "name":
        call.name_call((yield from read_text(cursor)) or "")
    elif (text := (yield from read_text(cursor))) is not None:  # OpenAI's API has the arguments in a string.
        if not (arguments := mend(text.strip() or "{}")).startswith("{"):
            raise NotACallError
        call.write_arguments(arguments.removesuffix("}"))
    elif (yield from cursor.accept("null")):
        call.write_arguments("{")
    else:
        yield from read_arguments(cursor, call.write_arguments)


def object_rule(lark: Lark, schemas: Schemas, arguments_key: str) -> str:
    """Each schema gets its own rule, so that its `$ref`s resolve against its own root."""
    options = (
        literal(f'{{"name": {write_json(name)}, "{arguments_key}": ') + f' {lark.json(schema)} "}}"'
        for name, schema in schemas.items()
    )
    return lark.rule(either(options))
