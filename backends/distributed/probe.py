"""Checks peer-to-peer copies between GPUs. It runs in its own process, because a bad link can hang it."""

import torch
from torch import Tensor

from backends.errors import WorkerError

# Each size is sent twice with fresh data, so a link that delivers stale bytes cannot pass.
_PROBE_BYTES = (256, 2**16, 2**24) * 2


def probe_pair(first: torch.device, second: torch.device) -> None:
    for source, target in ((first, second), (second, first)):
        for size in _PROBE_BYTES:
            expected = torch.randint(256, (size,), dtype=torch.uint8)
            sent = expected.to(source, copy=True)
            received = (~expected).to(target)  # every byte is wrong until it is overwritten
            copy_directly(sent, received)
            if wrong := int((received.cpu() != expected).sum()):
                raise WorkerError(f"a direct copy delivered {wrong} wrong bytes of {size}")


def can_access_peer(first: torch.device, second: torch.device) -> bool:
    return first == second or (
        torch.cuda.can_device_access_peer(first, second) and torch.cuda.can_device_access_peer(second, first)
    )


def copy_directly(source: Tensor, target: Tensor) -> None:
    """Uses both ways in which a GPU writes to a peer: its copy engine, and a kernel's stores."""
    half = len(source) // 2
    target[:half].copy_(source[:half])
    # torch runs a strided copy as a kernel on the source GPU, which is how NCCL writes too.
    for offset in (half, half + 1):
        target[offset::2].copy_(source[offset::2])
