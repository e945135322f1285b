"""Mistral 7B v0.3, Nemo and Mixtral 8x22B: `[TOOL_CALLS][{"name": "f", "arguments": {}}]`."""

from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import (
    Fields,
    call_from_fields,
    decode,
    object_rule,
    read_json,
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

_OPEN = "[TOOL_CALLS]"


def _read(cursor: Cursor, signatures: Signatures) -> Parse[list[ParsedCall]]:
    yield from expect(cursor, _OPEN)
    if not (listed := decode((yield from read_json(cursor, "[")), list[Fields])):
        raise NotACallError
    return [call_from_fields(fields, signatures) for fields in listed]


def _write(name: str, arguments: dict[str, Any]) -> str:
    return _OPEN + write_json([{"name": name, "arguments": arguments}])


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    call = object_rule(lark, schemas, "arguments")
    more = f'(", " {call})*' if parallel else ""
    return f'("[" | " [") {call} {more} "]"'


MISTRAL_OLD = ToolFormat((_OPEN,), (), _read, _write, _rule, short_ids=True)
