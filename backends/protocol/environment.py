"""The environment that a worker starts in. CUDA and NCCL read theirs once, so it is set from outside."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from backends.protocol.transport import Transport
from loaders.devices.device import Device

_SOURCE_ROOT = Path(__file__).resolve().parents[2]


def visible_uuids(devices: Sequence[Device]) -> list[str]:
    return list(dict.fromkeys(device.uuid for device in devices if device.uuid))


def worker_environment(
    own: Device, peers: Sequence[Device], route: Transport | None, inherited: Mapping[str, str]
) -> dict[str, str]:
    """A worker sees its own card as cuda:0, then its replica's, which NCCL has to reach, and no others."""
    defaults = {
        # Memory that is mapped piece by piece does not fragment, so a measured peak stays the peak.
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "NCCL_GRAPH_REGISTER": "0",  # registering a graph's buffers cannot cope with such memory
        # It splits long sums better for few rows. Choosing it by torch's function puts a warning in the log.
        "TORCH_BLAS_PREFER_CUBLASLT": "1",
    }
    if own.kind == "cpu":
        # On a busy machine, a thread that spins for long takes the core from the one that it waits for.
        defaults["GOMP_SPINCOUNT"] = "2000"
        if len(peers) > 1:
            defaults["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // len(peers)))
    environment = {
        **defaults,
        **inherited,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SOURCE_ROOT), inherited.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": ",".join(visible_uuids([own, *peers])),
        # Nothing internal listens beyond loopback or on a fixed port.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_RAS_ENABLE": "0",
        **(route.environment if route else {}),
    }
    if own.uuid and len(visible_uuids(peers)) < len(peers):
        # NCCL refuses two ranks on one card, unless it takes them for two hosts.
        environment["NCCL_HOSTID"] = f"gpuloom-device-{own.index}"
    return environment
