"""What the operator is told, from a real driver."""

import json
import time

import pynvml
import pytest
import torch
import yaml

from loaders.devices.device import MIB
from loaders.devices.inventory import read_inventory
from loaders.settings.hardware import HardwareSettings
from tests.support.commands import run_command
from tests.support.daemon import free_port, running_daemon
from tests.support.live import load, repeating
from tests.support.serving import greedy, model_status, wait_for, with_faults


@pytest.mark.parametrize("devices", [1, 2])
def test_the_doctor_passes_a_config_that_fits(tmp_path, random_model, on_cards, devices):
    config = on_cards(devices, 5) | {"network": {"port": free_port()}}
    config["model"] |= {"model_name": str(random_model("Llama-3.2-3B", layers=4)), "max_seq_len": 4096}
    config["model"]["tensor_parallel_size"] = devices
    (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    done = run_command(tmp_path, "doctor")
    print(done.stdout)
    assert done.returncode == 0 and "for CUDA up to" in done.stdout
    assert devices == 1 or "GB/s" in done.stdout


def self_test(folder, count, environment=None, **hardware):
    torch.cuda.empty_cache()
    hardware["virtual_gpus"] = [{"device": "cuda:0", "memory_gib": 2.5}] * count
    if read_inventory(HardwareSettings())[0].free_bytes < count * 2560 * MIB:
        pytest.skip(f"needs {count} x 2.5 GiB")
    config = {"hardware": hardware, "network": {"port": free_port()}}
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    started_s = time.monotonic()
    done = run_command(folder, "doctor", "--self-test", "--json", environment=environment)
    findings = json.loads(done.stdout)["findings"]
    print(*(f"{each['level']} {each['check']}: {each['text']}" for each in findings), sep="\n")
    print(f"took {time.monotonic() - started_s:.0f} s")
    runs = [each for each in findings if "tp_size" in each["details"]]
    return done.returncode, {(each["check"], each["details"]["route"]): each["level"] for each in runs}


@pytest.mark.parametrize(("count", "over_every_route"), [(2, ["tensor", "pipeline"]), (4, ["both"])])
def test_the_self_test_passes_on_virtual_gpus(tmp_path, count, over_every_route):
    routes = ("nccl", "nccl-shared-memory", "nccl-sockets", "host")
    expected = {("replicas", None), ("tensor", "nccl"), ("pipeline", "nccl")}
    expected |= {(strategy, route) for strategy in over_every_route for route in routes}
    assert self_test(tmp_path, count) == (0, dict.fromkeys(expected, "ok"))


@pytest.mark.slow
def test_the_self_test_fails_when_nccl_corrupts_after_its_check(tmp_path):
    faults = with_faults(direct_collective_once_verified="one wrong value")
    code, levels = self_test(tmp_path, 2, faults, link_route="nccl-sockets")
    assert (code, levels["tensor", "nccl-sockets"], levels["tensor", "host"]) == (1, "error", "ok")


def held_by_processes_bytes():
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(read_inventory(HardwareSettings())[0].uuid)
    queries = (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses)
    return sum({each.pid: each.usedGpuMemory for query in queries for each in query(card)}.values())


def test_a_card_reads_as_busy_and_as_full_as_its_processes_make_it(tmp_path, random_model):
    """Nothing else may take or free memory on the card meanwhile."""

    def card():
        return daemon.status()["devices"][0]

    folder = random_model("Llama-3.2-3B", layers=4)
    with running_daemon(tmp_path, {"model": {"model_dir": folder.parent, "gpus": [0]}}) as daemon:
        before_bytes = wait_for(lambda: card()["used_bytes"])  # this process has a CUDA context
        assert before_bytes == pytest.approx(held_by_processes_bytes(), abs=64 * MIB)
        assert load(daemon, folder.name) is None
        with repeating(1, lambda: greedy(daemon, [5, 6, 7], 2000)):
            wait_for(lambda: card()["utilization"] > 0.5, 30)
        time.sleep(2)  # for a reading and a heartbeat of the same state
        [worker], reading = model_status(daemon)["workers"], card()
        print(reading, worker)
        assert reading["used_bytes"] - before_bytes == pytest.approx(worker["memory_bytes"], abs=64 * MIB)
        assert reading["used_bytes"] - before_bytes <= reading["planned_bytes"]
        assert "Warning:" not in daemon.log()
