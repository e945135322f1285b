"""NVIDIA cards, read through NVML, which needs no CUDA context and takes no memory on them."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pynvml
from msgspec.structs import replace

from loaders.devices.device import (
    TYPICAL_LINK_BYTES_PER_S,
    TYPICAL_MEMORY_BYTES_PER_S,
    Device,
    DeviceError,
    pcie_bytes_per_s,
)
from loaders.devices.visibility import VARIABLE

DEVICE_FILES = Path("/dev")

_GLOO_LATENCY_S = 200e-6  # NCCL does not join MIG instances, so their traffic goes through the host's sockets
_CPU_INSTEAD = f"To run on the CPU instead, set {VARIABLE} to an empty value."

_Answer = TypeVar("_Answer")


class _Target(NamedTuple):
    """What a worker can be given: a whole card, or one MIG instance of a card."""

    number: int  # the card's, as nvidia-smi shows it
    card: Any
    handle: Any
    uuid: str
    names: tuple[str, ...]  # the UUIDs that select it; an instance also has its card's, and its old form
    is_instance: bool = False
    sharers: int = 1  # compute instances that draw on the same memory


def read_cards(entries: Sequence[str] | None) -> tuple[Device, ...]:
    """The cards that `entries` of CUDA_VISIBLE_DEVICES name, in that order. Empty on a machine with none."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if absent and not any(DEVICE_FILES.glob("nvidia*")):
            return ()
        raise _driver_error("The NVIDIA driver is present but does not answer", error) from None
    try:
        targets = _choose(entries, pynvml.nvmlDeviceGetCount())
        return tuple(_describe(index, target, targets) for index, target in enumerate(targets))
    except pynvml.NVMLError as error:
        raise _driver_error("The NVIDIA driver cannot describe the cards", error) from None
    finally:
        pynvml.nvmlShutdown()


def _driver_error(what: str, error: Any) -> DeviceError:
    remedies = {
        pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "Install the driver's libnvidia-ml.so.1. In a container, add "
        "`utility` to NVIDIA_DRIVER_CAPABILITIES.",
        pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "Load it with `modprobe nvidia`, or install it for this kernel.",
        pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "The driver was updated while it ran: reboot.",
        pynvml.NVML_ERROR_NO_PERMISSION: "Give this user access to /dev/nvidia*.",
        pynvml.NVML_ERROR_GPU_IS_LOST: f"Reboot, or leave that card out of {VARIABLE}.",
    }
    remedy = remedies.get(
        error.value, "See what `nvidia-smi` says. In a container, start the container again."
    )
    return DeviceError(f"{what}: {error}. {remedy} {_CPU_INSTEAD}")


def _choose(entries: Sequence[str] | None, card_count: int) -> list[_Target]:
    if entries is None or card_count == 0:
        return [target for number in range(card_count) for target in _targets_on(number)]
    chosen: dict[str, _Target] = {}
    for entry in entries:
        for target in _targets_named(entry, card_count):
            if target.uuid in chosen:
                raise DeviceError(f"{VARIABLE} names {target.uuid} twice, the second time as {entry!r}.")
            chosen[target.uuid] = target
    return list(chosen.values())


def _targets_named(entry: str, card_count: int) -> list[_Target]:
    if entry in map(str, range(card_count)):
        return _targets_on(int(entry))

    known = [target for number in range(card_count) for target in _targets_if_well(number)]
    prefix = entry.lower()
    names = {name for target in known for name in target.names if name.lower().startswith(prefix)}
    names = {name for name in names if name.lower() == prefix} or names
    if len(names) == 1 and prefix.startswith(("gpu-", "mig-")):
        return [target for target in known if names.intersection(target.names)]
    fault = "fits several devices" if names and prefix.startswith(("gpu-", "mig-")) else "is no device here"
    listing = ", ".join(f"{target.number} ({target.uuid})" for target in known)
    raise DeviceError(
        f"{VARIABLE} holds {entry!r}, which {fault}. Write numbers or UUIDs as `nvidia-smi -L` lists them, "
        f"or unset the variable to use them all: {listing}."
    )


def _targets_if_well(number: int) -> list[_Target]:
    """A broken card must not stand in the way of a user who names the others."""
    try:
        return _targets_on(number)
    except DeviceError:
        return []


