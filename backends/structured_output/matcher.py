"""Matches an answer against its grammar token by token, with llguidance."""

import time
from collections.abc import Callable

from llguidance import LLMatcher, LLParserLimits

from backends.structured_output.constraint import ConstraintError, Result
from backends.structured_output.token_mask import TokenMask, mask_bytes
from backends.structured_output.vocabulary import Vocabulary

_MAX_BUDGET_S = 2.0
_BUDGET_PER_MASK_S = 0.02


class TimeBudget:
    """The CPU time that all the matchers of one request may still take.

    Each mask refills it a little, so only a grammar that stays slow uses it up.
    """

    def __init__(self) -> None:
        self._left_s = _MAX_BUDGET_S

    def spend(self, work: Callable[[], Result], refill_s: float = 0.0) -> Result:
        if self._left_s < 0:
            raise ConstraintError("The answer's format takes too long to follow. Make it simpler.")
        started_s = time.thread_time()
        result = work()
        spent_s = time.thread_time() - started_s
        self._left_s = min(_MAX_BUDGET_S, self._left_s + refill_s - spent_s)
        return result


def compile_grammar(vocabulary: Vocabulary, grammar: str) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    parser = LLMatcher(vocabulary.llg_tokenizer, grammar, log_level=0, limits=limits)
    _raise_if_failed(parser)
    return parser


def _raise_if_failed(parser: LLMatcher) -> None:
    if parser.is_error():
        cause = parser.get_error().strip().partition("\n")[0][:300]
        if cause.startswith("NoExtension"):
            cause = "no token can follow what is written so far."
        raise ConstraintError(f"The answer cannot be held to its format: {cause}")


def _set_bit(bits: bytearray, index: int, value: bool) -> None:
    bits[index // 8] = bits[index // 8] & ~(1 << index % 8) | value << index % 8


class GrammarMatcher:
    """A stop token is never shown, so it is allowed only where the text is complete without it."""

    def __init__(
        self, vocabulary: Vocabulary, compiled: LLMatcher, stop_ids: frozenset[int], budget: TimeBudget
    ) -> None:
        self._vocabulary = vocabulary
        self._stop_ids = stop_ids
        self._initial = compiled
        self._parser = compiled.deep_copy()  # Copies share the grammar and its lexer, so this is quick.
        self._consumed: list[int] = []
        self._budget = budget

    def consume(self, token_id: int) -> bool:
        """Returns False, and changes nothing, if the grammar does not allow the token."""
        if token_id in self._stop_ids:
            return self._parser.is_accepting() or self._ends_grammar(token_id)
        is_consumed = self._budget.spend(lambda: self._parser.try_consume_tokens([token_id])) == 1
        _raise_if_failed(self._parser)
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
                self._budget.spend(lambda: self._parser.consume_tokens(self._consumed))
            _raise_if_failed(self._parser)

    def token_mask(self) -> TokenMask:
        """Changes single bits in Python, since numpy would hand the GIL to another thread at each call."""
        parsed = TokenMask(self._budget.spend(self._parser.compute_bitmask, refill_s=_BUDGET_PER_MASK_S))
        _raise_if_failed(self._parser)
        vocabulary, bits = self._vocabulary, bytearray(parsed.bits)
        if is_complete := vocabulary.end_id in parsed:
            _set_bit(bits, vocabulary.end_id, False)
        for stop_id in self._stop_ids:
            if is_complete or stop_id in parsed:
                _set_bit(bits, stop_id, is_complete or self._ends_grammar(stop_id))
        del bits[mask_bytes(vocabulary.size) :]
        mask = TokenMask(bytes(bits))
        if mask.is_empty:  # llguidance allows only the canonical tokens of forced text, which may be stops.
            return vocabulary.mask(
                set(vocabulary.prefix_ids(self._parser.compute_ff_bytes())) - self._stop_ids
            )
        return mask

    def _ends_grammar(self, stop_id: int) -> bool:
        """A grammar may itself end with a special token."""
        ending = [stop_id, self._vocabulary.end_id]
        return stop_id in self._vocabulary.special_ids and self._parser.validate_tokens(ending) == 2


class AnswerMatcher:
    """Matches the text that the client sees, which lacks SentencePiece's prefix space.

    If the first token starts with a space, the answer follows `spaced`: the same grammar after one space.
    """

    def __init__(
        self, vocabulary: Vocabulary, plain: GrammarMatcher, spaced: GrammarMatcher | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self._plain = self._matcher = plain
        self._spaced = spaced

    @property
    def num_consumed(self) -> int:
        return self._matcher.num_consumed

    def consume(self, token_id: int, is_first_token: bool) -> bool:
        if self._spaced and not self.num_consumed:
            loses_space = is_first_token and token_id in self._vocabulary.space_led
            self._matcher = self._spaced if loses_space else self._plain
        return self._matcher.consume(token_id)

    def rollback(self, kept_tokens: int) -> None:
        self._matcher.rollback(kept_tokens)

    def token_mask(self, is_first_token: bool) -> TokenMask:
        if self.num_consumed:
            return self._matcher.token_mask()
        mask = self._plain.token_mask()
        if self._spaced and is_first_token:
            space_led = self._vocabulary.space_led
            return (mask - space_led) | (self._spaced.token_mask() & space_led)
        return mask
