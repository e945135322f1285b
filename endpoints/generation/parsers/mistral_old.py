"""Mistral 7B v0.3, Nemo and Mixtral 8x22B: `[TOOL_CALLS][{"name": "f", "arguments": {}}]`."""

from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import object_rule, read_listed_call
from endpoints.generation.parsers.lark import Lark
from endpoints.generation.parsers.lenient_json import write_json
from endpoints.generation.parsers.tool_format import CallWriter, Schemas, ToolFormat

_OPEN = "[TOOL_CALLS]"


def _read(cursor: Cursor, call: CallWriter) -> Parse[bool]:
    return read_listed_call(cursor, call, _OPEN)


def _write(name: str, arguments: dict[str, Any]) -> str:
    return _OPEN + write_json([{"name": name, "arguments": arguments}])


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    call = object_rule(lark, schemas, "arguments")
    more = f'(", " {call})*' if parallel else ""
    return f'("[" | " [") {call} {more} "]"'


MISTRAL_OLD = ToolFormat((_OPEN,), (), _read, _write, _rule, short_ids=True)
