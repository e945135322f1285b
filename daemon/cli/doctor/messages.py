"""The doctor's findings, and its messages to and from the child processes that need no torch."""

from typing import Any, Literal

import msgspec

from daemon.cli.console.status import Status, Worker
from daemon.cli.console.terminal import one_line
from loaders.devices.device import Device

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


class CheckPort(msgspec.Struct, frozen=True, tag=True):
    config_file: str | None


class CheckDevices(msgspec.Struct, frozen=True, tag=True):
    config_file: str | None
    daemon_workers: list[Worker]


class CheckModels(msgspec.Struct, frozen=True, tag=True):
    config_file: str | None
    devices: list[Device]  # Empty if the devices could not be read.
    may_download: bool  # Whether the daemon may. The doctor itself never downloads.


class Found(msgspec.Struct, frozen=True, tag=True):
    finding: Finding


class RunningDaemon(msgspec.Struct, frozen=True, tag=True):
    status: Status


class Inventory(msgspec.Struct, frozen=True, tag=True):
    devices: list[Device]  # The running daemon's memory is counted as free.


class PlannedDevices(msgspec.Struct, frozen=True, tag=True):
    used: frozenset[int]  # The devices that hold any part of a model.
    split_replicas: frozenset[tuple[int, ...]]  # The devices of each replica that spans several.


HostCheck = CheckPort | CheckDevices | CheckModels
Reply = Found | RunningDaemon | Inventory | PlannedDevices
