import json
import subprocess

import pytest

from tests.support.daemon import GPULOOM, checkout_environment, free_port, running_daemon


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny_folder):
    """The folder of a running daemon whose context is too short for `prompt`."""
    folder = tmp_path_factory.mktemp("bench")
    with running_daemon(folder, {"model": {"model_name": tiny_folder, "max_seq_len": 1024}}):
        yield folder


def bench(folder, *arguments, **variables):
    command = [*GPULOOM, "bench", "--runs=1", *arguments]
    return subprocess.run(
        command, cwd=folder, env=checkout_environment() | variables, capture_output=True, text=True
    )


def test_the_config_alone_finds_the_daemon_and_its_key(served):
    finished = bench(served, "--workload=single", "--json")
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout)
    (single,) = report["workloads"]
    assert (report["model"], single["name"], single["unit"]) == ("tiny", "single", "tokens/s")
    assert single["median"] == single["runs"][0]["value"] > 0


def test_a_refused_request_gives_the_servers_reason_and_no_figure(served):
    finished = bench(served, "--workload=prompt")
    assert finished.returncode == 1
    assert finished.stdout.splitlines()[-1].endswith("failed")
    assert "answered 400" in finished.stderr
    assert "1024" in finished.stderr.replace(",", "")


def test_a_key_in_the_environment_wins_over_the_file(served):
    finished = bench(served, GPULOOM_API_KEY="wrong")
    assert (finished.returncode, finished.stdout) == (1, "")
    assert "answered 401" in finished.stderr


def test_no_server_is_one_line(tmp_path):
    finished = bench(tmp_path, f"--url=127.0.0.1:{free_port()}")
    assert finished.returncode == 1
    (line,) = finished.stderr.splitlines()
    assert line.startswith("error: cannot connect to http://127.0.0.1:")


def test_a_sampled_workload_runs_when_named(served):
    (result,) = json.loads(bench(served, "--workload=single-sampled", "--json").stdout)["workloads"]
    assert (result["name"], result["sampled"], result["error"]) == ("single-sampled", True, None)
