"""Finds banned strings in an output, whatever their case, and the token where each began."""

import codecs
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple


class Watch(NamedTuple):
    """The end of a text, as far back as it may be part of a banned string."""

    tail: str = ""  # case-folded
    unfinished: bytes = b""  # of a character
    origins: tuple[int, ...] = ()  # the position of the token that began each character, that one too
    found: str = ""  # if not empty, `tail` begins with it


class BannedStrings:
    def __init__(self, strings: Iterable[str]) -> None:
        # Sorted, and none begins with another, so that a text can only match its two neighbours.
        self._strings: list[str] = []
        for string in sorted(string.casefold() for string in strings if string):
            if not (self._strings and string.startswith(self._strings[-1])):
                self._strings.append(string)

    def after(self, watch: Watch, piece: bytes, position: int) -> Watch:
        data = watch.unfinished + piece
        added, used_bytes = codecs.utf_8_decode(data, "replace", False)
        unfinished = data[used_bytes:]
        text = watch.tail + added.casefold()
        origins = watch.origins + (position,) * (len(text) + bool(unfinished) - len(watch.origins))
        held_from = len(text)
        for start in range(len(text)):
            tail = text[start:]
            above = bisect_right(self._strings, tail)
            if above and tail.startswith(self._strings[above - 1]):
                return Watch(tail, unfinished, origins[start:], self._strings[above - 1])
            if above < len(self._strings) and self._strings[above].startswith(tail):
                held_from = min(held_from, start)
        return Watch(text[held_from:], unfinished, origins[held_from:])
