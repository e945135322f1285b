"""Reads and creates api_tokens.yml. The CLI imports this module, so it must not import FastAPI.

No message quotes the file, not even a name, since a slip of the hand can put a key in a name's place.
"""

import logging
import os
import re
import secrets
import shlex
import stat
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from loaders.errors import GpuloomError
from loaders.files.text import read_edited_file
from loaders.files.yaml_file import YamlError, line_of, read_yaml_nodes

logger = logging.getLogger(__name__)

ADMIN_NAME = "admin"

_REMEDY = "Fix the file, or delete it to generate new keys."
_MAX_NAME_LENGTH = 64
_SETTINGS = ("key", "models", "max_concurrent_requests")
# A setting that is indented wrongly would be read as a name, and its value would then open the server.
_NOT_NAMES = (*_SETTINGS, "keys", "model", "name", "api_key", "admin_key")


class KeysFileError(GpuloomError):
    """The keys file cannot be read or created."""


@dataclass(frozen=True)
class KeyLimits:
    """None means no limit."""

    models: tuple[str, ...] | None = None
    max_concurrent_requests: int | None = None


@dataclass(frozen=True, repr=False)
class Keys:
    api_keys: tuple[str, ...]
    admin_key: str
    names: Mapping[str, str] = field(default_factory=dict)  # By key, for the API keys that have a name.
    limits: Mapping[str, KeyLimits] = field(default_factory=dict)  # By name.


def load_or_create_keys(path: Path) -> tuple[Keys, bool]:
    """Returns the keys in `path`, and whether this call created the file."""
    if os.path.lexists(path):
        return read_keys(path), False
    keys = Keys(api_keys=(secrets.token_hex(16),), admin_key=secrets.token_hex(16))
    content = yaml.safe_dump({"api_key": keys.api_keys[0], "admin_key": keys.admin_key}, sort_keys=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _write_atomically(path, content)
    except OSError as error:
        raise KeysFileError(
            f"Cannot create {path} for the API keys: {error.strerror}. "
            "Its folder must have room, and gpuloom must be allowed to write there."
        ) from error
    return keys, True


def _write_atomically(path: Path, content: str) -> None:
    """A full disk or a crash must not leave a partial file, which would stop the next start."""
    descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)  # Its mode is 0600.
    temporary = Path(name)
    try:
        with os.fdopen(descriptor, "w") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read_keys(path: Path) -> Keys:
    try:
        # YAML nodes keep a key as it was typed. A full load would read 0123 or 1e5 as a number.
        keys = _Parser(path).parse(read_yaml_nodes(path))
        status = path.stat()
    except YamlError as error:
        raise KeysFileError(f"{error} {_REMEDY}") from None
    except OSError as error:
        problem = f"Cannot use {path} for the API keys: {error.strerror}."
        raise KeysFileError(f"{problem} It must be a file that gpuloom may read.") from error
    mode = stat.S_IMODE(status.st_mode)
    # A file of another owner, such as a Kubernetes Secret, is shared with this process through its group.
    is_shared_with_us = status.st_uid != os.geteuid() and status.st_gid in (os.getegid(), *os.getgroups())
    if mode & (stat.S_IRWXO if is_shared_with_us else stat.S_IRWXG | stat.S_IRWXO):
        command = f"chmod 600 {shlex.quote(str(path))}"
        logger.warning("%s holds keys, and is open to other users (mode %04o). Run: %s", path, mode, command)
    return keys


def reread_keys(path: Path, current: Keys) -> tuple[Keys, str | None]:
    """Returns the keys that hold after a save, and the file's error if it has one.

    A file with an error grants nothing, but it still revokes the API keys that were deleted from it or
    commented out. The admin key stays, so that its owner can see the error.
    """
    try:
        return read_keys(path), None
    except GpuloomError as error:
        kept = _still_written(current.api_keys, path)
        outcome = "The keys stay as they were"
        if kept != current.api_keys:
            outcome += ", except that the API keys that it no longer holds are revoked"
        return replace(current, api_keys=kept), f"{error} {outcome}."


def _still_written(keys: tuple[str, ...], path: Path) -> tuple[str, ...]:
    """A missing or empty file revokes nothing, because editors pass through both while they save."""
    try:
        text = read_edited_file(path).text
    except (GpuloomError, OSError):
        return keys
    if not text.strip():
        return keys
    uncommented = re.sub(r"(?m)(?<!\S)#.*", "", text)
    # The search is much faster with the key at the start of the pattern than with the look-behind there.
    pattern = r"{0}(?<!\w{0})(?![\w-])"
    return tuple(key for key in keys if re.search(pattern.format(re.escape(key)), uncommented))


def redact_keys(text: str, keys: Keys | None) -> str:
    """Removes API keys from text that will be logged, since people paste them into URLs and prompts."""
    for key in sorted((*keys.api_keys, keys.admin_key), key=len, reverse=True) if keys else ():
        text = text.replace(key, "<key>")
    return text


