"""Probes peer-to-peer copies in a worker of its own, since a bad link can hang the process that tries it."""

import torch

from backends.distributed.probe import can_access_peer, probe_pair
from backends.protocol.messages import ProbeLinks, ProbeResult, WorkerPhase
from backends.worker.device import open_all
from backends.worker.process import HeartbeatSender


def probe_links(command: ProbeLinks, heartbeat: HeartbeatSender) -> ProbeResult:
    devices = open_all(command.devices)
    torch.seed()
    heartbeat.enter(WorkerPhase.LINK_PROBE)
    without_direct_copies = []
    for first, second in command.pairs:
        if can_access_peer(devices[first], devices[second]):
            probe_pair(devices[first], devices[second])
        else:
            without_direct_copies.append((first, second))
        heartbeat.advance()
        heartbeat.report()  # so that a stall is blamed on the right pair
    return ProbeResult(without_direct_copies)
