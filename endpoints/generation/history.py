"""Puts the turns of a chat in an order that its template takes, and their reasoning where it looks for it."""

from endpoints.generation.parsers.reply_formats import REPLY_FORMATS
from endpoints.generation.tool_messages import ChatMessage
from loaders.models.spec import OutputFormat
from loaders.tokenization.chat_template import ChatTemplate
from loaders.tokenization.role_rules import SYSTEM_ROLES, Position, RoleRules


def arrange_roles(messages: list[ChatMessage], rules: RoleRules) -> list[ChatMessage]:
    """Changes only what the template would refuse or leave out, and moves no text.

    What becomes of a message depends only on those before it, so each turn's prompt extends the last one and
    the prefix cache holds.
    """
    turns: list[list[ChatMessage]] = []  # The messages of a turn are joined into one.
    position: Position = "start"
    for index, message in enumerate(messages):
        if index + 1 < len(messages) and _is_empty_reply(message) and rules.refuses_empty_reply:
            continue
        role = message["role"]
        joins = not rules.allows(position, role)
        if joins and role in SYSTEM_ROLES and position not in ("system", "systems"):
            role = "user"
            joins = not rules.allows(position, role) or (
                position == "tool" and rules.rewrites_calls_before_user
            )
        elif joins and role == "assistant" and position != "assistant":
            turns.append([_empty_user_message()])
            joins = False
        if joins:
            turns[-1].append(message)
        else:
            turns.append([message | {"role": role}])
        position = _position_after(turns[-1][0]["role"], message, position, joins)

    arranged = [_join(turn) for turn in turns]
    if all(message["role"] != "user" for message in arranged) and rules.needs_user_message:
        others = (index for index, message in enumerate(arranged) if message["role"] not in SYSTEM_ROLES)
        arranged.insert(next(others, len(arranged)), _empty_user_message())
    return arranged


def _position_after(role: str, message: ChatMessage, position: Position, joins: bool) -> Position:
    if role in SYSTEM_ROLES:
        if position == "start":
            return "system"
        return "systems" if position == "system" and not joins else position
    if role == "assistant":
        return "call" if "tool_calls" in message else "assistant"
    return "user" if role == "user" else "tool"


def _empty_user_message() -> ChatMessage:
    return {"role": "user", "content": ""}


def _is_empty_reply(message: ChatMessage) -> bool:
    has_output = message["content"] or message.get("reasoning_content") or "tool_calls" in message
    return message["role"] == "assistant" and not has_output


def _join(turn: list[ChatMessage]) -> ChatMessage:
    if len(turn) == 1:
        return turn[0]
    joined = turn[-1] | turn[0]  # Only the last can have calls.
    for key in ("content", "reasoning_content"):
        if texts := [message[key] for message in turn if message.get(key)]:
            joined[key] = "\n\n".join(texts)
    return joined


def place_reasoning(
    messages: list[ChatMessage], output_format: OutputFormat | None, template: ChatTemplate
) -> list[ChatMessage]:
    """Clients send `reasoning_content`, which most templates read under that name."""
    reply_format = REPLY_FORMATS[output_format]
    if reply_format.folds_preamble:
        messages = [_fold_preamble(message) for message in messages]
    if field := reply_format.reasoning_field:
        return [_with_reasoning_as(field, message) for message in messages]
    start, end = reply_format.reasoning_tags
    if reply_format.reasoning_in_content and start in template.source:
        return [_with_reasoning_between(start, end, message) for message in messages]
    return messages


def _fold_preamble(message: ChatMessage) -> ChatMessage:
    """Makes the text that came with a call part of its reasoning.

    Harmony's template refuses a call that has both. Gemma's writes the text after the call's result, and
    then closes the turn that the model has yet to continue. Cohere's and Muse Glimmer's leave it out.
    """
    if "tool_calls" not in message:
        return message
    texts = (message.get("reasoning_content", "").strip(), message["content"].strip())
    return message | {"content": "", "reasoning_content": "\n\n".join(filter(None, texts))}


def _with_reasoning_as(field: str, message: ChatMessage) -> ChatMessage:
    reasoning = message.get("reasoning_content")
    return message | {field: reasoning} if reasoning else message


def _with_reasoning_between(start: str, end: str, message: ChatMessage) -> ChatMessage:
    """Ministral 3's template has no field for reasoning. Later ones do, and must not get it twice."""
    rest = dict(message)
    if message["role"] != "assistant" or not (reasoning := rest.pop("reasoning_content", "")):
        return message
    return rest | {"content": f"{start}{reasoning}{end}{message['content']}"}
