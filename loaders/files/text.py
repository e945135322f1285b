"""Decodes the text files that people edit."""

import errno
import json
import re
from dataclasses import dataclass
from pathlib import Path

MAX_FILE_BYTES = 256 * 1024


@dataclass(frozen=True)
class FileText:
    text: str
    lossy: bool = False  # True if undecodable bytes were replaced with U+FFFD


def decode_text(content: bytes, errors: str = "strict") -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return content.decode(json.detect_encoding(content), errors)


def read_edited_file(path: Path) -> FileText:
    """Reads a settings file, and removes what editors and pasting leave in it. Raises OSError."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise OSError(errno.EFBIG, f"it is past the limit of {MAX_FILE_BYTES // 1024} KiB")
    try:
        return FileText(_normalize(decode_text(content)))
    except UnicodeDecodeError:
        # A file in a Windows code page is still usable if only its comments go beyond ASCII.
        return FileText(_normalize(decode_text(content, "replace")), lossy=True)


def _normalize(text: str) -> str:
    text = re.sub(r"\r\r?\n|\r", "\n", text).removesuffix("\x1a")
    # Concatenated files have byte-order marks at the start of later lines too.
    text = re.sub("(?m)^\ufeff+", "", text)
    # Text copied from a web page has no-break spaces as indentation, and after a key or a dash.
    return re.sub(r"(?m)^[- \t\xa0]*(?:\w+:[ \t\xa0]*)?", lambda start: start[0].replace("\xa0", " "), text)
