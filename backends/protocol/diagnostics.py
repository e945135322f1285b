"""The messages between `gpuloom doctor` and its child processes that need torch."""

from typing import Literal

import msgspec

from backends.protocol.transport import Transport
from loaders.devices.device import Device


class CheckTorch(msgspec.Struct, frozen=True, tag=True):
    device: Device | None  # With None, torch is only imported.


class CheckLinks(msgspec.Struct, frozen=True, tag=True):
    devices: list[Device]
    pairs: list[tuple[int, int]]  # Positions in `devices`.


class CheckTransport(msgspec.Struct, frozen=True, tag=True):
    devices: list[Device]
    rank: int
    transport: Transport
    store_path: str
    seed: int


class TorchInfo(msgspec.Struct, frozen=True, tag=True):
    """This is always the first reply, so that a slow import is not blamed on a GPU or a link."""

    torch_version: str
    cuda_version: str | None
    nccl_version: str | None


class LinkResult(msgspec.Struct, frozen=True, tag=True):
    """The field names and states appear in `gpuloom doctor --json`."""

    devices: tuple[int, int]  # Device indices.
    state: Literal["direct", "indirect", "failed", "untried"]
    bytes_per_s: tuple[float, float] | None = None  # From the first device to the second, and back.
    problem: str | None = None


class AllReduceResult(msgspec.Struct, frozen=True, tag=True):
    bytes_per_s: float  # The all-reduce's size divided by its duration.


class Done(msgspec.Struct, frozen=True, tag=True):
    """A child's last reply."""


DeviceCheck = CheckTorch | CheckLinks | CheckTransport
