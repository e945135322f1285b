"""Parsing and grammar rules for the tool-call formats that write JSON."""

import json
import re
from typing import Any

import msgspec

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.lark import Lark, either, literal
from endpoints.generation.parsers.tool_format import NotACallError, ParsedCall, Schemas, Signatures, expect

_BETWEEN_STRINGS = re.compile(r"[\s\w,:.+-]*")
_IN_STRING = re.compile(r'[^"\\\n]*')
Fields = dict[str, msgspec.Raw]


def consume_container(cursor: Cursor) -> Parse[None]:
    """Consumes the rest of an open object or array. Fails at the first character that cannot be JSON."""
    depth = 1
    while depth:
        yield from cursor.consume(_BETWEEN_STRINGS)
        sign = yield from expect(cursor, '"', "{", "[", "}", "]")
        if sign == '"':
            yield from consume_string(cursor)
        else:
            depth += 1 if sign in "{[" else -1


def consume_string(cursor: Cursor) -> Parse[None]:
    """Consumes the rest of an open string, with its closing quote."""
    while True:
        yield from cursor.consume(_IN_STRING)
        if not (sign := (yield from cursor.accept('"', "\\"))):
            raise NotACallError
        if sign == '"':
            return
        yield from cursor.accept('"', "\\")


def read_json(cursor: Cursor, opening: str) -> Parse[str]:
    mark = cursor.mark()
    yield from expect(cursor, opening)
    yield from consume_container(cursor)
    return cursor.since(mark).lstrip()


def decode(text: str | msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise NotACallError from None


def make_call(name: str, arguments: str, signatures: Signatures) -> ParsedCall:
    """Keeps the arguments as the model wrote them, so that no number is rounded."""
    if name not in signatures:
        raise NotACallError
    decode(arguments, Fields)
    return ParsedCall(name, arguments)


def call_from_fields(fields: Fields, signatures: Signatures) -> ParsedCall:
    if "name" not in fields or not fields.keys() <= {"name", "arguments", "parameters", "type", "id"}:
        raise NotACallError
    given = fields.get("arguments", fields.get("parameters", msgspec.Raw(b"{}")))
    arguments = bytes(given).decode()
    if arguments.startswith('"'):
        arguments = decode(arguments, str)
    return make_call(decode(fields["name"], str), arguments, signatures)


def write_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def object_rule(lark: Lark, schemas: Schemas, arguments_key: str) -> str:
    """Each schema gets its own rule, so that its `$ref`s resolve against its own root."""
    options = (
        literal(f'{{"name": {write_json(name)}, "{arguments_key}": ') + f' {lark.json(schema)} "}}"'
        for name, schema in schemas.items()
    )
    return lark.rule(either(options))
