"""Tries a device, a pair or a route with the checks that a load uses, and times what passed."""

import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as distributed

from backends.diagnosis.messages import Imported, Link, Reduced, Trial, TryPairs, TryRoute, TryTorch
from backends.errors import WorkerError
from backends.links.connect import verify
from backends.links.group import Group
from backends.links.probe import offers_direct_copies, probe_pair
from backends.workers.own_device import choose_kernels, open_all, open_device

_TIMED_BYTES = 2**25
_TIMED_RUNS = 3


def run_trial(trial: Trial) -> Iterator[Imported | Link | Reduced]:
    yield Imported(str(torch.__version__), torch.version.cuda)
    match trial:
        case TryTorch(device) if device:
            open_device(device)
            choose_kernels(device)
        case TryPairs():
            yield from _try_pairs(trial)
        case TryRoute():
            yield _try_route(trial)


def _try_pairs(trial: TryPairs) -> Iterator[Link]:
    places = open_all(trial.devices)
    torch.seed()
    for first, second in trial.pairs:
        one, other = places[first], places[second]
        indices = (trial.devices[first].index, trial.devices[second].index)
        is_direct = offers_direct_copies(one, other)
        try:
            (probe_pair if is_direct else _probe_through_host)(one, other)
        except WorkerError as error:
            yield Link(indices, "failed", problem=str(error))
        else:
            speeds = (_copy_bytes_per_s(one, other), _copy_bytes_per_s(other, one))
            yield Link(indices, "direct" if is_direct else "indirect", speeds)


def _probe_through_host(one: torch.device, other: torch.device) -> None:
    """A kernel cannot store to such a peer, but the driver carries a plain copy through host memory."""
    for source, target in ((one, other), (other, one)):
        expected = torch.randint(256, (_TIMED_BYTES,), dtype=torch.uint8)
        received = (~expected).to(target).copy_(expected.to(source))
        if wrong := int((received.cpu() != expected).sum()):
            raise WorkerError(f"a copy through the host delivered {wrong} wrong bytes of {_TIMED_BYTES}")


def _copy_bytes_per_s(source: torch.device, target: torch.device) -> float:
    sent, received = (torch.ones(_TIMED_BYTES, dtype=torch.uint8, device=each) for each in (source, target))
    return _bytes_per_s(lambda: received.copy_(sent), (source, target))


def _try_route(trial: TryRoute) -> Reduced:
    device, size = open_device(trial.devices[trial.rank]), len(trial.devices)
    store = distributed.FileStore(trial.store_path, size)  # type: ignore[attr-defined]
    distributed.init_process_group("gloo", store=store, rank=trial.rank, world_size=size)
    process_group = distributed.new_group(list(range(size)), backend=trial.route.backend)
    group = Group(tuple(range(size)), trial.rank, process_group, trial.route.through_host)
    verify(group, trial.seed, device, torch.float32)
    data = torch.zeros(_TIMED_BYTES // 4, dtype=torch.float32, device=device)
    return Reduced(_bytes_per_s(lambda: group.sum(data), (device,)))


def _bytes_per_s(transfer: Callable[[], object], devices: Sequence[torch.device]) -> float:
    """The best run, since the first also sets up buffers."""
    durations_s = []
    for _ in range(1 + _TIMED_RUNS):
        started_s = time.perf_counter()
        transfer()
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        durations_s.append(time.perf_counter() - started_s)
    return _TIMED_BYTES / min(durations_s)
