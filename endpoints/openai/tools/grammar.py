"""The grammar that holds a reply to the tools that it may call."""

from dataclasses import replace
from typing import Any

from endpoints.errors import ApiError, quoted
from endpoints.openai.tools.dialect import Dialect
from endpoints.openai.tools.lark import Lark, SchemaError, either
from endpoints.openai.tools.offer import Offer
from loaders.text.tokenizer import Tokenizer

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
