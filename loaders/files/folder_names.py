"""Validates the folder names that clients send, and lists model folders."""

import os
from pathlib import Path, PurePosixPath

_MAX_NAME_CHARACTERS = 1024
_MAX_LISTED_NAMES = 20


def safe_relative_path(name: str) -> str | None:
    """Returns None if `name` could escape its parent. Only the text is checked, so symlinks still work."""
    if len(name) > _MAX_NAME_CHARACTERS or not name.isprintable():
        return None
    path = PurePosixPath(name.strip())
    return None if path.is_absolute() or not path.parts or ".." in path.parts else str(path)


def is_model_folder(path: Path) -> bool:
    # Unlike Path.is_file, this returns False for a name that is too long or cannot be accessed.
    return os.path.isfile(path / "config.json")  # noqa: PTH113


def list_model_folders(model_dir: Path) -> list[str]:
    """Skips hidden folders, because a download stays in one until it is complete."""
    try:
        folders = list(model_dir.iterdir())
    except OSError:
        return []
    visible = (path for path in folders if not path.name.startswith(".") and path.name.isprintable())
    return sorted(folder.name for folder in visible if is_model_folder(folder))


def abbreviate(names: list[str]) -> str:
    hidden = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {hidden} more" if hidden > 0 else "")
