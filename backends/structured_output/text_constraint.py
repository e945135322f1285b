"""The one implementation of `Constraint`: a grammar, banned strings and a reasoning budget together."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from backends.protocol.requests import ConstraintSpec, Request
from backends.structured_output.banned_strings import Backtracker, BannedStringScanner, ScanState
from backends.structured_output.constraint import Constraint, ConstraintError, Review
from backends.structured_output.matcher import AnswerMatcher, GrammarMatcher, TimeBudget, compile_grammar
from backends.structured_output.reasoning import Phase, ReasoningState, ReasoningTracker
from backends.structured_output.token_mask import TokenMask
from backends.structured_output.vocabulary import Vocabulary
from loaders.sources.model_source import open_source

_GAP_TOKENS = 2  # line breaks that are allowed between the reasoning and the answer


class _State(NamedTuple):
    """The state after a prefix of the output. One is kept for each prefix, so that it can be rolled back."""

    reasoning: ReasoningState
    scan: ScanState = ScanState()
    markup: bytes = b""  # the header, or start of one, that the output ends with
    answer_tokens: int = 0  # consumed by the grammar
    left_grammar: bool = False  # whether the output can now only become the start tag
    gap_tokens: int = 0  # line breaks that are still allowed
    violation: range | None = None  # one of these tokens must be rolled back
    has_ended: bool = False


class CompiledConstraint:
    """What the sequences of one request share. Building it blocks for a while, and `create` does not."""

    def __init__(self, vocabulary: Vocabulary, spec: ConstraintSpec, stop_ids: frozenset[int]) -> None:
        self.vocabulary = vocabulary
        self.stop_ids = stop_ids
        self.non_stop = vocabulary.all_tokens - vocabulary.mask(stop_ids)
        self.tracker = ReasoningTracker(vocabulary, spec.reasoning) if spec.reasoning else None
        self.scanner = BannedStringScanner(spec.banned_strings) if spec.banned_strings else None
        # A stop token is never shown, and reasoning must be able to end.
        self.unscanned_ids = set(stop_ids)
        if spec.reasoning and len(end := vocabulary.encode_exact(spec.reasoning.end.encode())) == 1:
            self.unscanned_ids.update(end)
        self.markup = [header.encode() for header in spec.markup] if spec.banned_strings else []
        markup_ids = (vocabulary.encode_exact(header, read_special=True) for header in self.markup)
        self.exempt_ids = list(self.unscanned_ids.union(*markup_ids))

        grammars = [spec.grammar] if spec.grammar else []
        if spec.grammar and spec.opens_text and vocabulary.adds_prefix_space:
            grammars.append(f'start: " " text\ntext: %lark {{\n{spec.grammar}\n}}')
        self._parsers = [compile_grammar(vocabulary, grammar) for grammar in grammars]
        self._budget = TimeBudget()

    def create(self, max_tokens: int) -> Constraint:
        matchers = [
            GrammarMatcher(self.vocabulary, parser, self.stop_ids, self._budget) for parser in self._parsers
        ]
        answer = AnswerMatcher(self.vocabulary, *matchers) if matchers else None
        return TextConstraint(self, answer, max_tokens)


class TextConstraint:
    def __init__(self, shared: CompiledConstraint, answer: AnswerMatcher | None, max_tokens: int) -> None:
        self._shared = shared
        self._vocabulary = shared.vocabulary
        self._tracker = shared.tracker
        self._answer = answer
        self._max_tokens = max_tokens
        self._backtracker = Backtracker(shared.vocabulary, shared.exempt_ids)
        self._tokens: list[int] = []
        initial = self._tracker.initial_state if self._tracker else ReasoningState(Phase.ANSWER)
        self._states = [_State(initial)]
        self._released_tokens = 0

    def token_mask(self, output: Sequence[int]) -> TokenMask | None:
        state = self._sync(output)
        if state.violation or state.has_ended or len(output) >= self._max_tokens:
            return None
        if self._tracker and (forced_id := self._tracker.forced_id(state.reasoning)) is not None:
            return self._vocabulary.mask([forced_id])
        mask = self._grammar_mask(self._answer, state, len(output)) if self._answer else None
        return self._backtracker.narrow(mask, len(output))

    def review(self, output: Sequence[int], finished: bool) -> Review:
        state, released = self._sync(output), self._released_tokens
        if state.violation:
            kept_tokens = self._backtracker.backtrack(output, state.violation, state.scan.found, released)
            return Review(kept_tokens, released)
        is_holding = state.scan.origins and not finished
        safe_tokens = state.scan.origins[0] if is_holding else len(output)
        self._released_tokens = max(released, safe_tokens)
        return Review(len(output), self._released_tokens)

    def _grammar_mask(self, answer: AnswerMatcher, state: _State, position: int) -> TokenMask | None:
        if state.reasoning.phase is Phase.REASONING:
            return self._shared.non_stop
        mask = self._vocabulary.mask([]) if state.left_grammar else answer.token_mask(position == 0)
        if self._tracker and state.reasoning.phase is Phase.UNDECIDED:
            mask |= self._vocabulary.mask(self._tracker.opening_ids(state.reasoning))
        if state.gap_tokens:
            mask |= self._vocabulary.line_breaks & self._shared.non_stop
        if mask.is_empty:
            raise ConstraintError("The answer's format needs a token that this request rules out.")
        return mask

    def _sync(self, output: Sequence[int]) -> _State:
        """Rolls back and advances to `output`. Released tokens never change, so they are not compared."""
        common = min(len(output), len(self._tokens))
        same = min(self._released_tokens, common)
        while same < common and output[same] == self._tokens[same]:
            same += 1
        if self._states[same].reasoning.phase is Phase.UNDECIDED and same < len(self._tokens):
            same = 0  # The grammar was reset if reasoning began after these tokens.
        del self._tokens[same:], self._states[same + 1 :]
        if self._answer:
            self._answer.rollback(self._states[-1].answer_tokens)
        for position in range(same, len(output)):
            self._states.append(self._advance(self._states[-1], output[position], position))
            self._tokens.append(output[position])
        return self._states[-1]

    def _advance(self, state: _State, token_id: int, position: int) -> _State:
        if state.violation or state.has_ended:
            return state
        before = state.reasoning
        reasoning = self._tracker.advance(before, token_id) if self._tracker else before
        has_ended = token_id in self._shared.stop_ids
        if has_ended or reasoning != before:
            state = state._replace(reasoning=reasoning, has_ended=has_ended)
        if self._shared.markup:
            state = state._replace(markup=self._advance_markup(state.markup, token_id))
        if state.markup or (self._tracker and self._tracker.forced_id(before) is not None):
            state = state._replace(scan=ScanState())
        elif self._shared.scanner and token_id not in self._shared.unscanned_ids:
            scan = self._shared.scanner.advance(state.scan, self._vocabulary.texts[token_id], position)
            violation = range(scan.origins[0], position + 1) if scan.found else None
            state = state._replace(scan=scan, violation=violation)
        if not self._answer or state.violation:
            return state
        return self._advance_grammar(self._answer, state, before.phase, token_id, position)

    def _advance_markup(self, markup: bytes, token_id: int) -> bytes:
        """A header starts at a special token, and goes on for as long as the tokens spell it."""
        is_special = token_id in self._vocabulary.special_ids
        text = (b"" if is_special else markup) + self._vocabulary.pieces[token_id]
        is_markup = (is_special or markup) and any(header.startswith(text) for header in self._shared.markup)
        return text if is_markup else b""

    def _advance_grammar(
        self, answer: AnswerMatcher, state: _State, before: Phase, token_id: int, position: int
    ) -> _State:
        phase = state.reasoning.phase
        if Phase.REASONING in (before, phase):
            if phase is Phase.ANSWER and state.reasoning.tail.strip():  # The end tag ends mid-token.
                return state._replace(violation=range(position, position + 1))
            gap_tokens = _GAP_TOKENS if phase is Phase.ANSWER else 0
            answer.rollback(0)
            return state._replace(answer_tokens=0, left_grammar=False, gap_tokens=gap_tokens)
        if not state.left_grammar and answer.consume(token_id, position == 0):
            return state._replace(answer_tokens=answer.num_consumed, gap_tokens=0)
        if state.gap_tokens and token_id in self._vocabulary.line_breaks:
            return state._replace(gap_tokens=state.gap_tokens - 1)
        if phase is Phase.UNDECIDED:
            return state._replace(left_grammar=True)
        raise ConstraintError("The answer's format needs a token that this request rules out.")


class ConstraintFactory:
    """Construction and `compile` both block for a while. Threads may share a factory."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        source = open_source(folder)
        self._vocabulary = Vocabulary(source.load_tokenizer(source.read_tokenizer_config()), vocab_size)

    def compile(self, request: Request) -> CompiledConstraint:
        spec = request.constraint or ConstraintSpec()
        return CompiledConstraint(self._vocabulary, spec, request.stop_token_ids)
