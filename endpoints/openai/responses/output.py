"""Builds a response's output items from the pipeline's blocks, and the stream events that announce them."""

import secrets
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from endpoints.generation.events import BlockStart
from endpoints.generation.opaque_reasoning import pack_reasoning
from endpoints.openai.responses.tools import Callee, CustomInputReader

Json = dict[str, Any]

_encode = msgspec.json.encode


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


class EventWriter:
    """Numbers the events of one stream."""

    def __init__(self) -> None:
        self.count = 0

    def write(self, kind: str, **fields: object) -> bytes:
        return self.finish(self.begin(kind, **fields))

    @staticmethod
    def begin(kind: str, **fields: object) -> bytes:
        """Returns the start of an event, which all the deltas of an item can share."""
        return b"event: %b\ndata: %b" % (kind.encode(), _encode({"type": kind, **fields})[:-1])

    def finish(self, start: bytes) -> bytes:
        self.count += 1
        return b'%b,"sequence_number":%d}\n\n' % (start, self.count - 1)


class OutputItem(ABC):
    """An item that is being written. Each method returns the events that a stream sends for that step."""

    id_prefix: str
    event_prefix: str  # The events of the item's text are this with `.delta` and `.done`.
    text_field: str

    def __init__(self, writer: EventWriter, index: int) -> None:
        self.id = new_id(self.id_prefix)
        self.status = "in_progress"
        self._writer = writer
        self._index = index
        self._pieces: list[str] = []
        self._delta_start = writer.begin(f"{self.event_prefix}.delta", **self._text_event_fields())

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def to_json(self) -> Json:
        return {"id": self.id, **self._fields(), "status": self.status}

    def start(self) -> bytes:
        return self._item_event("added")

    def add(self, text: str) -> bytes:
        self._pieces.append(text)
        return self._writer.finish(b'%b,"delta":%b' % (self._delta_start, _encode(text)))

    def end(self, is_complete: bool) -> bytes:
        self.status = "completed" if is_complete else "incomplete"
        return self._end_text() + self._item_event("done")

    @abstractmethod
    def _fields(self) -> Json: ...

    def _text_event_fields(self) -> Json:
        return {"item_id": self.id, "output_index": self._index}

    def _end_text(self) -> bytes:
        fields = self._text_event_fields() | {self.text_field: self.text}
        return self._writer.write(f"{self.event_prefix}.done", **fields)

    def _item_event(self, step: str) -> bytes:
        return self._writer.write(
            f"response.output_item.{step}", output_index=self._index, item=self.to_json()
        )


class _ContentItem(OutputItem):
    """Its text is the only part of its `content`."""

    text_field = "text"

    def start(self) -> bytes:
        return super().start() + self._part_event("added")

    @abstractmethod
    def _part(self) -> Json: ...

    def _content(self) -> list[Json]:
        return [self._part()] if self._pieces else []

    def _text_event_fields(self) -> Json:
        return super()._text_event_fields() | {"content_index": 0}

    def _end_text(self) -> bytes:
        return super()._end_text() + self._part_event("done")

    def _part_event(self, step: str) -> bytes:
        place = {"item_id": self.id, "output_index": self._index, "content_index": 0}
        return self._writer.write(f"response.content_part.{step}", **place, part=self._part())


class MessageItem(_ContentItem):
    id_prefix, event_prefix = "msg", "response.output_text"

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}

    def _text_event_fields(self) -> Json:
        return super()._text_event_fields() | {"logprobs": []}


class ReasoningItem(_ContentItem):
    id_prefix, event_prefix = "rs", "response.reasoning_text"

    def __init__(self, writer: EventWriter, index: int, has_opaque_copy: bool) -> None:
        super().__init__(writer, index)
        self._has_opaque_copy = has_opaque_copy

    def _fields(self) -> Json:
        fields = {"type": "reasoning", "summary": [], "content": self._content()}
        if self._has_opaque_copy and self._pieces:
            fields["encrypted_content"] = pack_reasoning(self.text)
        return fields

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self.text}


class FunctionCallItem(OutputItem):
    id_prefix, event_prefix, text_field = "fc", "response.function_call_arguments", "arguments"
    item_type = "function_call"

    def __init__(self, writer: EventWriter, index: int, block: BlockStart, callee: Callee) -> None:
        super().__init__(writer, index)
        self._call = {"type": self.item_type, "call_id": block.call_id, "name": callee.name}
        if callee.namespace:
            self._call["namespace"] = callee.namespace

    def _fields(self) -> Json:
        return self._call | {self.text_field: self.text}

    def _end_text(self) -> bytes:
        return super()._end_text() if self.status == "completed" else b""


class CustomCallItem(FunctionCallItem):
    id_prefix, event_prefix, text_field = "ctc", "response.custom_tool_call_input", "input"
    item_type = "custom_tool_call"

    def __init__(self, writer: EventWriter, index: int, block: BlockStart, callee: Callee) -> None:
        super().__init__(writer, index, block, callee)
        self._reader = CustomInputReader()

    def add(self, text: str) -> bytes:
        return self._add_input(self._reader.add(text))

    def end(self, is_complete: bool) -> bytes:
        """Agents run a call once its item is done. Half of an object fails, but half of a script can run."""
        if not is_complete:
            self.status = "incomplete"
            return b""
        return self._add_input(self._reader.finish()) + super().end(is_complete)

    def _add_input(self, text: str) -> bytes:
        return super().add(text) if text else b""
