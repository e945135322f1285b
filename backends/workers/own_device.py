"""Opens the device that a worker was given, and picks the kernels for it."""

import warnings
from collections.abc import Sequence

import torch

from backends.errors import WorkerError
from backends.kernels.interface import Kernels
from backends.kernels.twins import TorchKernels
from backends.matrices.products import Products, TorchProducts
from backends.workers.environment import visible_uuids
from loaders.devices.device import Device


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
            torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise WorkerError("another program took the card's memory after the plan was made") from None
        raise WorkerError(
            f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use this GPU "
            f"({str(error).splitlines()[0]}). CUDA 13 builds need driver 580 and a Turing card or later: "
            "update the driver, or install PyTorch's CUDA 12 build (docs/install.md)"
        ) from None


def open_device(device: Device) -> torch.device:
    if device.kind == "cpu":
        return torch.device("cpu")
    require_cuda()
    # Graphs cannot be captured on the default stream, and each further stream costs a cuBLAS workspace.
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    return torch.device("cuda", 0)


def open_all(devices: Sequence[Device]) -> list[torch.device]:
    """For a process that was started on the first of these devices, with the rest as its peers."""
    if not (uuids := visible_uuids(devices)):
        return [torch.device("cpu")] * len(devices)
    require_cuda()
    return [torch.device("cuda", uuids.index(str(device.uuid))) for device in devices]


def own_uuid(device: Device) -> str | None:
    """What CUDA says that we run on, in NVML's spelling."""
    if device.uuid is None:
        return None
    kind = device.uuid.partition("-")[0]
    return f"{kind}-{torch.cuda.get_device_properties(0).uuid}"


def choose_kernels(device: Device) -> tuple[Kernels, Products]:
    if not device.runs_triton:
        return TorchKernels(), TorchProducts()
    try:
        import triton

        from backends.kernels.triton.launch import TritonKernels
        from backends.kernels.triton.products import TritonProducts

        properties = triton.runtime.driver.active.utils.get_device_properties(0)
    except Exception as error:
        raise WorkerError(
            f"Triton cannot start ({type(error).__name__}: {error}). It comes with CUDA builds of torch, and "
            "needs a C compiler and Python's headers: on Debian and Ubuntu, `apt install gcc python3-dev`"
        ) from None
    chip = (
        properties["multiprocessor_count"],
        properties["max_shared_mem"],
        device.compute_capability >= (9, 0),
    )
    return TritonKernels(*chip), TritonProducts(*chip)
