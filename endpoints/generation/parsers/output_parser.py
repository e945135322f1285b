"""Splits a chat choice's streamed text into reasoning, tool calls and content."""

from dataclasses import dataclass, field

from backends.protocol.requests import ReasoningSpec
from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.tool_format import NotACallError, ParsedCall, Signatures, ToolFormat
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

    @property
    def markers(self) -> list[str]:
        tags = [*self.markup, self.reasoning.start, self.reasoning.end] if self.reasoning else [*self.markup]
        tool_format = self.tool_format
        return [*tags, *tool_format.openers, *tool_format.inner_markers] if tool_format else tags


class ToolCallParser:
    """Extracts tool calls from streamed text, holding each back until it is complete.

    Whitespace around a call is dropped, and a call between two texts leaves a line break. If only one call is
    allowed, everything after it is dropped too.
    """

    def __init__(self, tool_format: ToolFormat, config: ParserConfig, calls: list[ParsedCall]) -> None:
        self._tool_format = tool_format
        self._signatures = config.signatures
        self._calls = calls  # The caller owns this list. The parser only appends to it.
        self._allows_parallel_calls = config.allows_parallel_calls
        self._cursor = Cursor()
        self._texts: list[str] = []
        self._spaces: list[str] = []
        self._follows_call = False
        self._has_text = False
        self._parser = self._read()

    def add(self, text: str, *, is_last: bool = False) -> str:
        """Returns the text that is now known not to be part of a call."""
        self._cursor.feed(text, is_last=is_last)
        next(self._parser, None)
        if is_last and not self._follows_call:
            self._texts += self._spaces
        released = "".join(self._texts)
        self._texts.clear()
        return released

    def _read(self) -> Parse[None]:
        cursor, tool_format = self._cursor, self._tool_format
        may_be_bare = tool_format.opens_bare
        while not cursor.is_exhausted:
            if self._calls and not self._allows_parallel_calls:
                return
            found = False
            if may_be_bare:
                yield from cursor.consume()
                found = bool((yield from cursor.peek("{")))
            found = found or cursor.advance_to(*tool_format.openers)
            self._release(cursor.take())
            if found:
                yield from self._read_call()
            elif not cursor.ended:
                yield
            may_be_bare = tool_format.opens_bare and found and self._follows_call
        self._release(cursor.take())

    def _read_call(self) -> Parse[None]:
        try:
            calls = yield from self._tool_format.read(self._cursor, self._signatures)
        except NotACallError:
            self._release(self._cursor.take())
        else:
            self._calls += calls if self._allows_parallel_calls else calls[:1]
            self._cursor.take()
            self._spaces.clear()
            self._follows_call = True
            yield from self._cursor.consume()
            self._cursor.take()
            self._spaces.append("\n" if self._has_text else "")

    def _release(self, text: str) -> None:
        if words := text.rstrip():
            self._texts += [*self._spaces, words]
            self._spaces.clear()
            self._follows_call = False
            self._has_text = True
        self._spaces.append(text[len(words) :])


class OutputParser:
    """Reasoning is recognized only at the start of a response, so the answer may mention the tags."""

    def __init__(self, config: ParserConfig) -> None:
        self.reasoning: list[str] = []  # The caller may clear this list.
        self.content: list[str] = []
        self.calls: list[ParsedCall] = []
        self._config = config
        self._cursor = Cursor()
        self._answer_calls = self._call_parser()
        self._parser = self._read()

    def add(self, text: str, *, is_last: bool = False) -> None:
        self._cursor.feed(text, is_last=is_last)
        next(self._parser, None)

    def take_content(self) -> str:
        text = "".join(self.content)
        self.content.clear()
        return text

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
        calls = self._answer_calls
        self._add_content(calls.add(text, is_last=is_last) if calls else text, is_last=is_last)

    def _add_content(self, text: str, *, is_last: bool) -> None:
        self.content.append(text)

    def _read_reasoning(self, end: str) -> Parse[None]:
        cursor = self._cursor
        calls = self._call_parser() if self._config.calls_in_reasoning else None
        yield from cursor.consume()
        cursor.take()
        while True:
            is_over = cursor.advance_to(end) or cursor.ended
            text = cursor.take()
            self.reasoning.append(calls.add(text, is_last=is_over) if calls else text)
            if is_over:
                break
            yield
        yield from cursor.accept(end)
        yield from cursor.consume()
        cursor.take()

    def _call_parser(self) -> ToolCallParser | None:
        tool_format = self._config.tool_format
        return ToolCallParser(tool_format, self._config, self.calls) if tool_format else None


class InterleavedParser(OutputParser):
    """For a model that may reason again after some text or a call, or repeat its end tag.

    Only the text outside calls is searched for the tags, so an argument may mention them.
    """

    def __init__(self, config: ParserConfig, tags: ReasoningSpec) -> None:
        super().__init__(config)
        self._text = Cursor()
        self._splitter = self._split(tags)

    def _add_content(self, text: str, *, is_last: bool) -> None:
        self._text.feed(text, is_last=is_last)
        next(self._splitter, None)

    def _split(self, tags: ReasoningSpec) -> Parse[None]:
        cursor, parts = self._text, self.content
        while True:
            found = cursor.advance_to(tags.start, tags.end)
            parts.append(cursor.take())
            if not found:
                yield
                continue
            parts = self.content
            if (yield from cursor.accept(tags.start, tags.end)) == tags.start:
                parts = self.reasoning
                yield from cursor.consume()
            cursor.take()
