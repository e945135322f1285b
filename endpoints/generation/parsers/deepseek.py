"""DeepSeek-V3, R1 and V3.1. Parallel calls stand in one block, each as a name and JSON between tokens."""

from dataclasses import dataclass
from typing import Any

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.json_calls import skip_stray_braces
from endpoints.generation.parsers.lark import Lark, either
from endpoints.generation.parsers.lenient_json import read_arguments, write_json
from endpoints.generation.parsers.tool_format import TOOL_NAME, CallWriter, Schemas, ToolFormat, expect


def _token(words: str) -> str:
    return f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")


_OPEN, _CLOSE, _CALL, _CALL_END, _SEPARATOR = map(
    _token, ("calls begin", "calls end", "call begin", "call end", "sep")
)
_MARKERS = (_CLOSE, _CALL, _CALL_END, _SEPARATOR)


@dataclass(frozen=True)
class _Layout:
    before_name: str
    before_arguments: str
    after_arguments: str
    between_calls: str

    def tool_format(self) -> ToolFormat:
        return ToolFormat((_OPEN,), _MARKERS, self._read, self._write, self._rule, closer=_CLOSE)

    def _read(self, cursor: Cursor, call: CallWriter) -> Parse[bool]:
        yield from cursor.accept(_OPEN)
        yield from expect(cursor, _CALL + self.before_name)
        call.name_call((yield from cursor.consume(TOOL_NAME)))
        yield from expect(cursor, self.before_arguments.strip())
        yield from read_arguments(cursor, call.write_arguments)
        yield from skip_stray_braces(cursor)
        yield from cursor.accept(self.after_arguments.strip())
        yield from expect(cursor, _CALL_END)
        yield from cursor.consume()
        return not (yield from cursor.accept(_CLOSE)) and bool((yield from cursor.peek(_CALL)))

    def _write(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{_OPEN}{self._head(name)}{write_json(arguments)}{self.after_arguments}{_CALL_END}{_CLOSE}"

    def _head(self, name: str) -> str:
        return f"{_CALL}{self.before_name}{name}{self.before_arguments}"

    def _rule(self, lark: Lark, schemas: Schemas, parallel: bool) -> str:
        options = (
            f"{lark.marked_text(self._head(name), _MARKERS)} {lark.json(schema)}"
            for name, schema in schemas.items()
        )
        call = lark.rule(f"{either(options)} {lark.marked_text(self.after_arguments + _CALL_END, _MARKERS)}")
        more = f"({lark.marked_text(self.between_calls, ())} {call})*" if parallel else ""
        return f"{call} {more} {lark.marker(_CLOSE)}"


DEEPSEEK_V3 = _Layout(f"function{_SEPARATOR}", "\n```json\n", "\n```", "\n").tool_format()
DEEPSEEK_V3_1 = _Layout("", _SEPARATOR, "", "").tool_format()
