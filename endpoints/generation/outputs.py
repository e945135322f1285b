"""Turns the engine's outputs into text: detokenization, stop strings, usage and metrics.

This code runs on the event loop for every token, so it sets the API's streaming throughput.
"""

import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Literal

import msgspec

from backends.protocol.requests import FinishReason, Logprobs, Output, Request
from backends.serving.generation import Generation
from backends.serving.totals import ModelTotals
from endpoints.generation.events import (
    Event,
    Finished,
    ReasoningDelta,
    TextDelta,
    Usage,
)
from endpoints.generation.prompts import Prompt
from loaders.tokenization.detokenizer import Detokenizer, StopStrings
from loaders.tokenization.tokenizer import Tokenizer

EosReason = Literal["stop_token", "stop_string", "max_new_tokens", "tool_call", "broken_tool_call"]


class TokenLogprobs(msgspec.Struct):
    token_id: int
    offset: int  # The position of its first character in the choice's text.
    logprobs: Logprobs | None  # None for the first token of an echoed prompt.


class ParsedParts(msgspec.Struct):
    """What was parsed out of a chat choice's text."""

    events: list[Event]  # Only the blocks of calls are marked. Neighbouring deltas are of different kinds.
    has_called: bool  # True if this delta or an earlier one had a tool call.
    is_legacy: bool

    @property
    def reasoning(self) -> str:
        return "".join([event.text for event in self.events if isinstance(event, ReasoningDelta)])


class Delta(msgspec.Struct):
    """What a choice has produced since the last `take`. Without streaming, one delta holds everything."""

    index: int
    text: str
    tokens: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    is_first: bool
    eos_reason: EosReason | None
    stop_str: str | None  # The stop string, or the text of the stop token.
    parts: ParsedParts | None = None

    @property
    def events(self) -> list[Event]:
        if self.parts:
            return self.parts.events
        return [TextDelta(self.text)] if self.text else []


class Echo(msgspec.Struct):
    text: str
    offsets: list[int]  # The position of each token in `text`.


def echo_prompt(prompt: Prompt, tokenizer: Tokenizer) -> Echo:
    ids, text = prompt.ids, prompt.text
    # A BOS that the tokenizer added gets a logprob like any token, but is not part of the client's text.
    first_piece = tokenizer.piece(ids[0]).decode(errors="replace")
    added_bos = text is not None and ids[0] in tokenizer.special_ids and not text.startswith(first_piece)
    detokenizer = Detokenizer(tokenizer, hidden_ids=frozenset(), opens_text=True)
    pieces = [""] * added_bos + [detokenizer.add(token_id) for token_id in ids[added_bos:]]
    if text is None:
        text = "".join(pieces) + detokenizer.finish()
    return Echo(text, [min(offset, len(text)) for offset in accumulate(map(len, pieces[:-1]), initial=0)])


