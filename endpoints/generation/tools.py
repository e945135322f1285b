"""Resolves `tools` and `tool_choice`, and builds the grammar that forces valid tool calls."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from backends.structured_output.json_schema import follow, keywords, loosen
from endpoints.generation.parameters import Function, FunctionName, ToolChoice, ToolParameters
from endpoints.generation.parsers.lark import ANY_TEXT, Lark, SchemaError
from endpoints.generation.parsers.tool_format import CallRule, Signature, Signatures, ToolFormat
from endpoints.http.errors import ApiError, quoted
from loaders.tokenization.tokenizer import Tokenizer

# Used for a tool that is neither strict nor forced, since its schema might not compile.
_ANY_OBJECT = {"type": "object", "additionalProperties": True}
# With any of these keywords, an object can have members that `properties` does not list.
_OPEN_OBJECT_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties")

Compiled = TypeVar("Compiled")


@dataclass(frozen=True)
class ToolSelection:
    shown: list[Function]  # The prompt describes these.
    usable: list[Function]  # The model may call these.
    must_call: bool
    allows_parallel_calls: bool
    is_legacy: bool  # The request used `functions`, so the response uses `function_call`.
    is_last_resort: bool = False  # The grammar has failed once, so tools that are not strict yield more.

    @property
    def param(self) -> str:
        return "functions" if self.is_legacy else "tools"

    @cached_property
    def signatures(self) -> Signatures:
        return {tool.name: self._signature(tool) for tool in self.usable}

    def _signature(self, tool: Function) -> Signature:
        schema = _schema_of(tool)
        if self.must_call and not tool.strict:
            schema = loosen(schema, is_last_resort=self.is_last_resort)
        return Signature(schema, self.must_call or tool.strict)

    def describe(self) -> list[dict[str, Any]]:
        """Returns the `tools` variable of a chat template. Some templates fail if a field is missing."""
        functions = (
            {"name": tool.name, "description": tool.description, "parameters": _schema_of(tool)}
            for tool in self.shown
        )
        return [{"type": "function", "function": function} for function in functions]


def _schema_of(function: Function) -> dict[str, Any]:
    """pydantic writes a recursive model as a `$ref`, but templates and grammars look for `properties`."""
    schema = function.parameters or {"type": "object", "properties": {}}
    match schema:
        case {"$ref": reference, **rest} | {"allOf": [{"$ref": reference}], **rest} if _is_alias(schema):
            target = follow(schema, reference)
            if target and all(target.get(key, rest[key]) == rest[key] for key in keywords(rest)):
                return target | rest
    return schema


def _is_alias(schema: dict[str, Any]) -> bool:
    return "properties" not in schema and ("$ref" in schema or len(schema["allOf"][0]) == 1)


def select_tools(parameters: ToolParameters) -> ToolSelection | None:
    """Returns None if the response cannot contain a tool call."""
    if parameters.tools and parameters.functions:
        raise ApiError("Send tools or functions, not both.", param="functions", code="invalid_value")
    choices = [choice for choice in (parameters.tool_choice, parameters.function_call) if choice]
    has_tools = parameters.tools or parameters.functions
    if not has_tools and all(choice.type in ("none", "auto") for choice in choices):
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
    must_call = _demands_call(choice)
    if choice.type == "function" and choice.function:
        usable = [find(choice.function)]
    elif choice.type == "allowed_tools" and choice.allowed_tools:
        allowed = {tool.function.name: find(tool.function) for tool in choice.allowed_tools.tools}
        shown = usable = list(allowed.values())
    elif choice.type in ("function", "allowed_tools"):
        missing = f"{param}.{choice.type}"
        raise ApiError(f"{missing} is required.", param=missing, code="missing_required_parameter")

    if must_call and not usable:
        raise ApiError(f"{param} demands a call, but no tool is offered.", param=param, code="invalid_value")
    if choice.type == "none" or not usable:
        return None
    allows_parallel_calls = parameters.parallel_tool_calls and not is_legacy and choice.type != "function"
    return ToolSelection(shown, usable, must_call, allows_parallel_calls, is_legacy)


def _demands_call(choice: ToolChoice) -> bool:
    if choice.type == "allowed_tools" and choice.allowed_tools:
        return choice.allowed_tools.mode == "required"
    return choice.type in ("required", "function")


def compile_tools(selection: ToolSelection, compile_for: Callable[[ToolSelection], Compiled]) -> Compiled:
    """All tools make one grammar. If it fails, this loosens them further, or names the tool at fault."""

    def attempt(tried: ToolSelection) -> Compiled | ApiError:
        try:
            return compile_for(tried)
        except ApiError as error:
            if (error.param, error.code) != (selection.param, "invalid_value"):
                raise
            return error

    result = attempt(selection)
    if isinstance(result, ApiError) and selection.must_call:
        selection = replace(selection, is_last_resort=True)
        result = attempt(selection)
    if not isinstance(result, ApiError):
        return result

    error, suspects = result, selection.usable
    while len(suspects) > 1:
        for half in (suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]):
            if isinstance(result := attempt(replace(selection, usable=half)), ApiError):
                error, suspects = result, half
                break
        else:
            raise error  # The tools are too large only together.
    [tool] = suspects
    remedy = " Change its schema, or leave out `strict`." if tool.strict else ""
    message = f"{str(error).rstrip('.')}. The tool at fault is {tool.name!r}.{remedy}"
    raise ApiError(message, param=error.param, code=error.code)


def needs_grammar(selection: ToolSelection, has_format: bool) -> bool:
    return selection.must_call or has_format or any(function.strict for function in selection.usable)


def may_enforce_tools(parameters: ToolParameters) -> bool:
    """Predicts `needs_grammar` for a request without a format, before its tools are validated.

    It may answer True needlessly, but never answers False wrongly.
    """
    choice = parameters.function_call or parameters.tool_choice or ToolChoice(type="auto")
    functions = parameters.functions or (tool.function for tool in parameters.tools)
    return _demands_call(choice) or (choice.type != "none" and any(function.strict for function in functions))


def restrict_to_grammar(tool_format: ToolFormat, selection: ToolSelection, has_format: bool) -> ToolFormat:
    """Parses only the calls that the grammar allows. With a response format, a bare object is the answer."""
    bare_start = tool_format.bare_start if selection.must_call or not has_format else ""
    return replace(tool_format, openers=tool_format.openers[:1], bare_start=bare_start)


def build_tool_grammar(
    selection: ToolSelection, tool_format: ToolFormat, tokenizer: Tokenizer, answer_rule: str
) -> str:
    """`tool_format` comes from `restrict_to_grammar`. `answer_rule` is the client's output format, if any."""
    lark = Lark(tokenizer)
    rest = build_call_rule(lark, selection, tool_format.rule)
    opener = tool_format.openers[0]
    calls = f"{lark.marker(opener)}{'?' if tool_format.bare_start else ''} {rest}"
    if selection.must_call:
        return lark.finish(calls)
    if answer_rule:
        return lark.finish(f"{calls} | {lark.rule(answer_rule)}")
    if tool_format.bare_start:
        text = lark.terminal(rf"/\s*\S(?s:.*)/ & ~/\s*{tool_format.bare_start}(?s:.*)/")
        return lark.finish(f"{calls} | {text}")
    return lark.finish(f"{ANY_TEXT}? | {lark.text_through_marker(opener)} {rest}")


def build_call_rule(lark: Lark, selection: ToolSelection, rule: CallRule) -> str:
    """Returns the name of a format's `rule` for the tools that may be called."""
    try:
        schemas = {
            name: _strict_schema(name, schema) if is_enforced else _ANY_OBJECT
            for name, (schema, is_enforced) in selection.signatures.items()
        }
        return lark.rule(rule(lark, schemas, selection.allows_parallel_calls))
    except SchemaError as error:
        message = f"{selection.param} cannot be enforced: {error}."
        raise ApiError(message, param=selection.param, code="invalid_value") from None


def _strict_schema(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Forbids arguments that the tool does not list, since models otherwise invent them."""
    schema = {"type": "object"} | given
    if schema["type"] != "object":
        raise SchemaError(f"the parameters of {name} have type {quoted(schema['type'])}, not 'object'")
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(schema.get("properties", {}), dict) or not isinstance(required, list):
        raise SchemaError(f"{name} needs an object as `properties`, and a list as `required`")
    lists_all = properties is not None and all(isinstance(key, str) and key in properties for key in required)
    if lists_all and schema.keys().isdisjoint(_OPEN_OBJECT_KEYWORDS):
        return {"additionalProperties": False} | schema
    return schema
