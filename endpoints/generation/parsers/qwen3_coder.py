"""Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`."""

import re
from collections.abc import Iterator
from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import make_call, write_json
from endpoints.generation.parsers.lark import Lark, SchemaError, either, literal
from endpoints.generation.parsers.tool_format import (
    NotACallError,
    ParsedCall,
    Schemas,
    Signatures,
    ToolFormat,
    expect,
)
from endpoints.generation.parsers.unquoted_arguments import UnquotedArguments

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_VALUE_END = f"\n{_PARAMETER_END}"
_NAME = re.compile(r"[^<>\n]*")


def _read(cursor: Cursor, signatures: Signatures) -> Parse[list[ParsedCall]]:
    yield from cursor.accept(_OPEN)  # These models often omit it.
    yield from expect(cursor, _FUNCTION)
    name = yield from _read_name(cursor)
    if name not in signatures:
        raise NotACallError
    schema, is_enforced = signatures[name]
    values = UnquotedArguments(schema)
    listed = values.names() if is_enforced else {}
    members = []
    while (yield from expect(cursor, _PARAMETER, _FUNCTION_END)) == _PARAMETER:
        key = yield from _read_name(cursor)
        is_json = key in listed and not (values.is_free_text(key) or values.enum_values(key))
        end = _VALUE_END if is_json else _PARAMETER_END  # A JSON string can hold the tag, but no newline.
        mark = cursor.mark()
        while not cursor.advance_to(end):
            if cursor.ended:
                raise NotACallError
            yield
        text = cursor.since(mark).removeprefix("\n").removesuffix("\n")
        members.append(f"{write_json(key)}: {text if is_json else values.as_json(key, text)}")
        yield from cursor.accept(end)
    yield from cursor.consume()
    yield from cursor.accept(_CLOSE)
    return [make_call(name, f"{{{', '.join(members)}}}", signatures)]


def _read_name(cursor: Cursor) -> Parse[str]:
    name = yield from cursor.consume(_NAME)
    yield from expect(cursor, ">")
    return name


def _write(name: str, arguments: dict[str, Any]) -> str:
    lines = [_OPEN, f"{_FUNCTION}{name}>"]
    for key, value in arguments.items():
        text = value if isinstance(value, str) else write_json(value)
        lines += [f"{_PARAMETER}{key}>", text, _PARAMETER_END]
    return "\n".join([*lines, _FUNCTION_END, _CLOSE])


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    functions = either(
        " ".join([literal(f"\n{_FUNCTION}{name}>\n"), *_parameter_rules(lark, UnquotedArguments(schema))])
        for name, schema in schemas.items()
    )
    call = lark.rule(rf'{functions} {literal(_FUNCTION_END)} "\n" {lark.marker(_CLOSE)}')
    return rf'{call} ("\n" {lark.marker(_OPEN)} {call})*' if parallel else call


def _parameter_rules(lark: Lark, values: UnquotedArguments) -> Iterator[str]:
    for key, is_required in values.names().items():
        if not _NAME.fullmatch(key):
            raise SchemaError(f"this model's tags cannot hold the parameter name {key[:64]!r}")
        if values.is_free_text(key):
            value = lark.text_through(_PARAMETER_END)
        elif enum_values := values.enum_values(key):
            value = either(literal(word + _VALUE_END) for word in enum_values)
        else:
            value = f"{lark.json(values.standalone_schema(key))} {literal(_VALUE_END)}"
        opening = literal(f"{_PARAMETER}{key}>\n")
        yield rf'({opening} {value} "\n")' + ("" if is_required else "?")
    if values.takes_anything:
        yield rf'({literal(_PARAMETER)} /[^<>\n]+>/ {lark.text_through(_PARAMETER_END)} "\n")*'


QWEN3_CODER = ToolFormat((_OPEN, _FUNCTION), (_CLOSE,), _read, _write, _rule)
