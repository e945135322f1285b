"""Sorts a chat reply's text into reasoning, tool calls and content, as it arrives."""

from dataclasses import dataclass, field

from backends.guides.rules import Reasoning
from endpoints.openai.cursor import Cursor, Reading
from endpoints.openai.tools.call_parser import CallParser
from endpoints.openai.tools.dialect import Call, Dialect, Signatures


@dataclass(frozen=True)
class ReplyShape:
    """What to look for."""

    reasoning: Reasoning | None = None
    dialect: Dialect | None = None
    signatures: Signatures = field(default_factory=dict)
    calls_in_reasoning: bool = False
    allows_several: bool = True
    is_legacy: bool = False

    @property
    def markers(self) -> list[str]:
        tags = [self.reasoning.start, self.reasoning.end] if self.reasoning else []
        return [*tags, *self.dialect.openers, *self.dialect.inner_markers] if self.dialect else tags


class ReplyParser:
    """Reasoning can only open a reply, so an answer is free to speak of the tags."""

    def __init__(self, shape: ReplyShape) -> None:
        self.reasoning: list[str] = []  # the caller may empty this and the next
        self.content: list[str] = []
        self.calls: list[Call] = []
        self._shape = shape
        self._cursor = Cursor()
        self._reading = self._read()

    def add(self, text: str, *, is_last: bool = False) -> None:
        self._cursor.feed(text, is_last=is_last)
        next(self._reading, None)

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        if tags := self._shape.reasoning:
            yield from cursor.run()
            if (yield from cursor.accept(tags.start)) or tags.is_open:
                yield from self._read_reasoning(tags.end)
        calls = self._call_parser()
        while True:
            text = cursor.take_rest()
            self.content.append(calls.add(text, is_last=cursor.ended) if calls else text)
            yield

    def _read_reasoning(self, end: str) -> Reading[None]:
        cursor = self._cursor
        calls = self._call_parser() if self._shape.calls_in_reasoning else None
        yield from cursor.run()
        cursor.take()
        while True:
            is_over = cursor.approach(end) or cursor.ended
            text = cursor.take()
            self.reasoning.append(calls.add(text, is_last=is_over) if calls else text)
            if is_over:
                break
            yield
        yield from cursor.accept(end)
        yield from cursor.run()
        cursor.take()

    def _call_parser(self) -> CallParser | None:
        shape = self._shape
        if shape.dialect is None:
            return None
        return CallParser(shape.dialect, shape.signatures, self.calls, allows_several=shape.allows_several)
