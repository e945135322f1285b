"""Finds banned strings in an output, ignoring case, and backtracks so that the model avoids them."""

import codecs
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from backends.structured_output.constraint import ConstraintError
from backends.structured_output.token_mask import TokenMask
from backends.structured_output.vocabulary import Vocabulary

_FREE_ROLLBACKS = 256
_ROLLBACKS_PER_TOKEN = 8  # more are allowed for each released token
_MAX_AVOIDED_PER_POSITION = 32  # after that, a later token of the string is banned, which costs less


class ScanState(NamedTuple):
    """The longest suffix of the output that is, or may become, the start of a banned string."""

    tail: str = ""  # case-folded
    unfinished: bytes = b""  # an incomplete UTF-8 character
    origins: tuple[int, ...] = ()  # for each character, even an incomplete one: its first token's position
    found: str = ""  # the banned string that `tail` starts with, if any


class BannedStringScanner:
    def __init__(self, strings: Iterable[str]) -> None:
        # The list is sorted and prefix-free, so a text can match only its two neighbours in sort order.
        self._strings: list[str] = []
        for string in sorted(string.casefold() for string in strings if string):
            if not (self._strings and string.startswith(self._strings[-1])):
                self._strings.append(string)

    def advance(self, state: ScanState, piece: bytes, position: int) -> ScanState:
        data = state.unfinished + piece
        added, used_bytes = codecs.utf_8_decode(data, "replace", False)
        unfinished = data[used_bytes:]
        text = state.tail + added.casefold()
        origins = state.origins + (position,) * (len(text) + bool(unfinished) - len(state.origins))
        held_from = len(text)
        for start in range(len(text)):
            tail = text[start:]
            above = bisect_right(self._strings, tail)
            if above and tail.startswith(self._strings[above - 1]):
                return ScanState(tail, unfinished, origins[start:], self._strings[above - 1])
            if above < len(self._strings) and self._strings[above].startswith(tail):
                held_from = min(held_from, start)
        return ScanState(text[held_from:], unfinished, origins[held_from:])


@dataclass
class _Position:
    """The tokens that have failed at one position, given the tokens before it."""

    avoided: set[int] = field(default_factory=set)  # began a banned string, but may continue differently
    dead_ends: set[int] = field(default_factory=set)  # always lead to a banned string
    is_exhausted: bool = False  # the grammar allows only tokens of those two kinds
    is_blocked: bool = False  # it allows only dead ends


class Backtracker:
    """Remembers which tokens led to a banned string, so that the next attempt takes another path."""

    def __init__(self, vocabulary: Vocabulary, exempt_ids: list[int]) -> None:
        self._vocabulary = vocabulary
        self._exempt_ids = exempt_ids
        self._positions: dict[int, _Position] = {}
        self._unsafe: TokenMask | None = None  # tokens that contain a whole banned string
        self._rollbacks = 0

    def narrow(self, mask: TokenMask | None, position: int) -> TokenMask | None:
        """Removes failed tokens from the mask. If none would remain, `backtrack` picks another position."""
        if self._unsafe is None and position not in self._positions:
            return mask
        tried = self._positions.setdefault(position, _Position())
        viable = (mask or self._vocabulary.all_tokens) - self._vocabulary.mask(tried.dead_ends)
        if self._unsafe:
            viable -= self._unsafe
        untried = viable - self._vocabulary.mask(tried.avoided)
        tried.is_exhausted, tried.is_blocked = untried.is_empty, viable.is_empty
        if tried.is_blocked:
            return mask
        return viable if tried.is_exhausted else untried

    def backtrack(self, output: Sequence[int], span: range, found: str, released_tokens: int) -> int:
        """Bans one of the tokens in `span`, the first if possible, and returns its position."""
        self._rollbacks += 1
        if self._rollbacks > _FREE_ROLLBACKS + _ROLLBACKS_PER_TOKEN * released_tokens:
            raise ConstraintError(f"The model keeps writing banned strings, last {found!r}. Ban fewer.")
        if found and len(span) == 1:
            self._ban_everywhere(found)
        position, is_dead_end = self._choose(span, released_tokens)
        if position < released_tokens:
            raise ConstraintError(f"The answer's format leaves no way around the banned string {found!r}.")
        self._positions = {at: p for at, p in self._positions.items() if released_tokens <= at <= position}
        tried = self._positions.setdefault(position, _Position())
        (tried.dead_ends if is_dead_end else tried.avoided).add(output[position])
        return position

    def _choose(self, span: range, released_tokens: int) -> tuple[int, bool]:
        """Returns the position to sample again, and whether its current token is a dead end."""
        for position in range(released_tokens, span.stop):
            tried = self._positions.get(position, _Position())
            if tried.is_blocked:
                return position - 1, True
        for position in range(max(span.start, released_tokens), span[-1]):
            tried = self._positions.get(position, _Position())
            if not tried.is_exhausted and len(tried.avoided) < _MAX_AVOIDED_PER_POSITION:
                return position, False
        return span[-1], True

    def _ban_everywhere(self, found: str) -> None:
        vocabulary = self._vocabulary
        unsafe = vocabulary.mask(vocabulary.ids_containing(found)) - vocabulary.mask(self._exempt_ids)
        self._unsafe = self._unsafe | unsafe if self._unsafe else unsafe
