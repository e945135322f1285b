"""Offers function, custom and namespaced tools to a model as plain functions, and reads its calls back."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from endpoints.generation.validation import unsupported
from endpoints.http.errors import ApiError
from endpoints.openai.responses.lark_regex import LarkError, lark_to_regex
from endpoints.openai.responses.schema import NestedTool, Tool, ToolChoice, ToolName, missing

_CALLABLE_TYPES = ("function", "custom")
_MAX_GRAMMAR_CHARACTERS = 2**16  # For all of a request's grammars, both as sent and as regular expressions.

_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_INPUT_START = 64
_MAX_ESCAPE = len(r"\ud83d\ude00")
# The part of a JSON string that can be decoded so far. Half of a surrogate pair waits for the other.
_DECODABLE = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?:\\u[dD][c-fC-F]\w\w|(?=[^\\]|\\[^u]|\\u\w{4})))*+'
)


class Callee(NamedTuple):
    """A tool, as the client knows it."""

    name: str
    namespace: str = ""
    is_custom: bool = False


def qualified_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def custom_arguments(text: str) -> str:
    """Models are trained on tools that take an object, so a custom tool's text is its only argument."""
    return msgspec.json.encode({"input": text}).decode()


class ToolSet:
    """Hosted tools, such as `web_search`, are left out: agents offer them to every model."""

    def __init__(self, tools: Sequence[Tool] = ()) -> None:
        self.functions: list[dict[str, Any]] = []  # The `tools` of a chat completion.
        self.paths: dict[str, str] = {}  # From paths in `functions` to those in the request.
        self._callees: dict[str, Callee] = {}
        self._by_short_name: dict[str, list[str]] = {}
        self._by_namespace: dict[str, list[str]] = {}
        self._grammar_budget = _MAX_GRAMMAR_CHARACTERS
        for index, tool in enumerate(tools):
            if tool.type == "namespace":
                self._add_namespace(tool, f"tools[{index}]")
            elif _is_callable(tool):
                self._add(tool, f"tools[{index}]")

    def callee(self, function_name: str) -> Callee:
        return self._callees.get(function_name) or Callee(function_name)

    def translate_choice(self, choice: ToolChoice) -> str | dict[str, Any]:
        if choice.type in ("none", "auto", "required"):
            return choice.type
        if choice.type in _CALLABLE_TYPES:
            return {"type": "function", "function": {"name": self._find(choice, "tool_choice")}}
        if choice.type != "allowed_tools":
            raise unsupported(
                "tool_choice.type", choice.type, "Only function and custom tools can be forced."
            )
        names, namespaces = [], dict(self._by_namespace)
        for index, tool in enumerate(choice.tools):
            if tool.type in _CALLABLE_TYPES:
                names.append(self._find(tool, f"tool_choice.tools[{index}]"))
            elif tool.type == "namespace" and tool.name:
                names += namespaces.pop(tool.name, [])
        allowed = [{"function": {"name": name}} for name in names]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": allowed}}

    def _find(self, tool: ToolName, path: str) -> str:
        """OpenAI's `tool_choice` has no field for a namespace, so a name that only one tool has will do."""
        if tool.name is None:
            raise missing(f"{path}.name")
        name = qualified_name(tool.namespace, tool.name)
        namesakes = self._by_short_name.get(name, [])
        return namesakes[0] if name not in self._callees and len(namesakes) == 1 else name

    def _add_namespace(self, namespace: Tool, path: str) -> None:
        """The namespace is described once, with its first tool."""
        if not namespace.name:
            raise missing(f"{path}.name")
        preface = namespace.description and f"About the {namespace.name} tools: {namespace.description}"
        for index, tool in enumerate(namespace.tools):
            if _is_callable(tool):
                self._add(tool, f"{path}.tools[{index}]", namespace.name, preface)
                preface = ""

    def _add(self, tool: NestedTool, path: str, namespace: str = "", preface: str = "") -> None:
        if tool.name is None:
            raise missing(f"{path}.name")
        name = qualified_name(namespace, tool.name)
        function = {
            "name": name,
            "description": "\n\n".join(filter(None, [preface, tool.description])),
            "parameters": tool.parameters,
            "strict": tool.strict,
        }
        if tool.type == "custom":
            text = self._input_schema(tool, f"{path}.format.definition")
            function["parameters"] = {"type": "object", "properties": {"input": text}, "required": ["input"]}
            function["strict"] = "pattern" in text
        position = f"tools[{len(self.functions)}]"
        self.paths |= {position: path, f"{position}.function": path}
        self.functions.append({"type": "function", "function": function})
        self._callees[name] = Callee(tool.name, namespace, tool.type == "custom")
        self._by_short_name.setdefault(tool.name, []).append(name)
        self._by_namespace.setdefault(namespace, []).append(name)

    def _input_schema(self, tool: NestedTool, param: str) -> dict[str, Any]:
        """A grammar is enforced as the `pattern` of the argument, so it must describe a regular language."""
        if tool.format.type == "text":
            return {"type": "string", "description": "The tool's whole input, as free text."}
        if (definition := tool.format.definition) is None:
            raise missing(param)
        if tool.format.syntax == "regex":
            return {"type": "string", "pattern": f"^(?:{definition})$"}
        try:
            regex = lark_to_regex(definition, self._grammar_budget)
        except LarkError as error:
            raise ApiError(
                f"{param} cannot be enforced: {error}.", param=param, code="invalid_value"
            ) from None
        self._grammar_budget -= max(len(definition), len(regex))
        description = f"The tool's whole input. It follows this Lark grammar:\n{definition}"
        return {"type": "string", "description": description, "pattern": f"^{regex}$"}


def _is_callable(tool: NestedTool) -> bool:
    return tool.type in _CALLABLE_TYPES and "direct" in tool.allowed_callers


class CustomInputReader:
    """Extracts a custom tool's text from the arguments `{"input": "..."}` while they are being written."""

    def __init__(self) -> None:
        self._pending: list[str] = []
        self._is_in_text = False
        self._is_streaming = True  # False after the text, or once the arguments prove to have another form.

    def add(self, arguments: str) -> str:
        """Returns the next piece of the text, which may be empty."""
        self._pending.append(arguments)
        if not self._is_streaming:
            return ""
        pending = "".join(self._pending)
        if not self._is_in_text:
            if not (start := _INPUT_START.match(pending, endpos=_MAX_INPUT_START)):
                self._is_streaming = len(pending) < _MAX_INPUT_START
                return ""
            self._is_in_text, pending = True, pending[start.end() :]
        decodable = _DECODABLE.match(pending)
        assert decodable is not None
        rest = pending[decodable.end() :]
        try:
            text = json.loads(f'"{decodable[0]}"', strict=False)
        except ValueError:  # The call is broken, and its end will say so.
            self._is_streaming = False
            return ""
        self._pending, self._is_streaming = [rest], len(rest) < _MAX_ESCAPE and not rest.startswith('"')
        return _without_surrogates(text)

    def finish(self) -> str:
        """Returns the rest of a complete call's text. A model may have given its argument another name."""
        if self._is_in_text:
            return ""
        arguments = "".join(self._pending)
        try:
            members = msgspec.json.decode(arguments, type=dict)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return arguments
        text = members.get("input", next(iter(members.values()), "") if len(members) < 2 else None)
        return text if isinstance(text, str) else arguments


def _without_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()
