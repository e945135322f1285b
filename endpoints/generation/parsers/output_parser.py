"""Takes the tool calls out of a text as it arrives."""

from dataclasses import dataclass, field

from backends.protocol.requests import ReasoningSpec
from endpoints.generation.parsers.cursor import Cursor, Reading
from endpoints.generation.parsers.tool_format import Call, Dialect, NotACallError, Signatures


class CallParser:
    """A call is held back until it is whole. It takes the spaces around it along, and between two texts
    leaves a line break. Nothing else is dropped, but what follows the only call allowed.
    """

    def __init__(
        self, dialect: Dialect, signatures: Signatures, calls: list[Call], *, allows_several: bool = True
    ) -> None:
        self._dialect = dialect
        self._signatures = signatures
        self._calls = calls  # the caller's, and only added to
        self._allows_several = allows_several
        self._cursor = Cursor()
        self._texts: list[str] = []
        self._spaces: list[str] = []
        self._follows_call = False
        self._has_text = False
        self._reading = self._read()

    def add(self, text: str, *, is_last: bool = False) -> str:
        """The text that is now known to be no part of a call."""
        self._cursor.feed(text, is_last=is_last)
        next(self._reading, None)
        if is_last and not self._follows_call:
            self._texts += self._spaces
        released = "".join(self._texts)
        self._texts.clear()
        return released

    def _read(self) -> Reading[None]:
        cursor, dialect = self._cursor, self._dialect
        may_be_bare = dialect.opens_bare
        while not cursor.is_spent:
            if self._calls and not self._allows_several:
                return
            found = False
            if may_be_bare:
                yield from cursor.run()
                found = bool((yield from cursor.peek("{")))
            found = found or cursor.approach(*dialect.openers)
            self._release(cursor.take())
            if found:
                yield from self._read_call()
            elif not cursor.ended:
                yield
            may_be_bare = dialect.opens_bare and found and self._follows_call
        self._release(cursor.take())

    def _read_call(self) -> Reading[None]:
        try:
            calls = yield from self._dialect.read(self._cursor, self._signatures)
        except NotACallError:
            self._release(self._cursor.take())
        else:
            self._calls += calls if self._allows_several else calls[:1]
            self._cursor.take()
            self._spaces.clear()
            self._follows_call = True
            yield from self._cursor.run()
            self._cursor.take()
            self._spaces.append("\n" if self._has_text else "")

    def _release(self, text: str) -> None:
        if words := text.rstrip():
            self._texts += [*self._spaces, words]
            self._spaces.clear()
            self._follows_call = False
            self._has_text = True
        self._spaces.append(text[len(words) :])


@dataclass(frozen=True)
class ReplyShape:
    """What to look for."""

    reasoning: ReasoningSpec | None = None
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
