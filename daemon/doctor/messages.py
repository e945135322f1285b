"""The orders and replies of the children that need no torch. Each reads the config again."""

import msgspec

from daemon.console.status import Status, Worker
from daemon.doctor.findings import Finding
from loaders.devices.device import Device


class CheckPort(msgspec.Struct, frozen=True, tag=True):
    config_file: str | None


class CheckCards(msgspec.Struct, frozen=True, tag=True):
    config_file: str | None
    own_workers: list[Worker]


class CheckModels(msgspec.Struct, frozen=True, tag=True):
    config_file: str | None
    devices: list[Device]  # none if they could not be read
    may_download: bool  # whether the daemon may


class Found(msgspec.Struct, frozen=True, tag=True):
    finding: Finding


class OwnDaemon(msgspec.Struct, frozen=True, tag=True):
    status: Status


class Inventory(msgspec.Struct, frozen=True, tag=True):
    devices: list[Device]  # with the memory of our own workers counted as free


class Layout(msgspec.Struct, frozen=True, tag=True):
    used: frozenset[int]  # the devices that the plan gives work
    joined: frozenset[tuple[int, ...]]  # the devices of each split replica


Order = CheckPort | CheckCards | CheckModels
Reply = Found | OwnDaemon | Inventory | Layout
