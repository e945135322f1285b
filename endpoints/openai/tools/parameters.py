"""The fields of a chat request that concern tools, in today's shape and in the older one of `functions`."""

import re
from typing import Annotated, Any, Literal

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field

from endpoints.body import Body

# Wider than OpenAI's rule, for the dotted names of MCP servers. No dialect's marker can hide in one.
_NAME = re.compile(r"[\w.:/-]{1,128}")


def _check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("A name has 1 to 128 letters, digits or characters of _ - . : /")
    return name


def _read_arguments(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return msgspec.json.decode(value.strip() or "{}", type=dict)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise ValueError(f"Input should be the text of a JSON object: {error}") from None


def _read_tool_choice(value: object) -> object:
    return {"type": value} if isinstance(value, str) else value


def _read_function_call(value: object) -> object:
    return {"type": "function", "function": value} if isinstance(value, dict) else {"type": value}


class Function(Body):
    name: Annotated[str, AfterValidator(_check_name)]
    description: str = ""
    parameters: dict[str, Any] = Field(default={})
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class ToolName(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolName] = Field(fail_fast=True)


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class FunctionCall(Body):
    name: str
    arguments: Annotated[
        dict[str, Any], BeforeValidator(_read_arguments, json_schema_input_type=str | dict[str, Any])
    ] = Field(default={})


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ToolParameters(Body):
    tools: list[Tool] = Field(default=[], fail_fast=True)
    tool_choice: Annotated[
        ToolChoice | None,
        BeforeValidator(
            _read_tool_choice, json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice
        ),
    ] = None
    parallel_tool_calls: bool = True
    functions: list[Function] = Field(default=[], fail_fast=True)
    function_call: Annotated[
        ToolChoice | None,
        BeforeValidator(_read_function_call, json_schema_input_type=Literal["none", "auto"] | FunctionName),
    ] = None
