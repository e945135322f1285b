"""Reads NVIDIA cards through NVML, which needs no CUDA context and takes no memory on them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, takewhile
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
from loaders.devices.host_memory import read_integrated_gpu_memory

DEVICE_FILES = Path("/dev")

_VARIABLE = "CUDA_VISIBLE_DEVICES"
# These are the usual ways to hide every card. Slurm writes NoDevFiles for a job that was given none.
_NO_DEVICE = ("-1", "none", "void", "nodevfiles")
_GLOO_LATENCY_S = 200e-6  # NCCL does not join MIG instances, so their traffic goes through the host's sockets
_CPU_INSTEAD = f"To run on the CPU instead, set {_VARIABLE} to an empty value."

_Result = TypeVar("_Result")


class _Gpu(NamedTuple):
    """A whole card, or one MIG instance of a card."""

    number: int  # the card's, as nvidia-smi shows it
    card: Any
    handle: Any
    uuid: str
    names: tuple[str, ...]  # the UUIDs that select it; an instance also has its card's, and its old form
    is_instance: bool = False
    sharers: int = 1  # compute instances that draw on the same memory


def read_cards(environment: Mapping[str, str]) -> tuple[Device, ...]:
    """Returns the cards that CUDA_VISIBLE_DEVICES names, in its order.

    CUDA silently drops a mistyped entry and all that follow it. Here such an entry is an error.
    """
    if (entries := _visible_entries(environment)) == ():
        return ()  # hiding every card must work even where the driver does not
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if absent and not any(DEVICE_FILES.glob("nvidia*")):
            _require_no_gpu_was_given(environment)
            return ()
        raise _driver_error("The NVIDIA driver is present but does not answer", error) from None
    try:
        gpus = _select(entries, pynvml.nvmlDeviceGetCount())
        return _with_nvlinks([_describe(index, gpu) for index, gpu in enumerate(gpus)], gpus)
    except pynvml.NVMLError as error:
        raise _driver_error("The NVIDIA driver cannot describe the cards", error) from None
    finally:
        pynvml.nvmlShutdown()


def _visible_entries(environment: Mapping[str, str]) -> tuple[str, ...] | None:
    """Returns the entries of CUDA_VISIBLE_DEVICES in the user's order, or None if it is unset."""
    value = environment.get(_VARIABLE)
    if value is None:
        return None
    # Docker's env files keep the quotes that a shell would remove.
    entries = (entry.strip() for entry in value.strip().strip("\"'").split(","))
    return tuple(takewhile(lambda entry: entry.lower() not in _NO_DEVICE, filter(None, entries)))


def _require_no_gpu_was_given(environment: Mapping[str, str]) -> None:
    """Kubernetes names a pod's GPUs in this variable. CUDA's base images set `all`, even with no GPU."""
    given = environment.get("NVIDIA_VISIBLE_DEVICES", "")
    if given.lower() not in ("", "all", *_NO_DEVICE):
        raise DeviceError(
            f"This container was given GPUs (NVIDIA_VISIBLE_DEVICES is {given!r}), but its runtime did not "
            "mount them. Set `runtimeClassName: nvidia` in the pod, as k3s needs, or pass --gpus to Docker. "
            f"{_CPU_INSTEAD}"
        )


def _driver_error(what: str, error: Any) -> DeviceError:
    remedies = {
        pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "Install the driver's libnvidia-ml.so.1. In a container, add "
        "`utility` to NVIDIA_DRIVER_CAPABILITIES. On GKE, add /usr/local/nvidia/lib64 to LD_LIBRARY_PATH.",
        pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "Load it with `modprobe nvidia`, or install it for this kernel.",
        pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "The driver was updated while it ran: reboot.",
        pynvml.NVML_ERROR_NO_PERMISSION: "Give this user access to /dev/nvidia*.",
        pynvml.NVML_ERROR_GPU_IS_LOST: f"Reboot, or leave that card out of {_VARIABLE}.",
    }
    remedy = remedies.get(
        error.value, "See what `nvidia-smi` says. In a container, start the container again."
    )
    return DeviceError(f"{what}: {error}. {remedy} {_CPU_INSTEAD}")


def _select(entries: Sequence[str] | None, card_count: int) -> list[_Gpu]:
    if entries is None or card_count == 0:
        return [gpu for number in range(card_count) for gpu in _gpus_on(number)]
    chosen: dict[str, _Gpu] = {}
    for entry in entries:
        for gpu in _gpus_named(entry, card_count):
            if gpu.uuid in chosen:
                raise DeviceError(f"{_VARIABLE} names {gpu.uuid} twice, the second time as {entry!r}.")
            chosen[gpu.uuid] = gpu
    return list(chosen.values())


def _gpus_named(entry: str, card_count: int) -> list[_Gpu]:
    if entry in map(str, range(card_count)):
        return _gpus_on(int(entry))

    known = [gpu for number in range(card_count) for gpu in _gpus_if_healthy(number)]
    prefix = entry.lower()
    names = {name for gpu in known for name in gpu.names if name.lower().startswith(prefix)}
    names = {name for name in names if name.lower() == prefix} or names
    if len(names) == 1 and prefix.startswith(("gpu-", "mig-")):
        return [gpu for gpu in known if names.intersection(gpu.names)]
    fault = "fits several devices" if names and prefix.startswith(("gpu-", "mig-")) else "is no device here"
    listing = ", ".join(f"{gpu.number} ({gpu.uuid})" for gpu in known)
    raise DeviceError(
        f"{_VARIABLE} holds {entry!r}, which {fault}. Write numbers or UUIDs as `nvidia-smi -L` lists them, "
        f"or unset the variable to use them all: {listing}."
    )


