"""Splits a chat choice's streamed text into events of reasoning, tool calls and content."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from backends.protocol.requests import ReasoningSpec
from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.reply_writer import ReplyWriter
from endpoints.generation.parsers.tool_format import NotACallError, Signatures, ToolFormat
from loaders.models.spec import OutputFormat


@dataclass(frozen=True)
class ParserConfig:
    reasoning: ReasoningSpec | None = None
    tool_format: ToolFormat | None = None
    signatures: Signatures = field(default_factory=dict)
    calls_in_reasoning: bool = False
    allows_parallel_calls: bool = True
    is_legacy: bool = False
    output_format: OutputFormat | None = None
    markup: tuple[str, ...] = ()  # The format's headers. Each starts with a special token.
    is_constrained: bool = False  # A grammar applies after the reasoning.
    prefilled: str = ""  # The end of the prompt, if the parser must read it before the output.
    streams: bool = False  # A call's arguments are passed on as they are written.

    @property
    def markers(self) -> list[str]:
        tags = [*self.markup, self.reasoning.start, self.reasoning.end] if self.reasoning else [*self.markup]
        tool_format = self.tool_format
        return [*tags, *tool_format.openers, *tool_format.inner_markers] if tool_format else tags


class ToolCallParser:
    """Extracts tool calls from streamed text, and passes the rest to `write`.

    Whitespace around a call is dropped, and a call between two texts leaves a line break. `flush` is called
    where a call may start, so that no earlier text is left to come after it.
    """

    def __init__(
        self,
        tool_format: ToolFormat,
        reply: ReplyWriter,
        write: Callable[[str], None],
        flush: Callable[[], None] = lambda: None,
    ) -> None:
        self._tool_format = tool_format
        self._reply = reply
        self._write = write
        self._flush = flush
        self._cursor = Cursor()
        self._spaces: list[str] = []
        self._follows_call = False
        self._has_text = False
        self._parser = self._read()

    def add(self, text: str, *, is_last: bool = False) -> None:
        self._cursor.feed(text, is_last=is_last)
        next(self._parser, None)

    def _read(self) -> Parse[None]:
        cursor, tool_format = self._cursor, self._tool_format
        may_be_bare = bool(tool_format.bare_start)
        while not cursor.is_exhausted:
            if may_be_bare:
                yield from cursor.consume()
            found = may_be_bare or cursor.advance_to(*tool_format.openers)
            self._release(cursor.take())
            if found:
                self._flush()
                may_be_bare = (yield from self._read_calls()) and bool(tool_format.bare_start)
            elif not cursor.ended:
                yield
        self._release(cursor.take())
        if not self._follows_call:
            self._write("".join(self._spaces))

    def _read_calls(self) -> Parse[bool]:
        """Reads a call, and those that follow it with no opener. Returns False if the last was none."""
        has_next = True
        while has_next:
            try:
                has_next = yield from self._tool_format.read(self._cursor, self._reply)
                self._reply.end_call()
            except NotACallError:
                self._reply.abandon_call()
                self._release(self._cursor.take())
                return False
            self._spaces = ["\n" if self._has_text else ""]
            self._follows_call = True
            yield from self._cursor.consume()
            self._cursor.take()
        return True

    def _release(self, text: str) -> None:
        if words := text.rstrip():
            self._write("".join(self._spaces) + words)
            self._spaces.clear()
            self._follows_call = False
            self._has_text = True
        self._spaces.append(text[len(words) :])


class OutputParser:
    """Reasoning is recognized only at the start of a response, so the answer may mention the tags."""

    def __init__(self, config: ParserConfig) -> None:
        tool_format = config.tool_format
        self.reply = ReplyWriter(
            config.signatures,
            streams=config.streams,
            allows_parallel_calls=config.allows_parallel_calls,
            short_ids=bool(tool_format and tool_format.short_ids),
        )
        self.reply.is_reasoning = bool(config.reasoning and config.reasoning.is_open)
        self._config = config
        self._cursor = Cursor()
        self._answer_calls = tool_format and ToolCallParser(
            tool_format, self.reply, self._write_content, self._flush_content
        )
        self._parser = self._read()

    def add(self, text: str, *, is_last: bool = False) -> None:
        """What is found goes to `reply.events`."""
        self._cursor.feed(text, is_last=is_last)
        next(self._parser, None)

    def _read(self) -> Parse[None]:
        cursor = self._cursor
        if tags := self._config.reasoning:
            yield from cursor.consume()
            if (yield from cursor.accept(tags.start)) or tags.is_open:
                yield from self._read_reasoning(tags.end)
        while True:
            self._add_answer(cursor.take_rest(), is_last=cursor.ended)
            yield

    def _add_answer(self, text: str, *, is_last: bool) -> None:
        if self._answer_calls:
            self._answer_calls.add(text, is_last=is_last)
        else:
            self._write_content(text)
        if is_last:
            self._flush_content()

    def _write_content(self, text: str) -> None:
        self.reply.write_text(text)

    def _flush_content(self) -> None:
        """A parser that holds back content releases it here."""

    def _read_reasoning(self, end: str) -> Parse[None]:
        cursor, reply, tool_format = self._cursor, self.reply, self._config.tool_format
        calls = None
        if tool_format and self._config.calls_in_reasoning:
            calls = ToolCallParser(tool_format, reply, reply.write_reasoning)
        reply.is_reasoning = True
        yield from cursor.consume()
        cursor.take()
        while True:
            is_over = cursor.advance_to(end) or cursor.ended
            if calls:
                calls.add(cursor.take(), is_last=is_over)
            else:
                reply.write_reasoning(cursor.take())
            if is_over:
                break
            yield
        yield from cursor.accept(end)
        reply.is_reasoning = False
        yield from cursor.consume()
        cursor.take()


class TaggedContentParser(OutputParser):
    """For a model that writes tags in its content: around its answer, or to reason again after some text.

    `tags` maps each to whether reasoning follows it. Only the text outside calls is searched for them, so an
    argument may mention one.
    """

    def __init__(self, config: ParserConfig, tags: Mapping[str, bool]) -> None:
        super().__init__(config)
        self._text = Cursor()
        self._splitter = self._split(tags)

    def _write_content(self, text: str) -> None:
        self._text.feed(text, is_last=False)
        next(self._splitter)

    def _flush_content(self) -> None:
        self._text.feed("", is_last=True)
        next(self._splitter)

    def _split(self, tags: Mapping[str, bool]) -> Parse[None]:
        cursor, reply = self._text, self.reply
        while True:
            found = cursor.advance_to(*tags)
            (reply.write_reasoning if reply.is_reasoning else reply.write_text)(cursor.take())
            if not found:
                yield
                continue
            reply.is_reasoning = tags[(yield from cursor.accept(*tags))]
            if reply.is_reasoning:
                yield from cursor.consume()
            cursor.take()
