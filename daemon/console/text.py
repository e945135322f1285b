"""Text from models, folders and servers, made harmless to a terminal."""

import re
from typing import TextIO

# Control codes but for tab and newline, line separators, overrides of direction, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Each character is judged alone, so a sequence that is split between two pieces is harmless too."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def one_line(text: str) -> str:
    """For a name, which must not pass for a line of ours."""
    return text.replace("\n", "\\n").replace("\r", "\\r").replace("\t", "\\t")


def show(text: str, stream: TextIO, end: str = "\n") -> None:
    encoding = stream.encoding or "utf-8"
    print(plain(text).encode(encoding, "backslashreplace").decode(encoding), end=end, file=stream, flush=True)
