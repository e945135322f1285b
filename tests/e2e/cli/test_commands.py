"""`gpuloom bench`, `status`, `chat` and `doctor` against one real daemon."""

import json
import signal

import pytest

from loaders.version import VERSION
from tests.support.commands import call_command, run_command, started_command
from tests.support.daemon import free_port, running_daemon
from tests.support.serving import greedy, virtual_cpus

NAME = "[bold]tiny[/bold]"
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("console")


@pytest.fixture(scope="module")
def daemon(home, tiny_folder):
    """Its context is too short for the `prompt` workload."""
    (home / "templates").mkdir()
    (home / "templates/lines.jinja").write_text(TEMPLATE)
    model = {"model_name": tiny_folder, "id": NAME, "prompt_template": "lines", "max_seq_len": 1024}
    with running_daemon(home, {"model": model, "hardware": virtual_cpus(1)}) as running:
        yield running


def bench(folder, *arguments, **variables):
    return call_command(folder, "bench", "--runs=1", *arguments, environment=variables)


def test_bench_finds_the_daemon_and_its_key_from_the_config(daemon, home):
    finished = bench(home, "--workload=single", "--json")
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout)
    (single,) = report["workloads"]
    assert (report["model"], single["name"], single["unit"]) == (NAME, "single", "tokens/s")
    assert single["median"] == single["runs"][0]["value"] > 0


def test_bench_reports_why_a_request_was_refused(daemon, home):
    finished = bench(home, "--workload=prompt")
    assert finished.returncode == 1
    assert finished.stdout.splitlines()[-1].endswith("failed")
    assert "answered 400" in finished.stderr
    assert "1024" in finished.stderr.replace(",", "")


def test_bench_prefers_the_key_in_the_environment(daemon, home):
    finished = bench(home, GPULOOM_API_KEY="wrong")
    assert (finished.returncode, finished.stdout) == (1, "")
    assert "answered 401" in finished.stderr


def test_bench_reports_a_missing_server_in_one_line(tmp_path):
    finished = run_command(tmp_path, "bench", "--runs=1", f"--url=127.0.0.1:{free_port()}")
    assert finished.returncode == 1
    (line,) = finished.stderr.splitlines()
    assert line.startswith("error: cannot connect to http://127.0.0.1:")


@pytest.mark.parametrize("name", ["single-sampled", pytest.param("json", marks=pytest.mark.slow)])
def test_bench_runs_a_sampled_workload_when_it_is_named(daemon, home, name):
    (result,) = json.loads(bench(home, f"--workload={name}", "--json").stdout)["workloads"]
    assert (result["name"], result["sampled"], result["error"]) == (name, True, None)


@pytest.mark.slow
def test_status_shows_a_real_daemon(daemon, home):
    greedy(daemon, [5, 6, 7], 4)
    text = call_command(home, "status").stdout
    assert f"{NAME}: ready, on device 0" in text
    assert text.startswith(f"gpuloom {VERSION}\n") and "\nkey admin: " in text
    assert "tokens/s generated" in text
    assert all(f"  {row} " in text for row in ("verdict", "evidence", "advice"))
    assert "planned of 1.00 GiB" in text
    with started_command(home, "status", "--watch", "--json") as watch:
        assert [json.loads(watch.stdout.readline())["models"][0]["id"] for _ in range(2)] == [NAME] * 2
        watch.send_signal(signal.SIGINT)
        assert "Traceback" not in watch.communicate(timeout=60)[1]
    assert "admin key" in call_command(home, "status", "--api-key", daemon.api_key).stderr
    assert "nothing listens" in run_command(home, "status", "--url", f"127.0.0.1:{free_port()}").stderr


@pytest.mark.slow
def test_each_piped_line_is_a_turn(daemon, home):
    def served():
        return daemon.status()["models"][0]["replicas"][0]["served"]

    before = served()
    done = call_command(home, "chat", "--max-tokens", 4, typed="hello\nagain")
    assert (done.returncode, served() - before) == (0, 2), done.stderr
    refused = run_command(home, "chat", typed="a b c " * 20_000)
    assert refused.returncode == 1
    assert "answered 400" in refused.stderr


@pytest.mark.slow
def test_doctor_passes_while_our_daemon_holds_the_port(daemon, home):
    done = call_command(home, "doctor", "--timeout", 200)
    assert done.returncode == 0, done.stdout
    assert "held by this config's daemon" in done.stdout
