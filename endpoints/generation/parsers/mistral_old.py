"""Mistral 7B v0.3, Nemo and Mixtral 8x22B: `[TOOL_CALLS][{"name": "f", "arguments": {}}]`."""

from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import object_rule, read_call_object
from endpoints.generation.parsers.lark import Lark
from endpoints.generation.parsers.lenient_json import write_json
from endpoints.generation.parsers.tool_format import CallWriter, Schemas, ToolFormat, expect

_OPEN = "[TOOL_CALLS]"


def _read(cursor: Cursor, call: CallWriter) -> Parse[bool]:
    if (yield from cursor.accept(_OPEN)):
        yield from expect(cursor, "[")
    yield from read_call_object(cursor, call)
    yield from cursor.consume()
    if cursor.is_exhausted or (yield from expect(cursor, ",", "]")) == "]":
        return False
    yield from cursor.consume()
    return not (yield from cursor.accept("]"))


def _write(name: str, arguments: dict[str, Any]) -> str:
    return _OPEN + write_json([{"name": name, "arguments": arguments}])


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    call = object_rule(lark, schemas, "arguments")
    more = f'(", " {call})*' if parallel else ""
    return f'("[" | " [") {call} {more} "]"'


MISTRAL_OLD = ToolFormat((_OPEN,), (), _read, _write, _rule, short_ids=True)
