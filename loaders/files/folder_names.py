"""Validates the folder names that clients send, and lists model folders."""

import os
from pathlib import Path, PurePosixPath

from loaders.files.gguf_names import find_model, gguf_models, holds_only_gguf, list_files, split_quantization

_MAX_NAME_CHARACTERS = 1024
_MAX_LISTED_NAMES = 20


def safe_relative_path(name: str) -> str | None:
    """Returns None if `name` could escape its parent. Only the text is checked, so symlinks still work."""
    if len(name) > _MAX_NAME_CHARACTERS or not name.isprintable():
        return None
    path = PurePosixPath(name.strip())
    parts = (*path.parts, *PurePosixPath(split_quantization(str(path))[0]).parts)
    return None if path.is_absolute() or not path.parts or ".." in parts else str(path)


def is_local_model(model_dir: Path, name: str) -> bool:
    """Whether `name` is a folder or a file there, or is FOLDER:QUANT of a folder there."""
    # Unlike Path's methods, these return False for a name that is too long or cannot be accessed.
    return os.path.exists(model_dir / name) or os.path.isdir(model_dir / split_quantization(name)[0])  # noqa: PTH110, PTH112


def is_model_folder(path: Path) -> bool:
    # Unlike Path.is_file, this returns False for a name that is too long or cannot be accessed.
    return os.path.isfile(path / "config.json")  # noqa: PTH113


def is_loadable(model_dir: Path, name: str) -> bool:
    """Whether the names of its files show that `name` is a model there, in a folder or as GGUF."""
    path = model_dir / name
    if is_model_folder(path) or (path.suffix.lower() == ".gguf" and os.path.isfile(path)):  # noqa: PTH113
        return True
    folder, quantization = (name, None) if os.path.lexists(path) else split_quantization(name)
    models = gguf_models(list_files(model_dir / folder))
    return bool(find_model(models, quantization) if quantization else models)


def list_model_folders(model_dir: Path) -> list[str]:
    """Includes GGUF models. Skips hidden folders, because a download stays in one until it is complete."""
    try:
        folders = list(model_dir.iterdir())
    except OSError:
        return []
    visible = (path for path in folders if not path.name.startswith(".") and path.name.isprintable())
    names = list(gguf_models(path.name for path in folders if not os.path.isdir(path)).values())  # noqa: PTH112
    for folder in visible:
        files = list_files(folder)
        labels = gguf_models(files) if holds_only_gguf(files) else {}
        if len(labels) > 1:
            names += [f"{folder.name}:{label}" for label in labels]
        elif labels or is_model_folder(folder):
            names.append(folder.name)
    return sorted(filter(str.isprintable, names))


def abbreviate(names: list[str]) -> str:
    hidden = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {hidden} more" if hidden > 0 else "")
