"""Translates `system` and `messages` into the messages of a chat completion."""

import re
from collections.abc import Iterator
from itertools import groupby

from endpoints.anthropic.schemas import (
    Block,
    Compaction,
    Document,
    Image,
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
from endpoints.generation.images.content import ImageSource, Part, join_parts
from endpoints.generation.opaque_reasoning import unpack_reasoning
from endpoints.generation.tool_messages import ChatMessage
from endpoints.http.errors import ApiError, quoted

# Claude Code opens its system prompt with this line. It varies, so it would spoil the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_REMINDER = "<system-reminder>"
_UNREADABLE = "[{} omitted: you cannot read it. If its content matters, tell the user so.]"
_ROLE_OF_BLOCK = {"tool_use": "assistant", "tool_result": "user"}


class Conversation:
    def __init__(self, body: MessagesBody) -> None:
        self._body = body
        self.image_paths: dict[ImageSource, str] = {}  # The block that each image first came from.

    def translate(self) -> Iterator[tuple[str, ChatMessage]]:
        """Yields each chat message, with the path of what it came from."""
        _check_roles(self._body.messages)
        parts = self._read_all(self._body.system, "system")
        if system := "\n\n".join(filter(None, (_BILLING_HEADER.sub("", str(part)) for part in parts))):
            yield "system", {"role": "system", "content": system}
        # Consecutive messages of one role are one turn.
        for role, run in groupby(_shown_messages(self._body.messages), lambda entry: entry[1].role):
            turn = list(run)
            if role == "assistant":
                translated = [_assistant_message([block for _, message in turn for block in message.content])]
            else:
                translated = self._input_messages(role, turn)
            yield from ((f"messages[{turn[0][0]}]", message) for message in translated)

    def _input_messages(self, role: str, turn: list[tuple[int, Message]]) -> list[ChatMessage]:
        """Reminders join the last result: a user message makes many templates drop all earlier reasoning."""
        results: list[tuple[ToolResult, list[Part]]] = []
        parts: list[Part] = []
        for index, message in turn:
            is_question = self._is_question(index)
            for position, block in enumerate(message.content):
                path = f"messages[{index}].content[{position}]"
                if isinstance(block, ToolResult):
                    results.append((block, self._read_all(block.content, f"{path}.content")))
                else:
                    parts += filter(None, self._read(block, path, is_question))
        if results and all(isinstance(part, str) and part.lstrip().startswith(_REMINDER) for part in parts):
            results[-1][1].extend(parts)
            return [_tool_message(*result) for result in results]
        own = [{"role": role, "content": join_parts(parts, "\n\n")}] if parts or role == "user" else []
        return [*(_tool_message(*result) for result in results), *own]

    def _is_question(self, index: int) -> bool:
        """A question about what the model cannot read is refused. An agent would send it on every turn."""
        message = self._body.messages[index]
        is_last = message.role == "user" and index == len(self._body.messages) - 1
        return is_last and not (
            self._body.tools or any(isinstance(block, ToolResult) for block in message.content)
        )

    def _read_all(self, blocks: list[Block], path: str, is_question: bool = False) -> list[Part]:
        read = (self._read(block, f"{path}[{index}]", is_question) for index, block in enumerate(blocks))
        return [part for parts in read for part in parts if part]

    def _read(self, block: Block, path: str, is_question: bool) -> list[Part]:
        note = None if is_question else _UNREADABLE.format(block.type)
        match block:
            case Text():
                return [block.text]
            case Compaction():
                return [block.content]
            case Image(source=source) if source.type in ("base64", "url"):
                image = ImageSource(
                    source.url if source.type == "url" else f"data:;base64,{source.data}", note=note
                )
                self.image_paths.setdefault(image, path)
                return [image]
            case Document(source=source) if source.type in ("text", "content"):
                inner = self._read_all(source.content, f"{path}.source.content", is_question)
                return [block.title, block.context, source.data, *inner]
            case SearchResult():
                return [block.title, block.source, *self._read_all(block.content, f"{path}.content")]
            case ToolReference():
                return [f"The tool {block.tool_name} is available."]
            case ToolChange():
                return []
        if note is None:
            problem = f"{path} has type {quoted(block.type)}, but gpuloom reads only text and inline images."
            raise ApiError(problem, param=path, code="unsupported_parameter")
        return [note]


def _check_roles(messages: list[Message]) -> None:
    for index, message in enumerate(messages):
        for position, block in enumerate(message.content):
            if (role := _ROLE_OF_BLOCK.get(block.type, message.role)) != message.role:
                param = f"messages[{index}].content[{position}]"
                problem = f"{param} is a {block.type} block, which belongs in a message of the {role}."
                raise ApiError(problem, param=param, code="invalid_value")


def _shown_messages(messages: list[Message]) -> Iterator[tuple[int, Message]]:
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    for index, message in enumerate(messages):
        if message.clear_at == "never" or index >= last_user:
            yield index, message


def _tool_message(result: ToolResult, parts: list[Part]) -> ChatMessage:
    """Chat templates have no flag for an error, so the text must say it."""
    content = join_parts(parts, "\n\n")
    if result.is_error or result.status == "failed":
        content = "Error: " + content if isinstance(content, str) else ("Error: ", *content)
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _assistant_message(blocks: list[Block]) -> ChatMessage:
    """Nothing goes between the blocks, so that a reply renders as the model wrote it.

    Redacted thinking and the blocks of server tools are left out, since only Anthropic can read them.
    """
    texts, reasoning, calls = [], [], []
    for block in blocks:
        if isinstance(block, Text):
            texts.append(block.text)
        elif isinstance(block, Compaction):
            texts.append(block.content)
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
