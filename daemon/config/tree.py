"""The config as a tree of text values that remember their lines.

Scalars stay text because only the schema knows their types: `3.10` may be a model's name. YAML that is valid
but is surely a slip in a config, such as `{port:80}`, is refused here with a remedy.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from daemon.config.problems import ConfigError, Origin, Problem, Problems
from loaders.files.text import FileText, read_edited_file
from loaders.files.yaml_file import TAG_PREFIX, YamlError, YamlLimits, is_null, line_of, parse_yaml
from loaders.settings.values import read_whole_number

# These limits guard the reading of the config itself, so environment variables set them, not config keys.
DEPTH_VARIABLE = "GPULOOM_MAX_YAML_DEPTH"
EXPANSION_VARIABLE = "GPULOOM_MAX_YAML_EXPANSION_KIB"

_MAX_NODES = 20_000
# PyYAML gives one of these tags to every untagged node.
_PLAIN_TAG = re.compile(f"{TAG_PREFIX}(str|int|float|bool|null|seq|map|timestamp|merge|value)")


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    line: int  # For a value in a mapping, this is the line of its key.
    quoted: bool = False
    size: int = 1  # Counted as for MAX_EXPANDED_SIZE.

    def plain(self) -> object:
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return self.value


def parse_tree(file: FileText, source: str, problems: Problems) -> Node:
    """Raises ConfigError if the text is not YAML. A duplicate key is only recorded, and the first is kept."""
    limits = YamlLimits(
        # Code that walks the tree recurses, and Python allows about a thousand frames.
        depth=_read_limit(DEPTH_VARIABLE, YamlLimits.depth, maximum=100),
        expanded_kib=_read_limit(EXPANSION_VARIABLE, YamlLimits.expanded_kib, maximum=2**16),
        nodes=_MAX_NODES,
        depth_hint=f" ({DEPTH_VARIABLE})",
        expansion_hint=f" ({EXPANSION_VARIABLE})",
    )
    try:
        root = parse_yaml(file, source, limits)
    except YamlError as error:
        message = f"{error.problem} ({error.detail})" if error.detail else error.problem
        raise ConfigError(Problem(Origin(source, error.line), message)) from None
    return _TreeBuilder(source, problems).build(root, "") if root else Node(None, 1)


def _read_limit(variable: str, default: int, maximum: int) -> int:
    with suppress(ValueError):
        if 1 <= (limit := read_whole_number(os.environ.get(variable, "").strip() or default)) <= maximum:
            return limit
    raise ConfigError(Problem(Origin(f"variable {variable}"), f"write a whole number from 1 to {maximum}"))


class _TreeBuilder:
    def __init__(self, source: str, problems: Problems) -> None:
        self._source = source
        self._problems = problems
        self._built: dict[yaml.Node, Node] = {}  # An aliased node is converted only once.

    def build(self, node: yaml.Node, path: str) -> Node:
        if node not in self._built:
            self._built[node] = self._convert(node, path)
        return self._built[node]

    def _convert(self, node: yaml.Node, path: str) -> Node:
        line = line_of(node)
        if not _PLAIN_TAG.fullmatch(node.tag):
            raise self._error(line, "YAML tags are not read; quote a value that starts with !", path)
        if isinstance(node, yaml.ScalarNode):
            if re.search(r"[\ud800-\udfff]", node.value):
                raise self._error(line, "a \\u escape is half of a character; write it whole", path)
            return Node(None if is_null(node) else node.value, line, bool(node.style), 1 + len(node.value))
        if isinstance(node, yaml.SequenceNode):
            items = [self.build(item, f"{path}[{index}]") for index, item in enumerate(node.value)]
            return Node(items, line, size=1 + sum(item.size for item in items))
        return self._convert_mapping(node, path)

    def _convert_mapping(self, node: yaml.Node, path: str) -> Node:
        pairs: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        size = 1
        for key_node, value_node in node.value:
            key = self.build(key_node, path)
            if not isinstance(key.value, str):
                raise self._error(key.line, "a key must be a word; quote a value that starts with {", path)
            # To YAML, `{key:value}` is one long key. Its second half may be a secret, so it is not shown.
            if not key.quoted and (joined := re.match(r"(\w+):", key.value)):
                key_path = f"{path}.{joined[1]}" if path else joined[1]
                raise self._error(key.line, "put a space after the colon, or quote the key", key_path)
            # The path only labels errors. Truncating it keeps a huge key from being copied for each child.
            key_path = (f"{path}.{key.value}" if path else key.value)[:200]
            value = replace(self.build(value_node, key_path), line=key.line)
            size += key.size + value.size
            if key.value == "<<" and not key.quoted:
                for other in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(other.value, dict):
                        raise self._error(key.line, "only a block of keys can be merged", key_path)
                    for name, item in other.value.items():
                        merged.setdefault(name, item)
            elif first := pairs.get(key.value):
                message = f"this key is also on line {first.line}; keep one of the two"
                self._problems.error(Origin(self._source, key.line, key_path), message)
            else:
                pairs[key.value] = value
        return Node(merged | pairs, line_of(node), size=size)

    def _error(self, line: int, message: str, key: str) -> ConfigError:
        return ConfigError(Problem(Origin(self._source, line, key), message))


def read_config_text(path: Path) -> FileText:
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
