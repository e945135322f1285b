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
_SLOPPY_ENDS = (_PARAMETER_END, _PARAMETER, _FUNCTION_END)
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
    members: dict[str, str] = {}
    key = yield from _read_key(cursor)
    while key is not None:
        is_json = key in listed and not (values.is_free_text(key) or values.enum_values(key))
        # A JSON string can hold the end tag, but no newline.
        ends = (_VALUE_END,) if is_json else (_PARAMETER_END,) if is_enforced else _SLOPPY_ENDS
        text, next_key = yield from _read_value(cursor, ends, values)
        value = text if is_json else values.as_json(key, text)
        if members.setdefault(key, value) != value and not is_enforced:
            raise NotACallError
        key = next_key
    yield from cursor.consume()
    yield from cursor.accept(_CLOSE)
    arguments = ", ".join(f"{write_json(key)}: {value}" for key, value in members.items())
    return [make_call(name, f"{{{arguments}}}", signatures)]


def _read_key(cursor: Cursor) -> Parse[str | None]:
    """Returns the name of the next parameter, or None at the end of the function."""
    if (yield from expect(cursor, _PARAMETER, _FUNCTION_END)) == _FUNCTION_END:
        return None
    return (yield from _read_name(cursor))


def _read_value(
    cursor: Cursor, ends: tuple[str, ...], values: UnquotedArguments
) -> Parse[tuple[str, str | None]]:
    """Returns a value's text and the next key.

    If the model forgets `</parameter>`, the value ends at another parameter of the tool, or with the call.
    """
    start = cursor.mark()
    while True:
        while not cursor.advance_to(*ends):
            if cursor.ended:
                raise NotACallError
            yield
        stop, key = cursor.mark(), None
        tag = yield from cursor.accept(*ends)
        if tag == _PARAMETER:
            key = yield from cursor.consume(_NAME)
            is_over = bool((yield from cursor.accept(">"))) and values.may_have(key)
            if is_over and not cursor.since(start, stop).endswith("\n"):
                raise NotACallError  # Within a line, the tag may as well be part of the value.
        elif tag == _FUNCTION_END:
            yield from cursor.consume()
            is_over = bool((yield from cursor.peek(_CLOSE, _OPEN, _FUNCTION)))
        else:
            key, is_over = (yield from _read_key(cursor)), True
        if is_over:
            return cursor.since(start, stop).removeprefix("\n").removesuffix("\n"), key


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
