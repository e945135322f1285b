"""The transports over which a replica's workers can communicate."""

from collections.abc import Sequence
from typing import Literal, get_args

import msgspec
from msgspec.structs import replace

from backends.errors import WorkerError
from loaders.devices.device import Device
from loaders.planner.plan import ReplicaPlan
from loaders.settings.hardware import LinkRoute


class Transport(msgspec.Struct, frozen=True):
    name: str
    description: str
    failure_hint: str  # the likely cause when this transport fails
    backend: Literal["nccl", "gloo"]
    through_host: bool = False
    is_direct: bool = False  # it may copy straight between devices, so the link probe must pass first
    environment: dict[str, str] = {}

    @property
    def link_route(self) -> LinkRoute:
        """The setting that leads to this transport. The direct ones are tried only under `auto`."""
        return next((route for route in get_args(LinkRoute) if route == self.name), "auto")


DIRECT_TRANSFER_HINT = (
    "Direct transfers usually fail because PCIe ACS is on or the IOMMU translates them: turn ACS off in the "
    "firmware, or boot with iommu=pt."
)
# Disabling peer-to-peer leaves NVLink SHARP on, and NCCL fails if it cannot set that up.
_NO_NVLS = {"NCCL_NVLS_ENABLE": "0"}
_NOT_DIRECT = {**_NO_NVLS, "NCCL_P2P_DISABLE": "1"}

# NCCL itself uses shared memory between the pairs of cards that have no peer access.
NCCL_DIRECT = Transport(
    "nccl",
    "NCCL with direct transfers allowed",
    f"{DIRECT_TRANSFER_HINT} Cards without them need room in /dev/shm.",
    "nccl",
    is_direct=True,
)
NCCL_WITH_NVLS = replace(
    NCCL_DIRECT,
    failure_hint="NVLink SHARP (NVLS) needs multicast, which a virtual machine or a faulty Fabric Manager "
    "may withhold. NCCL_NVLS_ENABLE=0 skips it.",
)
NCCL_WITHOUT_NVLS = replace(
    NCCL_DIRECT, name="nccl-no-nvls", description="NCCL without NVLink SHARP", environment=_NO_NVLS
)
NCCL_SHARED_MEMORY = Transport(
    "nccl-shared-memory",
    "NCCL without direct transfers",
    "This usually means that /dev/shm is too small: give the container more with shm_size or --shm-size.",
    "nccl",
    environment=_NOT_DIRECT,
)
NCCL_SOCKETS = Transport(
    "nccl-sockets",
    "NCCL without direct transfers or shared memory",
    "NCCL does not work with this driver or loopback device; NCCL_DEBUG=INFO shows why.",
    "nccl",
    environment={**_NOT_DIRECT, "NCCL_SHM_DISABLE": "1"},
)
GLOO_DIRECT = Transport(
    "gloo", "gloo, in place", "The memory or the loopback device may be faulty.", "gloo", is_direct=True
)
THROUGH_HOST = Transport(
    "host",
    "gloo through host memory",
    "Check that the loopback device `lo` is up, and look for Xid errors in dmesg.",
    "gloo",
    through_host=True,
)


def transports_for(devices: Sequence[Device], first: LinkRoute) -> list[Transport]:
    """Lists the transports to try, fastest first. Only `auto` includes direct ones."""
    if devices[0].kind == "cpu":
        transports = [GLOO_DIRECT, THROUGH_HOST]
    else:
        direct = [NCCL_WITH_NVLS, NCCL_WITHOUT_NVLS] if _may_use_nvls(devices) else [NCCL_DIRECT]
        transports = [*direct, NCCL_SHARED_MEMORY, NCCL_SOCKETS, THROUGH_HOST]
    names = [transport.name for transport in transports]
    if first != "auto" and first not in names:
        raise WorkerError(f"hardware.link_route is {first}, but NCCL needs GPUs. Use auto or host.")
    return transports if first == "auto" else transports[names.index(first) :]


def _may_use_nvls(devices: Sequence[Device]) -> bool:
    """NVLink SHARP reduces inside the NVSwitch, for Hopper and later."""
    groups = [device.nvlink_group for device in devices if device.generation.has_hopper_features]
    return any(group is not None and groups.count(group) > 1 for group in groups)


def stage_pairs(plan: ReplicaPlan) -> list[tuple[int, int]]:
    """Pairs each rank with the one that receives its output in the next pipeline stage."""
    return [(rank, rank + plan.tp_size) for rank in range(plan.leader_rank)]
