"""Follows one sequence from the engine's outputs to the text that its client may see."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import msgspec

from backends.requests import FinishReason, Logprobs, Output, Request
from endpoints.openai.prompts import Prompt
from loaders.text.detokenizer import Detokenizer
from loaders.text.stop_strings import StopStrings
from loaders.text.tokenizer import Tokenizer

EosReason = Literal["stop_token", "stop_string", "max_new_tokens", "tool_call"]


class ScoredToken(msgspec.Struct):
    token_id: int
    offset: int  # of its first character in the choice's text
    logprobs: Logprobs | None  # None for the first token of an echoed prompt


class NumberedCall(msgspec.Struct):
    index: int
    id: str
    name: str
    arguments: str


class Parts(msgspec.Struct):
    """What was taken out of a chat reply's text."""

    reasoning: str
    calls: list[NumberedCall]
    has_called: bool  # in this delta or an earlier one
    is_legacy: bool


class Delta(msgspec.Struct):
    """What a choice has gained since it was last asked. Asked only at the end, that is all of it."""

    index: int
    text: str
    tokens: list[ScoredToken] | None
    finish_reason: FinishReason | None
    is_first: bool
    eos_reason: EosReason | None
    stop_str: str | None  # the stop string, or the text of the stop token
    parts: Parts | None = None


class Echo(msgspec.Struct):
    text: str
    offsets: list[int]  # of each token in `text`


def spell_prompt(prompt: Prompt, tokenizer: Tokenizer) -> Echo:
    ids, text = prompt.ids, prompt.text
    # A BOS that the tokenizer added is scored like any token, but is no part of the client's text.
    first_piece = tokenizer.piece(ids[0]).decode(errors="replace")
    added_bos = text is not None and ids[0] in tokenizer.special_ids and not text.startswith(first_piece)
    detokenizer = Detokenizer(tokenizer, hidden_ids=frozenset(), opens_text=True)
    pieces = [""] * added_bos + [detokenizer.add(token_id) for token_id in ids[added_bos:]]
    if text is None:
        text = "".join(pieces) + detokenizer.finish()
    return Echo(text, [min(offset, len(text)) for offset in accumulate(map(len, pieces[:-1]), initial=0)])


class Choice:
    """Tokens are judged one by one, so the result does not depend on how they were batched on the way."""

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        request: Request,
        tokenizer: Tokenizer,
        *,
        stops: Sequence[str],
        hidden_ids: frozenset[int],
        echo: Echo | None,
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.request = request
        self.stops = stops
        self.finish_reason: FinishReason | None = None
        self.completion_tokens = 0
        self.cached_tokens = 0
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, hidden_ids=hidden_ids, opens_text=prompt.opens_reply)
        self._matcher = StopStrings(stops) if stops else None
        self._echo = echo
        self._eos_reason: EosReason | None = None
        self._stop_str: str | None = None
        self._held = ""  # what the matcher has not released
        self._was_taken = False
        self._texts: list[str] = []  # released, and not yet taken
        self._tokens: list[ScoredToken] = []  # not yet taken; those of held-back text wait here too
        self._decoded_characters = 0
        self._taken_characters = 0

    def add(self, output: Output) -> None:
        if self.completion_tokens == 0:
            self.cached_tokens = output.cached_tokens
            if self._echo:
                self._add_prompt(self._echo, output.prompt_logprobs or [])
        text = ""
        if (token_id := output.token_id) is not None:
            self.completion_tokens += 1
            if output.finish_reason != "stop":  # an end token is counted, and never shown
                if output.logprobs is not None:
                    self._tokens.append(ScoredToken(token_id, self._decoded_characters, output.logprobs))
                text = self._detokenizer.add(token_id)
        if output.finish_reason:
            self.finish_reason = output.finish_reason
            self._eos_reason = "max_new_tokens"
            if output.finish_reason == "stop" and token_id is not None:
                self._eos_reason = "stop_token"
                self._stop_str = self._tokenizer.piece(token_id).decode(errors="replace")
            text += self._detokenizer.finish()
        self._decoded_characters += len(text)

        if matcher := self._matcher:
            unreleased = self._held + text
            text = matcher.add(text, may_stop=self.completion_tokens > self.request.min_tokens)
            self._held = unreleased[len(text) :]
            if matcher.found:
                self.finish_reason, self._eos_reason = "stop", "stop_string"
                self._stop_str = min(filter(self._held.startswith, self.stops), key=len)
            elif self.finish_reason:
                text += matcher.finish()
        self._texts.append(text)

    @property
    def untaken_scores(self) -> int:
        """How many logprobs the next delta may hold, which is what makes it slow to write."""
        return len(self._tokens) * (1 + (self.request.top_logprobs or 0))

    def take(self) -> Delta:
        text = "".join(self._texts)
        self._texts.clear()
        self._taken_characters += len(text)
        tokens = None if self.request.top_logprobs is None else self._take_tokens()
        is_first, self._was_taken = not self._was_taken, True
        return Delta(self.index, text, tokens, self.finish_reason, is_first, self._eos_reason, self._stop_str)

    def _take_tokens(self) -> list[ScoredToken]:
        """A token goes out with its text. Those that only spell a stop string never do."""
        count = len(self._tokens)
        if self._matcher and (self._matcher.found or not self.finish_reason):
            count = bisect_left(self._tokens, self._taken_characters, key=lambda token: token.offset)
            if not self._was_taken and self.request.score_prompt:
                count = max(count, len(self.prompt.ids))
        taken, self._tokens = self._tokens[:count], self._tokens[count:]
        return taken

    def _add_prompt(self, echo: Echo, scores: list[Logprobs]) -> None:
        if self.request.score_prompt:
            self._tokens += map(ScoredToken, self.prompt.ids, echo.offsets, [None, *scores])
        self._texts.append(echo.text)
        self._decoded_characters = len(echo.text)
