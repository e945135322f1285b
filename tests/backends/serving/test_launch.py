"""Which transport a replica ends on, with a stand-in driver and fake workers that fail as NCCL would."""

import asyncio
import random
from itertools import combinations
from unittest.mock import Mock

import pytest
import torch

from backends.errors import WorkerError
from backends.protocol.messages import LoadShard, ProbeLinks, ProbeResult, WorkerFailed, WorkerPhase
from backends.serving.launch import EngineLaunch
from backends.serving.worker_group import WorkerGroup
from backends.worker import link_probe
from backends.worker.process import HeartbeatSender
from daemon.cli.doctor.sample_model import SampleModel, Split
from loaders.devices.inventory import read_inventory
from loaders.settings.hardware import HardwareSettings
from tests.support.fake_worker import FakeLauncher
from tests.support.nvml import FakeCard, install_fake_nvml

SWITCHED_H100S = [
    FakeCard(f"GPU-{n}", capability=(9, 0), nvlink_peers=tuple(f"GPU-{other}" for other in range(4)))
    for n in range(4)
]
BRIDGED_3090S = [FakeCard(f"GPU-{n}", nvlink_peers=(f"GPU-{n ^ 1}",)) for n in range(4)]
UNBRIDGED_PAIRS = [(0, 2), (0, 3), (1, 2), (1, 3)]
ALL_PASSED = ProbeResult([])


class Machine(FakeLauncher):
    def __init__(self, probe_reply, nccl_works):
        super().__init__(random.Random(0))
        self.probe_reply, self.nccl_works = probe_reply, nccl_works

    async def start(self, module, device, environment, descriptors, event_type, on_event):
        worker = await super().start(module, device, environment, descriptors, event_type, on_event)
        send = worker.send

        def intercept(command):
            if isinstance(command, ProbeLinks):
                on_event(self.probe_reply)
            elif isinstance(command, LoadShard) and not self.nccl_works(environment):
                on_event(WorkerFailed(WorkerPhase.GROUP_SET_UP, "unhandled cuda error"))
            else:
                send(command)

        worker.send = intercept
        return worker


@pytest.fixture
def launch(monkeypatch, tmp_path):
    def launch(cards, probe_reply=ALL_PASSED, nccl_works=lambda environment: True, link_route="auto"):
        install_fake_nvml(monkeypatch, tmp_path, cards)
        hardware = HardwareSettings(link_route=link_route)
        spec = SampleModel(tmp_path, read_inventory(hardware, {}), hardware).plan(Split("tensor", tp_size=4))
        group = WorkerGroup(Machine(probe_reply, nccl_works), lambda: hardware, print, lambda: False)
        launch = EngineLaunch(spec, spec.plan.replicas[0], "model", group)

        async def run():
            try:
                await launch.run()
            finally:
                await launch.close()

        asyncio.run(run())
        return launch.transport.name, launch.link_findings

    for name in ("NCCL_NVLS_ENABLE", "NCCL_CUMEM_HOST_ENABLE"):
        monkeypatch.delenv(name, raising=False)
    return launch


def lacks_multicast(environment):
    return environment.get("NCCL_NVLS_ENABLE") == "0"


def test_nvls_stays_on_where_it_works(launch):
    assert launch(SWITCHED_H100S, nccl_works=lambda own: "NCCL_NVLS_ENABLE" not in own) == ("nccl", [])


def test_without_multicast_h100s_keep_their_direct_transfers(launch):
    route, (finding,) = launch(SWITCHED_H100S, nccl_works=lacks_multicast)
    assert route == "nccl-no-nvls" and "NCCL_NVLS_ENABLE=0" in finding and "/dev/shm" not in finding


def test_shared_memory_needs_no_multicast(launch):
    route = "nccl-shared-memory"
    assert launch(SWITCHED_H100S, nccl_works=lacks_multicast, link_route=route) == (route, [])


def test_cards_that_cannot_use_nvls_spend_no_attempt_on_it(launch):
    route, findings = launch(BRIDGED_3090S, nccl_works=lambda own: "NCCL_P2P_DISABLE" in own)
    assert (route, len(findings)) == ("nccl-shared-memory", 1)


def test_pairs_without_peer_access_leave_the_others_their_bridges(launch):
    assert launch(BRIDGED_3090S, ProbeResult(UNBRIDGED_PAIRS)) == ("nccl", [])


def test_a_wrong_copy_rules_out_every_direct_transport(launch):
    route, (finding,) = launch(SWITCHED_H100S, WorkerFailed(WorkerPhase.LINK_PROBE, "1 wrong bytes"))
    assert route == "nccl-shared-memory" and "1 wrong bytes" in finding


def test_the_probe_goes_on_past_a_pair_without_peer_access(monkeypatch):
    def probe_pair(*pair):
        if pair in broken:
            raise WorkerError("wrong bytes")

    broken = []
    monkeypatch.setattr(link_probe, "open_all", lambda devices: range(4))
    monkeypatch.setattr(link_probe, "can_access_peer", lambda *pair: pair not in UNBRIDGED_PAIRS)
    monkeypatch.setattr(link_probe, "probe_pair", probe_pair)
    monkeypatch.setattr(torch, "seed", lambda: 0)
    command, heartbeat = ProbeLinks([], list(combinations(range(4), 2))), Mock(HeartbeatSender)
    assert link_probe.probe_links(command, heartbeat) == ProbeResult(UNBRIDGED_PAIRS)
    assert heartbeat.advance.call_count == 6  # A stall is blamed on a pair by this count.
    broken.append((2, 3))
    with pytest.raises(WorkerError, match="wrong bytes"):
        link_probe.probe_links(command, heartbeat)
