"""The work of a process that probes links."""

import torch

from backends.distributed.probe import can_access_peer, probe_pair
from backends.protocol.messages import ProbeLinks, ProbeResult, WorkerPhase
from backends.worker.device import open_all
from backends.worker.process import HeartbeatSender


def probe_links(order: ProbeLinks, progress: HeartbeatSender) -> ProbeResult:
    places = open_all(order.devices)
    torch.seed()
    progress.enter(WorkerPhase.LINK_PROBE)
    for first, second in order.pairs:
        if not can_access_peer(places[first], places[second]):
            return ProbeResult(without_direct_copies=(first, second))
        probe_pair(places[first], places[second])
        progress.advance()
        progress.report()  # so that a stall is laid to the right pair
    return ProbeResult(without_direct_copies=None)
