"""Tells reasoning from the answer that follows it, token by token."""

import enum
from typing import NamedTuple

from backends.guides.rules import Reasoning
from backends.guides.vocabulary import Vocabulary

_LONGEST_LEAD_BYTES = 64  # of white space before the start tag


class Phase(enum.Enum):
    UNDECIDED = enum.auto()  # what there is may still become the start tag
    REASONING = enum.auto()
    ANSWER = enum.auto()


class Place(NamedTuple):
    phase: Phase
    tail: bytes = b""  # may be part of a tag. Right after the end tag, the rest of its token
    spent_tokens: int = 0


class ReasoningReader:
    """Tags are found by their text, since they may be special tokens, plain ones, or several."""

    def __init__(self, vocabulary: Vocabulary, reasoning: Reasoning) -> None:
        self.first_place = Place(Phase.REASONING if reasoning.is_open else Phase.UNDECIDED)
        self._vocabulary = vocabulary
        self._reasoning = reasoning
        self._start = reasoning.start.encode()
        self._end = reasoning.end.encode()

    def after(self, place: Place, token_id: int) -> Place:
        if place.phase is Phase.ANSWER:
            return Place(Phase.ANSWER)
        text = place.tail + self._vocabulary.pieces[token_id]
        spent_tokens = place.spent_tokens + 1
        if place.phase is Phase.UNDECIDED:
            begun = text.lstrip()
            if not begun.startswith(self._start):
                may_open = self._start.startswith(begun) and len(text) - len(begun) <= _LONGEST_LEAD_BYTES
                return Place(Phase.UNDECIDED, text) if may_open else Place(Phase.ANSWER)
            text, spent_tokens = begun.removeprefix(self._start), 0
        _, end, rest = text.partition(self._end)
        if end:
            return Place(Phase.ANSWER, rest)
        return Place(Phase.REASONING, text[-len(self._end) :], spent_tokens)

    def opening_ids(self, place: Place) -> list[int]:
        """The token that goes on with the start tag."""
        rest = self._start[len(place.tail.lstrip()) :]
        return self._vocabulary.spell(rest, read_special=True)[:1]

    def forced_id(self, place: Place) -> int | None:
        budget_tokens, closing_ids = self._reasoning.budget_tokens, self._reasoning.closing_ids
        if place.phase is not Phase.REASONING or budget_tokens is None:
            return None
        written = place.spent_tokens - budget_tokens
        return closing_ids[written] if 0 <= written < len(closing_ids) else None
