"""The doctor's findings, and its messages to and from the child processes that need no torch."""

from typing import Any, Literal

import msgspec

from daemon.console.text import one_line

Level = Literal["ok", "warning", "error"]

_INDENT = "\n" + " " * 23


class Finding(msgspec.Struct, frozen=True):
    """The field names are the keys of `gpuloom doctor --json`."""

    check: str
    level: Level  # "error" means that the config cannot be served.
    text: str
    remedy: str | None = None  # Required unless the level is "ok".
    details: dict[str, Any] = {}

    def __post_init__(self) -> None:
        assert self.level == "ok" or self.remedy


def from_error(check: str, message: str, remedy: str, level: Level = "error") -> Finding:
    return Finding(check, level, f"{message.rstrip('.')}.", remedy)


def format_finding(finding: Finding) -> str:
    lines = finding.text.split("\n") + ([f"Remedy: {finding.remedy}"] if finding.remedy else [])
    return f"{finding.level:<8}{finding.check:<15}{_INDENT.join(map(one_line, lines))}"