class StopMatcher:
    """Looks for stop strings, and knows which one it found."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._strings = StopStrings(stops)
        self._held = ""  # Text that is held back because it may be the start of a stop string.

    def add(self, text: str, *, may_stop: bool) -> str:
        unreleased = self._held + text
        text = self._strings.add(text, may_stop=may_stop)
        self._held = unreleased[len(text) :]
        if self._strings.found:
            self.found = min(filter(self._held.startswith, self._stops), key=len)
        return text

    def flush(self) -> str:
        self._held = ""
        return self._strings.finish()


class Choice:
    """The output of one sequence. Tokens are processed one by one, so batching never changes the result."""

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        request: Request,
        tokenizer: Tokenizer,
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
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, hidden_ids=hidden_ids, opens_text=prompt.starts_new_text)
        self._matcher = StopMatcher(stops) if stops else None
        self._echo = echo
        self._eos_reason: EosReason | None = None
        self._stop_str: str | None = None
        self._has_called = False
        self._was_taken = False
        self._texts: list[str] = []  # Text that is ready for the next `take`.
        self._tokens: list[TokenLogprobs] = []  # Logprobs not yet taken, including those of held text.
        self._safe_tokens = 0  # This many of those cannot be part of a stop string.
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
            if output.finish_reason != "stop":  # A stop token counts in usage, but is not shown.
                if output.logprobs is not None:
                    self._tokens.append(TokenLogprobs(token_id, self._decoded_characters, output.logprobs))
                text = self._detokenizer.add(token_id)
        if output.finish_reason:
            self.finish_reason = output.finish_reason
            self._eos_reason = "max_new_tokens"
            if output.finish_reason == "stop" and token_id is not None:
                self._eos_reason = "stop_token"
                self._stop_str = self._tokenizer.piece(token_id).decode(errors="replace")
            text += self._detokenizer.finish()
        self._add_text(text)

    def _add_text(self, text: str) -> None:
        self._decoded_characters += len(text)
        self._texts.append(self._until_stop(self._matcher, text) if self._matcher else text)

    def _until_stop(self, matcher: StopMatcher, text: str, *, may_flush: bool = True) -> str:
        """Returns the text that is known to precede any stop string. Finding one finishes the choice."""
        text = matcher.add(text, may_stop=self.completion_tokens > self.request.min_tokens)
        if matcher.found:
            self.finish_reason, self._eos_reason, self._stop_str = "stop", "stop_string", matcher.found
        elif self.finish_reason and may_flush:
            text += matcher.flush()
        return text

    def finished(self) -> Finished:
        usage = Usage(len(self.prompt.ids), self.cached_tokens, self.completion_tokens, self.reasoning_tokens)
        if self.finish_reason != "stop":
            return Finished("length", usage)
        stop_string = self._stop_str if self._eos_reason == "stop_string" else None
        return Finished("tool_calls" if self._has_called else "stop", usage, stop_string)

    @property
    def pending_text(self) -> str:
        return "".join(self._texts)

    @property
    def pending_logprobs(self) -> int:
        """The number of logprobs that the next delta may hold. They dominate the time to encode it."""
        return len(self._tokens) * (1 + (self.request.top_logprobs or 0))

    def take(self) -> Delta:
        text = "".join(self._texts)
        self._texts.clear()
        self._taken_characters += len(text)
        tokens = None if self.request.top_logprobs is None else self._take_tokens()
        is_first, self._was_taken = not self._was_taken, True
        return Delta(self.index, text, tokens, self.finish_reason, is_first, self._eos_reason, self._stop_str)

    def _take_tokens(self) -> list[TokenLogprobs]:
        """A token's logprobs are sent with its text, so those of a stop string are never sent."""
        count = len(self._tokens)
        if self._matcher and (self._eos_reason == "stop_string" or not self.finish_reason):
            count = bisect_left(
                self._tokens, self._taken_characters, self._safe_tokens, key=lambda token: token.offset
            )
        self._safe_tokens = 0
        taken, self._tokens = self._tokens[:count], self._tokens[count:]
        return taken

    def _add_prompt(self, echo: Echo, scores: list[Logprobs]) -> None:
        if self.request.score_prompt:
            self._tokens += map(TokenLogprobs, self.prompt.ids, echo.offsets, [None, *scores])
            self._safe_tokens = len(self._tokens)
        self._texts.append(echo.text)
        self._decoded_characters = len(echo.text)


