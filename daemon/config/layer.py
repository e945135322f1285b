"""Reads the sources of settings (the file, environment variables and flags) into entries by dotted key."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from daemon.config.inactive_keys import INACTIVE_KEYS
from daemon.config.key_names import KNOWN_KEYS, MOVED_KEYS, OLD_SPELLINGS, advice_for_unknown
from daemon.config.lenient_keys import read_leniently
from daemon.config.problems import Origin, Problems
from daemon.config.schema import MODEL_PARTS
from daemon.config.yaml_tree import Node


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
        """Returns the keys of `model`, `draft_model` and `lora` as one flat section."""
        return {key: entry for name in ("model", *MODEL_PARTS) for key, entry in self.section(name).items()}

    def section(self, name: str) -> Section:
        """Returns one section's entries, without the ignored keys."""
        return {
            dotted.removeprefix(f"{name}."): entry
            for dotted, entry in self.entries.items()
            if dotted.startswith(f"{name}.") and dotted not in INACTIVE_KEYS
        }


def report_ignored_keys(main: Source, listed: list[Source], problems: Problems) -> None:
    """Warns once for each key that asks for something gpuloom does not do, however often it is set."""
    warned: set[str] = set()
    for source in (main, *listed):
        for dotted, entry in source.entries.items():
            if (key := INACTIVE_KEYS.get(dotted)) is None:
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
