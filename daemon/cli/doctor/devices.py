"""Checks the driver, the GPUs, the processes that hold their memory, and their topology."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import psutil
import pynvml

from daemon.cli.console.status import Worker
from daemon.cli.doctor.messages import Finding, Inventory, from_error
from loaders.devices.device import Device, DeviceError
from loaders.devices.inventory import read_inventory
from loaders.planner.explain.phrases import format_bytes, format_devices
from loaders.settings.hardware import HardwareSettings

_NOTABLE_FRACTION = 0.1  # The driver and a desktop use less of a card's memory than this.


def check_devices(
    hardware: HardwareSettings, daemon_workers: Sequence[Worker]
) -> Iterator[Finding | Inventory]:
    physical: list[Device] = []

    def free_bytes(device: Device) -> int:
        physical.append(device)
        return min(device.total_bytes, device.free_bytes + _daemon_bytes(device, hardware, daemon_workers))

    try:
        devices = read_inventory(hardware, free_bytes=free_bytes)
    except DeviceError as error:
        yield from_error("driver", str(error), "Follow that advice; `nvidia-smi -L` must list the cards.")
        return
    yield Inventory(list(devices))
    if devices[0].kind == "cuda":
        pynvml.nvmlInit()
        try:
            yield Finding("driver", "ok", _describe_driver())
            for card in physical:
                yield _describe_card(card, _daemon_bytes(card, hardware, daemon_workers), daemon_workers)
        finally:
            pynvml.nvmlShutdown()
    elif devices[0].virtual:
        yield Finding("driver", "ok", "None is needed: hardware.virtual_gpus are on the CPU.")
    else:
        remedy = (
            "If there is one, install its driver, check CUDA_VISIBLE_DEVICES, and give Docker `--gpus all`."
        )
        yield Finding("driver", "warning", "No NVIDIA GPU is visible, so models run on the CPU.", remedy)
    for device in devices:
        if device.virtual or device.kind == "cpu":
            yield Finding("cards", "ok", _describe_memory(device))
    if len(devices) > 1:
        yield Finding("topology", "ok", _describe_topology(devices))


def _daemon_bytes(device: Device, hardware: HardwareSettings, workers: Sequence[Worker]) -> int:
    """Returns the daemon's memory on a card. Planned bytes stand in if the driver lists no processes."""
    slices = [
        index for index, gpu in enumerate(hardware.virtual_gpus) if gpu.device == f"cuda:{device.index}"
    ]
    indices = slices if hardware.virtual_gpus else [device.index]
    return sum(
        worker.memory_bytes or worker.planned_bytes
        for worker in workers
        if (worker.uuid == device.uuid if worker.uuid else worker.device in indices)
    )


def _describe_driver() -> str:
    try:
        version, cuda = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion()
    except pynvml.NVMLError:
        return "The NVIDIA driver answers."
    return f"NVIDIA {version}, for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}."


def _describe_memory(device: Device) -> str:
    shared = ", shared with the host" if device.is_integrated else ""
    free, total = format_bytes(device.free_bytes), format_bytes(device.total_bytes)
    return f"{device.label}: {free} free of {total}{shared}."


def _describe_card(card: Device, daemon_bytes: int, daemon_workers: Sequence[Worker]) -> Finding:
    lines = [_describe_memory(card)]
    if daemon_bytes:
        lines.append(f"{format_bytes(daemon_bytes)}: this config's daemon")
    with suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(card.uuid)
        held: dict[int, int | None] = {}
        # With an old driver, the names without a version raise an error that is no NVMLError.
        for query in (
            pynvml.nvmlDeviceGetComputeRunningProcesses_v3,
            pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
        ):
            with suppress(pynvml.NVMLError):
                held |= {process.pid: process.usedGpuMemory for process in query(handle)}
        lines += [
            f"{format_bytes(held_bytes) if held_bytes else 'an unknown amount'}: {_process_name(pid)}"
            for pid, held_bytes in held.items()
            if pid not in {worker.pid for worker in daemon_workers}
        ]
    others_bytes = card.total_bytes - card.free_bytes - daemon_bytes
    if others_bytes < _NOTABLE_FRACTION * card.total_bytes:
        return Finding("cards", "ok", "\n".join(lines))
    lines[0] += f" Other programs hold {format_bytes(others_bytes)}."
    remedy = "Stop them for a larger cache, or keep off the card with model.gpus."
    return Finding("cards", "warning", "\n".join(lines), remedy)


def _process_name(pid: int) -> str:
    try:
        return f"{psutil.Process(pid).name()!r} (pid {pid})"
    except psutil.Error:
        return f"pid {pid}, as the host numbers it"


def _describe_topology(devices: Sequence[Device]) -> str:
    if devices[0].virtual:
        return "The devices are virtual, so their links say nothing of real cards."
    lines = []
    for group in dict.fromkeys(device.nvlink_group for device in devices if device.nvlink_group is not None):
        members = [device for device in devices if device.nvlink_group == group]
        rate = min(device.nvlink_bytes_per_s for device in members)
        lines.append(
            f"NVLink joins {format_devices(gpu.index for gpu in members)}: about {rate / 1e9:.0f} GB/s."
        )
    for rate in sorted({device.link_bytes_per_s for device in devices}, reverse=True):
        indices = [device.index for device in devices if device.link_bytes_per_s == rate]
        lines.append(f"Over PCIe, the planner assumes {rate / 1e9:.1f} GB/s for {format_devices(indices)}.")
    return "\n".join(lines)
