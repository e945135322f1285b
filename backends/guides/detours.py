"""Remembers which tokens led to a banned string, so that the next attempt goes another way."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from backends.guides.interface import GuideError
from backends.guides.vocabulary import Mask, Vocabulary

_FREE_REWINDS = 256
_REWINDS_PER_TOKEN = 8  # that each released token earns
_SHUNNED_PER_POSITION = 32  # then a later token of the string is banned, which costs less to draw again


@dataclass
class _Fork:
    """What is known of one position, given the tokens before it."""

    shunned: set[int] = field(default_factory=set)  # began a banned string, but might go on otherwise
    doomed: set[int] = field(default_factory=set)  # cannot but lead to one
    is_narrow: bool = False  # the grammar left only tokens of those two kinds
    is_blocked: bool = False  # it left only doomed ones


class Detours:
    def __init__(self, vocabulary: Vocabulary, exempt_ids: list[int]) -> None:
        self._vocabulary = vocabulary
        self._exempt_ids = exempt_ids
        self._forks: dict[int, _Fork] = {}
        self._harmless: Mask | None = None  # false for tokens that hold a whole banned string
        self._rewinds = 0

    def narrow(self, mask: Mask | None, position: int) -> Mask | None:
        """Where nothing would be left, the bans give way, and `rewind` turns to another position."""
        if self._harmless is None and position not in self._forks:
            return mask
        fork = self._forks.setdefault(position, _Fork())
        viable = ~self._vocabulary.mask(list(fork.doomed))
        for other in (mask, self._harmless):
            if other is not None:
                viable &= other
        untried = viable.copy()
        untried[list(fork.shunned)] = False
        fork.is_narrow, fork.is_blocked = not untried.any(), not viable.any()
        if fork.is_blocked:
            return mask
        return viable if fork.is_narrow else untried

    def rewind(self, output: Sequence[int], span: range, found: str, released_tokens: int) -> int:
        """Ban one of the tokens in `span`, the first if possible, and return its position."""
        self._rewinds += 1
        if self._rewinds > _FREE_REWINDS + _REWINDS_PER_TOKEN * released_tokens:
            raise GuideError(f"The model keeps writing banned strings, last {found!r}. Ban fewer.")
        if found and len(span) == 1:
            self._ban_everywhere(found)
        position, is_doomed = self._choose(span, released_tokens)
        if position < released_tokens:
            raise GuideError(f"The answer's format leaves no way around the banned string {found!r}.")
        self._forks = {at: fork for at, fork in self._forks.items() if released_tokens <= at <= position}
        fork = self._forks.setdefault(position, _Fork())
        (fork.doomed if is_doomed else fork.shunned).add(output[position])
        return position

    def _choose(self, span: range, released_tokens: int) -> tuple[int, bool]:
        for position in range(released_tokens, span.stop):
            fork = self._forks.get(position, _Fork())
            if fork.is_blocked:
                return position - 1, True
        for position in range(max(span.start, released_tokens), span[-1]):
            fork = self._forks.get(position, _Fork())
            if not fork.is_narrow and len(fork.shunned) < _SHUNNED_PER_POSITION:
                return position, False
        return span[-1], True

    def _ban_everywhere(self, found: str) -> None:
        if self._harmless is None:
            self._harmless = ~self._vocabulary.mask([])
        self._harmless[self._vocabulary.holding(found)] = False
        self._harmless[self._exempt_ids] = True
