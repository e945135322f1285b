"""Builds grammars in llguidance's variant of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from backends.structured_output.grammars import json_expression
from loaders.tokenization.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.+)/"

# This is the spacing that chat templates use. Flexible spacing lets a weak model emit spaces forever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_GRAMMAR_CHARACTERS = 2**20


class SchemaError(Exception):
    """A tool's schema cannot be turned into a grammar."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def nested(grammar: str) -> str:
    """Returns a whole grammar as the body of a rule."""
    return f"%lark {{\n{grammar}\n}}"


class Lark:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str, str], str] = {}
        self._definitions: list[str] = []
        self._numbers = count()
        self._characters = 0

    def rule(self, body: str, attributes: str = "") -> str:
        """Returns the name of a rule with this body, adding the rule if it is new."""
        return self._named("rule", attributes, body)

    def terminal(self, body: str) -> str:
        """Like `rule`, for a regular expression that is composed of others."""
        return self._named("TERMINAL", "", body)

    def declare(self, prefix: str = "rule") -> str:
        """Returns a name to `define` later, so that a rule can refer to itself."""
        return f"{prefix}_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._definitions.append(f"{name}: {body}")
        self._characters += len(body)
        if self._characters > _MAX_GRAMMAR_CHARACTERS:
            raise SchemaError(f"the grammar would have more than {_MAX_GRAMMAR_CHARACTERS} characters")

    def json(self, schema: Mapping[str, Any]) -> str:
        if not isinstance(own := schema.get("x-guidance", {}), dict):
            raise SchemaError("x-guidance should be an object")
        return self.rule(json_expression({**schema, "x-guidance": own | _SPACING}))

    def text_through(self, end: str) -> str:
        """Returns a rule for any text up to and including the first `end`."""
        return self.rule(f"/(?s:.*)/ {literal(end)}", "[lazy]")

    def text_through_marker(self, marker: str) -> str:
        """Like `text_through`, where the marker may be spelled or be a token."""
        spelled, token = self.text_through(marker), self.token(marker)
        return either([spelled, f"{ANY_TEXT}? {token}"]) if token else spelled

    def text_without(self, marker: str, length: str = "+") -> str:
        """Returns a terminal for text that does not spell `marker`. `length` is a regex quantifier."""
        spelled = re.escape(marker).replace("/", r"\/")
        return self.terminal(f"/(?s:.{length})/ & ~/(?s:.*){spelled}(?s:.*)/")

    def token(self, text: str) -> str | None:
        token_id = self._tokenizer.token_id(text)
        return None if token_id is None else f"<[{token_id}]>"

    def marker(self, text: str) -> str:
        """Text in a grammar never matches a special token, so a marker that is a token is named by its id."""
        return self.token(text) or literal(text)

    def marked_text(self, text: str, markers: Iterable[str]) -> str:
        """Returns a rule's body for `text`, in which those of `markers` that are tokens are named by id."""
        tokens = {marker: token for marker in markers if marker in text and (token := self.token(marker))}
        pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return " ".join(tokens.get(piece) or literal(piece) for piece in pieces if piece)

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._definitions, ""])

    def _named(self, prefix: str, attributes: str, body: str) -> str:
        if (key := (prefix, attributes, body)) not in self._names:
            self._names[key] = self.declare(prefix)
            self.define(self._names[key] + attributes, body)
        return self._names[key]
