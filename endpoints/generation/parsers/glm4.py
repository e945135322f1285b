"""GLM-4-0414: a tool's name on the first line of the assistant's turn, and then its arguments as JSON."""

from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import skip_stray_braces
from endpoints.generation.parsers.lark import Lark, either, literal
from endpoints.generation.parsers.lenient_json import read_arguments, write_json
from endpoints.generation.parsers.tool_format import TOOL_NAME, CallWriter, NotACallError, Schemas, ToolFormat

_TURN = "<|assistant|>"  # The prompt ends with it, so only a further call has it.

_LINE_ENDS = ("\n", " \n")


def _read(cursor: Cursor, call: CallWriter) -> Parse[bool]:
    yield from cursor.accept(_TURN)
    is_known = call.name_call((yield from cursor.consume(TOOL_NAME)))
    if not is_known or not (yield from cursor.accept(*_LINE_ENDS)):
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
    return f"{call} ({lark.marker(_TURN)} {call})*" if parallel else call


GLM4_0414 = ToolFormat(
    (_TURN,),
    (),
    _read,
    _write,
    _rule,
    bare_start=r"[\w.:\/-]+ ?\n\s*\{",
    one_call_per_turn=True,
    opener_starts_turn=True,
)
