"""The transports over which a replica's workers can communicate."""

from typing import Literal

import msgspec

from backends.errors import WorkerError
from loaders.planner.plan import ReplicaPlan
from loaders.settings.hardware import LinkRoute


class Transport(msgspec.Struct, frozen=True):
    name: str
    description: str
    failure_hint: str  # the likely cause when this transport fails
    backend: Literal["nccl", "gloo"]
    through_host: bool = False
    environment: dict[str, str] = {}


_DIRECT_HINT = (
    "Direct transfers usually fail because PCIe ACS is on or the IOMMU translates them: turn ACS off in the "
    "firmware, or boot with iommu=pt."
)

NCCL_DIRECT = Transport("nccl", "NCCL with direct transfers", _DIRECT_HINT, "nccl")
NCCL_SHARED_MEMORY = Transport(
    "nccl-shared-memory",
    "NCCL without direct transfers",
    "This usually means that /dev/shm is too small: give the container more with shm_size or --shm-size.",
    "nccl",
    environment={"NCCL_P2P_DISABLE": "1"},
)
NCCL_SOCKETS = Transport(
    "nccl-sockets",
    "NCCL without direct transfers or shared memory",
    "NCCL does not work with this driver or loopback device; NCCL_DEBUG=INFO shows why.",
    "nccl",
    environment={"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"},
)
GLOO_DIRECT = Transport("gloo", "gloo, in place", "The memory or the loopback device may be faulty.", "gloo")
THROUGH_HOST = Transport(
    "host",
    "gloo through host memory",
    "Check that the loopback device `lo` is up, and look for Xid errors in dmesg.",
    "gloo",
    through_host=True,
)


def transports_for(plan: ReplicaPlan, first: LinkRoute) -> list[Transport]:
    """Lists the transports to try, fastest first. With `auto`, the first needs the peer probe to pass."""
    transports = [NCCL_DIRECT, NCCL_SHARED_MEMORY, NCCL_SOCKETS, THROUGH_HOST]
    if plan.shards[0].device.kind == "cpu":
        transports = [GLOO_DIRECT, THROUGH_HOST]
    names = [transport.name for transport in transports]
    if first != "auto" and first not in names:
        raise WorkerError(f"hardware.link_route is {first}, but NCCL needs GPUs. Use auto or host.")
    return transports if first == "auto" else transports[names.index(first) :]


def stage_pairs(plan: ReplicaPlan) -> list[tuple[int, int]]:
    """Pairs each rank with the one that receives its output in the next pipeline stage."""
    return [(rank, rank + plan.tp_size) for rank in range(plan.leader_rank)]
