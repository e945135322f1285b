"""Harmony, the format of gpt-oss. A reply is a series of messages, each with a header that names its channel:

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary<|message|>a preamble<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>

An answer is on the `final` channel. The prompt ends with the first `<|start|>assistant`, and the recipient
(`to=`) may stand before or after the channel.
"""

from dataclasses import replace
from typing import Any

from endpoints.generation.parsers.channels import (
    CHANNEL,
    CONSTRAIN,
    MESSAGE,
    ROLE,
    START,
    TO,
    ChannelParser,
    Channels,
)
from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import skip_stray_braces
from endpoints.generation.parsers.lark import Lark, either, literal
from endpoints.generation.parsers.lenient_json import read_arguments, write_json
from endpoints.generation.parsers.output_parser import OutputParser, ParserConfig
from endpoints.generation.parsers.tool_format import CallWriter, NotACallError, Schemas, ToolFormat
from loaders.tokenization.model_text import CHANNEL_END_TOKENS

_NAMESPACE = "functions."


def _read_call(cursor: Cursor, recipient: str, call: CallWriter) -> Parse[None]:
    if not call.name_call(recipient.removeprefix(_NAMESPACE)):
        raise NotACallError
    yield from read_arguments(cursor, call.write_arguments)
    yield from skip_stray_braces(cursor)
    if not (yield from cursor.peek(*CHANNELS.boundaries)) and not cursor.is_exhausted:
        raise NotACallError


def _read(cursor: Cursor, call: CallWriter) -> Parse[bool]:
    if (header := (yield from CHANNELS.read_header(cursor))) is None:
        raise NotACallError
    yield from _read_call(cursor, header.recipient, call)
    return False


def _write(name: str, arguments: dict[str, Any]) -> str:
    return f"{CHANNEL}commentary {TO}{_NAMESPACE}{name} {CONSTRAIN}json{MESSAGE}{write_json(arguments)}"


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    """`<|call|>` ends the reply, so there is never a second call."""
    content_type = f'(" json" | " "? {lark.marker(CONSTRAIN)} "json")?'
    between = lark.rule(f'({lark.marker(CHANNEL)} "commentary")? {content_type} {lark.marker(MESSAGE)}')
    return either(
        f"{literal(_NAMESPACE + name)} {between} {lark.json(schema)}" for name, schema in schemas.items()
    )


def _with_text_defaults(tool: dict[str, Any]) -> dict[str, Any]:
    """The template fails on the default of an `enum` or `oneOf` parameter unless it is a string."""

    def as_text(schema: Any) -> Any:
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if not is_choice or isinstance(schema.get("default", ""), str):
            return schema
        return schema | {"default": write_json(schema["default"])}

    parameters = tool["function"]["parameters"]
    if not isinstance(properties := parameters.get("properties"), dict):
        return tool
    shown = parameters | {"properties": {name: as_text(schema) for name, schema in properties.items()}}
    return tool | {"function": tool["function"] | {"parameters": shown}}


HARMONY = ToolFormat((TO,), (), _read, _write, _rule, one_call_per_turn=True, adapt_tool=_with_text_defaults)


class _HarmonyChannels(Channels):
    ends = CHANNEL_END_TOKENS["harmony"]
    reasoning_header = f"{CHANNEL}analysis{MESSAGE}"
    answer_header = f"{CHANNEL}final{MESSAGE}"
    preamble_header = f"{CHANNEL}commentary{MESSAGE}"
    markup = (
        f"{START}{ROLE} {TO}{_NAMESPACE}",
        f"{CHANNEL}commentary {TO}{_NAMESPACE}",
        *(f"{CHANNEL}{words}" for words in ("analysis", "final", "commentary json")),
        f"{CONSTRAIN}json",
        MESSAGE,
        *ends,
    )
    tool_format = HARMONY

    def create_parser(self, config: ParserConfig) -> OutputParser:
        return _HarmonyParser(config)

    def call_rule(self, lark: Lark, schemas: Schemas, parallel: bool) -> str:
        return f'({lark.marker(CHANNEL)} "commentary")? {literal(" " + TO)} {_rule(lark, schemas, parallel)}'

    def _answer_header_rule(self, lark: Lark) -> str:
        return lark.marked_text(self.answer_header, (CHANNEL, MESSAGE))

    def _preamble_rule(self, lark: Lark) -> str:
        header = lark.marked_text(self.preamble_header, (CHANNEL, MESSAGE))
        return f"({header} {lark.text_without(self.ends[0])} {self._next_message(lark)})?"


CHANNELS = _HarmonyChannels()


class _HarmonyParser(ChannelParser):
    """A message to an unknown tool, or with broken arguments, is content that starts with its recipient.

    Its markers are left out, because the template refuses them when the client sends that content back.
    """

    def __init__(self, config: ParserConfig) -> None:
        self._has_own_calls = config.tool_format == HARMONY
        # With another `tool_format`, calls are looked for in the content.
        super().__init__(replace(config, tool_format=None) if self._has_own_calls else config, CHANNELS)

    def _read_addressed(self, recipient: str, may_call: bool) -> Parse[bool]:
        if may_call and self._has_own_calls:
            try:
                yield from _read_call(self._cursor, recipient, self.reply)
            except NotACallError:
                self.reply.abandon_call()
            else:
                self.reply.end_call()
                self._cursor.take()
                return True
        self._write(f"{TO}{recipient} ")
        return False
