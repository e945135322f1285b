"""A fault ends in the right answer over another transport, or in an error that names phase and device."""

import os
import shutil
import signal
import urllib.error

import openai
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.daemon import running_daemon
from tests.support.serving import greedy, model_status, virtual_cpus, wait_for, wait_for_state, with_faults

STALL_TIMEOUT_S = 10  # each phase that does not stall has to make progress within it, on a busy machine


def split(folder, strategy="tensor", **hardware):
    return {
        "hardware": virtual_cpus(1, 1, **hardware),
        "model": {"model_name": folder, "gpu_strategy": strategy, "max_seq_len": 4096},
    }


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_failed_cleanly(daemon, *phrases):
    error = wait_for_state(daemon, "failed")["error"]
    for phrase in phrases:
        assert phrase in error and phrase in daemon.log()
    wait_for(lambda: not daemon.child_processes())
    for path, body in (("/health", None), ("/v1/completions", {"model": "any", "prompt": [1]})):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            daemon.request(path, body)
        assert refusal.value.code == 503 and phrases[0].encode() in refusal.value.read()


@pytest.mark.parametrize(
    ("faults", "strategy", "finding"),
    [
        ({"direct_copy": "stale", "direct_collective": "zeros"}, "tensor", "wrong bytes"),
        slow({"direct_copy": "zeros"}, "layers", "wrong bytes"),
        slow({"direct_copy": "one wrong value"}, "tensor", "1 wrong bytes"),
        slow({"direct_copy": "stalls"}, "tensor", "link probe failed between device 0"),
        ({"direct_collective": "one wrong value"}, "layers", "an all-reduce delivered 1 wrong values"),
        slow({"direct_collective": "stalls"}, "tensor", "group set-up failed on device"),
    ],
    ids=str,
)
def test_a_bad_link_is_routed_around(tmp_path, tiny_folder, tiny_logprobs, faults, strategy, finding):
    config = split(
        tiny_folder, strategy, load_timeout_s=STALL_TIMEOUT_S if "stalls" in faults.values() else 60
    )
    with running_daemon(tmp_path, config, environment=with_faults(**faults)) as daemon:
        assert greedy(daemon, [5, 6, 7], 8, logprobs=0)["logprobs"]["token_logprobs"] == tiny_logprobs
        (replica,) = model_status(daemon)["replicas"]
        assert replica["route"] == "host"
        assert len(replica["link_findings"]) == 1 and finding in replica["link_findings"][0]
        assert finding in daemon.log() and "linked by gloo through host memory" in daemon.log()
        assert len(daemon.child_processes()) == 2


@pytest.mark.slow
def test_when_every_transport_corrupts_nothing_is_served(tmp_path, tiny_folder):
    environment = with_faults(direct_collective="zeros", host_collective="one wrong value")
    with running_daemon(tmp_path, split(tiny_folder), environment=environment, wait_ready=False) as daemon:
        assert_failed_cleanly(daemon, "no route between the devices works", "group set-up failed on device 1")


@pytest.mark.slow
def test_a_worker_that_never_starts(tmp_path, tiny_folder):
    environment = with_faults(first_worker_never_starts=tmp_path / "marker")
    config = split(tiny_folder, link_route="host", load_timeout_s=STALL_TIMEOUT_S)
    with running_daemon(tmp_path, config, environment=environment, wait_ready=False) as daemon:
        workers = wait_for(lambda: (found := model_status(daemon)["workers"])[1:] and found)
        stuck = wait_for(lambda: [w for w in model_status(daemon)["workers"] if w["stage"] == "group set-up"])
        (device,) = {worker["device"] for worker in workers} - {stuck[0]["device"]}
        assert_failed_cleanly(daemon, f"process start failed on device {device} ", "hardware.load_timeout_s")


@pytest.mark.slow
def test_weights_that_never_arrive(tmp_path, tiny_folder):
    config = {"hardware": {"load_timeout_s": STALL_TIMEOUT_S}, "model": {"model_name": tiny_folder}}
    environment = with_faults(weight_reading_stalls=True)
    with running_daemon(tmp_path, config, environment=environment, wait_ready=False) as daemon:
        assert_failed_cleanly(daemon, "weight reading failed on device 0", "no progress")


def test_a_worker_frozen_in_a_collective(tmp_path, tiny_folder):
    environment = with_faults(freeze_in_collective_once_exists=tmp_path / "freeze")
    config = split(tiny_folder, step_timeout_s=3, link_route="host")
    with running_daemon(tmp_path, config, environment=environment) as daemon, daemon.client() as client:
        pids = [worker["pid"] for worker in model_status(daemon)["workers"]]
        stream = client.completions.create(
            model="any", prompt=[5], max_tokens=4000, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        (tmp_path / "freeze").touch()
        with pytest.raises(
            openai.APIError, match=r"serving failed on device 1 [^:]*: its worker has not responded"
        ):
            list(stream)
        wait_for(lambda: not any(map(psutil.pid_exists, pids)))


def test_weights_that_give_no_finite_logits_are_never_ready(tmp_path, tiny_folder):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    for path in folder.glob("*.safetensors"):
        tensors = load_file(path)
        if "model.layers.0.mlp.down_proj.weight" in tensors:
            tensors["model.layers.0.mlp.down_proj.weight"][0, 0] = torch.inf
            save_file(tensors, path)
    with running_daemon(tmp_path, split(folder, "layers", link_route="host"), wait_ready=False) as daemon:
        assert_failed_cleanly(daemon, "logits that are not finite", "warm-up failed on device")


def test_killing_the_daemon_leaves_no_worker_even_a_frozen_one(tmp_path, tiny_folder):
    with running_daemon(tmp_path, split(tiny_folder, "replicas"), fork_workers=False) as daemon:
        workers = [psutil.Process(worker["pid"]) for worker in model_status(daemon)["workers"]]
        os.kill(workers[0].pid, signal.SIGSTOP)
        daemon.process.kill()
        _, alive = psutil.wait_procs(workers, timeout=5)
        assert [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE] == []
