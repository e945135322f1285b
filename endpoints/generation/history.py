"""Puts the earlier turns of a chat, and their reasoning, where each family's template looks for them."""

from itertools import takewhile

from endpoints.generation.tool_messages import ChatMessage
from loaders.models.spec import OutputFormat
from loaders.tokenization.chat_template import ChatTemplate

_SYSTEM_ROLES = ("system", "developer")


def adapt_history(
    messages: list[ChatMessage], output_format: OutputFormat | None, template: ChatTemplate
) -> list[ChatMessage]:
    """Clients send `reasoning_content`, which Qwen's and Gemma's templates read under that name."""
    if output_format == "harmony":
        messages = [_fold_preamble(message) for message in _with_one_system_message(messages)]
        return [_with_thinking(message) for message in messages]
    if output_format == "gemma4":
        return [_fold_preamble(message) for message in messages]
    if output_format == "mistral" and "[THINK]" in template.source:
        return [_with_think_tags(message) for message in messages]
    return messages


def _fold_preamble(message: ChatMessage) -> ChatMessage:
    """Makes the text that came with a call part of its reasoning.

    Harmony's template refuses a call that has both. Gemma's writes the text after the call's result, and
    then closes the turn that the model has yet to continue.
    """
    if "tool_calls" not in message:
        return message
    texts = (message.get("reasoning_content", "").strip(), message["content"].strip())
    return message | {"content": "", "reasoning_content": "\n\n".join(filter(None, texts))}


def _with_one_system_message(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Harmony's template drops all but the first. A later one stays in place, to keep the prefix cache."""
    leading = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
    merged = [leading[0] | {"content": "\n\n".join(turn["content"] for turn in leading)}] if leading else []
    rest = messages[len(leading) :]
    return merged + [turn | {"role": "user"} if turn["role"] in _SYSTEM_ROLES else turn for turn in rest]


def _with_thinking(message: ChatMessage) -> ChatMessage:
    reasoning = message.get("reasoning_content")
    return message | {"thinking": reasoning} if reasoning else message


def _with_think_tags(message: ChatMessage) -> ChatMessage:
    """Ministral 3's template has no field for reasoning. Later ones do, and must not get it twice."""
    rest = dict(message)
    if message["role"] != "assistant" or not (reasoning := rest.pop("reasoning_content", "")):
        return message
    return rest | {"content": f"[THINK]{reasoning}[/THINK]{message['content']}"}
