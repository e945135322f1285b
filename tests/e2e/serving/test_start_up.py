import socket
import subprocess
import urllib.error
from pathlib import Path

import psutil
import pytest
import yaml

from scripts.random_model import make_random_model
from tests.support.daemon import (
    CHECKOUT,
    GPULOOM,
    checkout_environment,
    free_port,
    running_command,
    running_daemon,
)
from tests.support.serving import greedy, model_status, virtual_cpus


def refusal(folder, config):
    (folder / "config.yml").write_text(yaml.safe_dump({"network": {"port": 0}, **config}))
    result = subprocess.run(
        [*GPULOOM, "serve"],
        cwd=folder,
        env=checkout_environment(),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    return result.stderr


def test_what_does_not_fit_is_refused_before_loading(tmp_path, smol_folder):
    config = {"hardware": virtual_cpus(0.2), "model": {"model_name": str(smol_folder)}}
    assert "does not fit, so nothing was loaded" in refusal(tmp_path, config)


def test_a_folder_without_weights_is_refused(tmp_path):
    assert "holds no" in refusal(tmp_path, {"model": {"model_name": str(CHECKOUT / "examples/shapes/tiny")}})


def test_a_shells_low_limit_on_open_files_does_not_limit_connections(tmp_path):
    port = free_port()
    command = ["sh", "-c", 'ulimit -S -n 256; exec "$@"', "sh", *GPULOOM, "serve", f"--port={port}"]
    with running_command(command, tmp_path, port=port, environment=checkout_environment()) as daemon:
        daemon.wait_ready()
        allowed, most = psutil.Process(daemon.process.pid).rlimit(psutil.RLIMIT_NOFILE)
    assert allowed >= min(most, 65536) > 256


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Cannot listen on 127.0.0.1, port {port}" in refusal(tmp_path, {"network": {"port": port}})


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("pinned")
    config = {
        "hardware": virtual_cpus(1, 1, 1, 1),
        "model": {"max_seq_len": 256},
        "models": [
            {"id": "first", "aliases": ["gpt-4"], "model_name": tiny_folder, "gpus": [2]},
            {
                "id": "second",
                "model_name": make_random_model("tiny", folder / "other", seed=1),
                "gpus": [0, 2],
                "gpu_strategy": "tensor",
                "max_seq_len": 64,
            },
        ],
    }
    with running_daemon(folder, config) as daemon:
        yield daemon


def test_each_model_keeps_its_devices_settings_and_names(daemon, tiny_logprobs):
    placement = {
        model["id"]: ([worker["device"] for worker in model["workers"]], model["max_seq_len"])
        for model in daemon.status()["models"]
    }
    assert placement == {"first": ([2], 256), "second": ([0, 2], 64)}

    def logprobs(name):
        return greedy(daemon, [5, 6, 7], 8, name, logprobs=0)["logprobs"]["token_logprobs"]

    assert logprobs("first") == tiny_logprobs and logprobs("gpt-4") == tiny_logprobs
    assert logprobs("second") != tiny_logprobs
    with pytest.raises(urllib.error.HTTPError, match="404"):
        logprobs("third")


def test_the_api_process_holds_no_torch_and_nothing_listens_beyond_loopback(daemon):
    assert "libtorch" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()
    workers = [psutil.Process(worker["pid"]) for worker in model_status(daemon, "second")["workers"]]
    listening = {
        connection.laddr.ip
        for process in workers
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening and listening <= {"127.0.0.1", "::1"}


def test_the_log_has_the_plan_and_a_curl_line_that_works_without_showing_the_key(daemon):
    log = daemon.log()
    line = next(line for line in log.splitlines() if line.startswith("curl "))
    answer = subprocess.run(
        ["sh", "-c", f"{line} --silent --fail --noproxy '*'"], capture_output=True, text=True
    )
    assert '"chat.completion"' in answer.stdout
    assert "weights" in log and log.count(daemon.api_key) == log.count(daemon.admin_key) == 1
