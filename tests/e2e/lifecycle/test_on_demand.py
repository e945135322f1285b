"""Models that load at their first request, and unload when they are idle or their memory is needed."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import GPULOOM, checkout_environment, running_daemon
from tests.support.live import pids, refusal, save
from tests.support.serving import virtual_cpus, wait_for, wait_for_state

TWO_COPIES_GIB = 0.16


def on_demand(model_dir, names, memory_gib=TWO_COPIES_GIB, **settings):
    return {
        "hardware": virtual_cpus(memory_gib),
        "model": {"model_dir": model_dir, "load": "on_demand", "max_seq_len": 512, **settings},
        "models": [{"model_name": name} for name in names],
    }


def test_the_least_recently_used_model_is_evicted(tmp_path, model_dir, ask):
    with running_daemon(tmp_path, on_demand(model_dir, "abc")) as daemon, ThreadPoolExecutor(4) as pool:
        assert pids(daemon) == {} and len(daemon.request("/v1/models")["data"]) >= 3
        assert list(pool.map(lambda name: ask(daemon, name), "abab")) == list("abab")
        assert daemon.log().count("is ready after") == 2
        assert ask(daemon, "a") == "a"
        first = pids(daemon)["a"]
        assert ask(daemon, "c") == "c"
        assert pids(daemon).keys() == {"a", "c"} and pids(daemon)["a"] == first

        command = [*GPULOOM, "plan", "--json"]
        plan = json.loads(subprocess.check_output(command, cwd=tmp_path, env=checkout_environment()))
        assert plan["fits"] and [turn["models"][0]["id"] for turn in (plan, *plan["further_turns"])] == list(
            "abc"
        )

        too_large = on_demand(model_dir, "abc")
        too_large["models"][1]["cache_size"] = 10**7
        assert "does not fit" in save(daemon, too_large)


@pytest.mark.slow
def test_models_that_cannot_run_together_take_turns_and_fail_no_request(tmp_path, model_dir, ask):
    with running_daemon(tmp_path, on_demand(model_dir, "abc", 0.1)) as daemon, ThreadPoolExecutor(6) as pool:
        names = "abcabcbca"
        assert list(pool.map(lambda name: ask(daemon, name), names)) == list(names)
        assert len(pids(daemon)) == 1


@pytest.mark.slow
def test_a_failed_load_is_reported_to_its_requests_and_harms_no_other_model(tmp_path, model_dir, ask):
    with running_daemon(tmp_path, on_demand(model_dir, ["a", "broken"], 0.1)) as daemon:
        assert ask(daemon, "a") == "a"
        status, body = refusal(lambda: ask(daemon, "broken"))
        assert status == 503 and "not finite" in body
        assert ask(daemon, "a") == "a" and daemon.request("/health")["status"] == "healthy"


def test_an_idle_model_is_unloaded_until_its_next_request(tmp_path, model_dir, ask):
    with running_daemon(tmp_path, on_demand(model_dir, "a", load="startup", idle_unload_s=0.5)) as daemon:
        wait_for_state(daemon, "unloaded")
        assert pids(daemon) == {} and daemon.request("/ready") == {"ready": True}
        assert ask(daemon, "a") == "a"
        wait_for(lambda: pids(daemon) == {})
