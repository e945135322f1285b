"""What a check found, and what to do about it."""

from typing import Any, Literal

import msgspec

from daemon.console.text import one_line

Level = Literal["ok", "warning", "error"]

_INDENT = "\n" + " " * 23


class Finding(msgspec.Struct, frozen=True):
    check: str
    level: Level  # an error is what stops the config from being served
    text: str
    remedy: str | None = None  # None only where all is well
    details: dict[str, Any] = {}

    def __post_init__(self) -> None:
        assert self.level == "ok" or self.remedy


def from_error(check: str, message: str, remedy: str, level: Level = "error") -> Finding:
    return Finding(check, level, f"{message.rstrip('.')}.", remedy)


def draw_finding(finding: Finding) -> str:
    lines = finding.text.split("\n") + ([f"Remedy: {finding.remedy}"] if finding.remedy else [])
    return f"{finding.level:<8}{finding.check:<15}{_INDENT.join(map(one_line, lines))}"
