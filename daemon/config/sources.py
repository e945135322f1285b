"""Reads the sources of settings (the file, environment variables and flags) into entries by dotted key."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from daemon.config.keys import (
    IGNORED_KEYS,
    KNOWN_KEYS,
    KNOWN_SECTIONS,
    MOVED_KEYS,
    OLD_SPELLINGS,
    SECTION_ALIASES,
    advice_for_unknown,
    nearest,
    nearest_key,
)
from daemon.config.lenient_keys import read_leniently
from daemon.config.problems import ConfigError, Origin, Problems
from daemon.config.schema import MODEL_PARTS
from daemon.config.tree import Node, parse_tree
from loaders.files.text import FileText


@dataclass(frozen=True)
class Entry:
    """One value, not yet validated."""

    value: object
    origin: Origin
    # Relative paths start here: at the file's folder, or at the working directory for variables and flags.
    folder: Path
    node: Node | None = None


Section = dict[str, Entry]


@dataclass
class Source:
    """The entries that one source sets, under the keys' current names."""

    entries: dict[str, Entry] = field(default_factory=dict)

    def put(self, section: str, key: str, entry: Entry, problems: Problems) -> None:
        dotted = OLD_SPELLINGS.get(f"{section}.{key}", f"{section}.{key}")
        if dotted not in KNOWN_KEYS:
            # The message omits the value, because under an unknown key it may be a secret.
            problems.error(entry.origin, advice_for_unknown(section, key))
        elif entry.value is None or entry.value == "":
            return
        elif first := self.entries.get(dotted):
            where = f"on line {first.origin.line}" if first.origin.line else f"in {first.origin.source}"
            problems.error(entry.origin, f"{first.origin.key} {where} is the same key; keep one of the two")
        else:
            value = read_leniently(dotted, entry.value, partial(problems.warn, entry.origin))
            if value is not None:
                self.entries[dotted] = (
                    entry if value == entry.value else replace(entry, value=value, node=None)
                )

    def fold_moved_keys(self, problems: Problems) -> None:
        for old, new in MOVED_KEYS.items():
            if entry := self.entries.pop(old, None):
                kept = self.entries.setdefault(new, entry)
                if kept is not entry:
                    problems.warn(entry.origin, f"ignored, as {kept.origin.key} takes its place")

    def model_keys(self) -> Section:
        """Returns the keys of `model` and of its parts as one flat section."""
        return {key: entry for name in ("model", *MODEL_PARTS) for key, entry in self.section(name).items()}

    def section(self, name: str) -> Section:
        """Returns one section's entries, without the ignored keys."""
        return {
            dotted.removeprefix(f"{name}."): entry
            for dotted, entry in self.entries.items()
            if dotted.startswith(f"{name}.") and dotted not in IGNORED_KEYS
        }


def report_ignored_keys(main: Source, listed: list[Source], problems: Problems) -> None:
    """Warns once for each key that asks for something gpuloom does not do, however often it is set."""
    warned: set[str] = set()
    for source in (main, *listed):
        for dotted, entry in source.entries.items():
            if (key := IGNORED_KEYS.get(dotted)) is None:
                continue
            try:
                if key.read(entry.value) in key.honoured:
                    continue
            except ValueError as error:
                problems.error(entry.origin, str(error), entry.value)
                continue
            if dotted not in warned:
                warned.add(dotted)
                problems.warn(entry.origin, f"this TabbyAPI key is ignored; {key.instead}")


MAX_MODELS = 256


@dataclass(frozen=True)
class ListedModel:
    origin: Origin
    source: Source


