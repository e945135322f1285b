"""Mistral from Small 3.2 on: `[TOOL_CALLS]f[ARGS]{}`. Some put `[CALL_ID]` and an id after the name."""

import re
from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Reading
from endpoints.generation.parsers.lark import Lark, either, literal
from endpoints.generation.parsers.tool_format import (
    Call,
    Dialect,
    Schemas,
    Signatures,
    expect,
    make_call,
    read_json,
    write_json,
)

_OPEN, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_WORD = re.compile(r"[^\s\[]*")


def _read(cursor: Cursor, signatures: Signatures) -> Reading[list[Call]]:
    yield from expect(cursor, _OPEN)
    yield from cursor.run()
    name = yield from cursor.run(_WORD)
    if (yield from expect(cursor, _ID, _ARGUMENTS)) == _ID:
        yield from cursor.run(_WORD)  # nothing keeps a model's own ids apart, so they are not used
        yield from expect(cursor, _ARGUMENTS)
    return [make_call(name, (yield from read_json(cursor, "{")), signatures)]


def _write(name: str, arguments: dict[str, Any]) -> str:
    return f"{_OPEN}{name}{_ARGUMENTS}{write_json(arguments)}"


def _rule(lark: Lark, schemas: Schemas, several: bool) -> str:
    between = lark.rule(f"({lark.marker(_ID)} /[a-zA-Z0-9]{{9}}/)? {lark.marker(_ARGUMENTS)}")
    call = lark.rule(either(f"{literal(name)} {between} {lark.json(one)}" for name, one in schemas.items()))
    return f"{call} ({lark.marker(_OPEN)} {call})*" if several else call


MISTRAL = Dialect((_OPEN,), (_ID, _ARGUMENTS), _read, _write, _rule, short_ids=True)
