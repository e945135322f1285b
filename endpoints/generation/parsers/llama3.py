"""Llama 3.1 to 3.3: `{"name": "f", "parameters": {}}`, as the whole reply or after `<|python_tag|>`."""

from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import object_rule, read_call_object
from endpoints.generation.parsers.lark import Lark
from endpoints.generation.parsers.lenient_json import write_json
from endpoints.generation.parsers.tool_format import CallWriter, NotACallError, Schemas, ToolFormat

_OPEN = "<|python_tag|>"


def _read(cursor: Cursor, call: CallWriter) -> Parse[bool]:
    """Other JSON is recognized by its first unknown key, so it is streamed with little delay."""
    yield from cursor.accept(_OPEN)
    if not (yield from read_call_object(cursor, call)):  # It may be an answer with a "name".
        raise NotACallError
    yield from cursor.consume()
    yield from cursor.accept(";")
    return False


def _write(name: str, arguments: dict[str, Any]) -> str:
    return write_json({"name": name, "parameters": arguments})


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    return object_rule(lark, schemas, "parameters")


LLAMA3 = ToolFormat((_OPEN,), (), _read, _write, _rule, bare_start=r"\{", one_call_per_turn=True)
