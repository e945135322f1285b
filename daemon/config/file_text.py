"""Reads a config file's text, or says why it cannot."""

from pathlib import Path

from daemon.config.problems import ConfigError, Origin, Problem
from loaders.saved_text import MAX_FILE_BYTES, FileText, decode_saved


def read_text(path: Path) -> FileText:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        cause = "this link leads to no file" if path.is_symlink() else "there is no such file"
        raise _refusal(path, f"{cause}; config.sample.yml is one to start from") from None
    except IsADirectoryError:
        raise _refusal(
            path, "this is a folder, not a file (Docker makes one when a file to mount is missing)"
        ) from None
    except OSError as error:
        raise _refusal(path, f"the file cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise _refusal(path, f"the file is past the limit of {MAX_FILE_BYTES // 1024} KiB for a config")
    return decode_saved(content)


def _refusal(path: Path, message: str) -> ConfigError:
    return ConfigError(Problem(Origin(str(path)), message))
