"""Puts a conversation's earlier calls and their results in the shape that chat templates expect."""

import hashlib
import re
from collections import defaultdict, deque
from itertools import groupby
from typing import Any

from endpoints.generation.parsers.tool_format import Dialect, write_json
from endpoints.generation.tools import Offer

Turn = dict[str, Any]

_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")


def arrange(messages: list[Turn], dialect: Dialect) -> list[Turn]:
    """Most templates drop the ids, so a result is known only by its place: results go in call order."""
    exchanges: list[tuple[Turn, list[Turn]]] = []
    for message in messages:
        if message["role"] in ("tool", "function") and exchanges and "tool_calls" in exchanges[-1][0]:
            exchanges[-1][1].append(message | {"role": "tool"})
        else:
            exchanges.append((message, []))

    arranged = []
    for place, (message, results) in enumerate(exchanges):
        if "tool_calls" not in message:
            arranged.append(message | {"role": "tool"} if message["role"] == "function" else message)
            continue
        pairs, strays = _pair(message["tool_calls"], results)
        calls, answers = [], []
        for index, (call, result) in enumerate(pairs):
            call_id = _spell_id(call["id"] or f"call_{place}_{index}", dialect)
            calls.append(call | {"id": call_id})
            link = {"tool_call_id": call_id, "name": call["function"]["name"]}
            answers.append([result | link] if result else [])
        if dialect.one_call_per_turn:
            for index, (call, answer) in enumerate(zip(calls, answers, strict=True)):
                opening = {"role": "assistant", "content": ""} if index else message
                arranged += [opening | {"tool_calls": [call]}, *answer]
        else:
            arranged += [message | {"tool_calls": calls}, *(one for answer in answers for one in answer)]
        arranged += [
            one | {"tool_call_id": _spell_id(one.get("tool_call_id", ""), dialect)} for one in strays
        ]
    return arranged


def _pair(calls: list[Turn], results: list[Turn]) -> tuple[list[tuple[Turn, Turn | None]], list[Turn]]:
    """Each call with its result, and the results of no call. One without an id takes the first free call."""
    by_id: defaultdict[str, deque[Turn]] = defaultdict(deque)
    for result in results:
        by_id[result.get("tool_call_id", "")].append(result)
    pairs = []
    for call in calls:
        waiting = by_id[call["id"]] or by_id[""]
        pairs.append((call, waiting.popleft() if waiting else None))
    return pairs, [result for waiting in by_id.values() for result in waiting]


def _spell_id(call_id: str, dialect: Dialect) -> str:
    """The same id always gives the same one, or the prefix cache would miss."""
    if not dialect.short_ids or _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


_INSTRUCTIONS = """\
You can use these tools. Each line describes one, with the JSON schema of its arguments:
{tools}

To use a tool, write a call like this one, and then wait for its result:
{example}

{demand}"""
_MUST_CALL = "Your next reply must be a call."
_MAY_CALL = "If no tool is needed, or you have the results, answer in plain words."


def as_plain_turns(messages: list[Turn], offer: Offer | None, dialect: Dialect) -> list[Turn]:
    """Many templates insist that user and assistant alternate, and some refuse a system message."""
    turns: list[Turn] = []
    for role, group in groupby(messages, lambda one: "user" if one["role"] == "tool" else one["role"]):
        run = list(group)
        if any(message["role"] == "tool" or "tool_calls" in message for message in run):
            run = [{"role": role, "content": "\n".join(_spell(message, dialect) for message in run)}]
        turns += run
    if offer is None:
        return turns

    instructions = _INSTRUCTIONS.format(
        tools="\n".join(write_json(tool["function"]) for tool in offer.describe()),
        example=dialect.write("tool_name", {"argument_name": "value"}),
        demand=_MUST_CALL if offer.must_call else _MAY_CALL,
    )
    first, *rest = turns
    if first["role"] == "assistant":
        return [{"role": "user", "content": instructions}, *turns]
    parts = (instructions, first["content"]) if first["role"] == "user" else (first["content"], instructions)
    return [first | {"content": "\n\n".join(parts)}, *rest]


def _spell(message: Turn, dialect: Dialect) -> str:
    if message["role"] == "tool":
        return f"Result of {message.get('name', 'the tool')}:\n{message['content']}"
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [dialect.write(function["name"], function["arguments"]) for function in functions]
    return "\n".join(filter(None, [message["content"], *calls]))
