"""The environment that a worker starts in. CUDA and NCCL read theirs once, so it is set from outside."""

import os
import platform
from collections.abc import Mapping, Sequence

from backends.protocol.transport import Transport
from loaders.devices.device import Device

# torch reads only the first of these that is set, so a default under one name would hide the user's other.
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_MAX_LOADING_THREADS = 4  # A GPU's worker reads its weights with these. More would slow down small matrices.


def visible_uuids(devices: Sequence[Device]) -> list[str]:
    return list(dict.fromkeys(device.uuid for device in devices if device.uuid))


def worker_environment(
    own: Device, peers: Sequence[Device], transport: Transport | None, inherited: Mapping[str, str]
) -> dict[str, str]:
    """A worker sees its own card as cuda:0, followed only by its replica's cards, which NCCL must reach."""
    defaults = {
        "NCCL_GRAPH_REGISTER": "0",  # buffer registration fails on expandable segments
        # Before driver 580, cards without peer access cannot share cuMem host buffers. /dev/shm always works.
        "NCCL_CUMEM_HOST_ENABLE": "0",
        # cuBLASLt picks better split-K kernels for few tokens. Choosing it through torch logs a warning.
        "TORCH_BLAS_PREFER_CUBLASLT": "1",
        # On a busy machine, a thread that spins for long takes the core from the one that it waits for.
        "GOMP_SPINCOUNT": "2000",
    }
    # Expandable segments do not fragment, so the peak of the profile run remains the peak. Under WSL2 they
    # can fail in the middle of a load, when it is too late for the worker to turn them off.
    is_wsl = "microsoft" in platform.release().lower()
    if not is_wsl and not any(name in inherited for name in ALLOCATOR_VARIABLES):
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    cores = max(1, (os.cpu_count() or 1) // max(1, len(peers)))
    if own.kind != "cpu":
        defaults["OMP_NUM_THREADS"] = str(min(cores, _MAX_LOADING_THREADS))
    elif len(peers) > 1:
        defaults["OMP_NUM_THREADS"] = str(cores)
    environment = {
        **defaults,
        **inherited,
        "CUDA_VISIBLE_DEVICES": ",".join(visible_uuids([own, *peers])),
        # Nothing internal listens beyond loopback or on a fixed port.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_RAS_ENABLE": "0",
        **(transport.environment if transport else {}),
    }
    if own.uuid and len(visible_uuids(peers)) < len(peers):
        # NCCL refuses two ranks on one card, unless it takes them for two hosts.
        environment["NCCL_HOSTID"] = f"gpuloom-device-{own.index}"
    return environment
