"""Matches an answer against its grammar token by token, with llguidance."""

import time

import numpy
from llguidance import LLMatcher, LLParserLimits

from backends.structured_output.constraint import ConstraintError, Mask
from backends.structured_output.vocabulary import Vocabulary

# The whole batch waits while a mask is computed, so a matcher has a CPU time budget that each mask refills.
_MAX_BUDGET_S = 2.0
_BUDGET_PER_MASK_S = 0.02


class GrammarMatcher:
    """A stop token is never shown, so it is allowed only where the text is complete without it."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, stop_ids: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._stop_ids = stop_ids
        self._stops = list(stop_ids)
        limits = LLParserLimits(verbose_errors=False)
        self._parser = LLMatcher(vocabulary.llg_tokenizer, grammar, log_level=0, limits=limits)
        self._raise_if_failed()
        self._initial = self._parser.deep_copy()
        self._consumed: list[int] = []
        self._budget_s = _MAX_BUDGET_S

    def consume(self, token_id: int) -> bool:
        """Returns False, and changes nothing, if the grammar does not allow the token."""
        if token_id in self._stop_ids:
            return self._parser.is_accepting() or self._ends_grammar(token_id)
        is_consumed = self._parser.try_consume_tokens([token_id]) == 1
        self._raise_if_failed()
        if is_consumed:
            self._consumed.append(token_id)
        return is_consumed

    @property
    def num_consumed(self) -> int:
        return len(self._consumed)

    def rollback(self, kept_tokens: int) -> None:
        if (dropped := len(self._consumed) - kept_tokens) > 0:
            del self._consumed[kept_tokens:]
            if not self._parser.rollback(dropped):  # Some Lark options do not support rollback.
                self._parser = self._initial.deep_copy()
                self._parser.consume_tokens(self._consumed)
            self._raise_if_failed()

    def token_mask(self) -> Mask:
        started_s = time.thread_time()
        bits = numpy.frombuffer(self._parser.compute_bitmask(), numpy.uint8)
        self._raise_if_failed()
        spent_s = time.thread_time() - started_s
        self._budget_s = min(_MAX_BUDGET_S, self._budget_s + _BUDGET_PER_MASK_S - spent_s)
        if self._budget_s < 0:
            raise ConstraintError("The answer's format takes too long to follow. Make it simpler.")
        size = self._vocabulary.size
        with_end = numpy.unpackbits(bits, count=size + 1, bitorder="little").view(numpy.bool_)
        mask, is_complete = with_end[:size], bool(with_end[size])
        mask[self._stops] = [is_complete or (mask[stop] and self._ends_grammar(stop)) for stop in self._stops]
        if not mask.any():  # llguidance allows only the canonical tokens of forced text, which may be stops.
            mask[self._vocabulary.prefix_ids(self._parser.compute_ff_bytes())] = True
            mask[self._stops] = False
        return mask

    def _ends_grammar(self, stop_id: int) -> bool:
        """A grammar may itself end with a special token."""
        ending = [stop_id, self._vocabulary.end_id]
        return stop_id in self._vocabulary.special_ids and self._parser.validate_tokens(ending) == 2

    def _raise_if_failed(self) -> None:
        if self._parser.is_error():
            cause = self._parser.get_error().strip().partition("\n")[0][:300]
            if cause.startswith("NoExtension"):
                cause = "no token can follow what is written so far."
            raise ConstraintError(f"The answer cannot be held to its format: {cause}")


class AnswerMatcher:
    """Matches the text that the client sees, which lacks SentencePiece's prefix space.

    If the first token starts with a space, the answer follows `spaced`: the same grammar after one space.
    """

    def __init__(self, vocabulary: Vocabulary, plain: GrammarMatcher, spaced: GrammarMatcher | None) -> None:
        self._vocabulary = vocabulary
        self._plain = self._matcher = plain
        self._spaced = spaced

    @property
    def num_consumed(self) -> int:
        return self._matcher.num_consumed

    def consume(self, token_id: int, is_first_token: bool) -> bool:
        if self._spaced and not self.num_consumed:
            loses_space = is_first_token and self._vocabulary.starts_with_space[token_id]
            self._matcher = self._spaced if loses_space else self._plain
        return self._matcher.consume(token_id)

    def rollback(self, kept_tokens: int) -> None:
        self._matcher.rollback(kept_tokens)

    def token_mask(self, is_first_token: bool) -> Mask:
        if self.num_consumed:
            return self._matcher.token_mask()
        mask = self._plain.token_mask()
        if self._spaced and is_first_token:
            spaced = self._vocabulary.starts_with_space
            return (mask & ~spaced) | (self._spaced.token_mask() & spaced)
        return mask
