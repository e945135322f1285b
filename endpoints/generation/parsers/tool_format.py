"""What each way of writing tool calls must offer."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from endpoints.generation.parsers.cursor import Cursor, Reading
from endpoints.generation.parsers.lark import Lark, either, literal

Schemas = Mapping[str, dict[str, Any]]  # of the arguments, by the tool's name


class Signature(NamedTuple):
    schema: dict[str, Any]
    is_enforced: bool = False  # a grammar holds the calls of this tool to the schema


Signatures = Mapping[str, Signature]


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class NotACallError(Exception):
    """The text that was read is ordinary text after all."""


@dataclass(frozen=True)
class Dialect:
    openers: tuple[str, ...]  # the first is the proper one
    inner_markers: tuple[str, ...]  # like the openers, these may be special tokens
    read: Callable[[Cursor, Signatures], Reading[list[Call]]]  # from an opener, which it always passes
    write: Callable[[str, dict[str, Any]], str]  # one call, from its name and arguments
    rule: Callable[[Lark, Schemas, bool], str]  # for what follows the first opener; True allows several calls
    opens_bare: bool = False  # a reply that begins with "{" may be a call
    one_call_per_turn: bool = False
    short_ids: bool = False  # nine letters or digits


def expect(cursor: Cursor, *literals: str) -> Reading[str]:
    """Pass any spaces, and then one of the literals."""
    yield from cursor.run()
    if not (literal := (yield from cursor.accept(*literals))):
        raise NotACallError
    return literal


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
