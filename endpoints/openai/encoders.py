"""Encodes chat and text completions as JSON, either whole or as stream chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable

from msgspec import Raw
from msgspec.json import encode

from backends.protocol.requests import Logprobs
from endpoints.generation.events import (
    BlockMarker,
    BlockStart,
    ReasoningDelta,
    TextDelta,
    ToolArgumentsDelta,
    collect_blocks,
)
from endpoints.generation.outputs import Delta, ParsedParts, TokenLogprobs
from endpoints.http.responses import event
from loaders.tokenization.tokenizer import Tokenizer

_MIN_LOGPROB = -9999.0  # JSON has no infinity, and OpenAI uses this value instead.

Json = dict[str, object]


class ResponseEncoder(ABC):
    """Encodes the response to one request. The fields that all its chunks share are encoded only once."""

    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, model_id: str, tokenizer: Tokenizer, *, include_usage: bool) -> None:
        self.id = f"{self.id_prefix}-{secrets.token_hex(16)}"
        self._tokenizer = tokenizer
        self._include_usage = include_usage
        self._head = {
            "id": self.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model_id,
        }
        head = self._head | {"usage": None} if include_usage else self._head
        self._chunk_start = b'data: %b,"choices":[' % encode(head).removesuffix(b"}")

    def encode_response(self, deltas: Iterable[Delta], usage: Json) -> bytes:
        # Choices are encoded one at a time, because a single call would hold the GIL throughout.
        choices = [Raw(encode(self._response_choice(delta))) for delta in deltas]
        return encode(self._head | {"object": self.response_object, "choices": choices, "usage": usage})

    def encode_chunks(self, deltas: Iterable[Delta]) -> bytes:
        """Each event has one choice. The first token gets an event even without text, as clients time it."""
        return b"".join(
            [
                b"%b%b]}\n\n" % (self._chunk_start, encode(choice))
                for delta in deltas
                if delta.text or delta.tokens or delta.finish_reason or delta.is_first or delta.parts
                for choice in self._chunk_choices(delta)
            ]
        )

    def encode_final_chunks(self, usage: Json) -> bytes:
        usage_chunk = (
            event(encode(self._head | {"choices": [], "usage": usage})) if self._include_usage else b""
        )
        return usage_chunk + event(b"[DONE]")

    @abstractmethod
    def _response_choice(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, delta: Delta) -> list[Json]: ...


class CompletionEncoder(ResponseEncoder):
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"

    def _response_choice(self, delta: Delta) -> Json:
        logprobs = None if delta.tokens is None else self._logprobs(delta.tokens)
        return {"index": delta.index, "text": delta.text, "logprobs": logprobs, **_finish_fields(delta)}

    def _chunk_choices(self, delta: Delta) -> list[Json]:
        return [self._response_choice(delta)]

    def _logprobs(self, tokens: list[TokenLogprobs]) -> Json:
        return {
            "tokens": [self._name(token.token_id) for token in tokens],
            "token_logprobs": [token.logprobs and _finite(token.logprobs.chosen) for token in tokens],
            "top_logprobs": [self._alternatives(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }

    def _alternatives(self, token: TokenLogprobs) -> dict[str, float] | None:
        """Returns the top tokens and the sampled one. If two have the same text, the likelier one is kept."""
        if token.logprobs is None:
            return None
        alternatives: dict[str, float] = {}
        for token_id, logprob in (*token.logprobs.top, (token.token_id, token.logprobs.chosen)):
            alternatives.setdefault(self._name(token_id), _finite(logprob))
        return alternatives

    def _name(self, token_id: int) -> str:
        piece = self._tokenizer.piece(token_id)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class ChatEncoder(ResponseEncoder):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model_id: str, tokenizer: Tokenizer, *, include_usage: bool) -> None:
        super().__init__(model_id, tokenizer, include_usage=include_usage)
        self._opened_choices = 0
        self._started_calls: Counter[int] = Counter()  # By the index of the choice.

    def _response_choice(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        if parts := delta.parts:
            message |= _parsed_fields(parts) | ({"content": delta.text or None} if parts.has_called else {})
        return {
            "index": delta.index,
            "message": message,
            "logprobs": self._logprobs(delta.tokens),
            **_finish_fields(delta),
        }

    def _chunk_choices(self, delta: Delta) -> list[Json]:
        """Like OpenAI, this sends the role and the finish reason in chunks of their own."""
        blank: Json = {"index": delta.index, "delta": {}, "logprobs": None, "finish_reason": None}
        choices = self._role_chunks(delta, blank) if delta.is_first else []
        if delta.parts:
            logprobs = self._logprobs(delta.tokens)
            for fields in self._parsed_chunks(delta, delta.parts):
                choices.append(blank | {"delta": fields, "logprobs": logprobs})
                logprobs = None
        elif delta.text or delta.tokens:
            choices.append(
                blank | {"delta": {"content": delta.text}, "logprobs": self._logprobs(delta.tokens)}
            )
        if delta.finish_reason:
            choices.append(blank | _finish_fields(delta))
        return choices

    def _parsed_chunks(self, delta: Delta, parts: ParsedParts) -> list[Json]:
        """Each event has a chunk of its own, so that clients see them in order."""
        chunks: list[Json] = []
        for part in parts.events:
            match part:
                case TextDelta():
                    chunks.append({"content": part.text})
                case ReasoningDelta():
                    chunks.append(_reasoning_fields(part.text))
                case BlockStart():
                    self._started_calls[delta.index] += 1
                    function = {"name": part.name, "arguments": ""}
                    chunks.append(self._call_chunk(delta, parts, function, id=part.call_id, type="function"))
                case ToolArgumentsDelta():
                    chunks.append(self._call_chunk(delta, parts, {"arguments": part.text}))
        if delta.finish_reason and not (parts.has_called or delta.text):
            chunks.append({"content": ""})
        return chunks or ([{}] if delta.tokens else [])

    def _call_chunk(
        self, delta: Delta, parts: ParsedParts, function: dict[str, str], **identity: str
    ) -> Json:
        if parts.is_legacy:
            return {"function_call": function}
        return {
            "tool_calls": [{"index": self._started_calls[delta.index] - 1, **identity, "function": function}]
        }

    def _role_chunks(self, delta: Delta, blank: Json) -> list[Json]:
        """OpenAI's stream helper needs choices to appear in index order, whichever gets a token first.

        If tool calls may follow, content starts as null, so that a response with only calls has no content.
        """
        opening = {"role": "assistant", "content": None if delta.parts else ""}
        indices = range(self._opened_choices, delta.index + 1)
        self._opened_choices += len(indices)
        return [blank | {"index": index, "delta": opening} for index in indices]

    def _logprobs(self, tokens: list[TokenLogprobs] | None) -> Json | None:
        if tokens is None:
            return None
        # Each token is encoded at once, because a logprob takes about 350 bytes as a dict.
        content = [
            Raw(encode(self._entry(token.token_id, token.logprobs))) for token in tokens if token.logprobs
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprobs: Logprobs) -> Json:
        alternatives = [self._describe(*alternative) for alternative in logprobs.top]
        return self._describe(token_id, logprobs.chosen) | {"top_logprobs": alternatives}

    def _describe(self, token_id: int, logprob: float) -> Json:
        piece = self._tokenizer.piece(token_id)
        name = piece.decode(errors="backslashreplace")
        return {"token": name, "token_id": token_id, "logprob": _finite(logprob), "bytes": list(piece)}


def _reasoning_fields(text: str) -> Json:
    """Clients are split between DeepSeek's name and OpenRouter's."""
    return {"reasoning_content": text, "reasoning": text}


def _parsed_fields(parts: ParsedParts) -> Json:
    fields = _reasoning_fields(reasoning) if (reasoning := parts.reasoning) else {}
    calls = [block for block in collect_blocks(BlockMarker().mark(parts.events)) if block.kind == "tool_call"]
    functions = [{"name": call.name, "arguments": call.text} for call in calls]
    if functions and parts.is_legacy:
        fields["function_call"] = functions[0]
    elif functions:
        fields["tool_calls"] = [
            {"index": index, "id": call.call_id, "type": "function", "function": functions[index]}
            for index, call in enumerate(calls)
        ]
    return fields


def _finish_fields(delta: Delta) -> Json:
    """TabbyAPI's two fields are sent only with the finish reason, which keeps the other chunks small."""
    if delta.finish_reason is None:
        return {"finish_reason": None}
    reason: str = delta.finish_reason
    if reason == "stop" and delta.parts and delta.parts.has_called:
        reason = "function_call" if delta.parts.is_legacy else "tool_calls"
    return {"finish_reason": reason, "eos_reason": delta.eos_reason, "stop_str": delta.stop_str}


def _finite(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB
