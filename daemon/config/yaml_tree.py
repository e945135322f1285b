"""YAML as a tree that remembers its lines and leaves scalars as text.

The tree is built from PyYAML's events, so that limits hold while parsing and nothing is ever constructed from
a tag.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import yaml

from daemon.config.problems import ConfigError, Findings, Origin, Problem
from loaders.saved_text import FileText
from loaders.setting_types import read_whole_number
from loaders.yaml_file import MAX_DEPTH, MAX_EXPANDED_SIZE

# These two limits guard the reading of the config itself, so variables set them, and not keys.
DEPTH_VARIABLE = "GPULOOM_MAX_YAML_DEPTH"
EXPANSION_VARIABLE = "GPULOOM_MAX_YAML_EXPANSION_KIB"

MAX_NODES = 20_000

_TAB_WIDTHS = (2, 4, 8)
_NULLS = ("", "~", "null", "Null", "NULL")
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")
_OTHER_TAGS = tuple(f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null", "seq", "map"))
_SYNTAX_REMEDIES = {
    "escape": "in double quotes a backslash is an escape; put a Windows path in single quotes",
    "mapping values are not allowed": "check the indentation and the colons of this line and the one before, "
    "and quote a value that holds ': '",
    "could not find expected ':'": "write `key: value`, with a space after the colon",
    "<block end>": "indent the keys of one section alike",
    "quoted scalar": "close the quote",
    "flow ": "close the bracket, and put commas between the entries",
    "character '`'": "remove the ``` lines that came with the text from Markdown",
    "cannot start any token": "put the value in quotes",
}


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    # For a value in a mapping, the line of its key.
    line: int
    quoted: bool = False
    size: int = 1
    height: int = 0

    def plain(self) -> object:
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return self.value


@dataclass(frozen=True)
class _Limits:
    depth: int
    expanded_kib: int


def parse_yaml(
    file: FileText, source: str, findings: Findings, environment: Mapping[str, str] = os.environ
) -> Node:
    """Raises ConfigError if the text is not YAML. Doubled keys go to `findings`, and the first one stands."""
    limits = _Limits(
        # Readers and writers of the tree recurse, and Python allows about a thousand frames.
        depth=_read_limit(environment, DEPTH_VARIABLE, MAX_DEPTH, most=100),
        expanded_kib=_read_limit(environment, EXPANSION_VARIABLE, MAX_EXPANDED_SIZE // 1024, most=2**16),
    )
    try:
        root, doubled = _TreeBuilder(file, source, limits).build()
    except _TabIndentation as tab:
        root, doubled = _parse_with_tabs(file, Origin(source, tab.line), limits)
    for origin, first_line in doubled:
        findings.error(origin, f"this key is also on line {first_line}; keep one of the two")
    return root


def _read_limit(environment: Mapping[str, str], variable: str, default: int, most: int) -> int:
    with suppress(ValueError):
        if 1 <= (limit := read_whole_number(environment.get(variable, "").strip() or default)) <= most:
            return limit
    raise ConfigError(Problem(Origin(f"variable {variable}"), f"write a whole number from 1 to {most}"))


def _parse_with_tabs(
    file: FileText, first_tab: Origin, limits: _Limits
) -> tuple[Node, list[tuple[Origin, int]]]:
    """YAML forbids tabs as indentation. They are safe to accept when their width changes no meaning."""
    readings = []
    errors = []
    for width in _TAB_WIDTHS:
        try:
            spaced = replace(file, text=_expand_indentation(file.text, width))
            readings.append(_TreeBuilder(spaced, first_tab.source, limits).build())
        except ConfigError as error:
            errors.append(error)
        except _TabIndentation:
            continue
    if not readings and errors:
        raise errors[0]
    if not readings or any(root.plain() != readings[0][0].plain() for root, _ in readings):
        raise ConfigError(Problem(first_tab, "the meaning depends on how wide a tab is; indent with spaces"))
    return readings[0]


def _expand_indentation(text: str, tab_width: int) -> str:
    return re.sub(r"(?m)^[ \t]+(?:-[ \t]+)?", lambda indentation: indentation[0].expandtabs(tab_width), text)


class _TabIndentation(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


class _Parser(yaml.BaseLoader):
    """Also skips tabs between tokens, as the YAML standard does and PyYAML does not."""

    _line_of_last_token = -1

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.peek() == "\t":
            if self.line != self._line_of_last_token:
                raise _TabIndentation(self.line + 1)
            self.forward()
            super().scan_to_next_token()
        self._line_of_last_token = self.line


class _TreeBuilder:
    def __init__(self, file: FileText, source: str, limits: _Limits) -> None:
        self._limits = limits
        self._file = file
        self._source = source
        self._events = yaml.parse(file.text, Loader=_Parser)
        self._anchors: dict[str, Node] = {}
        self._doubled: list[tuple[Origin, int]] = []
        self._size = 0
        self._nodes = 0

    def build(self) -> tuple[Node, list[tuple[Origin, int]]]:
        root = Node(None, 1)
        try:
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    document = self._node(event, "", 0)
                    if root.value is not None and document.value is not None:
                        raise self._refusal(document.line, "a second document starts here; remove the ---")
                    root = root if document.value is None else document
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            line = self._file.text.count("\n", 0, error.position) + 1
            character = f"U+{ord(self._file.text[error.position]):04X}"
            raise self._refusal(line, f"{character} is not text; save the file as plain UTF-8") from None
        except (ValueError, OverflowError):
            # PyYAML hands the number in a \U escape or a %YAML line to chr() and int() unchecked.
            raise self._refusal(None, "not valid YAML: an escape or a directive is out of range") from None
        return root, self._doubled

    def _node(self, event: yaml.NodeEvent, path: str, depth: int) -> Node:
        line = event.start_mark.line + 1 if event.start_mark else 1
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise self._refusal(line, f"the file is past the limit of {MAX_NODES} keys and values")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                message = "this alias has no anchor above it; quote a value that starts with *"
                raise self._refusal(line, message, path)
            node = self._anchors[event.anchor]
            self._count(node.size, depth + node.height, line)
            return replace(node, line=line)

        tag = getattr(event, "tag", None)
        if tag is not None and tag not in _TEXT_TAGS + _OTHER_TAGS:
            raise self._refusal(line, "YAML tags are not read; quote a value that starts with !", path)
        size_before = self._size
        self._count(1, depth, line)
        if isinstance(event, yaml.ScalarEvent):
            self._count(len(event.value), depth, line)
            node = self._scalar(event, path, line)
        elif isinstance(event, yaml.SequenceStartEvent):
            items: list[Node] = []
            while isinstance(item := next(self._events), yaml.NodeEvent):
                items.append(self._node(item, f"{path}[{len(items)}]", depth + 1))
            node = Node(items, line, height=1 + max((each.height for each in items), default=0))
        else:
            pairs = self._mapping(path, depth + 1)
            node = Node(pairs, line, height=1 + max((each.height for each in pairs.values()), default=0))
        node = replace(node, size=self._size - size_before)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _scalar(self, event: yaml.ScalarEvent, path: str, line: int) -> Node:
        if self._file.lossy and "\ufffd" in event.value:
            raise self._refusal(line, "this text is in an unknown encoding; save the file as UTF-8", path)
        try:
            # JSON writes a character beyond U+FFFF as two escapes, which PyYAML leaves apart.
            text = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self._refusal(line, "a \\u escape is half of a character; write it whole", path) from None
        quoted = event.style is not None or event.tag in _TEXT_TAGS
        return Node(None if not quoted and text in _NULLS else text, line, quoted)

    def _mapping(self, path: str, depth: int) -> dict[str, Node]:
        pairs: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        while isinstance(event := next(self._events), yaml.NodeEvent):
            key = self._node(event, path, depth)
            if not isinstance(key.value, str):
                raise self._refusal(key.line, "a key must be a word; quote a value that starts with {", path)
            # `{key:value}` is one long key to YAML. Its second half may be a secret, so it is not shown.
            if not key.quoted and (joined := re.match(r"(\w+):", key.value)):
                key_path = f"{path}.{joined[1]}" if path else joined[1]
                raise self._refusal(key.line, "put a space after the colon, or quote the key", key_path)
            # The path only labels errors. Cutting it keeps one huge key from being copied for each child.
            key_path = (f"{path}.{key.value}" if path else key.value)[:200]
            start = next(self._events)
            assert isinstance(start, yaml.NodeEvent)
            value = replace(self._node(start, key_path, depth), line=key.line)
            if key.value == "<<" and not key.quoted:
                for other in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(other.value, dict):
                        raise self._refusal(key.line, "only a block of keys can be merged", key_path)
                    for name, item in other.value.items():
                        merged.setdefault(name, item)
            elif key.value in pairs:
                self._doubled.append((Origin(self._source, key.line, key_path), pairs[key.value].line))
            else:
                pairs[key.value] = value
        return merged | pairs

    def _count(self, size: int, depth: int, line: int) -> None:
        self._size += size
        if depth > self._limits.depth:
            limit = f"{self._limits.depth} levels ({DEPTH_VARIABLE})"
            raise self._refusal(line, f"values are nested past the limit of {limit}")
        if self._size > self._limits.expanded_kib * 1024:
            limit = f"{self._limits.expanded_kib} KiB ({EXPANSION_VARIABLE})"
            raise self._refusal(line, f"aliases expand past the limit of {limit}")

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> ConfigError:
        # PyYAML's own message quotes the line, which may hold a secret.
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        remedy = next((remedy for sign, remedy in _SYNTAX_REMEDIES.items() if sign in cause), None)
        # Something left open is noticed far below the line that has to change.
        left_open = any(sign in cause for sign in ("quoted scalar", "flow ", "simple key"))
        mark = error.context_mark if left_open and error.context_mark else error.problem_mark
        message = f"not valid YAML ({cause})" + (f"; {remedy}" if remedy else "")
        return self._refusal(mark.line + 1 if mark else None, message)

    def _refusal(self, line: int | None, message: str, key: str = "") -> ConfigError:
        return ConfigError(Problem(Origin(self._source, line, key), message))