class _Parser:
    """A value that is left out counts as no key, because that is what commenting a key out leaves."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._owners: dict[str, tuple[str | None, int]] = {}  # The name and line of each key.
        self._name_nodes: dict[str, yaml.Node] = {}
        self._limits: dict[str, KeyLimits] = {}

    def parse(self, root: yaml.Node | None) -> Keys:
        sections = self._fields(root, ("api_key", "admin_key"))
        if "admin_key" not in sections:
            raise YamlError(self._path, None, "there is no admin_key at the start of a line")
        admin_key = self._text(sections["admin_key"], "admin_key")
        for item in _items(sections.get("api_key")):
            if isinstance(item, yaml.MappingNode):
                for name, value in item.value:
                    self._add_named(name, value)
            else:
                self._add_key(item, None)
        names = {key: name for key, (name, _) in self._owners.items() if name}
        if admin_key in names:
            problem = f"admin_key is also the named key of line {self._owners[admin_key][1]}; change one"
            raise self._error(sections["admin_key"], problem)
        for name, node in self._name_nodes.items():
            if name == admin_key or name in self._owners:
                raise self._error(node, "this name is also a key, and names are logged; change one")
        if not self._owners:
            logger.warning("%s has no API key, so only the admin key works.", self._path)
        return Keys(tuple(self._owners), admin_key, names, self._limits)

    def _add_named(self, name_node: yaml.Node, value: yaml.Node) -> None:
        name = self._name(name_node)
        self._name_nodes[name] = name_node
        settings = self._fields(value, _SETTINGS) if isinstance(value, yaml.MappingNode) else {"key": value}
        key_nodes = list(_items(settings.get("key")))
        for node in key_nodes:
            self._add_key(node, name)
        if not key_nodes:
            logger.warning("%s, line %d: this name has no key.", self._path, line_of(name_node))
        models, count = settings.get("models"), settings.get("max_concurrent_requests")
        self._limits[name] = KeyLimits(
            tuple(self._text(node, "a model's name") for node in _items(models)) if models else None,
            self._count(count) if count else None,
        )

    def _add_key(self, node: yaml.Node, name: str | None) -> None:
        key = self._text(node, "a key" if name else "api_key")
        if isinstance(node, yaml.ScalarNode) and not node.style and re.search(r"[:,\s]", key):
            hint = "Write a name as `NAME: KEY`, and several keys as `[KEY, KEY]`."
            logger.warning("%s, line %d: all of this is read as one key. %s", self._path, line_of(node), hint)
        owner, line = self._owners.setdefault(key, (name, line_of(node)))
        if owner != name:
            raise self._error(node, f"this key is also on line {line}; give each name a key of its own")

    def _name(self, node: yaml.Node) -> str:
        name = self._text(node, "a name")
        if name.lower() in _NOT_NAMES:
            problem = "this is a setting, where a name belongs; write `NAME: {key: KEY, models: [MODEL]}`"
        elif name.lower() == ADMIN_NAME:
            problem = "this name belongs to admin_key; choose another"
        elif ":" in name:
            problem = "a name cannot hold a colon; write `NAME: KEY`, with a space after the colon"
        elif re.search("[0-9a-fA-F]{32}", name):
            problem = "this name looks like a key, and names are logged; write `NAME: KEY`"
        elif len(name) > _MAX_NAME_LENGTH or not name.isprintable():
            problem = f"a name must be at most {_MAX_NAME_LENGTH} printable characters"
        elif name in self._name_nodes:
            line = line_of(self._name_nodes[name])
            problem = f"this name is also on line {line}; to give it two keys, write `NAME: [KEY, KEY]`"
        else:
            return name
        raise self._error(node, problem)

    def _fields(self, mapping: yaml.Node | None, known: tuple[str, ...]) -> dict[str, yaml.Node]:
        found: dict[str, yaml.Node] = {}
        for name, value in mapping.value if isinstance(mapping, yaml.MappingNode) else ():
            if name.value not in known or name.value in found:
                listed = f"{', '.join(known[:-1])} and {known[-1]}"
                raise self._error(name, f"only {listed} belong here, once each")
            found[name.value] = value
        return found

    def _text(self, node: yaml.Node, subject: str) -> str:
        if not isinstance(node, yaml.ScalarNode) or _is_left_out(node) or not node.value.strip():
            raise self._error(node, f"{subject} must be a string that is not empty")
        return str(node.value).strip()

    def _count(self, node: yaml.Node) -> int:
        if not isinstance(node, yaml.ScalarNode) or not re.fullmatch("[1-9][0-9]{0,8}", node.value.strip()):
            problem = "max_concurrent_requests must be a whole number above 0; for no limit, leave it out"
            raise self._error(node, problem)
        return int(node.value)

    def _error(self, node: yaml.Node, problem: str) -> YamlError:
        return YamlError(self._path, line_of(node), problem)


def _items(node: yaml.Node | None) -> Iterator[yaml.Node]:
    """Reads a single value as a list of one."""
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if item is not None and not _is_left_out(item):
            yield item


def _is_left_out(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")