def _targets_on(number: int) -> list[_Target]:
    try:
        card = pynvml.nvmlDeviceGetHandleByIndex(number)
        uuid = pynvml.nvmlDeviceGetUUID(card)
        if optional(lambda: pynvml.nvmlDeviceGetMigMode(card)[0]) == pynvml.NVML_DEVICE_MIG_ENABLE:
            return _instances_on(number, card, uuid)
    except pynvml.NVMLError as error:
        raise _driver_error(f"Card {number} does not answer", error) from None
    return [_Target(number, card, card, uuid, (uuid,))]


def _instances_on(number: int, card: Any, card_uuid: str) -> list[_Target]:
    handles = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        try:
            handles.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot))
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:  # an empty slot
                raise
    if not handles:
        raise DeviceError(
            f"Card {number} is in MIG mode and has no instance. Create one, switch MIG off, or leave the "
            f"card out of {VARIABLE}."
        )
    sharers = Counter(pynvml.nvmlDeviceGetGpuInstanceId(handle) for handle in handles)
    targets = []
    for handle in handles:
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        instance = pynvml.nvmlDeviceGetGpuInstanceId(handle)
        old_form = f"MIG-{card_uuid}/{instance}/{pynvml.nvmlDeviceGetComputeInstanceId(handle)}"
        targets.append(
            _Target(number, card, handle, uuid, (uuid, card_uuid, old_form), True, sharers[instance])
        )
    return targets


def _describe(index: int, target: _Target, targets: Sequence[_Target]) -> Device:
    memory = pynvml.nvmlDeviceGetMemoryInfo(target.handle)
    device = Device(
        index=index,
        kind="cuda",
        name=pynvml.nvmlDeviceGetName(target.handle).removeprefix("NVIDIA ").removeprefix("GeForce "),
        total_bytes=memory.total // target.sharers,
        free_bytes=memory.free // target.sharers,
        uuid=target.uuid,
        compute_capability=pynvml.nvmlDeviceGetCudaComputeCapability(target.card),
        link_bytes_per_s=optional(lambda: _pcie_bytes_per_s(target.card)) or TYPICAL_LINK_BYTES_PER_S,
    )
    if target.is_instance:
        return replace(device, link_latency_s=_GLOO_LATENCY_S)
    peers = [other.number for other in targets if _joined_by_nvlink(target, other)]
    links = _count_nvlinks(target.card) if peers else 0
    return replace(
        device,
        memory_bytes_per_s=optional(lambda: _memory_bytes_per_s(target.card)) or TYPICAL_MEMORY_BYTES_PER_S,
        nvlink_group=min(target.number, *peers) if links else None,
        nvlink_bytes_per_s=links * device.generation.nvlink_gb_per_s * 1e9,
    )


def optional(query: Callable[[], _Answer]) -> _Answer | None:
    """For what not every card, driver or virtual machine will tell."""
    try:
        return query()
    except pynvml.NVMLError:
        return None


def _memory_bytes_per_s(card: Any) -> float:
    clock_hz = pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM) * 1e6
    return float(2 * clock_hz * pynvml.nvmlDeviceGetMemoryBusWidth(card) / 8)  # two transfers a clock


def _pcie_bytes_per_s(card: Any) -> float:
    """An idle card drops to a slower generation, so we ask for its highest. The width is the slot's."""
    return pcie_bytes_per_s(
        pynvml.nvmlDeviceGetMaxPcieLinkGeneration(card), pynvml.nvmlDeviceGetCurrPcieLinkWidth(card)
    )


def _joined_by_nvlink(one: _Target, other: _Target) -> bool:
    if other.is_instance or other.number == one.number:
        return False
    status = optional(
        lambda: pynvml.nvmlDeviceGetP2PStatus(one.card, other.card, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    )
    return bool(status == pynvml.NVML_P2P_STATUS_OK)


def _count_nvlinks(card: Any) -> int:
    def is_up(link: int) -> bool:
        return bool(optional(lambda: pynvml.nvmlDeviceGetNvLinkState(card, link)))

    return sum(map(is_up, range(pynvml.NVML_NVLINK_MAX_LINKS)))
