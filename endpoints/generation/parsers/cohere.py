"""Command R7B: `<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "f", "parameters": {}}]<|END_ACTION|>`.

An answer has tags around it too.
"""

from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import read_listed_call
from endpoints.generation.parsers.lark import Lark, either, literal
from endpoints.generation.parsers.lenient_json import write_json
from endpoints.generation.parsers.tool_format import CallWriter, Schemas, ToolFormat

REASONING_TAGS = ("<|START_THINKING|>", "<|END_THINKING|>")
ANSWER_TAGS = ("<|START_RESPONSE|>", "<|END_RESPONSE|>")

_OPEN, _CLOSE = "<|START_ACTION|>", "<|END_ACTION|>"


def _read(cursor: Cursor, call: CallWriter) -> Parse[bool]:
    if (yield from read_listed_call(cursor, call, _OPEN)):
        return True
    yield from cursor.consume()
    yield from cursor.accept(_CLOSE)
    return False


def _write(name: str, arguments: dict[str, Any]) -> str:
    call = write_json({"tool_call_id": "0", "tool_name": name, "parameters": arguments})
    return f"{_OPEN}[\n    {call}\n]{_CLOSE}"


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    options = (
        literal(f'", "tool_name": {write_json(name)}, "parameters": ') + f" {lark.json(schema)}"
        for name, schema in schemas.items()
    )
    start = literal('\n    {"tool_call_id": "')
    call = lark.rule(f'{start} /[0-9]{{1,4}}/ {either(options)} "}}"')
    more = f'("," {call})*' if parallel else ""
    return rf'"[" {call} {more} "\n]" {lark.marker(_CLOSE)}'


COHERE2 = ToolFormat((_OPEN,), (_CLOSE,), _read, _write, _rule, closer=_CLOSE)
