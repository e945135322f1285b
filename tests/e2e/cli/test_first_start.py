"""What `./serve` runs in a folder with no config, with a log that nobody reads."""

import json
import re
import subprocess

import pytest

from tests.support.daemon import FORKING_GPULOOM, Daemon, checkout_environment, free_port
from tests.support.serving import greedy, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def daemon(tmp_path, tiny_folder):
    port = free_port()
    command = [
        *FORKING_GPULOOM,
        "serve",
        "--fallback-model",
        tiny_folder,
        f"--port={port}",
        "--max-seq-len=64",
    ]
    environment = checkout_environment() | {
        "CUDA_VISIBLE_DEVICES": "",
        "GPULOOM_LOGGING_LOG_REQUESTS": "true",
    }
    (log_file := tmp_path / "daemon.log").touch()
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            daemon = Daemon(f"http://127.0.0.1:{port}", process, tmp_path / "api_tokens.yml", log_file)
            daemon.wait_ready()
            yield daemon
        finally:
            process.kill()


def test_a_config_that_is_written_later_replaces_the_demo_model(daemon, tmp_path, tiny_folder):
    def states():
        return {model["id"]: model["state"] for model in daemon.status()["models"]}

    assert states() == {"tiny": "ready"}
    (tmp_path / "config.yml").write_text(
        json.dumps({"model": {"model_name": str(tiny_folder), "id": "mine"}})
    )
    wait_for(lambda: states() == {"mine": "ready"})
    assert greedy(daemon, [5, 6, 7], 4, "mine")["finish_reason"] == "length"
    daemon.process.terminate()
    assert f"The status page is at {daemon.url}/\n" in daemon.process.stderr.read()


def test_the_daemon_serves_while_its_log_is_not_read(daemon):
    for _ in range(300):  # Their paths make 3 MB of log.
        with pytest.raises(OSError, match="404"):
            daemon.request("/" + "x" * 10_000)
    assert greedy(daemon, [5, 6, 7], 4)["finish_reason"] == "length"
    daemon.process.terminate()
    log = daemon.process.stderr.read()
    dropped = sum(map(int, re.findall(r"WARNING .* dropped (\d+) lines", log)))
    assert 0 < 300 - log.count("x" * 10_000) <= dropped
