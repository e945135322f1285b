"""The YAML reader for config.yml, tabby_config.yml, api_tokens.yml and sampler presets.

It is PyYAML's safe loader with three additions: limits that hold while parsing, tolerance for tabs, and error
messages that give a remedy and never quote the file, which may hold secrets.
"""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from loaders.errors import GpuloomError
from loaders.files.text import FileText, read_edited_file

MAX_DEPTH = 32
MAX_EXPANDED_SIZE = 512 * 1024  # Characters with every alias written out, plus one for each node.
TAG_PREFIX = "tag:yaml.org,2002:"

_TAB_WIDTHS = (2, 4, 8)
_NULLS = ("", "~", "null", "Null", "NULL")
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


class YamlError(GpuloomError):
    """A file is not YAML, or is past a limit. Only `detail`, which is PyYAML's wording, may quote from it."""

    def __init__(self, source: object, line: int | None, problem: str, detail: str = "") -> None:
        super().__init__(f"{source}{f', line {line}' if line else ''}: {problem}.")
        self.line, self.problem, self.detail = line, problem, detail


@dataclass(frozen=True)
class YamlLimits:
    depth: int = MAX_DEPTH
    expanded_kib: int = MAX_EXPANDED_SIZE // 1024
    nodes: float = math.inf
    # These are appended to the error for their limit, to say how it can be raised.
    depth_hint: str = ""
    expansion_hint: str = ""


def read_yaml(path: Path) -> object:
    """Returns the file as JSON data, with text keys and finite numbers. Raises OSError too."""
    root = read_yaml_nodes(path)
    if root is None:
        return None
    _reject_duplicate_keys(root, path)
    try:
        document = yaml.SafeLoader("").construct_document(root)
        return json.loads(json.dumps(document, allow_nan=False, ensure_ascii=False).encode())
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except (TypeError, ValueError, LookupError, AttributeError):
        raise YamlError(path, None, "a value is neither text nor a finite number; quote it") from None


def read_yaml_nodes(path: Path) -> yaml.Node | None:
    """Returns the file's root node, in which scalars are still text. Raises OSError too.

    These files have few levels, so tabs and no-break spaces around values are first tried as plain spaces.
    """
    file = read_edited_file(path)
    spaces = {ord("\t"): "    ", 0xA0: " "}
    blanks = r"(?m)^[- \t\xa0]*(?:\w+:[ \t\xa0]*)?|(?<![ \t\xa0])[ \t\xa0]++(?=#|$)"
    if (spaced := re.sub(blanks, lambda blank: blank[0].translate(spaces), file.text)) != file.text:
        with suppress(YamlError):
            return parse_yaml(replace(file, text=spaced), str(path), YamlLimits())
    return parse_yaml(file, str(path), YamlLimits())


def parse_yaml(file: FileText, source: str, limits: YamlLimits) -> yaml.Node | None:
    """Returns the root node, or None for an empty document. An alias shares the node of its anchor."""
    try:
        return _compose(file, source, limits)
    except _TabIndentation as tab:
        first_tab_line = tab.line
    # YAML forbids tabs as indentation, but they are safe to accept when their width changes no meaning.
    roots, errors = [], []
    for width in _TAB_WIDTHS:
        try:
            roots.append(_compose(replace(file, text=_expand_tabs(file.text, width)), source, limits))
        except YamlError as error:
            errors.append(error)
        except _TabIndentation:
            continue
    if errors and not roots:
        raise errors[0]
    if not roots or any(_content(root) != _content(roots[0]) for root in roots):
        problem = "the meaning depends on how wide a tab is; indent with spaces"
        raise YamlError(source, first_tab_line, problem)
    return roots[0]


def line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in _NULLS


