"""Remembers which tokens led to a banned string, so that the next attempt goes another way."""

from collections.abc import Sequence

from backends.guides.interface import GuideError
from backends.guides.vocabulary import Mask, Vocabulary

_FREE_REWINDS = 256
_REWINDS_PER_TOKEN = 8  # that each released token earns
_BANS_PER_POSITION = 32  # then a later token of the string is banned, which costs less to draw again


class Detours:
    def __init__(self, vocabulary: Vocabulary, exempt_ids: list[int]) -> None:
        self._vocabulary = vocabulary
        self._exempt_ids = exempt_ids
        self._bans: dict[int, set[int]] = {}  # by position, given the tokens before it
        self._dead_ends: set[int] = set()  # positions at which every choice was banned
        self._harmless: Mask | None = None  # false for tokens that hold a whole banned string
        self._rewinds = 0

    def narrow(self, mask: Mask | None, position: int) -> Mask | None:
        """Where nothing would be left, the bans give way, and `rewind` looks further on."""
        harmless = mask
        if self._harmless is not None:
            harmless = self._harmless if mask is None else mask & self._harmless
        narrowed = harmless
        if bans := self._bans.get(position):
            untried = ~self._vocabulary.mask(list(bans))
            narrowed = untried if harmless is None else harmless & untried
        if narrowed is mask or narrowed is None or narrowed.any():
            return narrowed
        self._dead_ends.add(position)
        return harmless if harmless is not None and harmless.any() else mask

    def rewind(self, output: Sequence[int], span: range, found: str, released_tokens: int) -> int:
        """Ban one of the tokens in `span`, the first if possible, and return its position."""
        self._rewinds += 1
        if self._rewinds > _FREE_REWINDS + _REWINDS_PER_TOKEN * released_tokens:
            raise GuideError(f"The model keeps writing banned strings, last {found!r}. Ban fewer.")
        for position in range(max(span.start, released_tokens), span.stop):
            token_id, bans = output[position], self._bans.get(position, set())
            if position in self._dead_ends and token_id in bans:
                continue
            if len(bans) < _BANS_PER_POSITION or position == span[-1]:
                if found and len(span) == 1:
                    self._ban_everywhere(found)
                kept = range(released_tokens, position + 1)
                self._bans = {place: self._bans[place] for place in self._bans if place in kept}
                self._bans[position] = bans | {token_id}
                self._dead_ends = {place for place in self._dead_ends if place in kept}
                return position
        raise GuideError(f"The answer's format leaves no way around the banned string {found!r}.")

    def _ban_everywhere(self, found: str) -> None:
        harmless = ~self._vocabulary.mask([]) if self._harmless is None else self._harmless.copy()
        harmless[self._vocabulary.holding(found)] = False
        harmless[self._exempt_ids] = True
        self._harmless = harmless
