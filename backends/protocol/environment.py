"""The environment that a worker starts in. CUDA and NCCL read theirs once, so it is set from outside."""

import os
from collections.abc import Mapping, Sequence

from backends.protocol.transport import Transport
from loaders.devices.device import Device


def visible_uuids(devices: Sequence[Device]) -> list[str]:
    return list(dict.fromkeys(device.uuid for device in devices if device.uuid))


def worker_environment(
    own: Device, peers: Sequence[Device], transport: Transport | None, inherited: Mapping[str, str]
) -> dict[str, str]:
    """A worker sees its own card as cuda:0, followed only by its replica's cards, which NCCL must reach."""
    defaults = {
        # Expandable segments do not fragment, so the peak of the profile run remains the peak.
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "NCCL_GRAPH_REGISTER": "0",  # buffer registration fails on expandable segments
        # cuBLASLt picks better split-K kernels for few tokens. Choosing it through torch logs a warning.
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
