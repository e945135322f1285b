"""Reads the small YAML files beside the config, however they were saved. No error quotes the file."""

import json
import re
from pathlib import Path

import yaml

from loaders.errors import GpuloomError
from loaders.saved_text import MAX_FILE_BYTES, decode_saved

MAX_DEPTH = 32
MAX_EXPANDED_SIZE = 512 * 1024  # characters with every alias written out, and one more for each value


class YamlFileError(GpuloomError):
    """A file is not YAML, or is past a limit."""


class _Loader(yaml.SafeLoader):
    """Also reads 1e-5 as a number, as YAML has since version 1.2."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), "-+0123456789"
)


def read_yaml_nodes(path: Path) -> yaml.Node | None:
    """None for a file with nothing in it. Raises OSError too."""
    text = _read_text(path)
    try:
        _check_limits(text, path)
        root: yaml.Node | None = yaml.compose(text, _Loader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise _not_yaml(path, error) from None
    return root


def read_yaml(path: Path) -> object:
    """The file as JSON would hold it: keys are text, and numbers are finite. Raises OSError too."""
    root = read_yaml_nodes(path)
    if root is None:
        return None
    _refuse_doubled_keys(root, path)
    try:
        document = _Loader("").construct_document(root)
        return json.loads(json.dumps(document, allow_nan=False, ensure_ascii=False).encode())
    except yaml.YAMLError as error:
        raise _not_yaml(path, error) from None
    except (TypeError, ValueError, LookupError, AttributeError):
        raise YamlFileError(f"{path}: a value is neither text nor a finite number; quote it.") from None


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise YamlFileError(f"{path} is past the limit of {MAX_FILE_BYTES // 1024} KiB.")
    # Tabs and no-break spaces, where they indent, follow a key or a dash, or end a line.
    spaces = {ord("\t"): "    ", 0xA0: " "}
    blanks = r"(?m)^[- \t\xa0]*(?:\w+:[ \t\xa0]*)?|(?<![ \t\xa0])[ \t\xa0]++(?=#|$)"
    return re.sub(blanks, lambda found: found[0].translate(spaces), decode_saved(content).text)


def _check_limits(text: str, path: Path) -> None:
    anchored: dict[str | None, tuple[int, int]] = {}  # size and height
    opened: list[tuple[str | None, int, int]] = []  # anchor, the size before it, and the deepest level so far
    size = deepest = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            if "\ufffd" in event.value:
                raise YamlFileError(f"{path}: a value is in an unknown encoding; save the file as UTF-8.")
            anchored[event.anchor] = (1 + len(event.value), 0)
            size += 1 + len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            alias_size, height = anchored.get(event.anchor, (0, 0))
            size += alias_size
            deepest = max(deepest, len(opened) + height)
        elif isinstance(event, yaml.CollectionStartEvent):
            anchored[event.anchor] = (MAX_EXPANDED_SIZE, 0)  # an alias inside its own anchor has no end
            opened.append((event.anchor, size, deepest))
            size, deepest = size + 1, len(opened)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size_before, deepest_before = opened.pop()
            anchored[anchor] = (size - size_before, deepest - len(opened))
            deepest = max(deepest, deepest_before)
        if deepest > MAX_DEPTH:
            raise YamlFileError(f"{path}: values are nested past the limit of {MAX_DEPTH} levels.")
        if size > MAX_EXPANDED_SIZE:
            raise YamlFileError(f"{path}: aliases expand past the limit of {MAX_EXPANDED_SIZE // 1024} KiB.")


def _refuse_doubled_keys(node: yaml.Node, path: Path) -> None:
    seen: set[str] = set()
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if str(key.value) in seen:
            raise YamlFileError(f"{path}, line {key.start_mark.line + 1}: this key is set twice; keep one.")
        seen.add(str(key.value))
        _refuse_doubled_keys(value, path)


def _not_yaml(path: Path, error: Exception) -> YamlFileError:
    mark = getattr(error, "problem_mark", None)
    return YamlFileError(f"{f'{path}, line {mark.line + 1}' if mark else path}: this is not valid YAML.")
