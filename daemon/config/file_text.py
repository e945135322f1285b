"""Reads a config file's text, or says why it cannot."""

from pathlib import Path

from daemon.config.problems import ConfigError, Origin, Problem
from loaders.saved_text import FileText, read_edited_file


def read_text(path: Path) -> FileText:
    try:
        return read_edited_file(path)
    except FileNotFoundError:
        cause = "this link leads to no file" if path.is_symlink() else "there is no such file"
        message = f"{cause}; config.sample.yml is one to start from"
    except IsADirectoryError:
        message = "this is a folder, not a file (Docker makes one when a file to mount is missing)"
    except OSError as error:
        message = f"the file cannot be read: {error.strerror}"
    raise ConfigError(Problem(Origin(str(path)), message))
