"""Reads the file's sections, in any layout that TabbyAPI has had. The file itself is never changed."""

from dataclasses import dataclass
from pathlib import Path

from daemon.config.key_names import KNOWN_KEYS, KNOWN_SECTIONS, OTHER_PLACES, advice_for_unknown
from daemon.config.layer import Entry, Layer
from daemon.config.problems import Findings, Origin
from daemon.config.yaml_tree import Node

MAX_MODELS = 256


@dataclass(frozen=True)
class ListedModel:
    origin: Origin
    layer: Layer


class LayoutReader:
    def __init__(self, source: str, folder: Path, findings: Findings) -> None:
        self._source = source
        self._folder = folder
        self._findings = findings

    def read(self, root: Node) -> tuple[Layer, list[ListedModel]]:
        layer = Layer()
        listed: list[ListedModel] = []
        sections = self._keys_of(root, "", "sections such as `model:`, with their keys indented below")
        # The earliest files had no sections. Beside a `model:` with keys, a bare key is a slip instead.
        sectionless = "model" not in sections or sections["model"].value is None
        for name, node in sections.items():
            if name == "models":
                listed = self._read_list(node)
            elif name in KNOWN_SECTIONS or name == "draft":
                self._read_section(layer, OTHER_PLACES.get(name, name), node, name)
            elif sectionless and f"model.{name}" in KNOWN_KEYS:
                layer.put("model", name, self._entry(node, name), self._findings)
            else:
                self._findings.error(self._origin(node, name), advice_for_unknown(None, name))
        return layer, listed

    def _read_section(self, layer: Layer, section: str, node: Node, path: str) -> None:
        shape = "keys, such as `model_name: NAME`" if section == "model" else "keys, as `key: value`"
        for key, child in self._keys_of(node, path, shape).items():
            if nested := OTHER_PLACES.get(f"{section}.{key}"):
                self._read_section(layer, nested, child, f"{path}.{key}")
            else:
                layer.put(section, key, self._entry(child, f"{path}.{key}"), self._findings)

    def _read_list(self, node: Node) -> list[ListedModel]:
        origin = self._origin(node, "models")
        if not isinstance(node.value, list):
            if node.value:
                message = "write a list, each entry starting as `- model_name: NAME`"
                self._findings.error(origin, message, node.plain())
            return []
        if len(node.value) > MAX_MODELS:
            self._findings.error(origin, f"{len(node.value)} entries are past the limit of {MAX_MODELS}")
            return []
        listed = []
        for index, item in enumerate(node.value):
            model = ListedModel(self._origin(item, f"models[{index}]"), Layer())
            self._read_section(model.layer, "model", item, model.origin.key)
            if entry := model.layer.entries.pop("model.use_as_default", None):
                self._findings.warn(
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
            self._findings.error(self._origin(node, path), message)
        return {}

    def _entry(self, node: Node, path: str) -> Entry:
        return Entry(node.plain(), self._origin(node, path), self._folder, node)

    def _origin(self, node: Node, path: str) -> Origin:
        return Origin(self._source, node.line, path)
