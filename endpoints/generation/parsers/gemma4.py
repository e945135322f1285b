"""Gemma 4: `<|tool_call>call:f{city:<|"|>Oslo<|"|>,days:2}<tool_call|>`.

The arguments are like JSON, except that keys are bare and a string stands unescaped between two quote tokens.
JSON's own strings are read too, since the grammar falls back on them and the model sometimes writes them.
"""

import re
from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.gemma4_grammar import BARE_KEY, QUOTE, arguments_rule
from endpoints.generation.parsers.lark import Lark, either, literal
from endpoints.generation.parsers.lenient_json import Notation, read_arguments, write_json
from endpoints.generation.parsers.tool_format import (
    TOOL_NAME,
    CallWriter,
    NotACallError,
    Schemas,
    ToolFormat,
    expect,
)

REASONING_TAGS = ("<|channel>thought", "<channel|>")

_OPEN, _CALL, _CLOSE = "<|tool_call>", "call:", "<tool_call|>"
_NOTATION = Notation(bare_key=re.compile(r'[^:,{}\[\]<"\n]*'), quotes=(QUOTE, '"', "'"))


def _read(cursor: Cursor, call: CallWriter) -> Parse[bool]:
    yield from expect(cursor, _OPEN)
    yield from expect(cursor, _CALL)
    yield from cursor.consume()
    if not call.name_call((yield from cursor.consume(TOOL_NAME))):
        raise NotACallError
    yield from read_arguments(cursor, call.write_arguments, _NOTATION)
    yield from cursor.consume()
    if not (yield from cursor.peek(_OPEN)) and not cursor.is_exhausted:
        yield from expect(cursor, _CLOSE)
    return False


def _write(name: str, arguments: dict[str, Any]) -> str:
    return f"{_OPEN}{_CALL}{name}{_write_value(arguments)}{_CLOSE}"


def _write_value(value: object) -> str:
    if isinstance(value, dict):
        keys = {key: key if BARE_KEY.fullmatch(key) else _write_value(key) for key in value}
        members = (f"{keys[key]}:{_write_value(value[key])}" for key in sorted(value, key=str.lower))
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_write_value, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) and QUOTE not in value else write_json(value)


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    options = (f"{literal(_CALL + name)} {arguments_rule(lark, schema)}" for name, schema in schemas.items())
    call = lark.rule(f"{either(options)} {lark.marker(_CLOSE)}")
    return f"{call} ({lark.marker(_OPEN)} {call})*" if parallel else call


GEMMA4 = ToolFormat((_OPEN,), (_CLOSE, QUOTE), _read, _write, _rule, closer=_CLOSE)
