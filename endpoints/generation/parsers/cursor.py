"""Reads a text that arrives in pieces, for parsers written as generators.

A generator yields when it needs more text. It never decides on a piece's end, so its result does not depend
on how the text was cut. Nothing is read twice but the few characters of a marker that may be arriving.
"""

import re
from collections.abc import Generator
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]

_SPACES = re.compile(r"\s*")


class Cursor:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._place = 0
        self._passed: list[str] = []

    def feed(self, text: str, *, is_last: bool) -> None:
        self._text = self._text[self._place :] + text
        self._place = 0
        self.ended = is_last

    @property
    def is_spent(self) -> bool:
        return self.ended and self._place == len(self._text)

    def mark(self) -> int:
        return len(self._passed)

    def since(self, mark: int) -> str:
        return "".join(self._passed[mark:])

    def take(self) -> str:
        """What was passed since the last call. Marks do not outlast it."""
        text = self.since(0)
        self._passed.clear()
        return text

    def peek(self, *literals: str) -> Reading[str]:
        """The literal that comes next, or "". None may be the start of another."""
        while True:
            ahead = self._text[self._place : self._place + max(map(len, literals))]
            for literal in literals:
                if ahead.startswith(literal):
                    return literal
            if self.ended or not any(literal.startswith(ahead) for literal in literals):
                return ""
            yield

    def accept(self, *literals: str) -> Reading[str]:
        literal = yield from self.peek(*literals)
        self._pass_to(self._place + len(literal))
        return literal

    def run(self, characters: re.Pattern[str] = _SPACES) -> Reading[str]:
        """Pass all that a pattern of the form `[...]*` matches."""
        mark = self.mark()
        while True:
            if match := characters.match(self._text, self._place):
                self._pass_to(match.end())
            if self.ended or self._place < len(self._text):
                return self.since(mark)
            yield

    def approach(self, *markers: str) -> bool:
        """Pass what is known to come before the next marker, and say whether that marker is there."""
        text = self._text
        if match := re.compile("|".join(map(re.escape, markers))).search(text, self._place):
            self._pass_to(match.start())
            return True
        safe = len(text)
        for marker in () if self.ended else markers:
            start = text.find(marker[0], max(self._place, len(text) - len(marker) + 1))
            while start >= 0 and not marker.startswith(text[start:]):
                start = text.find(marker[0], start + 1)
            if start >= 0:
                safe = min(safe, start)
        self._pass_to(safe)
        return False

    def take_rest(self) -> str:
        self._pass_to(len(self._text))
        return self.take()

    def _pass_to(self, place: int) -> None:
        if place > self._place:
            self._passed.append(self._text[self._place : place])
            self._place = place
