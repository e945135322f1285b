"""Turns a client's format and banned strings into the engine's rules."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from backends.guides.grammars import GrammarError, json_expression, regex_expression
from backends.guides.rules import Reasoning, Rules
from backends.guides.trial import tried_lark
from backends.guides.trial_process import Trial
from backends.served_model import ServedModel
from endpoints.errors import ApiError
from endpoints.openai.parameters import GenerationParameters
from endpoints.openai.rule_parameters import ResponseFormat, RuleParameters

_ANY_OBJECT = {"type": "object"}
_TOKEN_NAME = re.compile(rb"<[^<>\s]+>")


class Format(NamedTuple):
    param: str  # to blame
    grammar: str
    is_gbnf: bool = False


def make_rules(
    parameters: GenerationParameters,
    model: ServedModel,
    with_calls: Format | None = None,
    reasoning: Reasoning | None = None,
    *,
    opens_text: bool = False,
) -> Rules | None:
    """`with_calls` takes the place of a format that the client asked for.

    `opens_text` is the prompt's `opens_reply`. With a grammar this waits for another process, so it is
    not for the event loop.
    """
    chosen = with_calls or _client_format(parameters)
    if chosen:
        _refuse_endless(parameters, model, chosen.param)
    elif not parameters.banned_strings and (reasoning is None or reasoning.budget_tokens is None):
        return None
    return Rules(_lark_for(model, chosen) if chosen else "", parameters.banned_strings, reasoning, opens_text)


def format_lark(parameters: RuleParameters) -> str:
    """The client's format as the right side of a Lark rule. Empty if there is none."""
    if not (chosen := _client_format(parameters)):
        return ""
    with _blaming(chosen.param):
        return f"%lark {{\n{tried_lark(Trial(chosen.grammar, chosen.is_gbnf))}\n}}"


def _client_format(parameters: RuleParameters) -> Format | None:
    response_schema = _response_schema(parameters.response_format)
    switches = {
        "response_format": response_schema is not None,
        "json_schema": parameters.json_schema,
        "regex_pattern": parameters.regex_pattern,
        "grammar_string": parameters.grammar_string.strip(),
    }
    sent = [name for name, is_on in switches.items() if is_on]
    if not sent:
        return None
    if len(sent) > 1:
        raise ApiError(f"{sent[0]} and {sent[1]} each set the answer's format. Send one.", param=sent[1])
    with _blaming(param := sent[0]):
        if param == "grammar_string":
            return Format(param, parameters.grammar_string, "::=" in parameters.grammar_string)
        if param == "regex_pattern":
            return Format(param, f"start: {regex_expression(parameters.regex_pattern)}")
        return Format(param, f"start: {json_expression(response_schema or parameters.json_schema)}")


def _response_schema(response_format: ResponseFormat) -> dict[str, Any] | None:
    given, param = response_format.json_schema, "response_format.json_schema"
    if response_format.type == "text":
        if given:
            raise ApiError(f"{param} needs response_format.type to be 'json_schema'.", param=param)
        return None
    if given is None:
        if response_format.type == "json_schema":
            raise ApiError(f"{param} is required.", param=param, code="missing_required_parameter")
        return _ANY_OBJECT
    if given.get("schema") is not None:
        if not isinstance(given["schema"], dict):
            raise ApiError(f"{param}.schema should be an object.", param=f"{param}.schema")
        return given["schema"]
    return _ANY_OBJECT if given.keys() <= {"name", "description", "schema", "strict"} else given


def _refuse_endless(parameters: GenerationParameters, model: ServedModel, param: str) -> None:
    """Once a format is complete, only a token that ends the answer can follow."""
    if any(isinstance(stop, int) for stop in parameters.stop):
        return
    if parameters.ignore_eos:
        message = f"ignore_eos cannot go with {param}, whose answer must end once it is complete."
        raise ApiError(message, param="ignore_eos")
    if not any(token_id < model.vocab_size for token_id in model.text.end_ids):
        message = f"{param} needs an end token, and {model.id} has none. Put a token's id in stop."
        raise ApiError(message, param=param)


def _lark_for(model: ServedModel, chosen: Format) -> str:
    tokenizer, names = model.text.tokenizer, set(_TOKEN_NAME.findall(chosen.grammar.encode()))
    special_tokens = tuple(
        (token_id, tokenizer.piece(token_id))
        for token_id in sorted(tokenizer.special_ids)
        if token_id < model.vocab_size and tokenizer.piece(token_id) in names
    )
    with _blaming(chosen.param):
        return tried_lark(Trial(chosen.grammar, chosen.is_gbnf, model.vocab_size, special_tokens))


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise ApiError(f"{param} does not compile: {error}", param=param, code="invalid_value") from None
