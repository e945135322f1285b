"""Replies that are a series of messages, each with a header that says whom it is for.

The prompt ends with the first `<|start|>assistant`. `<|message|>` ends a header, and a family's own token
ends a message. Harmony (harmony.py) and Muse Glimmer (muse_glimmer.py) reply like this.
"""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.lark import ANY_TEXT, Lark, literal
from endpoints.generation.parsers.output_parser import OutputParser, ParserConfig
from endpoints.generation.parsers.tool_format import TOOL_NAME, Schemas, ToolFormat

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
ROLE, TO = "assistant", "to="

_MAX_HEADER_PARTS = 16


class Header(NamedTuple):
    channel: str = ""  # "analysis" is reasoning, and "final" is the answer.
    recipient: str = ""


class OpenMessage(NamedTuple):
    """The message that a prompt leaves unfinished."""

    kind: Literal["reasoning", "answer", "header or call"] | None = None
    text: str = ""  # What the parser must know of it.


class Channels(ABC):
    ends: tuple[str, ...]  # The first ends a message. The others end the reply, except with `ignore_eos`.
    reasoning_header: str
    answer_header: str
    preamble_header: str  # Of text that a call follows.
    markup: tuple[str, ...]
    tool_format: ToolFormat  # The family's own.

    @property
    def reasoning_tags(self) -> tuple[str, str]:
        return self.reasoning_header.lstrip(), self.ends[0]

    @property
    def boundaries(self) -> tuple[str, ...]:
        return (*self.ends, START, CHANNEL)

    def read_header(self, cursor: Cursor) -> Parse[Header | None]:
        """Reads from the end of one message through the next `<|message|>`. Returns None for other text.

        Models repeat and reorder the parts of a header, so any order is accepted. A header that is cut off
        counts as that of an empty message.
        """
        channel = recipient = ""
        has_marker = takes_word = False
        for _ in range(_MAX_HEADER_PARTS):
            yield from cursor.consume()
            part = yield from cursor.accept(*self.boundaries, CONSTRAIN, MESSAGE, TO, ROLE)
            if part == MESSAGE:
                return self._header(channel, recipient)
            if part == CHANNEL:
                yield from cursor.consume()
                channel = yield from cursor.consume(TOOL_NAME)
            elif part == TO and (name := (yield from cursor.consume(TOOL_NAME))) != ROLE:
                recipient = name if recipient in ("", name) else f"{recipient},{name}"  # Two name no tool.
            elif part in self.ends:
                channel = recipient = ""
            elif not part and not (takes_word and (yield from cursor.consume(TOOL_NAME))):
                return Header() if has_marker and cursor.is_exhausted else None
            has_marker |= part.startswith(("<", TO))
            takes_word = part in (START, CHANNEL, CONSTRAIN, TO)  # A role or a content type may follow.
        return None

    def open_message(self, prompt: str) -> OpenMessage:
        starts = (prompt.rfind(marker) + len(marker) for marker in (START, *self.ends) if marker in prompt)
        message = prompt[max(starts, default=len(prompt)) :].removeprefix(ROLE)
        header, has_body, _ = message.partition(MESSAGE)
        if not has_body:
            return OpenMessage("header or call", message) if _is_header(header) else OpenMessage()
        if TO in header and header + MESSAGE not in (self.reasoning_header, self.answer_header):
            return OpenMessage("header or call", START + message)
        if self.reasoning_header.removesuffix(MESSAGE) in header:
            return OpenMessage("reasoning", self.reasoning_header)
        return OpenMessage("answer", self.answer_header)

    def header_for_prefix(self, prompt: str, prefix: str) -> str:
        """A prefix begins the answer, unless it has a header of its own."""
        return (
            self.answer_header if prefix and prompt.endswith(START + ROLE) and not _is_header(prefix) else ""
        )

    def build_grammar(self, lark: Lark, calls: str, answer: str | None, *, is_in_message: bool) -> str:
        """Returns the grammar of a reply after its reasoning.

        `calls` is from `call_rule`, or "" without tools. `answer` is the body of the answer's rule: "" for
        any text, and None if the model must call. `is_in_message` says that a prefix has begun a message.
        """
        text = lark.rule(answer) if answer else self._free_text(lark)
        if is_in_message:
            return lark.finish(f"{self._next_message(lark)} {calls}" if answer is None else text)
        options = [calls, "" if answer is None else f"{self._answer_header_rule(lark)} {text}"]
        last = lark.rule(" | ".join(filter(None, options)))
        if answer == "" and calls:
            last = f"{self._preamble_rule(lark)} {last}"
        # The prompt has the start, unless reasoning came in between.
        return lark.finish(f"({lark.marker(START)} {literal(ROLE)})? {last}")

    @abstractmethod
    def create_parser(self, config: ParserConfig) -> OutputParser: ...

    @abstractmethod
    def call_rule(self, lark: Lark, schemas: Schemas, parallel: bool) -> str:
        """Returns the grammar of the family's own calls, from the first one's header on."""

    @abstractmethod
    def _answer_header_rule(self, lark: Lark) -> str: ...

    def _preamble_rule(self, lark: Lark) -> str:
        return ""

    def _free_text(self, lark: Lark) -> str:
        return f"{ANY_TEXT}?"

    def _next_message(self, lark: Lark) -> str:
        return f"{lark.marker(self.ends[0])} {lark.marker(START)} {literal(ROLE)}"

    def _header(self, channel: str, recipient: str) -> Header:
        return Header(channel, recipient)


def _is_header(text: str) -> bool:
    return text.lstrip().startswith((CHANNEL, TO))


class ChannelParser(OutputParser):
    """The `analysis` channel is reasoning, and the rest is content, in which calls are looked for.

    A marker that leads to no header is ordinary text, so a message may mention one.
    """

    def __init__(self, config: ParserConfig, channels: Channels) -> None:
        super().__init__(config)
        self._channels = channels
        self._separator = ""
        self._has_written: set[bool] = set()  # The values of `is_reasoning` for which there has been text.
        self.add(config.prefilled)

    def _read(self) -> Parse[None]:
        cursor, channel = self._cursor, ""
        while not cursor.is_exhausted:
            if header := (yield from self._channels.read_header(cursor)):
                cursor.take()
                channel = header.channel
                may_call = bool(header.recipient) and (
                    self._config.calls_in_reasoning or channel != "analysis"
                )
                self.reply.is_reasoning = (
                    channel == "analysis" and bool(self._config.reasoning) and not may_call
                )
                self._separator = "\n\n" if self.reply.is_reasoning in self._has_written else ""
                if header.recipient and (yield from self._read_addressed(header.recipient, may_call)):
                    continue
            yield from self._read_text(channel)
        self._add_answer("", is_last=True)

    def _read_addressed(self, recipient: str, may_call: bool) -> Parse[bool]:
        """Returns whether the message to `recipient` was a call, which is then consumed."""
        yield from ()
        return False

    def _read_text(self, channel: str) -> Parse[None]:
        """Under a grammar, a message ends only where the grammar ends it, and the answer does not end."""
        cursor, is_constrained = self._cursor, self._config.is_constrained
        while is_constrained and channel == "final":
            self._write(cursor.take_rest())
            if cursor.ended:
                return
            yield
        ends = self._channels.ends[:1] if is_constrained else self._channels.boundaries
        while True:
            is_over = cursor.advance_to(*ends) or cursor.ended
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
