"""Tracks whether an output is in its reasoning or in its answer, and enforces the reasoning budget."""

import enum
from typing import NamedTuple

from backends.protocol.requests import ReasoningSpec
from backends.structured_output.vocabulary import Vocabulary

_MAX_LEADING_BYTES = 64  # of white space before the start tag


class Phase(enum.Enum):
    UNDECIDED = enum.auto()  # the output so far may still become the start tag
    REASONING = enum.auto()
    ANSWER = enum.auto()


class ReasoningState(NamedTuple):
    phase: Phase
    tail: bytes = b""  # what may be part of a tag; right after the end tag, the rest of its token
    spent_tokens: int = 0


class ReasoningTracker:
    """Tags are found by their text, since a tag may be one special token or several plain ones."""

    def __init__(self, vocabulary: Vocabulary, reasoning: ReasoningSpec) -> None:
        self.initial_state = ReasoningState(Phase.REASONING if reasoning.is_open else Phase.UNDECIDED)
        self._vocabulary = vocabulary
        self._reasoning = reasoning
        self._start = reasoning.start.encode()
        self._end = reasoning.end.encode()

    def advance(self, state: ReasoningState, token_id: int) -> ReasoningState:
        if state.phase is Phase.ANSWER:
            return ReasoningState(Phase.ANSWER)
        text = state.tail + self._vocabulary.pieces[token_id]
        spent_tokens = state.spent_tokens + 1
        if state.phase is Phase.UNDECIDED:
            stripped = text.lstrip()
            if not stripped.startswith(self._start):
                leading_bytes = len(text) - len(stripped)
                may_open = self._start.startswith(stripped) and leading_bytes <= _MAX_LEADING_BYTES
                return ReasoningState(Phase.UNDECIDED, text) if may_open else ReasoningState(Phase.ANSWER)
            text, spent_tokens = stripped.removeprefix(self._start), 0
        _, end, rest = text.partition(self._end)
        if end:
            return ReasoningState(Phase.ANSWER, rest)
        return ReasoningState(Phase.REASONING, text[-len(self._end) :], spent_tokens)

    def opening_ids(self, state: ReasoningState) -> list[int]:
        """Returns the token that continues the start tag, if there is one."""
        rest = self._start[len(state.tail.lstrip()) :]
        return self._vocabulary.encode_exact(rest, read_special=True)[:1]

    def forced_id(self, state: ReasoningState) -> int | None:
        budget_tokens, closing_ids = self._reasoning.budget_tokens, self._reasoning.closing_ids
        if state.phase is not Phase.REASONING or budget_tokens is None:
            return None
        index = state.spent_tokens - budget_tokens
        return closing_ids[index] if 0 <= index < len(closing_ids) else None
