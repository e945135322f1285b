"""GLM-4-0414: a tool's name on the first line of the assistant's turn, and then its arguments as JSON."""

from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import skip_stray_braces
from endpoints.generation.parsers.lark import Lark, either, literal
from endpoints.generation.parsers.lenient_json import read_arguments, write_json
from endpoints.generation.parsers.tool_format import TOOL_NAME, CallWriter, NotACallError, Schemas, ToolFormat

TURN = "<|assistant|>"  # The prompt ends with it, so only a further call has it.

_LINE_ENDS = ("\n", " \n")


def _read(cursor: Cursor, call: CallWriter) -> Parse[bool]:
    yield from cursor.accept(TURN)
    if not call.name_call((yield from cursor.consume(TOOL_NAME))) or not (
        yield from cursor.accept(*_LINE_ENDS)
    ):
        raise NotACallError
    yield from read_arguments(cursor, call.write_arguments)
    yield from skip_stray_braces(cursor)
    return False


def _write(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}\n{write_json(arguments)}"


def _rule(lark: Lark, schemas: Schemas, parallel: bool) -> str:
    options = (
        f"{either(literal(name + end) for end in _LINE_ENDS)} {lark.json(schema)}"
        for name, schema in schemas.items()
    )
    call = lark.rule(either(options))
    return f"{call} ({lark.marker(TURN)} {call})*" if parallel else call


def as_turns(message: dict[str, Any]) -> list[dict[str, Any]]:
    """The template takes a call as a turn whose `metadata` names the tool, and a result as an observation."""
    if message["role"] == "tool":
        return [message | {"role": "observation"}]
    calls = [
        {"role": "assistant", "metadata": function["name"], "content": write_json(function["arguments"])}
        for function in (call["function"] for call in message.get("tool_calls", ()))
    ]
    return [message, *calls] if message["content"] or not calls else calls


GLM4_0414 = ToolFormat(
    (TURN,), (), _read, _write, _rule, bare_start=r"[\w.:\/-]+ ?\n\s*\{", one_call_per_turn=True
)
