"""Parsing, writing and grammar rules for the tool-call formats that put each argument between tags."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import read_call_object
from endpoints.generation.parsers.lark import Lark, SchemaError, either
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

_NAME = re.compile(r"[^<>\n]*")
_BLANKS = re.compile(r"[ \t]*")


class Element(NamedTuple):
    """The text around a function's or a parameter's name, and after its content. Any of it may be empty."""

    start: str
    after_name: tuple[str, ...]  # White space may come between these.
    end: str


@dataclass(frozen=True)
class TaggedCalls:
    opener: str
    closer: str
    function: Element
    parameter: Element
    quote: str = ""  # It stands on both sides of a name.
    gap: str = "\n"  # It stands between tags. If it is empty, a grammar still allows a line break.
    value_padding: str = ""  # A line break, if a value has lines of its own.
    groups_calls: bool = False  # Parallel calls stand between one opener and one closer.

    def tool_format(self, *other_openers: str) -> ToolFormat:
        openers = (self.opener, *other_openers)
        return ToolFormat(openers, self._markers, self._read, self._write, self._rule, closer=self.closer)

    @property
    def _markers(self) -> tuple[str, ...]:
        """The tags that a vocabulary may have as tokens."""
        texts = [self.opener, self.closer]
        for start, after_name, end in (self.function, self.parameter):
            texts += [start.partition(" ")[0], *after_name, end]
        return tuple(text for text in texts if text.startswith("<"))

    def _read(self, cursor: Cursor, call: CallWriter) -> Parse[bool]:
        yield from cursor.accept(self.opener)  # Qwen's models often omit it.
        yield from cursor.consume()
        if (yield from cursor.peek("{")):  # Models also fall back on the JSON of their predecessors.
            yield from read_call_object(cursor, call, self.closer)
            yield from expect(cursor, self.closer)
            return False
        if self.function.start:
            yield from expect(cursor, self.function.start)
        if not (signature := call.name_call(_unquoted((yield from _read_name(cursor, self.function))))):
            raise NotACallError
        yield from self._read_parameters(cursor, signature, call.write_arguments)
        yield from cursor.consume()
        if (yield from cursor.accept(self.closer)) or not self.groups_calls:
            return False
        return bool((yield from cursor.peek(self.function.start)))

    def _read_parameters(self, cursor: Cursor, signature: Signature, write: Write) -> Parse[None]:
        """A parameter may come twice with the same value. A grammar may allow two, and the first wins."""
        values = UnquotedArguments(signature.schema)
        listed = values.names() if signature.is_enforced else {}
        ends = (self.parameter.end, *(() if signature.is_enforced else self._next_tags))
        texts: dict[str, str] = {}
        key = yield from self._read_key(cursor)
        write("{")
        while key is not None:
            exact = key.removeprefix(self.quote).removesuffix(self.quote)
            name = exact if signature.is_enforced else _unquoted(key)
            if is_new := name not in texts:
                write(f"{', ' if texts else ''}{write_json(name)}: ")
            if name in listed and not (values.is_free_text(name) or values.enum_values(name)):
                yield from read_value(cursor, write)
                yield from expect(cursor, self.parameter.end)
                texts[name], key = "", (yield from self._read_key(cursor))
                continue
            value = UnquotedValue(values, name, write if is_new else lambda text: None, self.value_padding)
            key = yield from self._read_unquoted(cursor, ends, values, value)
            text = value.finish()
            if texts.setdefault(name, text) != text and not signature.is_enforced:
                raise NotACallError

    @property
    def _next_tags(self) -> tuple[str, ...]:
        """One of these, or the closer, follows a parameter."""
        return tuple(filter(None, (self.parameter.start, self.function.end)))

    def _read_key(self, cursor: Cursor) -> Parse[str | None]:
        """Returns the name of the next parameter, or None at the end of the function."""
        yield from cursor.consume()
        if (yield from cursor.peek(self.closer)):
            return None
        if (yield from expect(cursor, *self._next_tags)) == self.function.end:
            return None
        return (yield from _read_name(cursor, self.parameter))

    def _read_unquoted(
        self, cursor: Cursor, ends: tuple[str, ...], values: UnquotedArguments, value: UnquotedValue
    ) -> Parse[str | None]:
        """Passes a value's text to `value`, and returns the next key.

        If the model forgets the end tag, the value ends at another parameter of the tool, or with the call.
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
            if tag == self.parameter.start:
                try:
                    key = yield from _read_name(cursor, self.parameter)
                except NotACallError:
                    continue
                is_known = values.may_have(_unquoted(key))
                if is_known and value.is_at_line_start:
                    return key
                if is_known or (value.is_at_line_start and (yield from cursor.peek("\n"))):
                    raise NotACallError  # The tag may as well be part of the value.
            elif tag == self.function.end:
                yield from cursor.consume()
                if (yield from cursor.peek(self.closer, self.opener, self.function.start)):
                    return None
            elif not (yield from self._is_mentioned(cursor, value)):
                return (yield from self._read_key(cursor))

    def _is_mentioned(self, cursor: Cursor, value: UnquotedValue) -> Parse[bool]:
        """Whether the end tag that was just read is part of the value, since more text follows it."""
        if not self.value_padding:
            yield from cursor.consume()
            return not (yield from cursor.peek(self.closer, *self._next_tags))
        if value.is_at_line_start or not value.has_own_lines:
            return False
        yield from cursor.consume(_BLANKS)
        return not (yield from cursor.peek("\n", "\r", self.parameter.end, self.closer, *self._next_tags))

    def _write(self, name: str, arguments: dict[str, Any]) -> str:
        parts = [self.opener, self._opening(self.function, name)]
        for key, value in arguments.items():
            text = value if isinstance(value, str) else write_json(value)
            parts.append(
                self.value_padding.join([self._opening(self.parameter, key), text, self.parameter.end])
            )
        return self.gap.join(filter(None, [*parts, self.function.end, self.closer]))

    def _opening(self, element: Element, name: str) -> str:
        return "".join([element.start, self.quote, name, self.quote, *element.after_name])

    def _rule(self, lark: Lark, schemas: Schemas, parallel: bool) -> str:
        gap = self._gap_rule
        options = (
            " ".join(
                [self._opening_rule(lark, self.function, name), gap, *self._parameter_rules(lark, schema)]
            )
            for name, schema in schemas.items()
        )
        end = f"{lark.marker(self.function.end)} {gap}" if self.function.end else ""
        function, closer = lark.rule(f"{either(options)} {end}"), lark.marker(self.closer)
        if self.groups_calls:
            return f"{gap} {function}{'+' * parallel} {closer}"
        call = f"{gap if self.function.start else ''} {function} {closer}"
        return f"{call} ({gap} {lark.marker(self.opener)} {call})*" if parallel else call

    @property
    def _gap_rule(self) -> str:
        return r'"\n"' if self.gap else r'"\n"?'

    def _opening_rule(self, lark: Lark, element: Element, name: str) -> str:
        first, *others = element.after_name or ("",)
        named = lark.marked_text(f"{element.start}{self.quote}{name}{self.quote}{first}", self._markers)
        return f" {self._gap_rule} ".join([named, *map(lark.marker, others)])

    def _parameter_rules(self, lark: Lark, schema: dict[str, Any]) -> Iterator[str]:
        values, end = UnquotedArguments(schema), self.value_padding + self.parameter.end
        padding, text = r'"\n"' if self.value_padding else "", lark.text_through_marker(self.parameter.end)
        for key, is_required in values.names().items():
            if not _NAME.fullmatch(key):
                raise SchemaError(f"this model's tags cannot hold the parameter name {key[:64]!r}")
            if values.is_free_text(key):
                value = text
            elif words := values.enum_values(key):
                value = either(lark.marked_text(word + end, self._markers) for word in words)
            else:
                value = f"{lark.json(values.standalone_schema(key))} {lark.marked_text(end, self._markers)}"
            opening = self._opening_rule(lark, self.parameter, key)
            yield f"({opening} {padding} {value} {self._gap_rule})" + ("" if is_required else "?")
        if values.takes_anything:
            start = lark.marked_text(self.parameter.start, self._markers)
            after_name = f" {self._gap_rule} ".join(map(lark.marker, self.parameter.after_name))
            yield rf"({start} /[^<>\n]+/ {after_name} {text} {self._gap_rule})*"


def _read_name(cursor: Cursor, element: Element) -> Parse[str]:
    name = yield from cursor.consume(_NAME)
    for marker in element.after_name:
        yield from expect(cursor, marker)
    return name


def _unquoted(name: str) -> str:
    return name.strip(' "')
