"""Hermes and Qwen: `<tool_call>{"name": "f", "arguments": {}}</tool_call>`."""

from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import object_rule, read_call_object
from endpoints.generation.parsers.lark import Lark
from endpoints.generation.parsers.lenient_json import write_json
from endpoints.generation.parsers.tool_format import CallWriter, Schemas, ToolFormat, expect

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FENCE = "```"


def _read(cursor: Cursor, call: CallWriter) -> Parse[bool]:
    """Some models put a code fence or several calls between the tags, or leave out the closing one."""
    yield from cursor.accept(_OPEN)
    yield from cursor.consume()
    if (yield from cursor.accept(_FENCE)):
        yield from cursor.accept("json")
    yield from read_call_object(cursor, call, _CLOSE)
    yield from cursor.consume()
    yield from cursor.accept(_FENCE)
    yield from cursor.consume()
    following = yield from cursor.peek("{", _OPEN)
    if not following and not cursor.is_exhausted:
        yield from expect(cursor, _CLOSE)
    return following == "{"


def _write(name: str, arguments: dict[str, Any]) -> str:
    return f"{_OPEN}\n{write_json({'name': name, 'arguments': arguments})}\n{_CLOSE}"


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    call = rf'"\n" {object_rule(lark, schemas, "arguments")} "\n" {lark.marker(_CLOSE)}'
    return rf'{call} ("\n" {lark.marker(_OPEN)} {call})*' if parallel else call


HERMES = ToolFormat((_OPEN,), (_CLOSE,), _read, _write, _rule, closer=_CLOSE)
