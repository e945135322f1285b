"""What one source (the file, the environment or the flags) sets, under today's key names."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from daemon.config.inactive_keys import INACTIVE_KEYS
from daemon.config.key_names import KNOWN_KEYS, MOVED_KEYS, OLD_SPELLINGS, advice_for_unknown
from daemon.config.lenient_keys import read_leniently
from daemon.config.problems import Findings, Origin
from daemon.config.schema import MODEL_PARTS
from daemon.config.yaml_tree import Node


@dataclass(frozen=True)
class Entry:
    """One value, not yet validated."""

    value: object
    origin: Origin
    # What a relative path is relative to: the file's folder, or the working one for variables and flags.
    folder: Path
    node: Node | None = None


Section = dict[str, Entry]


@dataclass
class Layer:
    entries: dict[str, Entry] = field(default_factory=dict)

    def put(self, section: str, key: str, entry: Entry, findings: Findings) -> None:
        dotted = OLD_SPELLINGS.get(f"{section}.{key}", f"{section}.{key}")
        if dotted not in KNOWN_KEYS:
            # The value is left out: under a key that we do not know, it may be a secret.
            findings.error(entry.origin, advice_for_unknown(section, key))
        elif entry.value is None or entry.value == "":
            return
        elif first := self.entries.get(dotted):
            where = f"on line {first.origin.line}" if first.origin.line else f"in {first.origin.source}"
            findings.error(entry.origin, f"{first.origin.key} {where} is the same key; keep one of the two")
        else:
            value = read_leniently(dotted, entry.value, partial(findings.warn, entry.origin))
            if value is not None:
                self.entries[dotted] = (
                    entry if value == entry.value else replace(entry, value=value, node=None)
                )

    def fold_moved_keys(self, findings: Findings) -> None:
        for old, new in MOVED_KEYS.items():
            if entry := self.entries.pop(old, None):
                kept = self.entries.setdefault(new, entry)
                if kept is not entry:
                    findings.warn(entry.origin, f"ignored, as {kept.origin.key} takes its place")

    def model_keys(self) -> Section:
        """All that one model's settings are made from: `model` and its parts, side by side."""
        return {key: entry for name in ("model", *MODEL_PARTS) for key, entry in self.section(name).items()}

    def section(self, name: str) -> Section:
        """The keys of one section that gpuloom acts on."""
        return {
            dotted.removeprefix(f"{name}."): entry
            for dotted, entry in self.entries.items()
            if dotted.startswith(f"{name}.") and dotted not in INACTIVE_KEYS
        }


def report_inactive_keys(main: Layer, listed: list[Layer], findings: Findings) -> None:
    """One warning for each key that asks for something that gpuloom does not do, however often it is set."""
    warned: set[str] = set()
    for layer in (main, *listed):
        for dotted, entry in layer.entries.items():
            if (key := INACTIVE_KEYS.get(dotted)) is None:
                continue
            try:
                if key.read(entry.value) in key.honoured:
                    continue
            except ValueError as error:
                findings.error(entry.origin, str(error), entry.value)
                continue
            if dotted not in warned:
                warned.add(dotted)
                findings.warn(entry.origin, f"this TabbyAPI key is ignored; {key.instead}")
