"""Tools for a chat template that knows none: instructions, calls and results all become plain turns."""

from itertools import groupby

from endpoints.openai.tools.dialect import Dialect
from endpoints.openai.tools.history import Turn
from endpoints.openai.tools.json_calls import write_json
from endpoints.openai.tools.offer import Offer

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
