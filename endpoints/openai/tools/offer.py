"""Which tools a request offers, and what it demands of the reply."""

from dataclasses import dataclass
from typing import Any

from backends.guides.schemas import follow, keywords
from endpoints.errors import ApiError, quoted
from endpoints.openai.tools.dialect import Signature, Signatures
from endpoints.openai.tools.parameters import Function, FunctionName, ToolChoice, ToolParameters


@dataclass(frozen=True)
class Offer:
    shown: list[Function]
    usable: list[Function]
    must_call: bool
    allows_several: bool
    is_legacy: bool  # asked with `functions`, and answered with `function_call`

    @property
    def param(self) -> str:
        return "functions" if self.is_legacy else "tools"

    @property
    def signatures(self) -> Signatures:
        return {one.name: Signature(_schema_of(one), self.must_call or one.strict) for one in self.usable}

    def describe(self) -> list[dict[str, Any]]:
        """For a template. Some fail on a tool that lacks a field."""
        return [
            {
                "type": "function",
                "function": {"name": one.name, "description": one.description, "parameters": _schema_of(one)},
            }
            for one in self.shown
        ]


def _schema_of(function: Function) -> dict[str, Any]:
    """pydantic writes a recursive model as a reference, where templates and grammars look for properties."""
    schema = function.parameters or {"type": "object", "properties": {}}
    match schema:
        case {"$ref": reference, **rest} | {"allOf": [{"$ref": reference}], **rest} if _is_alias(schema):
            target = follow(schema, reference)
            if target and all(target.get(key, rest[key]) == rest[key] for key in keywords(rest)):
                return target | rest
    return schema


def _is_alias(schema: dict[str, Any]) -> bool:
    return "properties" not in schema and ("$ref" in schema or len(schema["allOf"][0]) == 1)


def read_offer(parameters: ToolParameters) -> Offer | None:
    """None if the reply can hold no call."""
    if parameters.tools and parameters.functions:
        raise ApiError("Send tools or functions, not both.", param="functions", code="invalid_value")
    choices = [choice for choice in (parameters.tool_choice, parameters.function_call) if choice]
    if not (parameters.tools or parameters.functions) and all(
        one.type in ("none", "auto") for one in choices
    ):
        return None
    if len(choices) > 1 and choices[0] != choices[1]:
        raise ApiError("Send tool_choice or function_call, not both.", param="function_call")
    is_legacy = bool(parameters.functions)
    functions: dict[str, Function] = {}
    for function in parameters.functions or [tool.function for tool in parameters.tools]:
        if functions.setdefault(function.name, function) is not function:
            param = "functions" if is_legacy else "tools"
            raise ApiError(f"{param} has {quoted(function.name)} twice.", param=param, code="invalid_value")

    param = "function_call" if parameters.function_call else "tool_choice"
    choice = parameters.function_call or parameters.tool_choice or ToolChoice(type="auto")

    def find(named: FunctionName) -> Function:
        if named.name not in functions:
            message = f"{param} names {quoted(named.name)}, which is not among {quoted(list(functions))}."
            raise ApiError(message, param=param, code="invalid_value")
        return functions[named.name]

    shown = usable = list(functions.values())
    must_call = choice.type in ("required", "function")
    if choice.type == "function" and choice.function:
        usable = [find(choice.function)]
    elif choice.type == "allowed_tools" and choice.allowed_tools:
        allowed = {tool.function.name: find(tool.function) for tool in choice.allowed_tools.tools}
        shown = usable = list(allowed.values())
        must_call = choice.allowed_tools.mode == "required"
    elif choice.type in ("function", "allowed_tools"):
        missing = f"{param}.{choice.type}"
        raise ApiError(f"{missing} is required.", param=missing, code="missing_required_parameter")

    if must_call and not usable:
        raise ApiError(f"{param} demands a call, but no tool is offered.", param=param, code="invalid_value")
    if choice.type == "none" or not usable:
        return None
    allows_several = parameters.parallel_tool_calls and not is_legacy and choice.type != "function"
    return Offer(shown, usable, must_call, allows_several, is_legacy)
