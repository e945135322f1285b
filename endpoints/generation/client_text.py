"""Escapes the control tokens in every field of a request that reaches the prompt, so that text stays text."""

from functools import cached_property
from typing import Any

from backends.serving.language_model import ServedModel
from endpoints.generation.parsers.registry import TOOL_FORMATS
from endpoints.generation.parsers.reply_formats import REPLY_FORMATS
from endpoints.generation.tokens import context_length_error
from endpoints.generation.tool_messages import ChatMessage

_MIN_TOKEN_LIMIT = 2**16


class ClientText:
    """Serves one request. Escaping lengthens a text, so it stops once the prompt cannot fit."""

    def __init__(self, model: ServedModel, param: str) -> None:
        self._model = model
        self._param = param
        self._control_tokens = model.text.control_tokens
        self._is_on = not model.settings.parse_control_tokens
        self._limit = max(_MIN_TOKEN_LIMIT, model.max_seq_len)
        self._count = 0

    def escape(self, value: Any, kept: frozenset[str] = frozenset()) -> Any:
        """Takes any JSON value, and escapes its keys too."""
        if not self._is_on:
            return value
        if isinstance(value, str):
            text, count = self._control_tokens.escape(value, kept, self._limit + 1 - self._count)
            self._count += count
            if self._count > self._limit:
                raise context_length_error(self._limit, self._model, self._param, is_exact=False)
            return text
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def escape_message(self, message: ChatMessage) -> ChatMessage:
        kept = self._reply_markers if message["role"] == "assistant" else frozenset()
        return {
            key: self.escape(value, kept if key == "content" else frozenset())
            for key, value in message.items()
        }

    def escape_response_prefix(self, prefix: str) -> str:
        """For a model with channels, a prefix may have a header of its own."""
        channels = REPLY_FORMATS[self._model.text.output_format].channels
        kept = (
            self._control_tokens.within(channels.markup if prefix else ())
            if channels
            else self._reply_markers
        )
        return str(self.escape(prefix, kept))

    def escape_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Variables such as `eos_token` are meant as tokens."""
        return {
            name: value if name.endswith("_token") else self.escape(value)
            for name, value in variables.items()
        }

    @cached_property
    def _reply_markers(self) -> frozenset[str]:
        """A reply that was not parsed has these in its content, and comes back with them in the next turn.

        The model wrote them as tokens. None of them ends a turn or opens another.
        """
        settings = self._model.settings
        markers = [settings.reasoning_start_token or "", settings.reasoning_end_token or ""]
        for reply_format in REPLY_FORMATS.values():
            markers += [*reply_format.reasoning_tags, *(reply_format.answer_tags or ())]
        for tool_format in TOOL_FORMATS.values():
            markers += () if tool_format.opener_starts_turn else tool_format.openers
            markers += tool_format.inner_markers
        return self._control_tokens.within(markers)
