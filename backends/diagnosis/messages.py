"""What `gpuloom doctor` and the processes that try torch say to each other."""

from typing import Literal

import msgspec

from backends.links.routes import Route
from loaders.devices.device import Device


class TryTorch(msgspec.Struct, frozen=True, tag=True):
    device: Device | None  # None opens no device


class TryPairs(msgspec.Struct, frozen=True, tag=True):
    devices: list[Device]
    pairs: list[tuple[int, int]]  # places in `devices`


class TryRoute(msgspec.Struct, frozen=True, tag=True):
    devices: list[Device]
    rank: int
    route: Route
    store_path: str
    seed: int


class Imported(msgspec.Struct, frozen=True, tag=True):
    """Always the first reply, so that the time of an import is not laid to a card or a link."""

    torch_version: str
    cuda_version: str | None


class Link(msgspec.Struct, frozen=True, tag=True):
    devices: tuple[int, int]  # by index
    state: Literal["direct", "indirect", "failed", "untried"]
    bytes_per_s: tuple[float, float] | None = None  # from the first to the second, and back
    problem: str | None = None


class Reduced(msgspec.Struct, frozen=True, tag=True):
    bytes_per_s: float  # an all-reduce's size over its time


class Done(msgspec.Struct, frozen=True, tag=True):
    """The last reply."""


Trial = TryTorch | TryPairs | TryRoute
