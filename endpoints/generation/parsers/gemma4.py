"""Gemma 4: `<|tool_call>call:f{city:<|"|>Oslo<|"|>,days:2}<tool_call|>`.

The arguments are like JSON, except that keys are bare and a string stands unescaped between two quote tokens.
JSON's own strings are read too, since the grammar falls back on them and the model sometimes writes them.
"""

import re
from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.gemma4_grammar import BARE_KEY, QUOTE, arguments_rule
from endpoints.generation.parsers.json_calls import consume_string, make_call, write_json
from endpoints.generation.parsers.lark import Lark, either, literal
from endpoints.generation.parsers.tool_format import (
    NotACallError,
    ParsedCall,
    Schemas,
    Signatures,
    ToolFormat,
    expect,
)
from endpoints.generation.parsers.unquoted_arguments import PYTHON_WORDS

REASONING_TAGS = ("<|channel>thought", "<channel|>")

_OPEN, _CALL, _CLOSE = "<|tool_call>", "call:", "<tool_call|>"
_NAME = re.compile(r"[\w.:/-]*")
_KEY = re.compile(r'[^:,{}\[\]<"\n]*')
_SCALAR = re.compile(r"[\w.+-]*")
_MAX_DEPTH = 64


def _read(cursor: Cursor, signatures: Signatures) -> Parse[list[ParsedCall]]:
    yield from expect(cursor, _OPEN)
    yield from expect(cursor, _CALL)
    yield from cursor.consume()
    if (name := (yield from cursor.consume(_NAME))) not in signatures:
        raise NotACallError
    yield from expect(cursor, "{")
    call = make_call(name, (yield from _read_container(cursor, "{", depth=1)), signatures)
    yield from cursor.consume()
    if not (yield from cursor.peek(_OPEN)) and not cursor.is_exhausted:
        yield from expect(cursor, _CLOSE)
    return [call]


def _read_container(cursor: Cursor, opening: str, depth: int) -> Parse[str]:
    """Returns the rest of an open object or array as JSON, which `make_call` then validates."""
    if depth > _MAX_DEPTH:
        raise NotACallError
    closing, members = "}" if opening == "{" else "]", []
    while True:
        yield from cursor.consume()
        if (yield from cursor.accept(closing)):
            break
        key = f"{(yield from _read_key(cursor))}: " if opening == "{" else ""
        members.append(key + (yield from _read_value(cursor, depth)))
        if (yield from expect(cursor, ",", closing)) == closing:
            break
    return f"{opening}{', '.join(members)}{closing}"


def _read_key(cursor: Cursor) -> Parse[str]:
    if not (key := (yield from _read_string(cursor))):
        if not (word := (yield from cursor.consume(_KEY)).strip()):
            raise NotACallError
        key = write_json(word)
    yield from expect(cursor, ":")
    return key


def _read_value(cursor: Cursor, depth: int) -> Parse[str]:
    yield from cursor.consume()
    if opening := (yield from cursor.accept("{", "[")):
        return (yield from _read_container(cursor, opening, depth + 1))
    if string := (yield from _read_string(cursor)):
        return string
    if not (word := (yield from cursor.consume(_SCALAR))):
        raise NotACallError
    return PYTHON_WORDS.get(word, word)


def _read_string(cursor: Cursor) -> Parse[str]:
    """Returns the string that comes next as JSON, or "" if none does."""
    quote = yield from cursor.accept(QUOTE, '"')
    mark = cursor.mark()
    if quote == '"':
        yield from consume_string(cursor)
        return quote + cursor.since(mark)
    if not quote:
        return ""
    while not cursor.advance_to(QUOTE):
        if cursor.ended:
            raise NotACallError
        yield
    text = cursor.since(mark)
    yield from cursor.accept(QUOTE)
    return write_json(text)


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


GEMMA4 = ToolFormat((_OPEN,), (_CLOSE, QUOTE), _read, _write, _rule)
