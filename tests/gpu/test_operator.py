"""What the operator is told, from a real driver."""

import time

import pynvml
import pytest
import yaml

from loaders.devices.device import MIB
from loaders.devices.inventory import read_inventory
from loaders.settings.hardware import HardwareSettings
from tests.support.commands import run_command
from tests.support.daemon import free_port, running_daemon
from tests.support.live import load, repeating
from tests.support.serving import greedy, model_status, wait_for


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