class _TabIndentation(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


class _Loader(yaml.SafeLoader):
    def __init__(self, file: FileText, source: str, limits: YamlLimits) -> None:
        super().__init__(file.text)
        self._lossy, self._source, self._limits = file.lossy, source, limits
        self._last_token_line = -1
        self._anchored: dict[str | None, tuple[yaml.Node, int, int]] = {}  # Node, expanded size and height.
        self._num_nodes = self._size = self._depth = self._deepest = 0

    def scan_to_next_token(self) -> None:
        """Also skips tabs between tokens, as the YAML standard does and PyYAML does not."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            if self.line != self._last_token_line:
                raise _TabIndentation(self.line + 1)
            self.forward()
            super().scan_to_next_token()
        self._last_token_line = self.line

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            # An anchor is registered only once its node is complete, so no alias can form a cycle.
            if event.anchor not in self._anchored:
                problem = "this alias has no anchor above it; quote a value that starts with *"
                raise YamlError(self._source, line, problem)
            self.get_event()  # type: ignore[no-untyped-call]
            node, size, height = self._anchored[event.anchor]
            self._count(size, height, line)
            return node

        size_before, deepest_before, self._deepest = self._size, self._deepest, 0
        self._count(1 + len(getattr(event, "value", "")), 0, line)
        self.anchors.clear()  # YAML lets an anchor be redefined, which PyYAML would refuse.
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._anchored[event.anchor] = (node, self._size - size_before, self._deepest - self._depth)
        self._deepest = max(self._deepest, deepest_before)
        if isinstance(node, yaml.ScalarNode):
            if self._lossy and "\ufffd" in node.value:
                problem = "this text is in an unknown encoding; save the file as UTF-8"
                raise YamlError(self._source, line, problem)
            # JSON writes a character beyond U+FFFF as a surrogate pair, which PyYAML leaves unjoined.
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
            if event.tag in ("!", f"{TAG_PREFIX}str"):
                node.style = '"'  # These tags mean the same as quotes.
        return node

    def _count(self, size: int, height: int, line: int) -> None:
        limits = self._limits
        self._num_nodes += 1
        self._size += size
        self._deepest = max(self._deepest, self._depth + height)
        if self._num_nodes > limits.nodes:
            problem = f"the file is past the limit of {limits.nodes} keys and values"
        elif self._deepest > limits.depth:
            problem = f"values are nested past the limit of {limits.depth} levels{limits.depth_hint}"
        elif self._size > limits.expanded_kib * 1024:
            problem = f"aliases expand past the limit of {limits.expanded_kib} KiB{limits.expansion_hint}"
        else:
            return
        raise YamlError(self._source, line, problem)


# YAML 1.2 reads 1e-5 as a number. PyYAML follows 1.1, which needs a dot.
_Loader.add_implicit_resolver(
    f"{TAG_PREFIX}float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), "-+0123456789"
)


def _compose(file: FileText, source: str, limits: YamlLimits) -> yaml.Node | None:
    root = None
    try:
        loader = _Loader(file, source, limits)
        while loader.check_node():
            if (document := loader.get_node()) is None or is_null(document):
                continue
            if root is not None:
                raise YamlError(source, line_of(document), "a second document starts here; remove the ---")
            root = document
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(source, error) from None
    except yaml.reader.ReaderError as error:
        problem = f"U+{ord(file.text[error.position]):04X} is not text; save the file as plain UTF-8"
        raise YamlError(source, file.text.count("\n", 0, error.position) + 1, problem) from None
    except (ValueError, OverflowError):
        # PyYAML passes the number in a \U escape or a %YAML line to chr() or int() unchecked.
        raise YamlError(source, None, "not valid YAML: an escape or a directive is out of range") from None
    return root


def _expand_tabs(text: str, width: int) -> str:
    return re.sub(r"(?m)^[ \t]+(?:-[ \t]+)?", lambda indentation: indentation[0].expandtabs(width), text)


def _content(node: yaml.Node | None) -> object:
    """Strips a node of its positions, so that two readings of a file can be compared."""
    if isinstance(node, yaml.MappingNode):
        return [(_content(key), _content(value)) for key, value in node.value]
    if isinstance(node, yaml.SequenceNode):
        return [_content(item) for item in node.value]
    return node and node.value


def _reject_duplicate_keys(node: yaml.Node, path: Path) -> None:
    seen: set[str] = set()
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if str(key.value) in seen:
            raise YamlError(path, line_of(key), "this key is set twice; keep one")
        seen.add(str(key.value))
        _reject_duplicate_keys(value, path)


def _syntax_error(source: object, error: yaml.MarkedYAMLError) -> YamlError:
    cause = ", ".join(part for part in (error.context, error.problem) if part)
    remedy = next((f"; {remedy}" for sign, remedy in _SYNTAX_REMEDIES.items() if sign in cause), "")
    # An unclosed quote or bracket is noticed far below the line that has to change.
    is_unclosed = any(sign in cause for sign in ("quoted scalar", "flow ", "simple key"))
    mark = error.context_mark if is_unclosed and error.context_mark else error.problem_mark
    return YamlError(source, mark.line + 1 if mark else None, f"this is not valid YAML{remedy}", cause)
