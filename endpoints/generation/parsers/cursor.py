"""A cursor over streamed text, for parsers that are written as generators.

A parser yields when it needs more text. It never decides anything at the end of a chunk, so its result does
not depend on the chunking. Only the characters of a partial marker are scanned twice.
"""

import re
from collections.abc import Generator
from functools import lru_cache
from typing import TypeVar

Result = TypeVar("Result")
Parse = Generator[None, None, Result]

_SPACES = re.compile(r"\s*")


@lru_cache(maxsize=256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


class Cursor:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._consumed: list[str] = []

    def feed(self, text: str, *, is_last: bool) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self.ended = is_last

    @property
    def is_exhausted(self) -> bool:
        return self.ended and self._position == len(self._text)

    @property
    def needs_text(self) -> bool:
        return not self.ended and self._position == len(self._text)

    def mark(self) -> int:
        return len(self._consumed)

    def since(self, mark: int) -> str:
        return "".join(self._consumed[mark:])

    def take(self) -> str:
        """Returns the text consumed since the last call, and invalidates all marks."""
        text = self.since(0)
        self._consumed.clear()
        return text

    def peek(self, *literals: str) -> Parse[str]:
        """Returns the literal that comes next, or "". No literal may be a prefix of another."""
        while True:
            ahead = self._text[self._position : self._position + max(map(len, literals))]
            for literal in literals:
                if ahead.startswith(literal):
                    return literal
            if self.ended or not any(literal.startswith(ahead) for literal in literals):
                return ""
            yield

    def accept(self, *literals: str) -> Parse[str]:
        literal = yield from self.peek(*literals)
        self._consume_to(self._position + len(literal))
        return literal

    def consume(self, characters: re.Pattern[str] = _SPACES) -> Parse[str]:
        """Consumes and returns everything that a pattern of the form `[...]*` matches."""
        mark = self.mark()
        while True:
            self.advance_over(characters)
            if not self.needs_text:
                return self.since(mark)
            yield

    def consume_character(self) -> Parse[str]:
        """Returns "" at the end of the text."""
        while self.needs_text:
            yield
        character = self._text[self._position : self._position + 1]
        self._consume_to(self._position + len(character))
        return character

    def advance_over(self, characters: re.Pattern[str]) -> str:
        """Like `consume`, for only the text that has arrived."""
        if not (match := characters.match(self._text, self._position)):
            return ""
        self._consume_to(match.end())
        return match[0]

    def advance_to(self, *markers: str) -> bool:
        """Consumes the text that is known to precede the next marker. Returns whether it reached one."""
        text = self._text
        if match := _any_of(markers).search(text, self._position):
            self._consume_to(match.start())
            return True
        safe = len(text)
        for marker in () if self.ended else markers:
            start = text.find(marker[0], max(self._position, len(text) - len(marker) + 1))
            while start >= 0 and not marker.startswith(text[start:]):
                start = text.find(marker[0], start + 1)
            if start >= 0:
                safe = min(safe, start)
        self._consume_to(safe)
        return False

    def take_rest(self) -> str:
        self._consume_to(len(self._text))
        return self.take()

    def _consume_to(self, position: int) -> None:
        if position > self._position:
            self._consumed.append(self._text[self._position : position])
            self._position = position
