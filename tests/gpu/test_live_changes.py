"""Loading and unloading, as NVML sees it from outside."""

import time

import pytest

from loaders.devices.device import GIB, MIB
from loaders.devices.inventory import read_inventory
from loaders.settings.hardware import HardwareSettings
from scripts.watching import card_memory, watching_peak
from tests.support.daemon import running_daemon
from tests.support.live import load, logprobs_of, pids, refusal, repeating, stream
from tests.support.serving import greedy, model_status, with_faults


@pytest.fixture
def used_bytes():
    with card_memory(read_inventory(HardwareSettings())[0].uuid) as read:
        yield read


def test_five_loads_and_unloads_give_the_memory_back(tmp_path, random_model, used_bytes):
    folder = random_model("Llama-3.2-3B", layers=4)
    with running_daemon(tmp_path, {"model": {"model_dir": folder.parent, "gpus": [0]}}) as daemon:
        idle_bytes = used_bytes()
        for number in range(5):
            started_s = time.monotonic()
            assert load(daemon, folder.name) is None
            loaded_s, loaded_bytes = time.monotonic() - started_s, used_bytes() - idle_bytes
            assert greedy(daemon, [5, 6, 7], 8)["finish_reason"] == "length"
            daemon.request("/v1/model/unload", {})
            left_bytes = used_bytes() - idle_bytes
            print(
                f"round {number}: {loaded_bytes // MIB} MiB after {loaded_s:.1f} s, {left_bytes // MIB} left"
            )
            assert loaded_bytes > 2 * GIB and left_bytes < 4 * MIB


@pytest.mark.parametrize("devices", [1, 2])
def test_a_cache_shrinks_for_a_neighbour_and_grows_back(
    tmp_path, random_model, on_cards, used_bytes, devices
):
    folder = random_model("Llama-3.2-3B", layers=4)
    config = on_cards(2, 10)
    config["model"] |= {"model_name": folder, "id": "first", "dtype": "float32", "max_seq_len": 16384}
    config["model"] |= {"gpus": list(range(devices)), "tensor_parallel_size": devices, "max_batch_size": 128}

    def cache_tokens():
        return model_status(daemon, "first")["replicas"][0]["cache_tokens"]

    with watching_peak(used_bytes) as peak, running_daemon(tmp_path, config) as daemon:
        workers, whole = pids(daemon), cache_tokens()
        expected = logprobs_of(list(stream(daemon, 40, "first")))
        with repeating(2, lambda: logprobs_of(list(stream(daemon, 40, "first")))) as answers:
            neighbour = {"id": "second", "gpus": [0], "tensor_parallel_size": 1, "dtype": "bfloat16"}
            assert load(daemon, "first", keep_others=True, **neighbour) is None
            shrunk = cache_tokens()
            daemon.request("/v1/model/unload", {"model_name": "second"})
        print(f"cache of {whole}, {shrunk}, {cache_tokens()} tokens; {len(answers)} streams")
        assert shrunk < cache_tokens() == whole and pids(daemon) == workers
        assert all(answer == pytest.approx(expected, abs=1e-3) for answer in answers)
    print(f"peak {peak.used_bytes // MIB} MiB")
    assert "virtual_gpus" not in config["hardware"] or peak.used_bytes <= devices * 10 * GIB


def test_running_out_of_device_memory_costs_one_request(tmp_path, random_model, on_cards):
    config = on_cards(1, 6)
    config["model"] |= {
        "model_name": random_model("Llama-3.2-3B", layers=4),
        "dtype": "float32",
        "max_seq_len": 4096,
    }
    with running_daemon(tmp_path, config, environment=with_faults(long_prompts="exhaust memory")) as daemon:
        workers, bystander = pids(daemon), stream(daemon, 4000)
        first = next(bystander)
        status, body = refusal(lambda: greedy(daemon, [5] * 500, 1))
        assert status == 503 and "ran out of memory" in body
        assert len(logprobs_of([first, *bystander])) == 4000 and pids(daemon) == workers
