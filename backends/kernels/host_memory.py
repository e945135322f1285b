"""Host memory that a GPU can read and write directly."""

import mmap
import resource
import weakref
from contextlib import suppress

import torch
from torch import Tensor

from backends.errors import WorkerError
from loaders.devices.device import MIB


def host_buffer(size_bytes: int, device: torch.device) -> Tensor:
    """Returns zeroed bytes in host memory. They are pinned if `device` is a GPU, until the tensor is freed.

    Torch's own pinned allocator rounds sizes up to powers of two and keeps what is freed, so no plan could
    hold with it.
    """
    if not size_bytes:
        return torch.empty(0, dtype=torch.uint8)
    try:
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise WorkerError(
            f"{size_bytes / MIB:,.0f} MiB of host memory could not be allocated ({error.strerror}). "
            "Free some memory, or raise the limit on address space (`ulimit -v`)"
        ) from None
    with suppress(OSError):  # Huge pages are faster to pin, but a kernel may be built without them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    buffer = torch.frombuffer(memory, dtype=torch.uint8)
    if device.type == "cuda":
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if int(status := runtime.cudaHostRegister(buffer.data_ptr(), size_bytes, 0)):
            raise WorkerError(_refusal(size_bytes, runtime.cudaGetErrorString(status)))
        # The end of the process unpins everything at once, which is faster.
        weakref.finalize(memory, runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
    return buffer


def _refusal(size_bytes: int, reason: str) -> str:
    limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    refusal = f"the driver refused to pin another {size_bytes / MIB:,.0f} MiB of host memory ({reason}). "
    if limit_bytes == resource.RLIM_INFINITY:
        return refusal + (
            "Free some memory, or raise the control group's limit: `MemoryMax` in systemd, or `--memory` in "
            "Docker"
        )
    return refusal + (
        f"Raise the limit on locked memory, which is {limit_bytes / MIB:,.0f} MiB: `ulimit -l unlimited` in "
        "a shell, `LimitMEMLOCK=infinity` in systemd, or `--ulimit memlock=-1` in Docker"
    )
