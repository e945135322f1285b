"""Translates `system` and `messages` into the messages of a chat completion."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from endpoints.anthropic.schemas import (
    Block,
    Compaction,
    Document,
    Message,
    MessagesBody,
    SearchResult,
    Text,
    Thinking,
    ToolChange,
    ToolReference,
    ToolResult,
    ToolUse,
)
from endpoints.generation.opaque_reasoning import unpack_reasoning
from endpoints.http.errors import ApiError, quoted

ChatMessage = dict[str, Any]

# Claude Code opens its system prompt with this line. It varies, so it would spoil the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_REMINDER = "<system-reminder>"
_UNREADABLE = "[{} omitted: you can read only text. If its content matters, tell the user so.]"
_ROLE_OF_BLOCK = {"tool_use": "assistant", "tool_result": "user"}


def translate_conversation(body: MessagesBody) -> Iterator[tuple[str, ChatMessage]]:
    """Yields each chat message, with the path of what it came from."""
    _check_blocks(body)
    if system := _join(_BILLING_HEADER.sub("", _as_text(block)) for block in body.system):
        yield "system", {"role": "system", "content": system}
    # Consecutive messages of one role are one turn.
    for role, run in groupby(_shown_messages(body.messages), lambda entry: entry[1].role):
        turn = list(run)
        blocks = [block for _, message in turn for block in message.content]
        if role == "user":
            translated = _user_messages(blocks)
        elif role == "assistant":
            translated = [_assistant_message(blocks)]
        else:
            text = _join(map(_as_text, blocks))
            translated = [{"role": "system", "content": text}] if text else []
        yield from ((f"messages[{turn[0][0]}]", message) for message in translated)


def _check_blocks(body: MessagesBody) -> None:
    """A question about an image is refused. An agent's is not, as it would send the image on every turn."""
    for index, message in enumerate(body.messages):
        is_question = message.role == "user" and index == len(body.messages) - 1 and not body.tools
        is_question = is_question and not any(isinstance(block, ToolResult) for block in message.content)
        for position, block in enumerate(message.content):
            param = f"messages[{index}].content[{position}]"
            if (role := _ROLE_OF_BLOCK.get(block.type, message.role)) != message.role:
                problem = f"{param} is a {block.type} block, which belongs in a message of the {role}."
                raise ApiError(problem, param=param, code="invalid_value")
            if is_question and _read(block) is None:
                problem = f"{param} has type {quoted(block.type)}, but the model can read only text."
                raise ApiError(problem, param=param, code="unsupported_parameter")


def _shown_messages(messages: list[Message]) -> Iterator[tuple[int, Message]]:
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    for index, message in enumerate(messages):
        if message.clear_at == "never" or index >= last_user:
            yield index, message


def _user_messages(blocks: list[Block]) -> list[ChatMessage]:
    """Reminders join the last result: a user message makes many templates drop all earlier reasoning."""
    results = [_tool_message(block) for block in blocks if isinstance(block, ToolResult)]
    texts = [_as_text(block) for block in blocks if not isinstance(block, ToolResult)]
    if results and all(text.lstrip().startswith(_REMINDER) for text in texts if text):
        results[-1]["content"] = _join([results[-1]["content"], *texts])
        return results
    return [*results, {"role": "user", "content": _join(texts)}]


def _tool_message(result: ToolResult) -> ChatMessage:
    """Chat templates have no flag for an error, so the text must say it."""
    label = "Error: " if result.is_error or result.status == "failed" else ""
    content = label + _join(map(_as_text, result.content))
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _assistant_message(blocks: list[Block]) -> ChatMessage:
    """Nothing goes between the blocks, so that a reply renders as the model wrote it.

    Redacted thinking and the blocks of server tools are left out, since only Anthropic can read them.
    """
    texts, reasoning, calls = [], [], []
    for block in blocks:
        if isinstance(block, Text | Compaction):
            texts.append(_as_text(block))
        elif isinstance(block, Thinking):
            reasoning.append(_read_thinking(block))
        elif isinstance(block, ToolUse):
            calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
    return {
        "role": "assistant",
        "content": "".join(texts),
        "reasoning_content": "".join(reasoning) or None,
        "tool_calls": calls,
    }


def _read_thinking(block: Thinking) -> str:
    """Signatures are not verified, so a damaged one only loses the reasoning that it hid."""
    try:
        return block.thinking or unpack_reasoning(block.signature)
    except ValueError:
        return ""


def _as_text(block: Block) -> str:
    text = _read(block)
    return _UNREADABLE.format(block.type) if text is None else text


def _read(block: Block) -> str | None:
    """Returns None for a block that has no text, such as an image or a PDF."""
    match block:
        case Text():
            return block.text
        case Compaction():
            return block.content
        case Document(source=source) if source.type in ("text", "content"):
            return _join([block.title, block.context, source.data, *map(_as_text, source.content)])
        case SearchResult():
            return _join([block.title, block.source, *map(_as_text, block.content)])
        case ToolReference():
            return f"The tool {block.tool_name} is available."
        case ToolChange():
            return ""
    return None


def _join(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))
