"""Builds a request's ConstraintSpec from its output format, banned strings and reasoning budget."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from backends.protocol.requests import ConstraintSpec, ReasoningSpec
from backends.serving.language_model import ServedModel
from backends.structured_output.grammar_check import GrammarCheck, GrammarChecker
from backends.structured_output.grammars import GrammarError, json_expression, regex_expression
from endpoints.generation.parameters import (
    ConstraintParameters,
    GenerationParameters,
    ResponseFormat,
)
from endpoints.generation.parsers.lark import nested
from endpoints.http.errors import ApiError

_ANY_OBJECT = {"type": "object"}
_TOKEN_NAME = re.compile(rb"<[^<>\s]+>")


class GrammarSource(NamedTuple):
    param: str  # The request field that an error should name.
    grammar: str
    is_gbnf: bool = False


def build_constraint(
    parameters: GenerationParameters,
    model: ServedModel,
    checker: GrammarChecker,
    grammar: GrammarSource | None = None,
    reasoning: ReasoningSpec | None = None,
    *,
    opens_text: bool = False,
    markup: Sequence[str] = (),
) -> ConstraintSpec | None:
    """`grammar` replaces the client's output format. `opens_text` is the prompt's `starts_new_text`.

    Checking a grammar blocks on another process, so this must not run on the event loop.
    """
    chosen = grammar or client_format(parameters)
    if chosen:
        _require_stop_token(parameters, model, chosen.param)
    elif not parameters.banned_strings and (reasoning is None or reasoning.budget_tokens is None):
        return None
    return ConstraintSpec(
        _checked_lark(model, chosen, checker) if chosen else "",
        parameters.banned_strings,
        reasoning,
        opens_text,
        list(markup),
    )


def format_as_lark(parameters: ConstraintParameters, checker: GrammarChecker) -> str:
    """Returns the client's output format as the body of a Lark rule, or "" if there is none."""
    if not (chosen := client_format(parameters)):
        return ""
    with _grammar_errors_as(chosen.param):
        return nested(checker.check(GrammarCheck(chosen.grammar, chosen.is_gbnf)))


def client_format(parameters: ConstraintParameters) -> GrammarSource | None:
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
    with _grammar_errors_as(param := sent[0]):
        if param == "grammar_string":
            return GrammarSource(param, parameters.grammar_string, "::=" in parameters.grammar_string)
        if param == "regex_pattern":
            return GrammarSource(param, f"start: {regex_expression(parameters.regex_pattern)}")
        return GrammarSource(param, f"start: {json_expression(response_schema or parameters.json_schema)}")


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


def _require_stop_token(parameters: GenerationParameters, model: ServedModel, param: str) -> None:
    """Once structured output is complete, only a stop token can follow, so there must be one."""
    if any(isinstance(stop, int) for stop in parameters.stop):
        return
    if parameters.ignore_eos:
        message = f"ignore_eos cannot go with {param}, whose answer must end once it is complete."
        raise ApiError(message, param="ignore_eos")
    if not any(token_id < model.vocab_size for token_id in model.text.eos_token_ids):
        message = f"{param} needs an end token, and {model.id} has none. Put a token's id in stop."
        raise ApiError(message, param=param)


def _checked_lark(model: ServedModel, chosen: GrammarSource, checker: GrammarChecker) -> str:
    tokenizer, names = model.text.tokenizer, set(_TOKEN_NAME.findall(chosen.grammar.encode()))
    special_tokens = tuple(
        (token_id, tokenizer.piece(token_id))
        for token_id in sorted(tokenizer.special_ids)
        if token_id < model.vocab_size and tokenizer.piece(token_id) in names
    )
    with _grammar_errors_as(chosen.param):
        return checker.check(GrammarCheck(chosen.grammar, chosen.is_gbnf, model.vocab_size, special_tokens))


@contextmanager
def _grammar_errors_as(param: str) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise ApiError(f"{param} does not compile: {error}", param=param, code="invalid_value") from None
