"""Rewrites the tool calls and results of a conversation into the form that its chat template expects."""

import hashlib
import re
from collections import defaultdict, deque
from itertools import chain, groupby
from typing import Any

from endpoints.generation.parsers.lenient_json import write_json
from endpoints.generation.parsers.tool_format import ToolFormat
from loaders.tokenization.role_rules import SYSTEM_ROLES

ChatMessage = dict[str, Any]

_INSTRUCTIONS = """\
You can use these tools. Each line describes one, with the JSON schema of its arguments:
{tools}

To use a tool, write a call like this one, and then wait for its result:
{example}

{demand}"""
_MUST_CALL = "Your next reply must be a call."
_MAY_CALL = "If no tool is needed, or you have the results, answer in plain words."
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")


def normalize_tool_messages(messages: list[ChatMessage], tool_format: ToolFormat) -> list[ChatMessage]:
    """Puts results in the order of their calls, because most templates drop the ids that link them."""
    normalized = []
    for position, (message, results) in enumerate(_group_results(messages)):
        if "tool_calls" not in message:
            normalized.append(message | {"role": "tool"} if message["role"] == "function" else message)
            continue
        pairs, unmatched = _pair_with_results(message["tool_calls"], results)
        calls, answers = [], []
        for index, (call, result) in enumerate(pairs):
            call_id = _format_call_id(call["id"] or f"call_{position}_{index}", tool_format)
            calls.append(call | {"id": call_id})
            link = {"tool_call_id": call_id, "name": call["function"]["name"]}
            answers.append([result | link] if result else [])
        if tool_format.one_call_per_turn:
            for index, (call, answer) in enumerate(zip(calls, answers, strict=True)):
                opening = {"role": "assistant", "content": ""} if index else message
                normalized += [opening | {"tool_calls": [call]}, *answer]
        else:
            normalized += [message | {"tool_calls": calls}, *chain.from_iterable(answers)]
        for result in unmatched:
            call_id = _format_call_id(result.get("tool_call_id", ""), tool_format)
            normalized.append(result | {"tool_call_id": call_id})
    return normalized


def _group_results(messages: list[ChatMessage]) -> list[tuple[ChatMessage, list[ChatMessage]]]:
    """Returns each message with the results that follow it, even if a system message comes in between."""
    exchanges: list[tuple[ChatMessage, list[ChatMessage]]] = []
    results: list[ChatMessage] | None = None  # Those of the latest calls, while more may follow.
    for message in messages:
        if message["role"] in ("tool", "function") and results is not None:
            results.append(message | {"role": "tool"})
            continue
        exchanges.append((message, []))
        if message["role"] not in SYSTEM_ROLES:
            results = exchanges[-1][1] if "tool_calls" in message else None
    return exchanges


def _pair_with_results(
    calls: list[ChatMessage], results: list[ChatMessage]
) -> tuple[list[tuple[ChatMessage, ChatMessage | None]], list[ChatMessage]]:
    """Returns each call with its result, and the unmatched results. Results without ids match in order."""
    by_id: defaultdict[str, deque[ChatMessage]] = defaultdict(deque)
    for result in results:
        by_id[result.get("tool_call_id", "")].append(result)
    pairs = []
    for call in calls:
        waiting = by_id[call["id"]] or by_id[""]
        pairs.append((call, waiting.popleft() if waiting else None))
    return pairs, [result for waiting in by_id.values() for result in waiting]


def _format_call_id(call_id: str, tool_format: ToolFormat) -> str:
    """The mapping is deterministic, or the prefix cache would miss on the next turn."""
    if not tool_format.short_ids or _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def calls_as_metadata(messages: list[ChatMessage]) -> list[ChatMessage]:
    """GLM-4's template takes a call as a turn whose `metadata` names the tool. Results are observations."""
    turns = []
    for message in messages:
        calls = [
            {"role": "assistant", "metadata": function["name"], "content": write_json(function["arguments"])}
            for function in (call["function"] for call in message.get("tool_calls", ()))
        ]
        if message["content"] or not calls:
            turns.append(message | {"role": "observation"} if message["role"] == "tool" else message)
        turns += calls
    return turns


def inline_calls(messages: list[ChatMessage], tool_format: ToolFormat) -> list[ChatMessage]:
    """For a template that cannot render them, calls and results become ordinary messages.

    Many templates require user and assistant to alternate.
    """
    turns: list[ChatMessage] = []
    for role, group in groupby(messages, lambda turn: "user" if turn["role"] == "tool" else turn["role"]):
        run = list(group)
        if any(message["role"] == "tool" or "tool_calls" in message for message in run):
            run = [{"role": role, "content": "\n".join(_as_text(message, tool_format) for message in run)}]
        turns += run
    return turns


def inline_tools(
    turns: list[ChatMessage], tools: list[dict[str, Any]], tool_format: ToolFormat, *, must_call: bool
) -> list[ChatMessage]:
    """Describes the tools in the first message, since some templates take no system message."""
    instructions = _INSTRUCTIONS.format(
        tools="\n".join(write_json(tool["function"]) for tool in tools),
        example=tool_format.write("tool_name", {"argument_name": "value"}),
        demand=_MUST_CALL if must_call else _MAY_CALL,
    )
    first, *rest = turns
    if first["role"] == "assistant":
        return [{"role": "user", "content": instructions}, *turns]
    parts = (instructions, first["content"]) if first["role"] == "user" else (first["content"], instructions)
    return [first | {"content": "\n\n".join(parts)}, *rest]


def _as_text(message: ChatMessage, tool_format: ToolFormat) -> str:
    if message["role"] == "tool":
        return f"Result of {message.get('name', 'the tool')}:\n{message['content']}"
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [tool_format.write(function["name"], function["arguments"]) for function in functions]
    return "\n".join(filter(None, [message["content"], *calls]))
