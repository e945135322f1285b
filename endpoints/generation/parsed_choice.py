"""A chat choice whose text may hold reasoning or tool calls. Other choices skip all of this work."""

from collections.abc import Sequence
from dataclasses import replace

from backends.protocol.requests import Request
from endpoints.generation.events import BlockEnd, BlockStart, Event, TextDelta, join_deltas
from endpoints.generation.outputs import Choice, Delta, ParsedParts, StopMatcher
from endpoints.generation.parsers.output_parser import ParserConfig
from endpoints.generation.parsers.registry import create_parser
from endpoints.generation.prompts import Prompt
from loaders.tokenization.tokenizer import Tokenizer


class ParsedChoice(Choice):
    """A client's stop strings match only in the content, and not in a header, reasoning or a call.

    Those of the chat template end the model's turn, so they match anywhere. A stop string that holds the
    marker that closes a call ends the reply with its first call.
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
        closer = config.tool_format and config.tool_format.closer
        if closer and any(closer in stop for stop in stops):
            config = replace(config, allows_parallel_calls=False)
        turn_ends = [stop for stop in prompt.template_stops if stop in stops]
        self._turn_matcher = StopMatcher(turn_ends) if turn_ends else None
        self._ends_with_call = not config.allows_parallel_calls
        self._is_legacy = config.is_legacy
        self._parser = create_parser(config)
        self._events: list[Event] = []  # Those that are ready for the next `take`.

    def take(self) -> Delta:
        delta, events, self._events = super().take(), self._events, []
        delta.parts = ParsedParts(
            join_deltas(events) if len(events) > 1 else events, self._has_called, self._is_legacy
        )
        return delta

    def _add_text(self, text: str) -> None:
        reply = self._parser.reply
        if self._turn_matcher:
            text = self._until_stop(self._turn_matcher, text)
        was_reasoning = reply.is_reasoning
        self._parser.add(text, is_last=self.finish_reason is not None)
        if (was_reasoning or reply.is_reasoning) and self.completion_tokens:
            self.reasoning_tokens += 1
        for event in reply.events:
            if not isinstance(event, TextDelta):
                self._add_other(event)
            elif not self._add_content(event):
                return
        reply.events.clear()
        if self.finish_reason:
            self._flush_content()
        if not self._decoded_characters and self._eos_reason != "stop_string":
            self._safe_tokens = len(self._tokens)

    def _add_content(self, event: TextDelta) -> bool:
        """Returns False if it reaches a stop string."""
        self._decoded_characters += len(event.text)
        if matcher := self._matcher:
            self._release(self._until_stop(matcher, event.text, may_flush=False))
            return not matcher.found
        self._release(event.text)
        return True

    def _add_other(self, event: Event) -> None:
        """Content that was held back comes first, so a stop string never spans a call or reasoning."""
        self._flush_content()
        self._events.append(event)
        self._safe_tokens = len(self._tokens)
        if isinstance(event, BlockStart):
            self._has_called = True
        elif not isinstance(event, BlockEnd):
            return
        elif not event.is_complete and self.finish_reason != "length":
            self.finish_reason, self._eos_reason, self._stop_str = "length", "broken_tool_call", None
        elif event.is_complete and self._ends_with_call and self.finish_reason != "stop":
            self.finish_reason, self._eos_reason = "stop", "tool_call"

    def _flush_content(self) -> None:
        if self._matcher:
            self._release(self._matcher.flush())

    def _release(self, text: str) -> None:
        if text:
            self._texts.append(text)
            self._events.append(TextDelta(text))
