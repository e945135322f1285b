"""Llama 3.1 to 3.3: `{"name": "f", "parameters": {}}`, as the whole reply or after `<|python_tag|>`."""

from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import (
    Fields,
    call_from_fields,
    consume_container,
    decode,
    object_rule,
    write_json,
)
from endpoints.generation.parsers.lark import Lark
from endpoints.generation.parsers.tool_format import (
    NotACallError,
    ParsedCall,
    Schemas,
    Signatures,
    ToolFormat,
    expect,
)

_OPEN = "<|python_tag|>"


def _read(cursor: Cursor, signatures: Signatures) -> Parse[list[ParsedCall]]:
    yield from cursor.accept(_OPEN)
    mark = cursor.mark()
    yield from expect(cursor, "{")
    # Other JSON is recognized by its first key, so that it can be streamed without delay.
    yield from expect(cursor, '"name"', '"type"', '"parameters"')
    yield from consume_container(cursor)
    fields = decode(cursor.since(mark), Fields)
    if fields.keys().isdisjoint(("parameters", "arguments")):  # It may be an answer with a "name".
        raise NotACallError
    call = call_from_fields(fields, signatures)
    yield from cursor.consume()
    yield from cursor.accept(";")
    return [call]


def _write(name: str, arguments: dict[str, Any]) -> str:
    return write_json({"name": name, "parameters": arguments})


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    return object_rule(lark, schemas, "parameters")


LLAMA3 = ToolFormat((_OPEN,), (), _read, _write, _rule, opens_bare=True, one_call_per_turn=True)
