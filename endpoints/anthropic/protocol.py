"""Encodes a reply as Anthropic's message, or as the server-sent events that build one."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from backends.serving.generation import Generation
from backends.serving.language_model import ServedModel
from endpoints.anthropic.request import translate_request
from endpoints.anthropic.schemas import MessagesBody
from endpoints.anthropic.threads import require_whole_conversation
from endpoints.generation.events import Block, BlockEnd, BlockKind, BlockStart, Event, Finished, Usage
from endpoints.generation.opaque_reasoning import pack_reasoning
from endpoints.generation.outputs import ChoiceGroup
from endpoints.generation.parameters import ChatParameters
from endpoints.generation.protocol import EventProtocol
from endpoints.generation.request import GenerationRequest, extra_fields
from endpoints.http.body import validate
from endpoints.http.errors import ApiError

Json = dict[str, Any]

# The type of each kind's delta, and the field that holds its text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool_call": ("input_json_delta", "partial_json"),
}


class Messages(EventProtocol):
    def __init__(self) -> None:
        self.id = f"msg_{secrets.token_hex(12)}"
        self._index = -1
        self._open_kind: BlockKind | None = None  # None inside a block that the reply leaves out.
        self._hidden_reasoning: list[str] = []

    def to_request(self, body: dict[str, Any]) -> GenerationRequest:
        require_whole_conversation(body)
        parsed = validate(MessagesBody, body)
        thinking = parsed.thinking
        self._max_tokens = parsed.max_tokens
        self._stop_sequences = parsed.stop_sequences or []
        self._is_thinking_disabled = thinking is not None and thinking.type == "disabled"
        self._hides_reasoning = thinking is not None and thinking.display == "omitted"
        return translate_request(parsed, extra_fields(body, MessagesBody))

    def start(
        self, parameters: ChatParameters, model: ServedModel, group: ChoiceGroup, generation: Generation
    ) -> bytes:
        self._max_seq_len = model.max_seq_len
        return super().start(parameters, model, group, generation)

    def encode_start(self, model_id: str, prompt_tokens: int) -> bytes:
        """How much of the prompt is cached is not known yet. `message_delta` corrects the usage."""
        self._model_id = model_id
        ending = {"stop_reason": None, "stop_sequence": None}
        return _event("message_start", message=self._message([], ending, Usage(prompt_tokens, 0, 0, 0)))

    def encode_events(self, events: Sequence[Event]) -> bytes:
        return b"".join(encoded for event in events for encoded in self._encode(event))

    def encode_whole(self, blocks: Sequence[Block], finished: Finished) -> bytes:
        content = [self._whole_block(block) for block in blocks if self._includes(block.kind)]
        return msgspec.json.encode(self._message(content, self._ending(finished), finished.usage))

    def keep_alive(self) -> bytes:
        return _event("ping")

    def encode_error(self, error: ApiError) -> bytes:
        return b"event: error\ndata: %b\n\n" % error.anthropic_body()

    def _encode(self, event: Event) -> Iterator[bytes]:
        kind = self._open_kind
        if isinstance(event, Finished):
            yield _event("message_delta", delta=self._ending(event), usage=self._usage(event.usage))
            yield _event("message_stop")
        elif isinstance(event, BlockStart):
            self._open_kind = event.kind if self._includes(event.kind) else None
            if self._open_kind:
                self._index += 1
                yield _event("content_block_start", index=self._index, content_block=_empty_block(event))
        elif kind is None:
            return
        elif isinstance(event, BlockEnd):
            if kind == "reasoning":
                yield self._delta(
                    "signature_delta", "signature", pack_reasoning("".join(self._hidden_reasoning))
                )
                self._hidden_reasoning.clear()
            yield _event("content_block_stop", index=self._index)
        elif kind == "reasoning" and self._hides_reasoning:
            self._hidden_reasoning.append(event.text)
        else:
            yield self._delta(*_DELTAS[kind], event.text)

    def _delta(self, kind: str, field: str, text: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, field: text})

    def _includes(self, kind: BlockKind) -> bool:
        return self._max_tokens != 0 and not (kind == "reasoning" and self._is_thinking_disabled)

    def _whole_block(self, block: Block) -> Json:
        if block.kind == "reasoning":
            shown, hidden = ("", block.text) if self._hides_reasoning else (block.text, "")
            return _empty_block(block) | {"thinking": shown, "signature": pack_reasoning(hidden)}
        if block.kind == "tool_call":
            return _empty_block(block) | {"input": msgspec.Raw(block.text)}
        return _empty_block(block) | {"text": block.text}

    def _message(self, content: list[Json], ending: Json, usage: Usage) -> Json:
        identity = {"id": self.id, "type": "message", "role": "assistant", "model": self._model_id}
        return {**identity, "content": content, **ending, "usage": self._usage(usage)}

    def _ending(self, finished: Finished) -> Json:
        reason = self._stop_reason(finished)
        stop_sequence = finished.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _stop_reason(self, finished: Finished) -> str:
        usage = finished.usage
        if finished.reason == "length" or self._max_tokens == 0:
            is_full = usage.prompt_tokens + usage.completion_tokens >= self._max_seq_len
            return "model_context_window_exceeded" if is_full else "max_tokens"
        if finished.reason == "tool_calls":
            return "tool_use"
        # A stop string of the chat template or the preset is an ordinary end.
        return "stop_sequence" if finished.stop_string in self._stop_sequences else "end_turn"

    def _usage(self, usage: Usage) -> Json:
        """Anthropic's three input counts add up to the prompt. Writing to the cache is free here."""
        has_output = self._max_tokens != 0
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens if has_output else 0,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens if has_output else 0},
        }


def _empty_block(block: Block | BlockStart) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    if block.kind == "tool_call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
    return {"type": "text", "text": ""}


def _event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))
