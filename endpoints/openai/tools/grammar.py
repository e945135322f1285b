"""The grammar that holds a reply to the tools that it may call."""

from typing import Any

from endpoints.errors import ApiError, quoted
from endpoints.openai.tools.dialect import Dialect
from endpoints.openai.tools.lark import Lark, SchemaError, either
from endpoints.openai.tools.offer import Offer, schema_of
from endpoints.openai.tools.parameters import Function
from loaders.text.tokenizer import Tokenizer

_ANY_TEXT = "/(?s:.+)/"
_TEXT_BUT_NO_OBJECT = r"/\s*[^\s{](?s:.*)/"
# For a tool that is neither strict nor forced, whose schema need not compile.
_ANY_OBJECT = {"type": "object", "additionalProperties": True}
# With one of these, `properties` does not list all that an object has.
_WIDENING = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties")


def needs_grammar(offer: Offer, has_format: bool) -> bool:
    return offer.must_call or has_format or any(function.strict for function in offer.usable)


def make_grammar(offer: Offer, dialect: Dialect, tokenizer: Tokenizer, answer_rule: str) -> str:
    """`answer_rule` is the format that the client wants of a reply without calls, if any."""
    lark = Lark(tokenizer)
    try:
        schemas = {
            function.name: _held_schema(function) if offer.must_call or function.strict else _ANY_OBJECT
            for function in offer.usable
        }
        rest = lark.rule(dialect.rule(lark, schemas, offer.allows_several))
    except SchemaError as error:
        message = f"{offer.param} cannot be enforced: {error}."
        raise ApiError(message, param=offer.param, code="invalid_value") from None

    opener = dialect.openers[0]
    calls = f"{lark.marker(opener)}{'?' if dialect.opens_bare else ''} {rest}"
    if offer.must_call:
        return lark.finish(calls)
    if answer_rule:  # llguidance would read an answer's `{"` as the start of a bare call
        return lark.finish(f"{lark.marker(opener)} {rest} | {lark.rule(answer_rule)}")
    if dialect.opens_bare:
        return lark.finish(f"{calls} | {_TEXT_BUT_NO_OBJECT}")
    openings = [lark.text_through(opener)]
    if token := lark.token(opener):
        openings.append(f"{_ANY_TEXT}? {token}")
    return lark.finish(f"{_ANY_TEXT}? | {either(openings)} {rest}")


def _held_schema(function: Function) -> dict[str, Any]:
    """A model that is free to invent arguments will, so only those that the tool lists are allowed."""
    schema = {"type": "object"} | schema_of(function)
    if schema["type"] != "object":
        raise SchemaError(
            f"the parameters of {function.name} have type {quoted(schema['type'])}, not 'object'"
        )
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(schema.get("properties", {}), dict) or not isinstance(required, list):
        raise SchemaError(f"{function.name} needs an object as `properties`, and a list as `required`")
    lists_all = properties is not None and all(isinstance(key, str) and key in properties for key in required)
    if lists_all and schema.keys().isdisjoint(_WIDENING):
        return {"additionalProperties": False} | schema
    return schema
