"""Turns the engine's outputs into text: detokenization, stop strings, parsing, usage and metrics.

This code runs on the event loop for every token, so it sets the API's streaming throughput.
"""

import secrets
import string
import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Literal, Protocol

import msgspec

from backends.protocol.requests import FinishReason, Logprobs, Output, Request
from backends.serving.generation import Generation
from backends.serving.language_model import ServedModel
from backends.serving.totals import ModelTotals
from endpoints.generation.events import (
    BlockEnd,
    BlockStart,
    Event,
    Finished,
    ReasoningDelta,
    TextDelta,
    ToolArgumentsDelta,
    Usage,
)
from endpoints.generation.parsers.output_parser import OutputParser, ParserConfig
from endpoints.generation.parsers.registry import create_parser
from endpoints.generation.prompts import Prompt
from loaders.tokenization.detokenizer import Detokenizer, StopStrings
from loaders.tokenization.tokenizer import Tokenizer

_ID_CHARACTERS = string.ascii_letters + string.digits
EosReason = Literal["stop_token", "stop_string", "max_new_tokens", "tool_call"]


class TokenLogprobs(msgspec.Struct):
    token_id: int
    offset: int  # The position of its first character in the choice's text.
    logprobs: Logprobs | None  # None for the first token of an echoed prompt.


class IndexedToolCall(msgspec.Struct):
    index: int
    id: str
    name: str
    arguments: str


class ParsedParts(msgspec.Struct):
    """The reasoning and tool calls that were parsed out of a chat choice's text."""

    reasoning: str
    calls: list[IndexedToolCall]
    has_called: bool  # True if this delta or an earlier one had a tool call.
    is_legacy: bool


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
        parts = self.parts
        events: list[Event] = [ReasoningDelta(parts.reasoning)] if parts and parts.reasoning else []
        if self.text:
            events.append(TextDelta(self.text))
        for call in parts.calls if parts else ():
            events += [
                BlockStart("tool_call", call.name, call.id),
                ToolArgumentsDelta(call.arguments),
                BlockEnd(),
            ]
        return events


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


class _TextSource(Protocol):
    def add(self, token_id: int) -> str: ...

    def finish(self) -> str: ...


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
        self.cached_tokens = 0
        self._tokenizer = tokenizer
        self._detokenizer: _TextSource = Detokenizer(
            tokenizer, hidden_ids=hidden_ids, opens_text=prompt.starts_new_text
        )
        self._matcher = StopStrings(stops) if stops else None
        self._echo = echo
        self._eos_reason: EosReason | None = None
        self._stop_str: str | None = None
        self._held = ""  # Text that is held back because it may be the start of a stop string.
        self._was_taken = False
        self._texts: list[str] = []  # Text that is ready for the next `take`.
        self._tokens: list[TokenLogprobs] = []  # Logprobs not yet taken, including those of held text.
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
        if self._matcher and (self._matcher.found or not self.finish_reason):
            count = bisect_left(self._tokens, self._taken_characters, key=lambda token: token.offset)
            if not self._was_taken and self.request.score_prompt:
                count = max(count, len(self.prompt.ids))
        taken, self._tokens = self._tokens[:count], self._tokens[count:]
        return taken

    def _add_prompt(self, echo: Echo, scores: list[Logprobs]) -> None:
        if self.request.score_prompt:
            self._tokens += map(TokenLogprobs, self.prompt.ids, echo.offsets, [None, *scores])
        self._texts.append(echo.text)
        self._decoded_characters = len(echo.text)


class _ContentSource:
    """Decodes tokens and parses their text, and gives out only the content."""

    def __init__(self, detokenizer: _TextSource, parser: OutputParser) -> None:
        self._detokenizer = detokenizer
        self._parser = parser

    def add(self, token_id: int) -> str:
        self._parser.add(self._detokenizer.add(token_id))
        return self._parser.take_content()

    def finish(self) -> str:
        self._parser.add(self._detokenizer.finish(), is_last=True)
        return self._parser.take_content()


class ParsedChoice(Choice):
    """A choice whose text may hold reasoning or tool calls. It is a subclass so that others skip parsing.

    If the model's family has an output format, the text is parsed before stop strings are looked for, so that
    they match no header, reasoning or call. For other models they match anywhere.
    """

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        request: Request,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        hidden_ids: frozenset[int],
        config: ParserConfig,
    ) -> None:
        super().__init__(index, prompt, request, tokenizer, stops, hidden_ids, echo=None)
        self._config = config
        self._parser = create_parser(config)
        self._taken_calls = 0
        self._parses_first = config.output_format is not None
        if self._parses_first:
            self._detokenizer = _ContentSource(self._detokenizer, self._parser)

    def add(self, output: Output) -> None:
        super().add(output)
        if not self._parses_first:
            self._parser.add(self._texts[-1], is_last=self.finish_reason is not None)
        elif self._tokens and not self._decoded_characters:
            self._tokens[-1].offset = -1  # It precedes the content, so it cannot be part of a stop string.
        if self._parser.calls and not self._config.allows_parallel_calls and self.finish_reason != "stop":
            self.finish_reason, self._eos_reason = "stop", "tool_call"
            if self._matcher and self._parses_first:
                self._texts.append(self._matcher.finish())

    def take(self) -> Delta:
        delta, parser = super().take(), self._parser
        calls = [
            IndexedToolCall(index, self._new_id(), *call)
            for index, call in enumerate(parser.calls[self._taken_calls :], self._taken_calls)
        ]
        self._taken_calls += len(calls)
        if not self._parses_first:
            delta.text = parser.take_content()
        delta.parts = ParsedParts(
            "".join(parser.reasoning), calls, bool(parser.calls), self._config.is_legacy
        )
        parser.reasoning.clear()
        return delta

    def _new_id(self) -> str:
        if self._config.tool_format and self._config.tool_format.short_ids:
            return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(9))
        return f"call_{secrets.token_hex(12)}"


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
        self._metrics: RequestMetrics  # Set by `submit`.

    def submit(self, model: ServedModel, received_s: float) -> Generation:
        self._metrics = RequestMetrics(model.totals, received_s, len(self.choices), self.choices_per_prompt)
        self._submitted_s = time.monotonic()
        return model.generate([choice.request for choice in self.choices])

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

    def finished(self) -> Finished:
        """Returns the last event of a request with one choice."""
        [choice] = self.choices
        usage = Usage(len(choice.prompt.ids), choice.cached_tokens, choice.completion_tokens, 0)
        stop_string = choice._stop_str if choice._eos_reason == "stop_string" else None
        if choice.finish_reason != "stop":
            return Finished("length", usage)
        has_called = isinstance(choice, ParsedChoice) and choice._taken_calls
        return Finished("tool_calls" if has_called else "stop", usage, stop_string)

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
