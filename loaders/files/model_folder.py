"""Opens the files of a model folder, with errors that name the usual faults of a download."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from loaders.errors import ModelFolderError
from loaders.files.text import decode_text

# A trainer's other .bin and .safetensors files begin with these.
TRAINER_FILES = ("training_args", "optimizer", "scheduler", "adapter_model")
_LFS_POINTER_START = b"version https://git-lfs"


@contextmanager
def open_model_file(path: Path, remedy: str) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            if file.peek().startswith(_LFS_POINTER_START):
                raise ModelFolderError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
            yield file
    except OSError as error:
        raise unreadable_error(path, error, remedy) from None


def unreadable_error(path: Path, error: OSError, remedy: str) -> ModelFolderError:
    if isinstance(error, FileNotFoundError) and os.path.islink(path):  # noqa: PTH114 - never raises
        return ModelFolderError(
            f"{path} is a link to {path.readlink()}, which does not exist. Download it again. A snapshot of "
            "the hub cache needs its blobs: copy or mount the whole models--* folder."
        )
    return ModelFolderError(f"Cannot read {path}: {error.strerror or error}. {remedy}")


def read_bytes(path: Path, remedy: str = "Check the file and its permissions.") -> bytes:
    with open_model_file(path, remedy) as file:
        return file.read()


def read_text(path: Path) -> str:
    try:
        return decode_text(read_bytes(path))
    except UnicodeDecodeError as error:
        raise ModelFolderError(f"{path} is not Unicode (byte {error.start}). Save it as UTF-8.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_bytes(path, "gpuloom needs a complete Hugging Face model folder."))
    except (ValueError, RecursionError) as error:
        raise ModelFolderError(f"{path} is not valid JSON: {error}. Download the file again.") from None
    if not isinstance(value, dict):
        raise ModelFolderError(f"{path} should hold a JSON object. Download the file again.")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    """Returns the entries that are not null. A missing file has no entries."""
    entries = read_json_object(path) if os.path.lexists(path) else {}
    return {key: value for key, value in entries.items() if value is not None}
