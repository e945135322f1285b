"""Harmony, the format of gpt-oss. A reply is a series of messages, each with a header that names its channel:

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary<|message|>a preamble<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>

An answer is on the `final` channel. The prompt ends with the first `<|start|>assistant`, and the recipient
(`to=`) may stand before or after the channel.
"""

import re
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import skip_stray_braces
from endpoints.generation.parsers.lark import ANY_TEXT, Lark, either, literal
from endpoints.generation.parsers.lenient_json import read_arguments, write_json
from endpoints.generation.parsers.output_parser import OutputParser, ParserConfig
from endpoints.generation.parsers.tool_format import CallWriter, NotACallError, Schemas, ToolFormat

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END = "<|end|>"
_ENDS = (_END, "<|call|>", "<|return|>")  # The last two are end tokens, which show only with `ignore_eos`.
_BOUNDARIES = (*_ENDS, _START, _CHANNEL)
_ROLE, _TO, _NAMESPACE = "assistant", "to=", "functions."
_WORD = re.compile(r"[\w.:/-]*")
_MAX_HEADER_PARTS = 16

ANSWER = f"{_CHANNEL}final{_MESSAGE}"
PREAMBLE = f"{_CHANNEL}commentary{_MESSAGE}"
REASONING_TAGS = (f"{_CHANNEL}analysis{_MESSAGE}", _END)
MARKUP = (
    f"{_START}{_ROLE} {_TO}{_NAMESPACE}",
    f"{_CHANNEL}commentary {_TO}{_NAMESPACE}",
    *(f"{_CHANNEL}{words}" for words in ("analysis", "final", "commentary json")),
    f"{_CONSTRAIN}json",
    _MESSAGE,
    *_ENDS,
)


class _Header(NamedTuple):
    channel: str = ""
    recipient: str = ""


def _read_header(cursor: Cursor) -> Parse[_Header | None]:
    """Reads from the end of one message through the next `<|message|>`. Returns None for other text.

    Models repeat and reorder the parts of a header, so any order is accepted. A header that is cut off counts
    as that of an empty message.
    """
    channel = recipient = ""
    has_marker = takes_word = False
    for _ in range(_MAX_HEADER_PARTS):
        yield from cursor.consume()
        part = yield from cursor.accept(*_BOUNDARIES, _CONSTRAIN, _MESSAGE, _TO, _ROLE)
        if part == _MESSAGE:
            return _Header(channel, recipient)
        if part == _CHANNEL:
            yield from cursor.consume()
            channel = yield from cursor.consume(_WORD)
        elif part == _TO and (name := (yield from cursor.consume(_WORD))) != _ROLE:
            recipient = name if recipient in ("", name) else f"{recipient},{name}"  # Two name no tool.
        elif part in _ENDS:
            channel = recipient = ""
        elif not part and not (takes_word and (yield from cursor.consume(_WORD))):
            return _Header() if has_marker and cursor.is_exhausted else None
        has_marker |= part.startswith("<")
        takes_word = part in (_START, _CHANNEL, _CONSTRAIN, _TO)  # A role or a content type may follow.
    return None


def _read_call(cursor: Cursor, recipient: str, call: CallWriter) -> Parse[None]:
    if not call.name_call(recipient.removeprefix(_NAMESPACE)):
        raise NotACallError
    yield from read_arguments(cursor, call.write_arguments)
    yield from skip_stray_braces(cursor)
    if not (yield from cursor.peek(*_BOUNDARIES)) and not cursor.is_exhausted:
        raise NotACallError


def _read(cursor: Cursor, call: CallWriter) -> Parse[bool]:
    if (header := (yield from _read_header(cursor))) is None:
        raise NotACallError
    yield from _read_call(cursor, header.recipient, call)
    return False


def _write(name: str, arguments: dict[str, Any]) -> str:
    return f"{_CHANNEL}commentary {_TO}{_NAMESPACE}{name} {_CONSTRAIN}json{_MESSAGE}{write_json(arguments)}"


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    """`<|call|>` ends the reply, so there is never a second call."""
    content_type = f'(" json" | " "? {lark.marker(_CONSTRAIN)} "json")?'
    between = lark.rule(f'({lark.marker(_CHANNEL)} "commentary")? {content_type} {lark.marker(_MESSAGE)}')
    return either(
        f"{literal(_NAMESPACE + name)} {between} {lark.json(schema)}" for name, schema in schemas.items()
    )


HARMONY = ToolFormat((_TO,), (), _read, _write, _rule, one_call_per_turn=True)


