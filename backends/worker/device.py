"""Opens a worker's device, picks the kernels for it, and reads how much of its memory the worker holds."""

import logging
import os
import random
import warnings
from collections.abc import Callable, Sequence

import psutil
import pynvml
import torch

from backends.errors import WorkerError
from backends.kernels.interface import Kernels, LinearOps
from backends.kernels.linear import ReferenceLinearOps
from backends.kernels.reference import ReferenceKernels
from backends.protocol.environment import visible_uuids
from loaders.devices.device import MIB, Device

_HOST_PID_ATTEMPTS = 5

log = logging.getLogger(__name__)


def require_cuda() -> None:
    """The driver shows a GPU, so running on the CPU instead would be a silent hundredfold slowdown."""
    if torch.version.cuda is None:
        raise WorkerError(
            f"this machine has a GPU, but torch {torch.__version__} was built without CUDA. Install a CUDA "
            "build (docs/install.md), or set CUDA_VISIBLE_DEVICES to the empty string to serve on the CPU"
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they repeat the error
            _first_allocation()
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise WorkerError("another program took the card's memory after the plan was made") from None
        raise WorkerError(
            f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use this GPU "
            f"({_first_line(error)}). CUDA 13 builds need driver 580 and a Turing card or later: "
            "update the driver, or install PyTorch's CUDA 12 build (docs/install.md)"
        ) from None


def _first_allocation() -> None:
    """Expandable segments need CUDA's virtual memory calls, which vGPU guests and Jetsons may refuse."""
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        torch.ones(1, device="cuda").item()
        log.warning(
            "This GPU refuses expandable segments (%s), so its memory may fragment.", _first_line(error)
        )


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def open_device(device: Device) -> torch.device:
    if device.kind == "cpu":
        return torch.device("cpu")
    require_cuda()
    # Graphs cannot be captured on the default stream, and each further stream costs a cuBLAS workspace.
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    return torch.device("cuda", 0)


def open_all(devices: Sequence[Device]) -> list[torch.device]:
    """Opens a replica's devices in a process that was started on the first, with the rest as its peers."""
    if not (uuids := visible_uuids(devices)):
        return [torch.device("cpu")] * len(devices)
    require_cuda()
    return [torch.device("cuda", uuids.index(str(device.uuid))) for device in devices]


def own_uuid(device: Device) -> str | None:
    """The UUID of the card that CUDA gave this process, in NVML's spelling."""
    if device.uuid is None:
        return None
    kind = device.uuid.partition("-")[0]
    return f"{kind}-{torch.cuda.get_device_properties(0).uuid}"


def choose_kernels(device: Device, fp8_activations: bool = False) -> tuple[Kernels, LinearOps]:
    if device.kind == "cpu":
        from backends.kernels.cpu_linear import CpuLinearOps  # A GPU's worker need not wait for Numba.

        return ReferenceKernels(), CpuLinearOps()
    if not device.runs_triton:
        return ReferenceKernels(), ReferenceLinearOps()
    try:
        import triton

        from backends.kernels.triton.launch import TritonKernels
        from backends.kernels.triton.linear import TritonLinearOps

        properties = triton.runtime.driver.active.utils.get_device_properties(0)
    except Exception as error:
        raise WorkerError(
            f"Triton cannot start ({type(error).__name__}: {error}). It comes with CUDA builds of torch, and "
            "needs a C compiler and Python's headers: on Debian and Ubuntu, `apt install gcc python3-dev`"
        ) from None
    chip = (
        properties["multiprocessor_count"],
        properties["max_shared_mem"],
        device.generation.has_hopper_features,
    )
    return TritonKernels(*chip), TritonLinearOps(*chip, fp8_activations and device.generation.has_fp8)


def memory_reader(device: Device) -> Callable[[], int | None]:
    """The reader returns this process's bytes, or None if the driver does not list memory by process."""
    if device.uuid is None:
        process = psutil.Process()
        return lambda: process.memory_info().rss
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(device.uuid)

    def bytes_by_process() -> dict[int, int]:
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        except pynvml.NVMLError:
            return {}
        sizes = {process.pid: process.usedGpuMemory for process in processes}
        # Some sandboxes give every process the same pid, and then no figure is ours.
        return {pid: size for pid, size in sizes.items() if size} if len(sizes) == len(processes) else {}

    pid = os.getpid() if os.getpid() in bytes_by_process() else _find_host_pid(bytes_by_process)
    return lambda: None if pid is None else bytes_by_process().get(pid)


def _find_host_pid(bytes_by_process: Callable[[], dict[int, int]]) -> int | None:
    """In a container, NVML lists the host's pids. Ours is the one whose memory follows a test allocation."""
    for _ in range(_HOST_PID_ATTEMPTS):
        before, reserved_before = bytes_by_process(), torch.cuda.memory_reserved()
        marker = torch.empty(random.randrange(20, 400, 20) * MIB, dtype=torch.uint8, device="cuda")
        during, growth = bytes_by_process(), torch.cuda.memory_reserved() - reserved_before
        del marker
        torch.cuda.empty_cache()
        after = bytes_by_process()
        matches = [pid for pid, size in during.items() if before.get(pid) == after.get(pid) == size - growth]
        if len(matches) == 1:
            return matches[0]
    return None
