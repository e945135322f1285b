import importlib.util
import json
import os
import shutil
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import yaml
from msgspec.structs import replace

from backends.protocol.diagnostics import AllReduceResult, LinkResult
from daemon.cli.console.status import Worker
from daemon.cli.doctor.devices import check_devices
from daemon.cli.doctor.links import check_links
from daemon.cli.doctor.software import DIAGNOSTICS_MODULE, check_shared_memory, check_triton
from loaders.devices.device import GIB, Device
from loaders.settings.hardware import HardwareSettings
from tests.support.commands import call_command, run_command
from tests.support.daemon import CHECKOUT, checkout_environment, free_port
from tests.support.fault_site.sitecustomize import require_targets
from tests.support.hub import hub_environment, running_hub
from tests.support.nvml import FakeCard, install_fake_nvml
from tests.support.serving import virtual_cpus

CARD = Device(index=0, kind="cuda", name="card", total_bytes=GIB, free_bytes=GIB, compute_capability=(8, 6))

HOST_CHECKS_MODULE = "daemon.cli.doctor.main"
HANGING_DRIVER = f"""
import ctypes, os, sys
if {HOST_CHECKS_MODULE!r} in sys.orig_argv:
    open(f"{{os.getpid()}}.pid", "w").close()
    import pynvml
    pynvml.nvmlInit = lambda: ctypes.PyDLL(None).sleep(600)
"""
BAD_LINKS = f"""
import runpy, sys
if {DIAGNOSTICS_MODULE!r} in sys.orig_argv:
    runpy.run_path({str(CHECKOUT / "tests/support/fault_site/sitecustomize.py")!r})["install"]()
"""


def test_the_modules_that_faults_are_injected_into_exist():
    assert all(map(importlib.util.find_spec, (HOST_CHECKS_MODULE, DIAGNOSTICS_MODULE)))
    require_targets(["direct_copy", "host_collective"])


