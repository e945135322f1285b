"""Follows an answer through its grammar, with llguidance."""

import time

import numpy
from llguidance import LLMatcher, LLParserLimits

from backends.guides.interface import GuideError
from backends.guides.vocabulary import Mask, Vocabulary

# Every stream of the replica waits while a mask is computed. These are processor time.
_SPARE_S = 2.0
_EARNED_PER_MASK_S = 0.02


class Matcher:
    """An answer's stop token is never shown, so one may come only where the grammar is met without it."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, stop_ids: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._stop_ids = stop_ids
        self._stops = list(stop_ids)
        limits = LLParserLimits(verbose_errors=False)
        self._parser = LLMatcher(vocabulary.for_matchers, grammar, log_level=0, limits=limits)
        self._check()
        self._unused = self._parser.deep_copy()
        self._taken: list[int] = []
        self._spare_s = _SPARE_S

    def take(self, token_id: int) -> bool:
        """Whether the token may come next. If not, nothing changes."""
        if token_id in self._stop_ids:
            return self._parser.is_accepting() or self._is_last_word(token_id)
        is_taken = self._parser.try_consume_tokens([token_id]) == 1
        self._check()
        if is_taken:
            self._taken.append(token_id)
        return is_taken

    @property
    def taken_tokens(self) -> int:
        return len(self._taken)

    def cut_back(self, kept_tokens: int) -> None:
        if (dropped := len(self._taken) - kept_tokens) > 0:
            del self._taken[kept_tokens:]
            if not self._parser.rollback(dropped):  # some of Lark's options rule it out
                self._parser = self._unused.deep_copy()
                self._parser.consume_tokens(self._taken)
            self._check()

    def allowed(self) -> Mask:
        started_s = time.thread_time()
        bits = numpy.frombuffer(self._parser.compute_bitmask(), numpy.uint8)
        self._check()
        self._spare_s = min(_SPARE_S, self._spare_s + _EARNED_PER_MASK_S - (time.thread_time() - started_s))
        if self._spare_s < 0:
            raise GuideError("The answer's format takes too long to follow. Make it simpler.")
        size = self._vocabulary.size
        with_end = numpy.unpackbits(bits, count=size + 1, bitorder="little").view(numpy.bool_)
        mask, is_met = with_end[:size], bool(with_end[size])
        mask[self._stops] = [is_met or (mask[stop] and self._is_last_word(stop)) for stop in self._stops]
        if not mask.any():  # of text that must come, llguidance offers only the usual spelling
            mask[self._vocabulary.beginning(self._parser.compute_ff_bytes())] = True
            mask[self._stops] = False
        return mask

    def _is_last_word(self, stop_id: int) -> bool:
        """A grammar may itself end with a special token."""
        ending = [stop_id, self._vocabulary.end_id]
        return stop_id in self._vocabulary.special_ids and self._parser.validate_tokens(ending) == 2

    def _check(self) -> None:
        if self._parser.is_error():
            cause = self._parser.get_error().strip().partition("\n")[0][:300]
            if cause.startswith("NoExtension"):
                cause = "no token can follow what is written so far."
            raise GuideError(f"The answer cannot be held to its format: {cause}")
