"""The interface that each tool-call format implements."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.lark import Lark

TOOL_NAME = re.compile(r"[\w.:/-]*")

Schemas = Mapping[str, dict[str, Any]]  # Maps a tool's name to the schema of its arguments.
CallRule = Callable[[Lark, Schemas, bool], str]  # True allows several calls.


class Signature(NamedTuple):
    schema: dict[str, Any]
    is_enforced: bool = False  # A grammar constrains this tool's calls to the schema.


Signatures = Mapping[str, Signature]


class CallWriter(Protocol):
    """Takes a call while it is read."""

    def name_call(self, name: str) -> Signature | None:
        """Returns None for an unknown tool, whose call then comes to nothing."""

    def write_arguments(self, text: str) -> None:
        """Takes the next part of a JSON object. The closing brace is left out."""


class NotACallError(Exception):
    """The text that was consumed turned out to be ordinary content."""


@dataclass(frozen=True)
class ToolFormat:
    openers: tuple[str, ...]  # Markers that start a call. The first is the canonical one.
    inner_markers: tuple[str, ...]  # Like the openers, these may be special tokens.
    # Reads one call from its opener on. True says that another call follows, with no opener of its own.
    read: Callable[[Cursor, CallWriter], Parse[bool]]
    write: Callable[[str, dict[str, Any]], str]  # Formats one call from its name and arguments.
    rule: CallRule  # The grammar after the opener.
    closer: str = ""  # The marker that ends a call, if there is one.
    bare_start: str = ""  # A regex for the start of a response that may be a call, with no opener.
    one_call_per_turn: bool = False
    opener_starts_turn: bool = False  # The opener is the assistant's role marker, so no content may hold it.
    short_ids: bool = False  # Call ids must be nine letters or digits.
    # Rewrites a tool's definition that the format's chat template would fail on.
    adapt_tool: Callable[[dict[str, Any]], dict[str, Any]] = lambda tool: tool


def expect(cursor: Cursor, *literals: str) -> Parse[str]:
    """Consumes any whitespace, and then one of the literals."""
    yield from cursor.consume()
    if not (literal := (yield from cursor.accept(*literals))):
        raise NotACallError
    return literal
