"""Reads a model's small files, however an editor saved them."""

import json
from pathlib import Path

from loaders.errors import ModelFolderError
from loaders.json_file import LFS_POINTER_START, lfs_pointer_error, unreadable_error


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable_error(path, error, "Check the file and its permissions.") from error
    if data.startswith(LFS_POINTER_START):
        raise lfs_pointer_error(path)
    return data


def read_text(path: Path) -> str:
    data = read_bytes(path)
    try:
        # JSON's detection reads byte-order marks and the zero bytes of UTF-16, which suits any text.
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ModelFolderError(f"{path} is not Unicode (byte {error.start}). Save it as UTF-8.") from error
