"""Llama 3.1 to 3.3: `{"name": "f", "parameters": {}}`, as the whole reply or after `<|python_tag|>`."""

from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Reading
from endpoints.generation.parsers.lark import Lark
from endpoints.generation.parsers.tool_format import (
    Call,
    Dialect,
    Fields,
    NotACallError,
    Schemas,
    Signatures,
    call_from_fields,
    decode,
    expect,
    object_rule,
    pass_to_close,
    write_json,
)

_OPEN = "<|python_tag|>"


def _read(cursor: Cursor, signatures: Signatures) -> Reading[list[Call]]:
    yield from cursor.accept(_OPEN)
    mark = cursor.mark()
    yield from expect(cursor, "{")
    # Other JSON is known by its first key, and streams on at once.
    yield from expect(cursor, '"name"', '"type"', '"parameters"')
    yield from pass_to_close(cursor)
    fields = decode(cursor.since(mark), Fields)
    if fields.keys().isdisjoint(("parameters", "arguments")):  # it may be an answer that names a tool
        raise NotACallError
    call = call_from_fields(fields, signatures)
    yield from cursor.run()
    yield from cursor.accept(";")
    return [call]


def _write(name: str, arguments: dict[str, Any]) -> str:
    return write_json({"name": name, "parameters": arguments})


def _rule(lark: Lark, schemas: Schemas, several: bool) -> str:
    return object_rule(lark, schemas, "parameters")


LLAMA3 = Dialect((_OPEN,), (), _read, _write, _rule, opens_bare=True, one_call_per_turn=True)
