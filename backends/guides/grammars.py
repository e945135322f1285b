"""Writes each kind of format as llguidance's Lark, and checks that it compiles. The API process does this."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

# Given free rein, a small model writes white space until its tokens run out.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,32}"}


class GrammarError(Exception):
    """The message is the cause, for the client."""


def json_expression(schema: Mapping[str, Any]) -> str:
    """The right side of a Lark rule that matches the JSON texts which `schema` allows."""
    own = schema.get("x-guidance", {})
    if not isinstance(own, dict):
        raise GrammarError("x-guidance must be an object")
    options = own if "whitespace_flexible" in own else _JSON_OPTIONS | own
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def regex_expression(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def as_lark(grammar: str) -> str:
    if "::=" not in grammar:
        return f"{grammar}\n"
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the library raises nothing narrower
        raise GrammarError(str(error)) from None


def check_grammar(grammar: str) -> None:
    error = LLMatcher.validate_grammar(grammar)
    if error:
        raise GrammarError(error[:400])