def build_grammar(lark: Lark, call: str, answer: str | None, *, is_in_message: bool) -> str:
    """Returns the grammar of a reply after its reasoning.

    `call` is the rule that follows `to=`, or "" without tools. `answer` is the body of the final message's
    rule: "" for any text, and None if the model must call. `is_in_message` says that a prefix has begun one.
    """
    channel, message = lark.marker(_CHANNEL), lark.marker(_MESSAGE)
    start = f"{lark.marker(_START)} {literal(_ROLE)}"
    next_message = f"{lark.marker(_END)} {start}"
    text = lark.rule(answer) if answer else f"{ANY_TEXT}?"
    calls = [f'({channel} "commentary")? {literal(" " + _TO)} {call}'] if call else []
    if is_in_message:
        return lark.finish(f"{next_message} {calls[0]}" if answer is None else text)
    finals = [] if answer is None else [f'{channel} "final" {message} {text}']
    last = lark.rule(either([*calls, *finals]))
    if answer == "" and call:
        last = f'({channel} "commentary" {message} {lark.text_without(_END)} {next_message})? {last}'
    return lark.finish(f"({start})? {last}")  # The prompt has the start, unless reasoning came in between.


def with_text_defaults(tool: dict[str, Any]) -> dict[str, Any]:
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


class OpenMessage(NamedTuple):
    """The message that a prompt leaves unfinished."""

    kind: Literal["reasoning", "answer", "header or call"] | None = None
    text: str = ""  # What the parser must know of it.


def open_message(prompt: str) -> OpenMessage:
    starts = (prompt.rfind(marker) + len(marker) for marker in (_START, *_ENDS) if marker in prompt)
    message = prompt[max(starts, default=len(prompt)) :].removeprefix(_ROLE)
    header, has_body, _ = message.partition(_MESSAGE)
    if not has_body:
        return OpenMessage("header or call", message) if _is_header(header) else OpenMessage()
    if _TO in header:
        return OpenMessage("header or call", _START + message)
    is_reasoning = f"{_CHANNEL}analysis" in header
    return OpenMessage("reasoning", REASONING_TAGS[0]) if is_reasoning else OpenMessage("answer", ANSWER)


def header_for_prefix(prompt: str, prefix: str) -> str:
    """A prefix begins the answer, unless it has a header of its own."""
    return ANSWER if prefix and prompt.endswith(_START + _ROLE) and not _is_header(prefix) else ""


def _is_header(text: str) -> bool:
    return text.lstrip().startswith((_CHANNEL, _TO))


class HarmonyParser(OutputParser):
    """The `analysis` channel is reasoning, a message to a tool is a call, and the rest is content.

    A marker that leads to no header is ordinary text, so a message may mention one. A message to an unknown
    tool, or with broken arguments, is content that starts with its recipient. Its markers are left out,
    because the template refuses them when the client sends that content back.
    """

    def __init__(self, config: ParserConfig) -> None:
        self._has_own_calls = config.tool_format == HARMONY
        # With another `tool_format`, calls are looked for in the content.
        super().__init__(replace(config, tool_format=None) if self._has_own_calls else config)
        self._separator = ""
        self._has_written: set[bool] = set()  # The values of `is_reasoning` for which there has been text.
        self.add(config.prefilled)

    def _read(self) -> Parse[None]:
        cursor, channel = self._cursor, ""
        while not cursor.is_exhausted:
            if header := (yield from _read_header(cursor)):
                cursor.take()
                channel = header.channel
                if (yield from self._begin_message(header)):
                    continue
            yield from self._read_text(channel)
        self._add_answer("", is_last=True)

    def _begin_message(self, header: _Header) -> Parse[bool]:
        """Returns whether the message was a call, which is then consumed."""
        is_analysis = header.channel == "analysis"
        may_call = bool(header.recipient) and (self._config.calls_in_reasoning or not is_analysis)
        self.reply.is_reasoning = is_analysis and self._config.reasoning is not None and not may_call
        self._separator = "\n\n" if self.reply.is_reasoning in self._has_written else ""
        if may_call and self._has_own_calls:
            try:
                yield from _read_call(self._cursor, header.recipient, self.reply)
            except NotACallError:
                self.reply.abandon_call()
            else:
                self.reply.end_call()
                self._cursor.take()
                return True
        if header.recipient:
            self._write(f"{_TO}{header.recipient} ")
        return False

    def _read_text(self, channel: str) -> Parse[None]:
        """Under a grammar, a message ends only where the grammar ends it, and the answer does not end."""
        cursor, is_constrained = self._cursor, self._config.is_constrained
        while is_constrained and channel == "final":
            self._write(cursor.take_rest())
            if cursor.ended:
                return
            yield
        while True:
            is_over = cursor.advance_to(*((_END,) if is_constrained else _BOUNDARIES)) or cursor.ended
            self._write(cursor.take())
            if is_over:
                return
            yield

    def _write(self, text: str) -> None:
        if not text:
            return
        text, self._separator = self._separator + text, ""
        self._has_written.add(self.reply.is_reasoning)
        if self.reply.is_reasoning:
            self.reply.write_reasoning(text)
        else:
            self._add_answer(text, is_last=False)
