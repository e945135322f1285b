"""Names that a client gives for folders. The text is judged, not the target, so the owner's links work."""

import os
from pathlib import Path, PurePosixPath

_MAX_NAME_CHARACTERS = 1024


def safe_relative_path(name: str) -> str | None:
    """`name` as a plain path below some folder, or None if it is not one."""
    if len(name) > _MAX_NAME_CHARACTERS or not name.isprintable():
        return None
    path = PurePosixPath(name.strip())
    return None if path.is_absolute() or not path.parts or ".." in path.parts else str(path)


def is_model_folder(path: Path) -> bool:
    # Unlike Path's method, this answers False for a name that is too long or may not be read.
    return os.path.isfile(path / "config.json")  # noqa: PTH113


def list_model_folders(model_dir: Path) -> list[str]:
    """Hidden folders are left out: a download is kept in one until it is complete."""
    try:
        folders = list(model_dir.iterdir())
    except OSError:
        return []
    visible = (each for each in folders if not each.name.startswith(".") and each.name.isprintable())
    return sorted(folder.name for folder in visible if is_model_folder(folder))
