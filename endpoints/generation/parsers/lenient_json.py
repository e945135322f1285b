"""Reads JSON as models write it, and passes it on as valid JSON while it arrives.

Slips that have one reading are mended: control characters in a string, a trailing comma, bare keys, and
Python's quotes and constants. Anything else raises `NotACallError`. No number is rounded.
"""

import json
import re
import string
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from endpoints.generation.parsers.cursor import Cursor, Parse
from endpoints.generation.parsers.tool_format import NotACallError, expect

Write = Callable[[str], None]

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Jinja templates write these.
write_json = json.JSONEncoder(ensure_ascii=False).encode

_WORD = re.compile(r"[\w.+-]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PLAIN_CHARACTERS = re.compile(r"""[^"'\\\x00-\x1f]*""")
_CLOSERS = {"{": "}", "[": "]"}
MAX_DEPTH = 256  # A client's own parser would overflow its stack on much more.


class Notation(NamedTuple):
    bare_key: re.Pattern[str] = _WORD
    quotes: tuple[str, ...] = ('"', "'")  # Between two of any other quote, nothing is escaped.


_JSON = Notation()


def escape(text: str) -> str:
    return write_json(text)[1:-1]


def read_value(cursor: Cursor, write: Write, notation: Notation = _JSON) -> Parse[None]:
    write((yield from _read_all_but_closer(cursor, write, notation)))


def read_arguments(cursor: Cursor, write: Write, notation: Notation = _JSON) -> Parse[None]:
    """Reads an object, and writes all of it but the closing brace."""
    yield from cursor.consume()
    if not (yield from cursor.peek("{")):
        raise NotACallError
    yield from _read_all_but_closer(cursor, write, notation)


def mend(text: str) -> str:
    """Returns a whole text as valid JSON."""
    cursor, parts = Cursor(), list[str]()
    cursor.feed(text.rstrip(), is_last=True)
    next(read_value(cursor, parts.append), None)
    if not cursor.is_exhausted:
        raise NotACallError
    return "".join(parts)


def read_text(cursor: Cursor, notation: Notation = _JSON) -> Parse[str | None]:
    """Returns the value of the string that comes next, or None if none does."""
    parts: list[str] = []
    yield from cursor.consume()
    if not (yield from _read_string(cursor, parts.append, notation)):
        return None
    try:
        return msgspec.json.decode("".join(parts), type=str)
    except msgspec.DecodeError:  # It holds half of a surrogate pair.
        raise NotACallError from None


def read_key(cursor: Cursor, notation: Notation = _JSON) -> Parse[str]:
    """Consumes the colon too."""
    key = yield from read_text(cursor, notation)
    if key is None and not (key := (yield from cursor.consume(notation.bare_key)).strip()):
        raise NotACallError
    yield from expect(cursor, ":")
    return key


def _read_all_but_closer(cursor: Cursor, write: Write, notation: Notation) -> Parse[str]:
    """Returns the value's last bracket, unwritten. Nesting uses a list, so depth adds no time to a token."""
    closers: list[str] = []
    while True:
        yield from cursor.consume()
        if opener := (yield from cursor.accept(*_CLOSERS)):
            write(opener)
            closers.append(_CLOSERS[opener])
            if len(closers) > MAX_DEPTH:
                raise NotACallError
        elif not (yield from _read_string(cursor, write, notation)):
            write((yield from _read_scalar(cursor)))
        if not closers:
            return ""
        is_first = bool(opener)
        while closer := (yield from _read_separator(cursor, closers[-1], is_first=is_first)):
            closers.pop()
            if not closers:
                return closer
            write(closer)
            is_first = False
        key = f"{write_json((yield from read_key(cursor, notation)))}: " if closers[-1] == "}" else ""
        write(key if is_first else f", {key}")


def _read_separator(cursor: Cursor, closer: str, *, is_first: bool) -> Parse[str]:
    """Returns the closer if the container ends here, and "" if a member follows."""
    if not is_first and (yield from expect(cursor, ",", closer)) == closer:
        return closer
    yield from cursor.consume()
    return (yield from cursor.accept(closer))


def _read_scalar(cursor: Cursor) -> Parse[str]:
    word = yield from cursor.consume(_WORD)
    if not _SCALAR.fullmatch(word := PYTHON_WORDS.get(word, word)):
        raise NotACallError
    return word


def _read_string(cursor: Cursor, write: Write, notation: Notation) -> Parse[bool]:
    """Returns whether a string came next."""
    if not (quote := (yield from cursor.accept(*notation.quotes))):
        return False
    write('"')
    read = _read_escaped if quote in _JSON.quotes else _read_unescaped
    yield from read(cursor, quote, write)
    write('"')
    return True


def _read_unescaped(cursor: Cursor, quote: str, write: Write) -> Parse[None]:
    while True:
        mark = cursor.mark()
        is_over = cursor.advance_to(quote)
        write(escape(cursor.since(mark)))
        if is_over:
            yield from cursor.accept(quote)
            return
        if cursor.ended:
            raise NotACallError
        yield


def _read_escaped(cursor: Cursor, quote: str, write: Write) -> Parse[None]:
    r"""A backslash that starts no escape, as in `\d+`, stands for itself.

    In such a string, one that does start an escape may not be meant to, as in `C:\dir\new`, so it is refused.
    """
    has_escape = has_backslash = False
    while True:
        write(cursor.advance_over(_PLAIN_CHARACTERS))
        if cursor.needs_text:
            yield
            continue
        if (character := (yield from _read_character(cursor))) == quote:
            return
        if character != "\\":
            write(escape(character))
            continue
        character = yield from _read_character(cursor)
        if character in _JSON.quotes:
            write(escape(character))
            continue
        wanted_digits = {"u": 4, "x": 2}.get(character, 0)
        digits = yield from _read_hex_digits(cursor, wanted_digits)
        is_escape = character in "\\/bfnrtux" and len(digits) == wanted_digits
        has_escape, has_backslash = has_escape or is_escape, has_backslash or not is_escape
        if (has_escape and has_backslash) or (is_escape and character == "x"):  # JSON has no `\x1b`.
            raise NotACallError
        write(f"\\{character}{digits}" if is_escape else escape(f"\\{character}{digits}"))


def _read_character(cursor: Cursor) -> Parse[str]:
    if not (character := (yield from cursor.consume_character())):
        raise NotACallError
    return character


def _read_hex_digits(cursor: Cursor, most: int) -> Parse[str]:
    digits = ""
    while len(digits) < most and (digit := (yield from cursor.accept(*string.hexdigits))):
        digits += digit
    return digits
