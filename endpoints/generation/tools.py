"""Which tools a request offers, and what it demands of the reply."""

from dataclasses import dataclass, replace
from typing import Any

from backends.structured_output.json_schema import follow, keywords
from endpoints.generation.parameters import Function, FunctionName, ToolChoice, ToolParameters
from endpoints.generation.parsers.lark import Lark, SchemaError, either
from endpoints.generation.parsers.tool_format import Dialect, Signature, Signatures
from endpoints.http.errors import ApiError, quoted
from loaders.tokenization.tokenizer import Tokenizer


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


_ANY_TEXT = "/(?s:.+)/"
_TEXT_BUT_NO_OBJECT = r"/\s*[^\s{](?s:.*)/"
# For a tool that is neither strict nor forced, whose schema need not compile.
_ANY_OBJECT = {"type": "object", "additionalProperties": True}
# With one of these, `properties` does not list all that an object has.
_WIDENING = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties")


def needs_grammar(offer: Offer, has_format: bool) -> bool:
    return offer.must_call or has_format or any(function.strict for function in offer.usable)


def under_grammar(dialect: Dialect, offer: Offer, has_format: bool) -> Dialect:
    """Calls are read only as the grammar holds them. Beside a format, a bare object is the answer."""
    opens_bare = dialect.opens_bare and (offer.must_call or not has_format)
    return replace(dialect, openers=dialect.openers[:1], opens_bare=opens_bare)


def make_grammar(offer: Offer, dialect: Dialect, tokenizer: Tokenizer, answer_rule: str) -> str:
    """`dialect` is from `under_grammar`. `answer_rule` is the format of a reply without calls, if any."""
    lark = Lark(tokenizer)
    try:
        schemas = {
            name: _held_schema(name, schema) if is_enforced else _ANY_OBJECT
            for name, (schema, is_enforced) in offer.signatures.items()
        }
        rest = lark.rule(dialect.rule(lark, schemas, offer.allows_several))
    except SchemaError as error:
        message = f"{offer.param} cannot be enforced: {error}."
        raise ApiError(message, param=offer.param, code="invalid_value") from None

    opener = dialect.openers[0]
    calls = f"{lark.marker(opener)}{'?' if dialect.opens_bare else ''} {rest}"
    if offer.must_call:
        return lark.finish(calls)
    if answer_rule:
        return lark.finish(f"{calls} | {lark.rule(answer_rule)}")
    if dialect.opens_bare:
        return lark.finish(f"{calls} | {_TEXT_BUT_NO_OBJECT}")
    openings = [lark.text_through(opener)]
    if token := lark.token(opener):
        openings.append(f"{_ANY_TEXT}? {token}")
    return lark.finish(f"{_ANY_TEXT}? | {either(openings)} {rest}")


def _held_schema(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """A model that is free to invent arguments will, so only those that the tool lists are allowed."""
    schema = {"type": "object"} | given
    if schema["type"] != "object":
        raise SchemaError(f"the parameters of {name} have type {quoted(schema['type'])}, not 'object'")
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(schema.get("properties", {}), dict) or not isinstance(required, list):
        raise SchemaError(f"{name} needs an object as `properties`, and a list as `required`")
    lists_all = properties is not None and all(isinstance(key, str) and key in properties for key in required)
    if lists_all and schema.keys().isdisjoint(_WIDENING):
        return {"additionalProperties": False} | schema
    return schema