class FileReader:
    """Reads a file's sections, in any arrangement that TabbyAPI has used."""

    def __init__(self, file_name: str, folder: Path, problems: Problems) -> None:
        self._file_name = file_name
        self._folder = folder
        self._problems = problems

    def read(self, root: Node) -> tuple[Source, list[ListedModel]]:
        source = Source()
        listed: list[ListedModel] = []
        sections = self._keys_of(root, "", "sections such as `model:`, with their keys indented below")
        # TabbyAPI's earliest files had no sections. If `model:` has keys, a top-level key is a mistake.
        sectionless = "model" not in sections or sections["model"].value is None
        for name, node in sections.items():
            if name == "models":
                listed = self._read_list(node)
            elif name in KNOWN_SECTIONS or name == "draft":
                self._read_section(source, SECTION_ALIASES.get(name, name), node, name)
            elif sectionless and f"model.{name}" in KNOWN_KEYS:
                source.put("model", name, self._entry(node, name), self._problems)
            else:
                self._problems.error(self._origin(node, name), advice_for_unknown(None, name))
        return source, listed

    def _read_section(self, source: Source, section: str, node: Node, path: str) -> None:
        shape = "keys, such as `model_name: NAME`" if section == "model" else "keys, as `key: value`"
        for key, child in self._keys_of(node, path, shape).items():
            if nested := SECTION_ALIASES.get(f"{section}.{key}"):
                self._read_section(source, nested, child, f"{path}.{key}")
            else:
                source.put(section, key, self._entry(child, f"{path}.{key}"), self._problems)

    def _read_list(self, node: Node) -> list[ListedModel]:
        origin = self._origin(node, "models")
        if not isinstance(node.value, list):
            if node.value:
                message = "write a list, each entry starting as `- model_name: NAME`"
                self._problems.error(origin, message, node.plain())
            return []
        if len(node.value) > MAX_MODELS:
            self._problems.error(origin, f"{len(node.value)} entries are past the limit of {MAX_MODELS}")
            return []
        listed = []
        for index, item in enumerate(node.value):
            model = ListedModel(self._origin(item, f"models[{index}]"), Source())
            self._read_section(model.source, "model", item, model.origin.key)
            if entry := model.source.entries.pop("model.use_as_default", None):
                self._problems.warn(
                    entry.origin, "ignored, as it is for the whole server; move it under `model:`"
                )
            if isinstance(item.value, dict):
                listed.append(model)
        return listed

    def _keys_of(self, node: Node, path: str, shape: str) -> dict[str, Node]:
        if isinstance(node.value, dict):
            return node.value
        # A section whose lines are all commented out is empty, not wrong.
        if node.value:
            found = "a list" if isinstance(node.value, list) else "a single value"
            message = f"found {found} in place of {shape}"
            if isinstance(node.value, str) and ":" in node.value:
                message += "; a colon needs a space after it"
            self._problems.error(self._origin(node, path), message)
        return {}

    def _entry(self, node: Node, path: str) -> Entry:
        return Entry(node.plain(), self._origin(node, path), self._folder, node)

    def _origin(self, node: Node, path: str) -> Origin:
        return Origin(self._file_name, node.line, path)


GPULOOM_PREFIX = "GPULOOM_"
TABBY_PREFIX = "TABBY_"

# Kubernetes and Docker links describe a service NAME in NAME_SERVICE_HOST, NAME_PORT=tcp://... and the like.
_SERVICE_NAME = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_[A-Z]+)?)$")
_SERVICE_VALUE = re.compile(r"(tcp|udp|sctp)://")


def read_environment(environment: Mapping[str, str], prefix: str, problems: Problems) -> Source:
    keys = {prefix + key.upper().replace(".", "_"): key for key in (*KNOWN_KEYS, *OLD_SPELLINGS)}
    source = Source()
    for name, text in sorted(environment.items()):
        if not name.startswith(prefix) or not text.strip():
            continue
        if _SERVICE_NAME.search(name) or (name.endswith("_PORT") and _SERVICE_VALUE.match(text)):
            continue
        if dotted := keys.get(name.upper()):
            section, _, key = dotted.partition(".")
            if entry := _entry(text.strip(), Origin(f"variable {name}", key=dotted), problems):
                source.put(section, key, entry, problems)
        else:
            _report_unknown(name, prefix, keys, problems)
    return source


def read_flags(overrides: Mapping[str, object], problems: Problems) -> Source:
    source = Source()
    for dotted, value in overrides.items():
        section, _, key = dotted.partition(".")
        flag = "--model" if dotted == "model.model_name" else f"--{key.replace('_', '-')}"
        origin = Origin(f"flag {flag}", key=dotted)
        if value == "":
            problems.error(origin, "give the flag a value, or leave it out")
        source.put(section, key, Entry(value, origin, Path.cwd()), problems)
    return source


def _entry(text: str, origin: Origin, problems: Problems) -> Entry | None:
    # An IPv6 address in brackets is not a list.
    if not text.startswith(("[", "{")) or origin.key == "network.host":
        return Entry(text, origin, Path.cwd())
    try:
        node = parse_tree(FileText(text), origin.source, problems)
    except ConfigError as error:
        problems.error(origin, error.problems[0].message)
        return None
    return Entry(node.plain(), origin, Path.cwd(), node)


def _report_unknown(name: str, prefix: str, keys: Mapping[str, str], problems: Problems) -> None:
    origin = Origin(f"variable {name}")
    rest = name.removeprefix(prefix).lower()
    section = next((known for known in KNOWN_SECTIONS if rest.startswith(f"{known}_")), None)
    meant = next((key for key in KNOWN_KEYS if key.partition(".")[2] == rest), None)
    if meant is None and section is not None:
        meant = nearest_key(section, rest.removeprefix(f"{section}_"))
    if meant is None and (variable := nearest(name, keys, cutoff=0.9)):
        meant = keys[variable]
    advice = f"; did you mean {prefix}{meant.upper().replace('.', '_')}?" if meant else ""
    # Other programs use TABBY_ too, and a name with no section may be meant for a wrapper script.
    if section is not None and prefix == GPULOOM_PREFIX:
        problems.error(origin, f"no key has this name{advice or '; docs/configuration.md lists them all'}")
    elif section is not None or meant is not None:
        problems.warn(origin, f"ignored, as no key has this name{advice}")
