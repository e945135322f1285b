"""Reads a few keys of a config that has errors, for the commands that need only an address or a folder.

A daemon keeps its last good config after a bad save, and that is just when its status is wanted.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from daemon.config.keys import KNOWN_SECTIONS, SECTION_ALIASES, nearest, nearest_key
from daemon.config.load import LoadedConfig, default_file, merge_sources
from daemon.config.problems import ConfigError, Origin, Problems
from daemon.config.tree import read_config_text
from loaders.files.text import FileText


def load_partial_config(path: Path | None, needed: Sequence[str]) -> tuple[LoadedConfig, ConfigError | None]:
    """Returns a config in which only the `needed` dotted keys can be trusted, and the error that it has.

    Raises that error if it may concern a needed key. The default would then be a wrong port or folder.
    """
    path = path or default_file(Problems())
    file = read_config_text(path) if path else FileText("")
    problems, syntax_error = Problems(), None
    try:
        loaded = merge_sources(path, file, {}, os.environ, problems)
    except ConfigError as error:
        problems, syntax_error = Problems(), error
        file = replace(file, text=_lines_about(needed, file.text))
        try:
            loaded = merge_sources(path, file, {}, os.environ, problems)
        except ConfigError:
            raise error from None
    try:
        problems.raise_errors()
    except ConfigError as error:
        if any(_may_concern(problem.origin, key, file.text) for problem in error.problems for key in needed):
            raise syntax_error or error from None
        return loaded, syntax_error or error
    return loaded, syntax_error


def _lines_about(keys: Sequence[str], text: str) -> str:
    """Cuts invalid YAML down to the lines that seem to set the keys, each under its section's header."""
    names = [key.partition(".")[2] for key in keys]
    kept: list[str] = []
    for section in re.split(r"(?m)^(?=\w)", text):
        header, *lines = section.split("\n")
        lines = [line for line in lines if _mentions(line, names)]
        if (lines or _mentions(header, names)) and not header.startswith("models:"):
            kept += [header, *lines]
    return "\n".join(kept)


def _may_concern(origin: Origin, key: str, text: str) -> bool:
    """True if a problem is about `key` or a misspelling of it, or about a section that holds it."""
    parent, _, written = origin.key.rpartition(".")
    if origin.key.startswith("models["):
        return False
    if origin.line and (not parent or written in KNOWN_SECTIONS):
        first, *rest = text.split("\n")[origin.line - 1 :]
        section = [first, *takewhile(lambda line: not re.match(r"\w", line), rest)]
        return any(_mentions(line, [key.partition(".")[2]]) for line in section)
    return nearest_key(SECTION_ALIASES.get(parent, parent) or None, written) == key


def _mentions(line: str, names: Sequence[str]) -> bool:
    """True if the line's first word, or a key in its braces, is one of `names` or a near miss."""
    words = re.findall(r"(?:^|[{,])[\s\"']*([\w-]+)", line.partition("#")[0])
    return any(nearest(word.lower(), names, cutoff=0.75) for word in words)