def with_sitecustomize(folder, code):
    """Returns an environment in which each new interpreter runs `code` first."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder / "site"), checkout_environment()["PYTHONPATH"]])}


def doctor(folder, config, environment=None, timeout_s=200, run=call_command):
    (folder / "config.yml").write_text(yaml.safe_dump({"network": {"port": free_port()}, **config}))
    done = run(folder, "doctor", "--json", "--timeout", timeout_s, environment=environment)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1)
    assert all(finding["remedy"] for finding in report["findings"] if finding["level"] != "ok")
    return report


def text_of(report, check, level):
    return "\n".join(
        finding["text"]
        for finding in report["findings"]
        if (finding["check"], finding["level"]) == (check, level)
    )


@pytest.mark.slow
def test_a_healthy_machine_passes_with_measured_links(tmp_path, tiny_folder):
    model = {"model_name": str(tiny_folder), "gpu_strategy": "tensor", "tensor_parallel_size": 2}
    report = doctor(tmp_path, {"model": model, "hardware": virtual_cpus(1, 1, 1)})
    assert {finding["level"] for finding in report["findings"]} == {"ok"}, report
    details = {finding["check"]: finding["details"] for finding in report["findings"]}
    assert [link["devices"] for link in details["links"]["links"]] == [[0, 1], [0, 2], [1, 2]]
    assert all(min(link["bytes_per_s"]) > 0 for link in details["links"]["links"])
    assert (details["route"]["route"], len(details["route"]["devices"])) == ("gloo", 2)
    assert [path.name for path in tmp_path.iterdir()] == ["config.yml"]


@pytest.mark.slow
def test_every_fault_is_named_at_once_and_nothing_is_downloaded(tmp_path, tiny_folder):
    shard = sorted(shutil.copytree(tiny_folder, tmp_path / "models/cut").glob("*.safetensors"))[0]
    shard.write_bytes(shard.read_bytes()[:-100])
    (tmp_path / "api_tokens.yml").write_text("api_key: a\nadmin_key: b")
    models = [
        {"model_name": "cut"},
        {"model_name": "owner/sharded"},
        {"model_name": str(tiny_folder), "id": "a", "draft_model": {"draft_model_name": "no-draft"}},
        {"model_name": str(tiny_folder), "id": "b", "lora": {"loras": [{"name": "no-adapter"}]}},
    ]
    with running_hub() as hub, running_hub() as other_server:
        config = {
            "models": models,
            "hardware": virtual_cpus(1),
            "network": {"port": other_server.server_port},
        }
        config["embeddings"] = {"embedding_model_name": "no-embedder"}
        report = doctor(tmp_path, config, hub_environment(hub, tmp_path / "hub"))
        assert (hub.requests, other_server.credentials) == (0, {None})
    for name in (shard.name, "no-draft", "no-adapter", "no-embedder"):
        assert name in text_of(report, "models", "error")
    assert "owner/sharded is not on this machine" in text_of(report, "models", "warning")
    assert "does not answer as this config's daemon" in text_of(report, "port", "error")


@pytest.mark.slow
def test_a_plan_that_does_not_fit_fails(tmp_path, tiny_folder):
    report = doctor(tmp_path, {"model": {"model_name": str(tiny_folder)}, "hardware": virtual_cpus(0.001)})
    assert "does not fit" in text_of(report, "plan", "error")


@pytest.mark.slow
def test_a_driver_that_hangs_is_given_up(tmp_path):
    environment = with_sitecustomize(tmp_path, HANGING_DRIVER) | {"CUDA_VISIBLE_DEVICES": "0"}
    report = doctor(tmp_path, {}, environment, timeout_s=6, run=run_command)
    assert "no answer came in 6 s" in text_of(report, "driver", "error")
    assert {psutil.pid_exists(int(path.stem)) for path in tmp_path.glob("*.pid")} == {False}


@pytest.mark.slow
@pytest.mark.parametrize(("faults", "level"), [({}, "ok"), ({"host_collective": "zeros"}, "error")])
def test_a_corrupting_link_matters_only_if_no_transport_is_left(tmp_path, monkeypatch, faults, level):
    monkeypatch.setenv("PYTHONPATH", with_sitecustomize(tmp_path, BAD_LINKS)["PYTHONPATH"])
    monkeypatch.setenv("FAULTS", json.dumps({"direct_copy": "stale", **faults}))
    devices = [
        Device(index=index, kind="cpu", name="CPU", total_bytes=GIB, free_bytes=GIB) for index in (0, 1)
    ]
    links, route = check_links(devices, [(0, 1)], "auto", 200)
    assert (links.level, route.level) == ("warning", level)
    assert "wrong bytes" in links.text
    assert route.text.startswith("host ")


def test_an_invalid_config_is_a_finding(tmp_path):
    assert "port" in text_of(doctor(tmp_path, {"network": {"port": "many"}}), "config", "error")


def test_our_own_workers_count_as_free_and_other_holders_are_named(tmp_path, monkeypatch):
    cards = [FakeCard("GPU-a", free_mib=1024), FakeCard("GPU-b", free_mib=4096)]
    install_fake_nvml(monkeypatch, tmp_path, cards)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    holders = {"GPU-a": [], "GPU-b": [SimpleNamespace(pid=os.getpid(), usedGpuMemory=20 * GIB)]}
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses_v3", holders.get)
    worker = Worker(pid=1, device=0, planned_bytes=23 * GIB, uuid="GPU-a", memory_bytes=22 * GIB)
    inventory, _, ours, theirs, _ = check_devices(HardwareSettings(), [worker])
    assert [device.free_bytes for device in inventory.devices] == [23 * GIB, 4 * GIB]
    assert (ours.level, theirs.level) == ("ok", "warning")
    assert f"20.00 GiB: {psutil.Process().name()!r} (pid {os.getpid()})" in theirs.text


def test_a_driver_too_old_to_list_processes_still_has_its_cards_described(tmp_path, monkeypatch):
    def absent(card):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    install_fake_nvml(monkeypatch, tmp_path, [FakeCard("GPU-a")])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for kind in ("Compute", "Graphics"):
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v3", absent)
    *_, card = check_devices(HardwareSettings(), [])
    assert (card.level, card.text) == ("ok", "device 0 (RTX 3090): 23.68 GiB free of 24.00 GiB.")


def test_only_a_bad_copy_among_its_own_cards_costs_a_replica_its_direct_transfers(monkeypatch):
    """The cards are two NVLink pairs, with no peer-to-peer access from one pair to the other."""
    bridged = [(0, 1), (2, 3)]
    links = {
        pair: LinkResult(pair, "direct" if pair in bridged else "indirect", (1, 1))
        for pair in combinations(range(4), 2)
    }
    monkeypatch.setattr("daemon.cli.doctor.links.check_pairs", lambda *_: list(links.values()))
    monkeypatch.setattr("daemon.cli.doctor.links._check_transport", lambda *_: AllReduceResult(1))
    cards = [replace(CARD, index=index) for index in range(4)]

    def routes(split_replicas):
        _, *findings = check_links(cards, split_replicas, "auto", 1)
        return [(finding.details["route"], finding.details["devices"]) for finding in findings]

    assert routes([]) == [("nccl", [0, 1, 2, 3])]
    links[2, 3] = LinkResult((2, 3), "failed", problem="a direct copy delivered 1 wrong bytes of 256")
    assert routes(bridged) == [("nccl", [0, 1]), ("nccl-shared-memory", [2, 3])]
    assert routes([]) == [("nccl-shared-memory", [0, 1, 2, 3])]


def test_a_missing_compiler_fails_only_where_the_plan_needs_triton(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert [check_triton([CARD], used).level for used in ([0], [])] == ["error", "warning"]
    assert check_triton([], []).level == "ok"


def test_shared_memory_matters_only_between_cards(tmp_path):
    absent = Path(tmp_path, "absent")
    assert [check_shared_memory([CARD] * count, absent).level for count in (1, 2)] == ["ok", "warning"]
