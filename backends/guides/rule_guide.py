"""Holds one sequence to all of its rules at once."""

from collections.abc import Sequence
from typing import NamedTuple

from backends.guides.answer import Answer
from backends.guides.banned_strings import BannedStrings, Watch
from backends.guides.detours import Detours
from backends.guides.interface import GuideError, Review
from backends.guides.reasoning import Phase, Place, ReasoningReader
from backends.guides.rules import Rules
from backends.guides.vocabulary import Mask, Vocabulary
from backends.requests import Request

_GAP_TOKENS = 2  # of line breaks, which models write between their reasoning and their answer


class _State(NamedTuple):
    """After some number of tokens."""

    place: Place
    watch: Watch = Watch()
    answer_tokens: int = 0  # that the grammar has taken
    left_grammar: bool = False  # for the start tag
    gap_tokens: int = 0  # that may still come
    fault: range | None = None  # one of these tokens must be taken back
    has_ended: bool = False


class RuleGuide:
    def __init__(self, vocabulary: Vocabulary, request: Request, rules: Rules, answer: Answer | None) -> None:
        self._vocabulary = vocabulary
        self._request = request
        self._answer = answer
        self._reader = ReasoningReader(vocabulary, rules.reasoning) if rules.reasoning else None
        self._banned = BannedStrings(rules.banned_strings) if rules.banned_strings else None
        # A stop token is never shown, and reasoning must be able to end.
        self._unread_ids = set(request.stop_token_ids)
        if rules.reasoning and len(end := vocabulary.spell(rules.reasoning.end.encode())) == 1:
            self._unread_ids.update(end)
        self._detours = Detours(vocabulary, list(self._unread_ids))
        self._unending = ~vocabulary.mask(list(request.stop_token_ids))
        self._tokens: list[int] = []
        self._states = [_State(self._reader.first_place if self._reader else Place(Phase.ANSWER))]
        self._released_tokens = 0

    def allowed(self, output: Sequence[int]) -> Mask | None:
        state = self._follow(output)
        if state.fault or state.has_ended or len(output) >= self._request.max_tokens:
            return None
        if self._reader and (forced_id := self._reader.forced_id(state.place)) is not None:
            return self._vocabulary.mask([forced_id])
        mask = self._format_mask(self._answer, state, len(output)) if self._answer else None
        return self._detours.narrow(mask, len(output))

    def review(self, output: Sequence[int], finished: bool) -> Review:
        state = self._follow(output)
        if state.fault:
            kept_tokens = self._detours.rewind(output, state.fault, state.watch.found, self._released_tokens)
            return Review(kept_tokens, self._released_tokens)
        is_holding = state.watch.origins and not finished
        safe_tokens = state.watch.origins[0] if is_holding else len(output)
        self._released_tokens = max(self._released_tokens, safe_tokens)
        return Review(len(output), self._released_tokens)

    def _format_mask(self, answer: Answer, state: _State, position: int) -> Mask | None:
        if state.place.phase is Phase.REASONING:
            return self._unending
        mask = self._vocabulary.mask([]) if state.left_grammar else answer.allowed(position == 0)
        if self._reader and state.place.phase is Phase.UNDECIDED:
            mask[self._reader.opening_ids(state.place)] = True
        if state.gap_tokens:
            mask |= self._vocabulary.line_breaks & self._unending
        if not mask.any():
            raise GuideError("The answer's format needs a token that this request rules out.")
        return mask

    def _follow(self, output: Sequence[int]) -> _State:
        """Released tokens never change, so only those after them are compared."""
        common = min(len(output), len(self._tokens))
        same = min(self._released_tokens, common)
        while same < common and output[same] == self._tokens[same]:
            same += 1
        if self._states[same].place.phase is Phase.UNDECIDED and same < len(self._tokens):
            same = 0  # the grammar forgot these tokens if reasoning began after them
        del self._tokens[same:], self._states[same + 1 :]
        if self._answer:
            self._answer.cut_back(self._states[-1].answer_tokens)
        for position in range(same, len(output)):
            self._states.append(self._after(self._states[-1], output[position], position))
            self._tokens.append(output[position])
        return self._states[-1]

    def _after(self, state: _State, token_id: int, position: int) -> _State:
        if state.fault or state.has_ended:
            return state
        before = state.place
        place = self._reader.after(before, token_id) if self._reader else before
        state = state._replace(place=place, has_ended=token_id in self._request.stop_token_ids)
        if self._reader and self._reader.forced_id(before) is not None:
            state = state._replace(watch=Watch())
        elif self._banned and token_id not in self._unread_ids:
            watch = self._banned.after(state.watch, self._vocabulary.texts[token_id], position)
            fault = range(watch.origins[0], position + 1) if watch.found else None
            state = state._replace(watch=watch, fault=fault)
        if not self._answer or state.fault:
            return state
        return self._in_format(self._answer, state, before.phase, token_id, position)

    def _in_format(
        self, answer: Answer, state: _State, before: Phase, token_id: int, position: int
    ) -> _State:
        phase = state.place.phase
        if Phase.REASONING in (before, phase):
            if phase is Phase.ANSWER and state.place.tail.strip():  # the end tag's token began the answer
                return state._replace(fault=range(position, position + 1))
            gap_tokens = _GAP_TOKENS if phase is Phase.ANSWER else 0
            answer.cut_back(0)
            return state._replace(answer_tokens=0, left_grammar=False, gap_tokens=gap_tokens)
        if not state.left_grammar and answer.take(token_id, position == 0):
            return state._replace(answer_tokens=answer.taken_tokens, gap_tokens=0)
        if state.gap_tokens and self._vocabulary.line_breaks[token_id]:
            return state._replace(gap_tokens=state.gap_tokens - 1)
        if phase is Phase.UNDECIDED:
            return state._replace(left_grammar=True)
        raise GuideError("The answer's format needs a token that this request rules out.")
