"""Puts a conversation's earlier calls and their results in the shape that chat templates expect."""

import hashlib
import re
from collections import defaultdict, deque
from typing import Any

from endpoints.openai.tools.dialect import Dialect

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
