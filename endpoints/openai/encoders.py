"""The JSON of chat and text completions, whole and in chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from msgspec import Raw
from msgspec.json import encode

from endpoints.generation.outputs import Delta, Parts, ScoredToken
from endpoints.http.responses import event
from loaders.tokenization.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # JSON has no infinity; this is OpenAI's stand-in

Json = dict[str, object]


class Reply(ABC):
    """The reply to one request. What all its chunks share is encoded once."""

    id_prefix: str
    whole_object: str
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

    def whole(self, deltas: Iterable[Delta], usage: Json) -> bytes:
        # One call for all choices would hold the GIL for as long as it takes.
        choices = [Raw(encode(self._whole_choice(delta))) for delta in deltas]
        return encode(self._head | {"object": self.whole_object, "choices": choices, "usage": usage})

    def chunks(self, deltas: Iterable[Delta]) -> bytes:
        """Events of one choice each. A first token gets one even without text: clients time it."""
        return b"".join(
            [
                b"%b%b]}\n\n" % (self._chunk_start, encode(choice))
                for delta in deltas
                if delta.text or delta.tokens or delta.finish_reason or delta.is_first or delta.parts
                for choice in self._chunk_choices(delta)
            ]
        )

    def closing_chunks(self, usage: Json) -> bytes:
        usage_chunk = (
            event(encode(self._head | {"choices": [], "usage": usage})) if self._include_usage else b""
        )
        return usage_chunk + event(b"[DONE]")

    @abstractmethod
    def _whole_choice(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, delta: Delta) -> list[Json]: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_choice(self, delta: Delta) -> Json:
        logprobs = None if delta.tokens is None else self._logprobs(delta.tokens)
        return {
            "index": delta.index,
            "text": delta.text,
            "logprobs": logprobs,
            **_ending(delta),
        }

    def _chunk_choices(self, delta: Delta) -> list[Json]:
        return [self._whole_choice(delta)]

    def _logprobs(self, tokens: list[ScoredToken]) -> Json:
        return {
            "tokens": [self._name(token.token_id) for token in tokens],
            "token_logprobs": [token.logprobs and _finite(token.logprobs.chosen) for token in tokens],
            "top_logprobs": [self._alternatives(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }

    def _alternatives(self, token: ScoredToken) -> dict[str, float] | None:
        """The likeliest tokens and the chosen one. Where two read alike, the likelier keeps the name."""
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


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _opened_choices = 0

    def _whole_choice(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        if parts := delta.parts:
            message |= _parts(parts) | ({"content": delta.text or None} if parts.calls else {})
        return {
            "index": delta.index,
            "message": message,
            "logprobs": self._logprobs(delta.tokens),
            **_ending(delta),
        }

    def _chunk_choices(self, delta: Delta) -> list[Json]:
        """As at OpenAI, the role and the finish reason each get a chunk of their own."""
        blank: Json = {"index": delta.index, "delta": {}, "logprobs": None, "finish_reason": None}
        choices = self._open_through(delta, blank) if delta.is_first else []
        news: Json = {"content": delta.text} if delta.text or delta.tokens else {}
        if parts := delta.parts:
            has_content = delta.text or (delta.finish_reason and not parts.has_called)
            news = _parts(parts) | ({"content": delta.text} if has_content else {})
        if news or delta.tokens:
            choices.append(blank | {"delta": news, "logprobs": self._logprobs(delta.tokens)})
        if delta.finish_reason:
            choices.append(blank | _ending(delta))
        return choices

    def _open_through(self, delta: Delta, blank: Json) -> list[Json]:
        """OpenAI's stream helper needs the choices to appear in order, whichever gets a token first.

        Where calls may follow, content opens as null, so that the joined chunks of calls alone have none.
        """
        opening = {"role": "assistant", "content": None if delta.parts else ""}
        indices = range(self._opened_choices, delta.index + 1)
        self._opened_choices += len(indices)
        return [blank | {"index": index, "delta": opening} for index in indices]

    def _logprobs(self, tokens: list[ScoredToken] | None) -> Json | None:
        if tokens is None:
            return None
        content = [
            self._describe(token.token_id, token.logprobs.chosen)
            | {"top_logprobs": [self._describe(*alternative) for alternative in token.logprobs.top]}
            for token in tokens
            if token.logprobs
        ]
        return {"content": content, "refusal": None}

    def _describe(self, token_id: int, logprob: float) -> Json:
        piece = self._tokenizer.piece(token_id)
        name = piece.decode(errors="backslashreplace")
        return {"token": name, "token_id": token_id, "logprob": _finite(logprob), "bytes": list(piece)}


def _parts(parts: Parts) -> Json:
    fields: Json = {"reasoning_content": parts.reasoning} if parts.reasoning else {}
    functions = [{"name": call.name, "arguments": call.arguments} for call in parts.calls]
    if functions and parts.is_legacy:
        fields["function_call"] = functions[0]
    elif functions:
        fields["tool_calls"] = [
            {"index": call.index, "id": call.id, "type": "function", "function": function}
            for call, function in zip(parts.calls, functions, strict=True)
        ]
    return fields


def _ending(delta: Delta) -> Json:
    """TabbyAPI's two fields come only with the finish reason, so that the chunks before it stay small."""
    if delta.finish_reason is None:
        return {"finish_reason": None}
    reason: str = delta.finish_reason
    if reason == "stop" and delta.parts and delta.parts.has_called:
        reason = "function_call" if delta.parts.is_legacy else "tool_calls"
    return {"finish_reason": reason, "eos_reason": delta.eos_reason, "stop_str": delta.stop_str}


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