class RequestMetrics:
    """Adds a request to its model's totals. Like `usage`, it counts each prompt once and ends at a stop."""

    def __init__(self, totals: ModelTotals, received_s: float, choices: int, choices_per_prompt: int) -> None:
        self._totals = totals
        self._choices_per_prompt = choices_per_prompt
        self._counted_tokens = [0] * choices
        self._last_output_s = [received_s] * choices

    def record(self, updated: Iterable[Choice], now_s: float) -> None:
        totals = self._totals
        for choice in updated:
            index = choice.index
            counted, elapsed_s = self._counted_tokens[index], now_s - self._last_output_s[index]
            tokens = choice.completion_tokens - counted
            self._counted_tokens[index], self._last_output_s[index] = choice.completion_tokens, now_s
            totals.generated_tokens += tokens
            if not counted:
                self._record_first_output(choice, tokens, elapsed_s)
            elif tokens:
                totals.inter_token_latency.add(elapsed_s, tokens)

    def _record_first_output(self, choice: Choice, tokens: int, elapsed_s: float) -> None:
        totals = self._totals
        if choice.index % self._choices_per_prompt == 0:
            totals.prompt_tokens += len(choice.prompt.ids)
            totals.cached_tokens += choice.cached_tokens
        if tokens:
            totals.time_to_first_token.add(elapsed_s)
        if tokens > 1:
            totals.inter_token_latency.add(0.0, tokens - 1)


class ChoiceGroup:
    """All the choices of one HTTP request: `n` for each of its prompts."""

    def __init__(self, choices: list[Choice], choices_per_prompt: int) -> None:
        self.choices = choices
        self.choices_per_prompt = choices_per_prompt
        self._prompts_in_prefill = set(range(len(choices) // choices_per_prompt))
        self._submitted_s = self._prefill_done_s = self._last_output_s = 0.0
        self._first_output_s: float | None = None
        self._first_tokens = 0  # Their time cannot be separated from prefill, so the decode rate omits them.
        self._metrics: RequestMetrics  # Set by `start`.

    @property
    def requests(self) -> list[Request]:
        return [choice.request for choice in self.choices]

    def start(self, totals: ModelTotals, received_s: float) -> None:
        """Starts the clock. Call it when the requests are submitted."""
        self._metrics = RequestMetrics(totals, received_s, len(self.choices), self.choices_per_prompt)
        self._submitted_s = time.monotonic()

    def process_outputs(self, outputs: list[tuple[int, Output]], generation: Generation) -> list[Choice]:
        """Passes the engine's outputs to their choices, and returns the choices that were updated."""
        updated: dict[int, Choice] = {}
        for index, output in outputs:
            choice = self.choices[index]
            if choice.finish_reason is None:  # The engine runs a few tokens past a stop string.
                choice.add(output)
                updated[index] = choice
                if choice.finish_reason is not None:
                    generation.cancel(index)

        self._last_output_s = now_s = time.monotonic()
        self._metrics.record(updated.values(), now_s)
        if self._prompts_in_prefill:
            self._prompts_in_prefill -= {index // self.choices_per_prompt for index in updated}
            self._prefill_done_s = now_s
            if self._first_output_s is None:
                self._first_output_s = now_s
                self._first_tokens = sum(choice.completion_tokens for choice in updated.values())
        return list(updated.values())

    def usage(self) -> dict[str, object]:
        """Returns OpenAI's token counts and TabbyAPI's timings. Call it after every choice has finished."""
        once_per_prompt = self.choices[:: self.choices_per_prompt]
        prompt_tokens = sum(len(choice.prompt.ids) for choice in once_per_prompt)
        cached_tokens = sum(choice.cached_tokens for choice in once_per_prompt)
        completion_tokens = sum(choice.completion_tokens for choice in self.choices)
        prompt_s = self._prefill_done_s - self._submitted_s
        completion_s = self._last_output_s - (self._first_output_s or self._last_output_s)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "prompt_time": round(prompt_s, 6),
            "completion_time": round(completion_s, 6),
            "total_time": round(self._last_output_s - self._submitted_s, 6),
            "prompt_tokens_per_sec": _rate(prompt_tokens - cached_tokens, prompt_s),
            "completion_tokens_per_sec": _rate(completion_tokens - self._first_tokens, completion_s),
        }


def _rate(tokens: int, elapsed_s: float) -> float:
    return round(tokens / elapsed_s, 2) if elapsed_s > 0 else 0.0
