"""Reads the file's sections, in any layout that TabbyAPI has had. The file itself is never changed."""

from dataclasses import dataclass
from pathlib import Path

from daemon.config.key_names import KNOWN_KEYS, KNOWN_SECTIONS, SECTION_ALIASES, advice_for_unknown
from daemon.config.layer import Entry, Source
from daemon.config.problems import Origin, Problems
from daemon.config.yaml_tree import Node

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
