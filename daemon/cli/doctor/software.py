"""Checks torch, Triton and its C compiler, and shared memory."""

import importlib.metadata
import os
import shutil
import sysconfig
from collections.abc import Collection, Generator, Sequence
from pathlib import Path

from backends.protocol.diagnostics import CheckTorch, TorchInfo
from backends.protocol.environment import worker_environment
from backends.protocol.transport import NCCL_SHARED_MEMORY
from daemon.cli.doctor.children import ChildFailure, run_children
from daemon.cli.doctor.messages import Finding, Level, from_error
from loaders.devices.device import MIB, Device
from loaders.planner.explain.phrases import format_bytes

DIAGNOSTICS_MODULE = "backends.worker.diagnostics_main"
STALL_REMEDY = (
    "Look for Xid errors in `dmesg`, and reboot if `nvidia-smi` hangs. On a slow machine, raise --timeout."
)

_INSTALL_REMEDY = "Install as docs/install.md says; in a clone, `python3 scripts/install.py` does."
_SHARED_BYTES_PER_CARD = 128 * MIB  # A rule of thumb. A container's default of 64 MB is too little.


def check_torch(
    devices: Sequence[Device], used: Collection[int], host: Device, timeout_s: float
) -> Generator[Finding, None, list[Device]]:
    """Opens each card as a worker would, and returns the devices that work."""
    cards: list[Device | None] = [*{device.uuid: device for device in devices}.values()] or [None]
    requests = [(CheckTorch(card), worker_environment(card or host, [], None, os.environ)) for card in cards]
    imported: dict[int, TorchInfo] = {}
    failures: dict[int, ChildFailure] = {}
    for index, reply in run_children(DIAGNOSTICS_MODULE, requests, TorchInfo, timeout_s):
        (failures if isinstance(reply, ChildFailure) else imported)[index] = reply
    if not imported:
        remedy = f"{_INSTALL_REMEDY} On a slow disk, raise --timeout."
        yield from_error("torch", f"torch cannot be imported: {failures[0].problem}", remedy)
        return []
    found = next(iter(imported.values()))
    build = f"CUDA {found.cuda_version}" if found.cuda_version else "the CPU"
    nccl = f", with NCCL {found.nccl_version}" if found.nccl_version else ""
    yield Finding("torch", "ok", f"{found.torch_version}, built for {build}{nccl}.")
    unusable = set()
    for index, failure in sorted(failures.items()):
        if card := cards[index]:
            unusable.add(card.uuid)
            is_needed = any(device.index in used for device in devices if device.uuid == card.uuid)
            remedy = STALL_REMEDY if failure.stalled else _INSTALL_REMEDY
            text = f"On {card.label}: {failure.problem}"
            yield from_error("torch", text, remedy, "error" if is_needed else "warning")
    return [device for device in devices if device.uuid not in unusable]


def check_triton(devices: Sequence[Device], used: Collection[int]) -> Finding:
    """Triton compiles a C launcher for each kernel, so importing it does not prove that it works."""
    try:
        version = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        version = None
    choices = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, choices)), None)
    has_headers = (Path(sysconfig.get_paths()["include"]) / "Python.h").exists()
    text = (
        f"Triton {version or 'is missing'}; C compiler {compiler or 'is missing'}; "
        f"Python.h is {'there' if has_headers else 'missing'}."
    )
    users = [device for device in devices if device.runs_triton]
    if not users:
        return Finding("triton", "ok", f"{text} No device here needs them.")
    if version and compiler and has_headers:
        return Finding("triton", "ok", text)
    level: Level = "error" if any(device.index in used for device in users) else "warning"
    remedy = "Triton comes with CUDA builds of torch. On Debian and Ubuntu, `apt install gcc python3-dev`."
    return Finding("triton", level, text, remedy)


def check_shared_memory(devices: Sequence[Device], folder: Path = Path("/dev/shm")) -> Finding:
    try:
        free_bytes = shutil.disk_usage(folder).free
    except OSError:
        free_bytes = 0
    text = f"{folder} has {format_bytes(free_bytes)} free."
    cards = sum(device.kind == "cuda" for device in devices)
    if cards < 2 or free_bytes >= cards * _SHARED_BYTES_PER_CARD:
        return Finding("shared memory", "ok", text)
    text += f" {NCCL_SHARED_MEMORY.description} may need more, and the fallback is slower."
    return Finding("shared memory", "warning", text, "Give the container more, with shm_size or --shm-size.")
