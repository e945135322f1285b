"""Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`."""

import re
from collections.abc import Iterator
from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import read_call_object
from endpoints.generation.parsers.lark import Lark, SchemaError, either, literal
from endpoints.generation.parsers.lenient_json import Write, read_value, write_json
from endpoints.generation.parsers.tool_format import (
    CallWriter,
    NotACallError,
    Schemas,
    Signature,
    ToolFormat,
    expect,
)
from endpoints.generation.parsers.unquoted_arguments import UnquotedArguments, UnquotedValue

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_VALUE_END = f"\n{_PARAMETER_END}"
_SLOPPY_ENDS = (_PARAMETER_END, _PARAMETER, _FUNCTION_END)
_AFTER_VALUE = (_PARAMETER, _FUNCTION_END, _CLOSE)
_NAME = re.compile(r"[^<>\n]*")
_BLANKS = re.compile(r"[ \t]*")


def _read(cursor: Cursor, call: CallWriter) -> Parse[bool]:
    yield from cursor.accept(_OPEN)  # These models often omit it.
    yield from cursor.consume()
    if (yield from cursor.peek("{")):  # They also fall back on the JSON of earlier Qwen models.
        yield from read_call_object(cursor, call, _CLOSE)
        yield from expect(cursor, _CLOSE)
        return False
    yield from expect(cursor, _FUNCTION)
    if not (signature := call.name_call(_unquoted((yield from _read_name(cursor))))):
        raise NotACallError
    yield from _read_parameters(cursor, signature, call.write_arguments)
    yield from cursor.consume()
    yield from cursor.accept(_CLOSE)
    return False


def _read_parameters(cursor: Cursor, signature: Signature, write: Write) -> Parse[None]:
    """A parameter may come twice with the same value. A grammar may allow two values, and the first wins."""
    values = UnquotedArguments(signature.schema)
    listed = values.names() if signature.is_enforced else {}
    texts: dict[str, str] = {}
    key = yield from _read_key(cursor)
    write("{")
    while key is not None:
        name = key if signature.is_enforced else _unquoted(key)
        if is_new := name not in texts:
            write(f"{', ' if texts else ''}{write_json(name)}: ")
        if name in listed and not (values.is_free_text(name) or values.enum_values(name)):
            yield from read_value(cursor, write)
            yield from expect(cursor, _PARAMETER_END)
            texts[name], key = "", (yield from _read_key(cursor))
            continue
        value = UnquotedValue(values, name, write if is_new else lambda text: None)
        ends = (_PARAMETER_END,) if signature.is_enforced else _SLOPPY_ENDS
        key = yield from _read_unquoted(cursor, ends, values, value)
        text = value.finish()
        if texts.setdefault(name, text) != text and not signature.is_enforced:
            raise NotACallError


def _read_key(cursor: Cursor) -> Parse[str | None]:
    """Returns the name of the next parameter, or None at the end of the function."""
    yield from cursor.consume()
    if (yield from cursor.peek(_CLOSE)) or (
        yield from expect(cursor, _PARAMETER, _FUNCTION_END)
    ) != _PARAMETER:
        return None
    return (yield from _read_name(cursor))


def _read_unquoted(
    cursor: Cursor, ends: tuple[str, ...], values: UnquotedArguments, value: UnquotedValue
) -> Parse[str | None]:
    """Passes a value's text to `value`, and returns the next key.

    If the model forgets `</parameter>`, the value ends at another parameter of the tool, or with the call.
    """
    mark = cursor.mark()
    while True:
        found = cursor.advance_to(*ends)
        value.add(cursor.since(mark))
        mark = cursor.mark()
        if not found:
            if cursor.ended:
                raise NotACallError
            yield
            continue
        tag = yield from cursor.accept(*ends)
        if tag == _PARAMETER:
            key = yield from cursor.consume(_NAME)
            if not (yield from cursor.accept(">")):
                continue
            is_known = values.may_have(_unquoted(key))
            if is_known and value.is_at_line_start:
                return key
            if is_known or (value.is_at_line_start and (yield from cursor.peek("\n"))):
                raise NotACallError  # The tag may as well be part of the value.
        elif tag == _FUNCTION_END:
            yield from cursor.consume()
            if (yield from cursor.peek(_CLOSE, _OPEN, _FUNCTION)):
                return None
        elif not (yield from _is_mentioned(cursor, value)):
            return (yield from _read_key(cursor))


def _is_mentioned(cursor: Cursor, value: UnquotedValue) -> Parse[bool]:
    """Whether the end tag that was just read has text on both sides, in a value on lines of its own."""
    if value.is_at_line_start or not value.has_own_lines:
        return False
    yield from cursor.consume(_BLANKS)
    return not (yield from cursor.peek("\n", "\r", _PARAMETER_END, *_AFTER_VALUE))


def _read_name(cursor: Cursor) -> Parse[str]:
    name = yield from cursor.consume(_NAME)
    yield from expect(cursor, ">")
    return name


def _unquoted(name: str) -> str:
    return name.strip(' "')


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


QWEN3_CODER = ToolFormat((_OPEN, _FUNCTION), (_CLOSE,), _read, _write, _rule, closer=_CLOSE)