def _gpus_if_healthy(number: int) -> list[_Gpu]:
    """A broken card must not fail a user who names only the others."""
    try:
        return _gpus_on(number)
    except DeviceError:
        return []


def _gpus_on(number: int) -> list[_Gpu]:
    try:
        card = pynvml.nvmlDeviceGetHandleByIndex(number)
        uuid = pynvml.nvmlDeviceGetUUID(card)
        if optional(lambda: pynvml.nvmlDeviceGetMigMode(card)[0]) == pynvml.NVML_DEVICE_MIG_ENABLE:
            return _instances_on(number, card, uuid)
    except pynvml.NVMLError as error:
        raise _driver_error(f"Card {number} does not answer", error) from None
    return [_Gpu(number, card, card, uuid, (uuid,))]


def _instances_on(number: int, card: Any, card_uuid: str) -> list[_Gpu]:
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
            f"card out of {_VARIABLE}."
        )
    sharers = Counter(pynvml.nvmlDeviceGetGpuInstanceId(handle) for handle in handles)
    gpus = []
    for handle in handles:
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        instance = pynvml.nvmlDeviceGetGpuInstanceId(handle)
        old_form = f"MIG-{card_uuid}/{instance}/{pynvml.nvmlDeviceGetComputeInstanceId(handle)}"
        gpus.append(_Gpu(number, card, handle, uuid, (uuid, card_uuid, old_form), True, sharers[instance]))
    return gpus


def _describe(index: int, gpu: _Gpu) -> Device:
    device = Device(
        index=index,
        kind="cuda",
        name=pynvml.nvmlDeviceGetName(gpu.handle).removeprefix("NVIDIA ").removeprefix("GeForce "),
        total_bytes=0,
        free_bytes=0,
        uuid=gpu.uuid,
        compute_capability=pynvml.nvmlDeviceGetCudaComputeCapability(gpu.card),
        link_bytes_per_s=optional(lambda: _pcie_bytes_per_s(gpu.card)) or TYPICAL_LINK_BYTES_PER_S,
    )
    if device.is_integrated:
        total_bytes, free_bytes = read_integrated_gpu_memory()  # NVML has no figure for it
    else:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle)
        total_bytes, free_bytes = memory.total, memory.free
    device = replace(device, total_bytes=total_bytes // gpu.sharers, free_bytes=free_bytes // gpu.sharers)
    if gpu.is_instance:
        return replace(device, link_latency_s=_GLOO_LATENCY_S)
    memory_bytes_per_s = optional(lambda: _memory_bytes_per_s(gpu.card)) or TYPICAL_MEMORY_BYTES_PER_S
    return replace(device, memory_bytes_per_s=memory_bytes_per_s)


def _with_nvlinks(devices: list[Device], gpus: Sequence[_Gpu]) -> tuple[Device, ...]:
    """NVLink is not transitive: in a mesh without a switch, such as 8xV100, a card reaches only a few."""
    links = {index: count for index, gpu in enumerate(gpus) if (count := _count_nvlinks(gpu))}
    peers: dict[int, set[int]] = {index: set() for index in links}
    for one, other in combinations(links, 2):
        if _joined_by_nvlink(gpus[one], gpus[other]):
            peers[one].add(other)
            peers[other].add(one)
    for clique in _cliques(peers):
        for index in clique:
            # A card's links are taken to be spread evenly over its peers, inside the clique and outside.
            links_inside = links[index] * (len(clique) - 1) / len(peers[index])
            devices[index] = replace(
                devices[index],
                nvlink_group=min(gpus[member].number for member in clique),
                nvlink_bytes_per_s=links_inside * devices[index].generation.nvlink_gb_per_s * 1e9,
            )
    return tuple(devices)


def _cliques(peers: Mapping[int, set[int]]) -> Iterator[set[int]]:
    """Greedily divides a graph into disjoint cliques of two or more, largest first."""
    left = set(peers)

    def grown(clique: set[int]) -> set[int]:
        for node in sorted(left):
            if clique <= peers[node]:
                clique.add(node)
        return clique

    while edges := [{one, other} for one in sorted(left) for other in sorted(peers[one] & left)]:
        largest = max(map(grown, edges), key=len)
        yield largest
        left -= largest


def optional(query: Callable[[], _Result]) -> _Result | None:
    """Returns None for a query that this card, driver or virtual machine does not support."""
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


def _joined_by_nvlink(one: _Gpu, other: _Gpu) -> bool:
    status = optional(
        lambda: pynvml.nvmlDeviceGetP2PStatus(one.card, other.card, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    )
    return bool(status == pynvml.NVML_P2P_STATUS_OK)


def _count_nvlinks(gpu: _Gpu) -> int:
    def is_up(link: int) -> bool:
        return bool(optional(lambda: pynvml.nvmlDeviceGetNvLinkState(gpu.card, link)))

    return 0 if gpu.is_instance else sum(map(is_up, range(pynvml.NVML_NVLINK_MAX_LINKS)))
