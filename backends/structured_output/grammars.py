"""Translates JSON Schemas, regular expressions and GBNF into llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import gbnf_to_lark, regex_to_lark

from backends.structured_output.json_schema import for_llguidance

# Without a bound, a small model writes white space until it reaches max_tokens.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,32}"}
_GBNF_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")


class GrammarError(Exception):
    """A grammar is invalid. The message gives the cause to the client."""


def json_expression(schema: Mapping[str, Any]) -> str:
    """Returns the right side of a Lark rule that matches the JSON which `schema` allows."""
    given = schema.get("x-guidance", {})
    if not isinstance(given, dict):
        raise GrammarError("x-guidance should be an object.")
    options = given if "whitespace_flexible" in given else _JSON_OPTIONS | given
    return f"%json {json.dumps(for_llguidance(schema) | {'x-guidance': options}, ensure_ascii=False)}"


def regex_expression(pattern: str) -> str:
    """As in JavaScript, digits and word characters are ASCII only."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def lark_from_gbnf(grammar: str) -> str:
    try:
        rules = gbnf_to_lark.GrammarParser().parse(_GBNF_ESCAPE.sub(_rewrite_escape, grammar))
        if "root" not in rules:
            raise GrammarError("It has no rule named root.")
        # llguidance's lexer is greedy. Under a new root, a grammar without recursion becomes one terminal,
        # and so keeps its exact meaning. The index separates names that would collide in Lark.
        names = {name: f"r{index}-{re.sub('[^a-zA-Z0-9]', '-', name)}" for index, name in enumerate(rules)}
        for rule in rules.values():
            rule.name, rule.comment = names[rule.name], ""
            _adapt(rule, names)
        renamed = {rule.name: rule for rule in rules.values()}
        renamed["root"] = gbnf_to_lark.RuleNode("root", gbnf_to_lark.RuleRefNode(names["root"]), "")
        gbnf_to_lark.resolve(renamed)
        return "\n".join(map(str, renamed.values()))
    except RecursionError:
        raise GrammarError("It is nested too deeply.") from None
    except (gbnf_to_lark.GbnfToLarkError, IndexError, ValueError) as error:
        raise GrammarError(f"It is not GBNF: {error}") from None


def _rewrite_escape(escape: re.Match[str]) -> str:
    """llguidance's converter drops the leading zeros of a code point, which Lark then refuses."""
    if not (digits := escape[1] or escape[2] or escape[3]):
        return escape[0]
    code = int(digits, 16)
    if code < 0x80:
        return f"\\x{code:02x}"
    return chr(code).encode().decode()  # This raises for a lone surrogate.


def _adapt(node: gbnf_to_lark.ASTNode, names: Mapping[str, str]) -> None:
    if isinstance(node, gbnf_to_lark.RuleRefNode):
        if node.name not in names:
            raise GrammarError(f"It has no rule named {node.name}.")
        node.name = names[node.name]
    elif isinstance(node, gbnf_to_lark.RegexNode) and node.rx == ".":
        node.rx = "(?s:.)"  # GBNF's dot matches a line break too.
    for child in node.children():
        _adapt(child, names)
