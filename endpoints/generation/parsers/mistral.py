"""Mistral from Small 3.2 on: `[TOOL_CALLS]f[ARGS]{}`. Some put `[CALL_ID]` and an id after the name."""

import re
from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import skip_stray_braces
from endpoints.generation.parsers.lark import Lark, either, literal
from endpoints.generation.parsers.lenient_json import read_arguments, write_json
from endpoints.generation.parsers.tool_format import CallWriter, Schemas, ToolFormat, expect

_OPEN, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_WORD = re.compile(r"[^\s\[{]*")


def _read(cursor: Cursor, call: CallWriter) -> Parse[bool]:
    yield from expect(cursor, _OPEN)
    yield from cursor.consume()
    call.name_call((yield from cursor.consume(_WORD)))
    yield from cursor.consume()
    if (yield from cursor.accept(_ID)):
        yield from cursor.consume(_WORD)  # The model's own ids may not be unique, so they are ignored.
        yield from cursor.consume()
    yield from cursor.accept(_ARGUMENTS)  # Some models omit it.
    yield from read_arguments(cursor, call.write_arguments)
    yield from skip_stray_braces(cursor)
    return False


def _write(name: str, arguments: dict[str, Any]) -> str:
    return f"{_OPEN}{name}{_ARGUMENTS}{write_json(arguments)}"


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    between = lark.rule(f"({lark.marker(_ID)} /[a-zA-Z0-9]{{9}}/)? {lark.marker(_ARGUMENTS)}")
    options = (f"{literal(name)} {between} {lark.json(schema)}" for name, schema in schemas.items())
    call = lark.rule(either(options))
    return f"{call} ({lark.marker(_OPEN)} {call})*" if parallel else call


MISTRAL = ToolFormat((_OPEN,), (_ID, _ARGUMENTS), _read, _write, _rule, short_ids=True)
