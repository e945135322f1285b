"""Reads and creates api_tokens.yml. The CLI imports this module, so it must not import FastAPI."""

import logging
import os
import secrets
import shlex
import stat
from dataclasses import dataclass
from pathlib import Path

import yaml

from loaders.errors import GpuloomError
from loaders.files.yaml_file import YamlError, read_yaml_nodes

logger = logging.getLogger(__name__)

_REMEDY = "Fix the file, or delete it to generate new keys."


class KeysFileError(GpuloomError):
    """The keys file cannot be read or created. The message never quotes its contents."""


@dataclass(frozen=True, repr=False)
class Keys:
    api_keys: tuple[str, ...]
    admin_key: str


def load_or_create_keys(path: Path) -> tuple[Keys, bool]:
    """Returns the keys in `path`, and whether this call created the file."""
    try:
        if path.exists():
            return read_keys(path), False
        keys = Keys(api_keys=(secrets.token_hex(16),), admin_key=secrets.token_hex(16))
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yaml.safe_dump({"api_key": keys.api_keys[0], "admin_key": keys.admin_key}, file, sort_keys=False)
        return keys, True
    except OSError as error:
        raise _unusable(path, error) from error


def read_keys(path: Path) -> Keys:
    try:
        # YAML nodes keep a key as it was typed. A full load would read 0123 or 1e5 as a number.
        keys = _parse_keys(read_yaml_nodes(path), path)
        status = path.stat()
    except YamlError as error:
        raise KeysFileError(f"{error} {_REMEDY}") from None
    except OSError as error:
        raise _unusable(path, error) from error
    mode = stat.S_IMODE(status.st_mode)
    # A file of another owner, such as a Kubernetes Secret, is shared with this process through its group.
    is_shared_with_us = status.st_uid != os.geteuid() and status.st_gid in (os.getegid(), *os.getgroups())
    if mode & (stat.S_IRWXO if is_shared_with_us else stat.S_IRWXG | stat.S_IRWXO):
        command = f"chmod 600 {shlex.quote(str(path))}"
        logger.warning("%s holds keys, and is open to other users (mode %04o). Run: %s", path, mode, command)
    return keys


def _unusable(path: Path, error: OSError) -> KeysFileError:
    return KeysFileError(
        f"Cannot use {path} for the API keys: {error.strerror}. "
        "It must be a file that gpuloom may read, or be in a folder where it may create one."
    )


def _parse_keys(root: yaml.Node | None, path: Path) -> Keys:
    found: dict[str, list[str]] = {}
    for name, value in root.value if isinstance(root, yaml.MappingNode) else ():
        where = f"{path}, line {name.start_mark.line + 1}"
        if name.value not in ("api_key", "admin_key") or name.value in found:
            raise KeysFileError(f"{where}: only api_key and admin_key belong here, once each. {_REMEDY}")
        is_list = name.value == "api_key" and isinstance(value, yaml.SequenceNode)
        nodes = value.value if is_list else [value]
        for node in nodes:
            if not isinstance(node, yaml.ScalarNode) or node.tag.endswith(":null") or not node.value.strip():
                raise KeysFileError(f"{where}: {name.value} must be a string that is not empty. {_REMEDY}")
        found[name.value] = [node.value.strip() for node in nodes]
    if missing := [name for name in ("api_key", "admin_key") if name not in found]:
        raise KeysFileError(f"{path} has no {' and no '.join(missing)}. {_REMEDY}")
    return Keys(api_keys=tuple(found["api_key"]), admin_key=found["admin_key"][0])


def redact_keys(text: str, keys: Keys | None) -> str:
    """Removes API keys from text that will be logged, since people paste them into URLs and prompts."""
    for key in sorted((*keys.api_keys, keys.admin_key), key=len, reverse=True) if keys else ():
        text = text.replace(key, "<key>")
    return text
