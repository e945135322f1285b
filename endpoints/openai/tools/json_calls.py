"""What the dialects that write JSON share."""

import json
import re
from typing import Any

import msgspec

from endpoints.openai.cursor import Cursor, Reading
from endpoints.openai.tools.dialect import Call, NotACallError, Schemas, Signatures, expect
from endpoints.openai.tools.lark import Lark, either, literal

_BETWEEN_STRINGS = re.compile(r"[\s\w,:.+-]*")
_IN_STRING = re.compile(r'[^"\\\n]*')

Fields = dict[str, msgspec.Raw]


def pass_to_close(cursor: Cursor) -> Reading[None]:
    """From inside an object or a list, pass its end. Gives up at the first character that JSON lacks."""
    depth = 1
    while depth:
        yield from cursor.run(_BETWEEN_STRINGS)
        sign = yield from expect(cursor, '"', "{", "[", "}", "]")
        if sign != '"':
            depth += 1 if sign in "{[" else -1
            continue
        while True:
            yield from cursor.run(_IN_STRING)
            if not (sign := (yield from cursor.accept('"', "\\"))):
                raise NotACallError
            if sign == '"':
                break
            yield from cursor.accept('"', "\\")


def read_json(cursor: Cursor, opening: str) -> Reading[str]:
    mark = cursor.mark()
    yield from expect(cursor, opening)
    yield from pass_to_close(cursor)
    return cursor.since(mark).lstrip()


def decode(text: str | msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise NotACallError from None


def make_call(name: str, arguments: str, signatures: Signatures) -> Call:
    """The arguments stay as the model spelled them, so that no number is rounded."""
    if name not in signatures:
        raise NotACallError
    decode(arguments, Fields)
    return Call(name, arguments)


def call_from_fields(fields: Fields, signatures: Signatures) -> Call:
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
    """Each schema is a rule of its own, so that its references keep their root."""
    options = (
        literal(f'{{"name": {write_json(name)}, "{arguments_key}": ') + f' {lark.json(schema)} "}}"'
        for name, schema in schemas.items()
    )
    return lark.rule(either(options))
