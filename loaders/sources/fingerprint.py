"""Identifies one version of a model's weights and tokenizer, without reading them."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Fingerprint(NamedTuple):
    """Covers only the files that the model is read from, so other files in its folder may come and go."""

    folder: Path  # with links resolved, so that repointing a link does not change what is read from it
    files: dict[Path, tuple[Path, int, int] | None]  # each file's resolved path, size and mtime, if it exists

    def is_current(self) -> bool:
        return self == take_fingerprint(self.folder, self.files)


def take_fingerprint(folder: Path, files: Iterable[str | Path]) -> Fingerprint:
    """Blocks. Relative `files` lie in `folder`."""
    folder = folder.resolve()
    return Fingerprint(folder, {folder / file: _version(folder / file) for file in files})


def _version(path: Path) -> tuple[Path, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None  # Whoever needs the file reports the error.
    return path.resolve(), status.st_size, status.st_mtime_ns
