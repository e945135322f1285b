"""Copies between a replica's cache pools and host memory, which every rank makes for its own part."""

from enum import IntEnum

import msgspec


class PoolKind(IntEnum):
    FULL = 0
    WINDOW = 1
    STATE = 2


class Transfer(msgspec.Struct, frozen=True, tag=True):
    """Starts after all earlier steps and transfers, and runs beside later steps. Its saves come first.

    For each pool, both fields map a block in host memory to a block (or state slot) on the device.
    """

    saves: dict[PoolKind, dict[int, int]]
    loads: dict[PoolKind, dict[int, int]]


class TransferDone(msgspec.Struct, frozen=True, tag=True):
    """The leader's oldest transfer has ended, so later steps rely on it. A follower's may still lag."""
