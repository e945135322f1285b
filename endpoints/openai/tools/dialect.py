"""What each way of writing tool calls must offer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from endpoints.openai.cursor import Cursor, Reading
from endpoints.openai.tools.lark import Lark

Schemas = Mapping[str, dict[str, Any]]  # of the arguments, by the tool's name


class Signature(NamedTuple):
    schema: dict[str, Any]
    is_enforced: bool = False  # a grammar holds the calls of this tool to the schema


Signatures = Mapping[str, Signature]


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class NotACallError(Exception):
    """The text that was read is ordinary text after all."""


@dataclass(frozen=True)
class Dialect:
    openers: tuple[str, ...]  # the first is the proper one
    inner_markers: tuple[str, ...]  # like the openers, these may be special tokens
    read: Callable[[Cursor, Signatures], Reading[list[Call]]]  # from an opener, which it always passes
    write: Callable[[str, dict[str, Any]], str]  # one call, from its name and arguments
    rule: Callable[[Lark, Schemas, bool], str]  # for what follows the first opener; True allows several calls
    opens_bare: bool = False  # a reply that begins with "{" may be a call
    one_call_per_turn: bool = False
    short_ids: bool = False  # nine letters or digits


def expect(cursor: Cursor, *literals: str) -> Reading[str]:
    """Pass any spaces, and then one of the literals."""
    yield from cursor.run()
    if not (literal := (yield from cursor.accept(*literals))):
        raise NotACallError
    return literal
