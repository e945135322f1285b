"""Turns input items into the entries of a conversation, and entries into chat messages.

An output item becomes the same entry whether it is sent back, referred to or recalled with its response. So
all three give the same prompt, and the prefix cache holds from turn to turn.
"""

from collections.abc import Callable, Sequence
from typing import Any

from endpoints.generation.images.content import Content, ImageSource, as_text, join_parts
from endpoints.generation.opaque_reasoning import unpack_reasoning
from endpoints.generation.validation import unsupported
from endpoints.http.errors import ApiError, quoted
from endpoints.openai.responses.schema import ITEM_TYPES, Item, Part, missing
from endpoints.openai.responses.store import Entry
from endpoints.openai.responses.tools import custom_arguments, qualified_name

# A conversation that began on OpenAI's servers may hold these. They are left out, as their tools are.
_HOSTED_ITEM_TYPES = (
    "web_search_call",
    "file_search_call",
    "tool_search_call",
    "tool_search_output",
    "mcp_list_tools",
)
_TEXT_PART_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_ASSISTANT_KINDS = ("assistant", "reasoning", "call")
_NOTE = "[The tool's {} is left out, because you cannot read it.]"

FindItem = Callable[[str], Entry | None]


def read_item(item: Item, path: str, find_item: FindItem) -> Entry | None:
    """Returns None for an item that adds nothing to the prompt."""
    match item.type or ("item_reference" if item.id and not (item.role or item.content) else "message"):
        case "message":
            if item.role is None:
                raise missing(f"{path}.role")
            if item.content is None:
                raise missing(f"{path}.content")
            read = _text_of if item.role == "assistant" else _content_of
            return Entry(item.role, read(item.content, f"{path}.content"))
        case "reasoning":
            return _read_reasoning(item, path, find_item)
        case "function_call" | "custom_tool_call":
            if item.name is None:
                raise missing(f"{path}.name")
            arguments = item.arguments if item.type == "function_call" else custom_arguments(item.input)
            return Entry("call", arguments, qualified_name(item.namespace, item.name), item.call_id)
        case "function_call_output" | "custom_tool_call_output":
            if item.output is None:
                raise missing(f"{path}.output")
            return Entry(
                "result", _content_of(item.output, f"{path}.output", is_result=True), call_id=item.call_id
            )
        case "item_reference":
            return _read_reference(item, path, find_item)
        case other if other not in _HOSTED_ITEM_TYPES:
            raise unsupported(f"{path}.type", other, f"Use one of: {', '.join(ITEM_TYPES)}.")
    return None


def _read_reference(item: Item, path: str, find_item: FindItem) -> Entry:
    if item.id is None:
        raise missing(f"{path}.id")
    if (entry := find_item(item.id)) is None:
        message = f"No stored response of this key has the item {quoted(item.id)}. Send the item itself."
        raise ApiError(message, status=404, param=f"{path}.id", code="item_not_found")
    return entry


def _read_reasoning(item: Item, path: str, find_item: FindItem) -> Entry | None:
    """Clients keep different parts of a reasoning item. The most faithful one that is there is used."""
    if text := _text_of(item.content or (), f"{path}.content"):
        return Entry("reasoning", text)
    try:
        if text := unpack_reasoning(item.encrypted_content):
            return Entry("reasoning", text)
    except ValueError:
        param = f"{path}.encrypted_content"
        raise ApiError(f"{param} is damaged.", param=param, code="invalid_value") from None
    if item.id and (stored := find_item(item.id)):
        return stored
    text = _text_of(item.summary or (), f"{path}.summary")
    return Entry("reasoning", text) if text else None


def _content_of(parts: Sequence[Part], path: str, *, is_result: bool = False) -> Content:
    return join_parts(
        (_read_part(part, f"{path}[{index}]", is_result) for index, part in enumerate(parts)), "\n"
    )


def _read_part(part: Part, path: str, is_result: bool) -> str | ImageSource:
    """An agent cannot take a result out of its history, so what cannot be read there becomes a note."""
    if part.type not in ("input_image", "input_file"):
        return _read_text(part, path)
    note = _NOTE.format(part.type.removeprefix("input_")) if is_result else None
    if part.image_url is not None:
        return ImageSource(part.image_url, part.detail == "low", note)
    if note:
        return note
    raise (
        missing(f"{path}.image_url")
        if part.type == "input_image"
        else unsupported(f"{path}.type", part.type, "Send text or images.")
    )


def _text_of(parts: Sequence[Part], path: str) -> str:
    return "\n".join(_read_text(part, f"{path}[{index}]") for index, part in enumerate(parts))


def _read_text(part: Part, path: str) -> str:
    if part.type not in (*_TEXT_PART_TYPES, "refusal"):
        raise unsupported(f"{path}.type", part.type, "Send text.")
    name, text = ("refusal", part.refusal) if part.type == "refusal" else ("text", part.text)
    if text is None:
        raise missing(f"{path}.{name}")
    return text


def to_messages(entries: Sequence[Entry]) -> dict[int, dict[str, Any]]:
    """Returns the chat messages in order, each under the index of its first entry.

    The reasoning, text and calls of one reply are separate items, but templates take them as one message.
    """
    turns: dict[int, list[Entry]] = {}
    turn: list[Entry] = []
    for index, entry in enumerate(entries):
        if not (turn and _is_same_reply(turn[-1], entry)):
            turn = turns[index] = []
        turn.append(entry)
    return {index: _to_message(turn) for index, turn in turns.items()}


def _is_same_reply(earlier: Entry, later: Entry) -> bool:
    """A reply never has two messages in a row."""
    are_assistants = earlier.kind in _ASSISTANT_KINDS and later.kind in _ASSISTANT_KINDS
    return are_assistants and not earlier.kind == later.kind == "assistant"


def _to_message(turn: list[Entry]) -> dict[str, Any]:
    first = turn[0]
    if first.kind == "result":
        return {"role": "tool", "content": first.content, "tool_call_id": first.call_id}
    if first.kind not in _ASSISTANT_KINDS:
        return {"role": first.kind, "content": first.content}
    calls = [
        {"id": entry.call_id, "function": {"name": entry.name, "arguments": entry.content}}
        for entry in turn
        if entry.kind == "call"
    ]
    return {
        "role": "assistant",
        "content": "".join(as_text(entry.content) for entry in turn if entry.kind == "assistant"),
        "reasoning_content": "".join(as_text(entry.content) for entry in turn if entry.kind == "reasoning")
        or None,
        "tool_calls": calls or None,
    }
