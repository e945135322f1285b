"""Hermes and Qwen: `<tool_call>{"name": "f", "arguments": {}}</tool_call>`."""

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
from endpoints.generation.parsers.tool_format import ParsedCall, Schemas, Signatures, ToolFormat, expect

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def _read(cursor: Cursor, signatures: Signatures) -> Parse[list[ParsedCall]]:
    yield from expect(cursor, _OPEN)
    call = call_from_fields(decode((yield from read_json(cursor, "{")), Fields), signatures)
    yield from cursor.consume()
    if not cursor.is_exhausted:  # Clients often use the closing tag as a stop string.
        yield from expect(cursor, _CLOSE)
    return [call]


def _write(name: str, arguments: dict[str, Any]) -> str:
    return f"{_OPEN}\n{write_json({'name': name, 'arguments': arguments})}\n{_CLOSE}"


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    call = rf'"\n" {object_rule(lark, schemas, "arguments")} "\n" {lark.marker(_CLOSE)}'
    return rf'{call} ("\n" {lark.marker(_OPEN)} {call})*' if parallel else call


HERMES = ToolFormat((_OPEN,), (_CLOSE,), _read, _write, _rule)
