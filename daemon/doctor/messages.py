"""The requests and replies of the children that need no torch. Each reads the config again."""

import msgspec

from daemon.console.status import Status, Worker
from daemon.doctor.findings import Finding
from loaders.devices.device import Device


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
