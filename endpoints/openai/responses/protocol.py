"""Translates a request to the Responses API into a chat completion, and the reply's events back."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from endpoints.generation.events import Block, BlockEnd, BlockStart, Event, Finished, Usage
from endpoints.generation.protocol import EventProtocol
from endpoints.generation.request import GenerationRequest, extra_fields
from endpoints.generation.validation import unsupported
from endpoints.http.body import validate
from endpoints.http.errors import ApiError, over_limit, quoted
from endpoints.openai.responses.history import read_item, to_messages
from endpoints.openai.responses.output import (
    CustomCallItem,
    EventWriter,
    FunctionCallItem,
    Json,
    MessageItem,
    OutputItem,
    ReasoningItem,
    new_id,
)
from endpoints.openai.responses.schema import Item, ResponsesBody, TextFormat, missing
from endpoints.openai.responses.store import Entry, ResponseJson, ResponseStore
from endpoints.openai.responses.tools import ToolSet
from loaders.settings.limits import LimitSettings

_NO_LOGPROBS = "Use /v1/chat/completions for logprobs."
_REFUSED_FIELDS = {
    "background": "Wait for the response, or stream it.",
    "conversation": "Use previous_response_id, or send the earlier items.",
    "prompt": "Send the prompt's text as instructions.",
    "messages": "Send them as input.",
    "logprobs": _NO_LOGPROBS,
    "top_logprobs": _NO_LOGPROBS,
}
_OVERFLOW = "context_length_exceeded"


def describe_forgotten(response_id: str) -> str:
    return (
        f"This key has no stored response {quoted(response_id)}. A response is kept only with `store: true`, "
        "until it is deleted, the daemon restarts, or newer ones fill limits.max_stored_responses_mib."
    )


class Responses(EventProtocol):
    may_recall = True

    def __init__(self, store: ResponseStore, owner: str, limits: LimitSettings) -> None:
        self.id = new_id("resp")
        self._store = store
        self._owner = owner
        self._limits = limits
        self._writer = EventWriter()
        self._items: list[OutputItem] = []
        self._recalled_bytes = 0

    def to_request(self, body: dict[str, Any]) -> GenerationRequest:
        self._check_before_validation(body)
        given = validate(ResponsesBody, body)
        if "message.output_text.logprobs" in given.include:
            raise unsupported("include", "message.output_text.logprobs", _NO_LOGPROBS)
        entries, paths = self._read_conversation(given)
        self._tools = ToolSet(given.tools)
        self._entries_to_store = entries if given.store else None
        self._wants_opaque_reasoning = "reasoning.encrypted_content" in given.include
        self._describe_request(given, body)

        if given.instructions:
            entries, paths = [Entry("system", given.instructions), *entries], ["instructions", *paths]
        if not (messages := to_messages(entries)):
            raise missing("input")
        names = {"messages": "input", **self._tools.paths}
        for index, first in enumerate(messages):
            names[f"messages[{index}]"] = paths[first]
            if entries[first].kind == "result":
                names[f"messages[{index}].content"] = f"{paths[first]}.output"
        fields = extra_fields(body, ResponsesBody) | {"messages": list(messages.values())}
        for name, callers_name, value in (
            ("max_tokens", "max_output_tokens", given.max_output_tokens),
            ("verbosity", "text.verbosity", given.text.verbosity),
            ("response_format", "text.format", _response_format(given.text.format)),
            ("tools", "tools", self._tools.functions or None),
            (
                "tool_choice",
                "tool_choice",
                given.tool_choice and self._tools.translate_choice(given.tool_choice),
            ),
            *(
                (name, name, body.get(name))
                for name in ("model", "stream", "temperature", "top_p", "reasoning", "parallel_tool_calls")
            ),
        ):
            if value is not None:
                fields[name], names[name] = value, callers_name
        if "response_format" in names:
            names["response_format.json_schema"] = "text.format"
        return GenerationRequest(fields, names, self._recalled_bytes)

    def _check_before_validation(self, body: dict[str, Any]) -> None:
        for name, remedy in _REFUSED_FIELDS.items():
            if body.get(name):
                raise unsupported(name, body[name], remedy)
        if isinstance(items := body.get("input"), list) and len(items) > self._limits.max_messages:
            raise over_limit(f"input has {len(items)} entries", self._limits, "max_messages", param="input")

    def _read_conversation(self, given: ResponsesBody) -> tuple[list[Entry], list[str]]:
        """Returns the entries of the whole conversation, and the field of the request that gave each."""
        entries: list[Entry] = []
        if previous_id := given.previous_response_id:
            if (earlier := self._store.conversation(self._owner, previous_id)) is None:
                message = f"{describe_forgotten(previous_id)} Send the whole conversation as input."
                raise ApiError(message, param="previous_response_id", code="previous_response_not_found")
            entries, self._recalled_bytes = earlier, sum(entry.length for entry in earlier)
        paths = ["previous_response_id"] * len(entries)
        for index, item in enumerate(given.input):
            if entry := read_item(item, path := f"input[{index}]", self._recall_item):
                entries.append(entry)
                paths.append(path)
        # A small body can refer to a large item many times.
        if sum(entry.length for entry in entries) > self._limits.max_body_mib * 2**20:
            problem = "input is too large with the stored items that it refers to"
            raise over_limit(problem, self._limits, "max_body_mib", status=413, param="input")
        return entries, paths

    def _recall_item(self, item_id: str) -> Entry | None:
        if entry := self._store.item(self._owner, item_id):
            self._recalled_bytes += entry.length
        return entry

    def _describe_request(self, given: ResponsesBody, body: dict[str, Any]) -> None:
        """Sets the fields of the response object that repeat the request."""
        shared = {
            "instructions": given.instructions,
            "tools": body.get("tools") or [],
            "text": {"format": {"type": "text"}} | (body.get("text") or {}),
        }
        self._shared_json = msgspec.json.encode(shared)
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": given.model or "",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "previous_response_id": given.previous_response_id,
            "store": given.store,
            "metadata": given.metadata,
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": given.parallel_tool_calls,
            "reasoning": {"effort": given.reasoning.effort, "summary": None},
            "max_output_tokens": given.max_output_tokens,
            "temperature": given.temperature,
            "top_p": given.top_p,
            "truncation": "disabled",
            "background": False,
        }

    def encode_start(self, model_id: str, prompt_tokens: int) -> bytes:
        self._response["model"] = model_id
        return self.keep_alive()

    def keep_alive(self) -> bytes:
        """Codex gives up on a stream that has no events for some minutes, and does not count comments."""
        return self._created() + self._response_event("in_progress", self._snapshot())

    def encode_events(self, events: Sequence[Event]) -> bytes:
        encoded = []
        for index, event in enumerate(events):
            if isinstance(event, BlockStart):
                encoded.append(self._start_item(event))
            elif isinstance(event, BlockEnd):
                following = events[index + 1] if index + 1 < len(events) else None
                is_cut = isinstance(following, Finished) and self._is_last_item_cut(following)
                encoded.append(self._items[-1].end(event.is_complete and not is_cut))
            elif isinstance(event, Finished):
                final = self._finish(event)
                encoded.append(self._response_event(self._response["status"], final))
            else:
                encoded.append(self._items[-1].add(event.text))
        return b"".join(encoded)

    def encode_whole(self, blocks: Sequence[Block], finished: Finished) -> bytes:
        for block in blocks:
            self._start_item(BlockStart(block.kind, block.name, block.call_id))
            self._items[-1].add(block.text)
            self._items[-1].end(not (block is blocks[-1] and self._is_last_item_cut(finished)))
        return self._finish(finished)

    def reports_in_stream(self, error: ApiError) -> bool:
        """Codex knows that its context is full only from `response.failed` with this code."""
        return error.code == _OVERFLOW

    def encode_error(self, error: ApiError) -> bytes:
        """As OpenAI does, sends `error`, whose inner object makes the SDKs raise, then `response.failed`."""
        created = self._created()
        details = msgspec.json.decode(error.body())["error"]
        fields = {name: details[name] for name in ("code", "message", "param")}
        self._response |= {"status": "failed", "error": fields | {"code": _failure_code(error)}}
        if self._items and self._items[-1].status == "in_progress":
            self._items[-1].status = "incomplete"
        reported = self._writer.write("error", **fields, error=details)
        return created + reported + self._response_event("failed", self._snapshot())

    def _start_item(self, block: BlockStart) -> bytes:
        writer, index = self._writer, len(self._items)
        item: OutputItem
        if block.kind == "text":
            item = MessageItem(writer, index)
        elif block.kind == "reasoning":
            item = ReasoningItem(writer, index, self._wants_opaque_reasoning)
        else:
            callee = self._tools.callee(block.name)
            item = (CustomCallItem if callee.is_custom else FunctionCallItem)(writer, index, block, callee)
        self._items.append(item)
        return item.start()

    def _is_last_item_cut(self, finished: Finished) -> bool:
        """A call that was cut off says so itself."""
        return finished.reason == "length" and not isinstance(self._items[-1], FunctionCallItem)

    def _finish(self, finished: Finished) -> bytes:
        """Stores the response before it is sent, since the client may continue from it at once."""
        self._response["usage"] = _usage(finished.usage)
        if finished.reason == "length":
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        json = self._to_json()
        if self._entries_to_store is not None:
            read = (
                read_item(Item.model_validate(item.to_json()), "output", lambda _: None)
                for item in self._items
            )
            outputs = {item.id: entry for item, entry in zip(self._items, read, strict=True) if entry}
            limit_bytes = self._limits.max_stored_responses_mib * 2**20
            self._store.add(
                self._owner, self.id, json, self._entries_to_store, outputs, limit_bytes=limit_bytes
            )
        return json.join()

    def _to_json(self) -> ResponseJson:
        own = self._response | {"output": [item.to_json() for item in self._items]}
        return ResponseJson(msgspec.json.encode(own), self._shared_json)

    def _snapshot(self) -> bytes:
        return self._to_json().join()

    def _created(self) -> bytes:
        """A stream starts with this event, whether its first news is the reply, a wait or an error."""
        return b"" if self._writer.count else self._response_event("created", self._snapshot())

    def _response_event(self, step: str, response: bytes) -> bytes:
        return self._writer.write(f"response.{step}", response=msgspec.Raw(response))


def _response_format(text_format: TextFormat | None) -> Json | None:
    if text_format is None or text_format.type == "text":
        return None
    if text_format.type == "json_object":
        return {"type": "json_object"}
    if text_format.json_schema is None:
        raise missing("text.format.schema")
    return {"type": "json_schema", "json_schema": {"schema": text_format.json_schema}}


def _failure_code(error: ApiError) -> str:
    """A failed response has few codes to choose from. Codex retries all but the first two."""
    if error.code == _OVERFLOW:
        return _OVERFLOW
    if error.status < 500 and error.status != 429:
        return "invalid_prompt"
    return "rate_limit_exceeded" if error.status == 429 else "server_error"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        # OpenAI counts the writes that it charges extra for, and there are none here.
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
