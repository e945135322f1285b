"""The devices that this machine offers: its cards, the virtual GPUs that replace them, or its CPU."""

import os
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from loaders.devices.device import GIB, Device, DeviceError
from loaders.devices.host_memory import read_host_memory
from loaders.devices.nvml import read_cards
from loaders.settings.hardware import HardwareSettings, VirtualGpu

# Rough figures for a few cores, and for gloo between two processes of one host.
_CPU_MEMORY_BYTES_PER_S = 10e9
_CPU_LINK_BYTES_PER_S = 1e9
_CPU_LINK_LATENCY_S = 50e-6


def read_inventory(
    hardware: HardwareSettings,
    environment: Mapping[str, str] = os.environ,
    free_bytes: Callable[[Device], int] = lambda device: device.free_bytes,
) -> tuple[Device, ...]:
    """The result is never empty, and is ordered by device index from 0.

    `free_bytes` says what to count as free on a physical device, given what is free there now.
    """

    def adjusted(devices: Sequence[Device]) -> tuple[Device, ...]:
        return tuple(replace(device, free_bytes=free_bytes(device)) for device in devices)

    virtual_gpus = hardware.virtual_gpus
    if not virtual_gpus:
        return adjusted(read_cards(environment) or [_cpu(0, *read_host_memory(), virtual=False)])

    on_cpu = [gpu.device == "cpu" for gpu in virtual_gpus]
    if all(on_cpu):
        return tuple(
            _cpu(index, _bytes_of(gpu), _bytes_of(gpu), virtual=True)
            for index, gpu in enumerate(virtual_gpus)
        )
    if any(on_cpu):
        raise DeviceError(
            "hardware.virtual_gpus mixes cpu and cuda devices, and no model can span both. Use one kind."
        )
    return _split_cards(virtual_gpus, adjusted(read_cards(environment)))


def _bytes_of(gpu: VirtualGpu) -> int:
    return int(gpu.memory_gib * GIB)


def _cpu(index: int, total_bytes: int, free_bytes: int, *, virtual: bool) -> Device:
    return Device(
        index=index,
        kind="cpu",
        name="virtual GPU on the CPU" if virtual else "CPU",
        total_bytes=total_bytes,
        free_bytes=free_bytes,
        virtual=virtual,
        memory_bytes_per_s=_CPU_MEMORY_BYTES_PER_S,
        link_bytes_per_s=_CPU_LINK_BYTES_PER_S,
        link_latency_s=_CPU_LINK_LATENCY_S,
    )


def _split_cards(virtual_gpus: Sequence[VirtualGpu], cards: Sequence[Device]) -> tuple[Device, ...]:
    """Virtual GPUs get a typical card's speeds, so that they are planned as real cards would be."""
    by_name = {f"cuda:{card.index}": card for card in cards}
    for name in dict.fromkeys(gpu.device for gpu in virtual_gpus):
        if name not in by_name:
            raise DeviceError(
                f"hardware.virtual_gpus names {name}, which is not there. "
                f"Write one of: {', '.join([*by_name, 'cpu'])}."
            )
        card = by_name[name]
        asked_bytes = sum(_bytes_of(gpu) for gpu in virtual_gpus if gpu.device == name)
        if asked_bytes > card.free_bytes:
            raise DeviceError(
                f"hardware.virtual_gpus takes {asked_bytes / GIB:.2f} GiB of {name} ({card.name}), which has "
                f"{card.free_bytes / GIB:.2f} GiB free. Lower memory_gib, or list fewer."
            )
    return tuple(
        Device(
            index=index,
            kind="cuda",
            name=f"virtual GPU on {by_name[gpu.device].name}",
            total_bytes=_bytes_of(gpu),
            free_bytes=_bytes_of(gpu),
            uuid=by_name[gpu.device].uuid,
            compute_capability=by_name[gpu.device].compute_capability,
            virtual=True,
        )
        for index, gpu in enumerate(virtual_gpus)
    )
