"""Runs a model load's own device, link and transport checks for `gpuloom doctor`, and measures bandwidth."""

import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.cuda.nccl
import torch.distributed as distributed

from backends.distributed.groups import GroupCoordinator, verify_collectives
from backends.distributed.probe import can_access_peer, probe_pair
from backends.errors import WorkerError
from backends.protocol.diagnostics import (
    AllReduceResult,
    CheckLinks,
    CheckTorch,
    CheckTransport,
    DeviceCheck,
    LinkResult,
    TorchInfo,
)
from backends.worker.device import choose_kernels, open_all, open_device

_TIMED_BYTES = 2**25
_TIMED_RUNS = 3


def run_check(check: DeviceCheck) -> Iterator[TorchInfo | LinkResult | AllReduceResult]:
    yield TorchInfo(str(torch.__version__), torch.version.cuda, _nccl_version())
    match check:
        case CheckTorch(device) if device:
            open_device(device)
            choose_kernels(device)
        case CheckLinks():
            yield from _check_pairs(check)
        case CheckTransport():
            yield _check_transport(check)


def _nccl_version() -> str | None:
    if not distributed.is_nccl_available():
        return None
    return ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]


def _check_pairs(check: CheckLinks) -> Iterator[LinkResult]:
    opened = open_all(check.devices)
    torch.seed()
    for first, second in check.pairs:
        one, other = opened[first], opened[second]
        indices = (check.devices[first].index, check.devices[second].index)
        is_direct = can_access_peer(one, other)
        try:
            (probe_pair if is_direct else _probe_through_host)(one, other)
        except WorkerError as error:
            yield LinkResult(indices, "failed", problem=str(error))
        else:
            speeds = (_copy_bytes_per_s(one, other), _copy_bytes_per_s(other, one))
            yield LinkResult(indices, "direct" if is_direct else "indirect", speeds)


def _probe_through_host(one: torch.device, other: torch.device) -> None:
    """A kernel cannot store to such a peer, but the driver carries a plain copy through host memory."""
    for source, target in ((one, other), (other, one)):
        expected = torch.randint(256, (_TIMED_BYTES,), dtype=torch.uint8)
        received = (~expected).to(target).copy_(expected.to(source))
        if wrong := int((received.cpu() != expected).sum()):
            raise WorkerError(f"a copy through the host delivered {wrong} wrong bytes of {_TIMED_BYTES}")


def _copy_bytes_per_s(source: torch.device, target: torch.device) -> float:
    sent, received = (torch.ones(_TIMED_BYTES, dtype=torch.uint8, device=end) for end in (source, target))
    return _bytes_per_s(lambda: received.copy_(sent), (source, target))


def _check_transport(check: CheckTransport) -> AllReduceResult:
    device, size = open_device(check.devices[check.rank]), len(check.devices)
    store = distributed.FileStore(check.store_path, size)  # type: ignore[attr-defined]
    distributed.init_process_group("gloo", store=store, rank=check.rank, world_size=size)
    process_group = distributed.new_group(list(range(size)), backend=check.transport.backend)
    group = GroupCoordinator(tuple(range(size)), check.rank, process_group, check.transport.through_host)
    verify_collectives(group, check.seed, device, torch.float32)
    data = torch.zeros(_TIMED_BYTES // 4, dtype=torch.float32, device=device)
    return AllReduceResult(_bytes_per_s(lambda: group.all_reduce(data), (device,)))


def _bytes_per_s(transfer: Callable[[], object], devices: Sequence[torch.device]) -> float:
    """Returns the bandwidth of the fastest run, since the first also sets up buffers."""
    durations_s = []
    for _ in range(1 + _TIMED_RUNS):
        started_s = time.perf_counter()
        transfer()
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        durations_s.append(time.perf_counter() - started_s)
    return _TIMED_BYTES / min(durations_s)
