"""From the bytes of a file that people edit to its text, whichever editor saved it."""

import json
import re
from dataclasses import dataclass

MAX_FILE_BYTES = 256 * 1024


@dataclass(frozen=True)
class FileText:
    text: str
    # Bytes that could not be decoded stand as U+FFFD. That is harmless in a comment, and only there.
    lossy: bool = False


def decode_saved(content: bytes) -> FileText:
    # JSON's detection reads byte-order marks and the zero bytes of UTF-16, which suits any text.
    encoding = json.detect_encoding(content)
    try:
        return FileText(_tidy(content.decode(encoding)))
    except UnicodeDecodeError:
        return FileText(_tidy(content.decode(encoding, errors="replace")), lossy=True)


def _tidy(text: str) -> str:
    text = re.sub(r"\r\r?\n|\r", "\n", text).removesuffix("\x1a")
    # Files that were joined have byte-order marks at the start of later lines too.
    text = re.sub("(?m)^\ufeff+", "", text)
    # Text copied from a web page has no-break spaces as indentation, and after a key or a dash.
    return re.sub(r"(?m)^[- \t\xa0]*(?:\w+:[ \t\xa0]*)?", lambda start: start[0].replace("\xa0", " "), text)
