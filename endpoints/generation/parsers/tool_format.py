"""The interface that each tool-call format implements."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.lark import Lark

Schemas = Mapping[str, dict[str, Any]]  # Maps a tool's name to the schema of its arguments.


class Signature(NamedTuple):
    schema: dict[str, Any]
    is_enforced: bool = False  # A grammar constrains this tool's calls to the schema.


Signatures = Mapping[str, Signature]


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # The text of a JSON object.


class NotACallError(Exception):
    """The text that was consumed turned out to be ordinary content."""


@dataclass(frozen=True)
class ToolFormat:
    openers: tuple[str, ...]  # Markers that start a call. The first is the canonical one.
    inner_markers: tuple[str, ...]  # Like the openers, these may be special tokens.
    read: Callable[[Cursor, Signatures], Parse[list[ParsedCall]]]  # Starts at an opener and consumes it.
    write: Callable[[str, dict[str, Any]], str]  # Formats one call from its name and arguments.
    rule: Callable[[Lark, Schemas, bool], str]  # The grammar after the opener. True allows several calls.
    opens_bare: bool = False  # A response that starts with "{" may be a call, with no opener.
    one_call_per_turn: bool = False
    short_ids: bool = False  # Call ids must be nine letters or digits.


def expect(cursor: Cursor, *literals: str) -> Parse[str]:
    """Consumes any whitespace, and then one of the literals."""
    yield from cursor.consume()
    if not (literal := (yield from cursor.accept(*literals))):
        raise NotACallError
    return literal
