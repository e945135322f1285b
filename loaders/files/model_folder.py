"""Reads the JSON files of a model folder."""

import json
import os
from pathlib import Path
from typing import Any

from loaders.errors import ModelFolderError

LFS_POINTER_START = b"version https://git-lfs"


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise unreadable_error(path, error, "gpuloom needs a complete Hugging Face model folder.") from None
    if content.startswith(LFS_POINTER_START):
        raise lfs_pointer_error(path)
    try:
        value = json.loads(content)  # given bytes, this takes byte-order marks and UTF-16 too
    except (ValueError, RecursionError) as error:
        raise ModelFolderError(f"{path} is not valid JSON: {error}. Download the file again.") from None
    if not isinstance(value, dict):
        raise ModelFolderError(f"{path} should hold a JSON object. Download the file again.")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    """The file's entries that are not null, and none if there is no such file."""
    entries = read_json_object(path) if os.path.lexists(path) else {}
    return {key: value for key, value in entries.items() if value is not None}


def lfs_pointer_error(path: Path) -> ModelFolderError:
    return ModelFolderError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` in its folder.")


def unreadable_error(path: Path, error: OSError, remedy: str) -> ModelFolderError:
    if isinstance(error, FileNotFoundError) and os.path.islink(path):  # noqa: PTH114 - this one never raises
        return ModelFolderError(
            f"{path} is a link to {path.readlink()}, which does not exist. Download it again. A snapshot of "
            "the hub cache needs its blobs: copy or mount the whole models--* folder."
        )
    return ModelFolderError(f"Cannot read {path}: {error.strerror or error}. {remedy}")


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
