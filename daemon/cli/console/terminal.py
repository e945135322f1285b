"""Prints untrusted text, such as a model's output or a folder's name, without terminal control codes."""

import re
import sys
from typing import TextIO

# Control codes other than tab and newline, line separators, bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Works on single characters, so an escape sequence split between two stream chunks is caught too."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def one_line(text: str) -> str:
    """Escapes line breaks and tabs, so that a name cannot pose as a separate line of output."""
    return text.replace("\n", "\\n").replace("\r", "\\r").replace("\t", "\\t")


def show(text: str, stream: TextIO, end: str = "\n") -> None:
    encoding = stream.encoding or "utf-8"
    print(
        escape_controls(text).encode(encoding, "backslashreplace").decode(encoding),
        end=end,
        file=stream,
        flush=True,
    )


def print_stderr(message: str) -> None:
    print(message, file=sys.stderr)
