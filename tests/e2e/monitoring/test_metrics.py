"""/metrics of real daemons, read by Prometheus' own parser."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.live import hold, holdable_daemon, pids, save
from tests.support.serving import model_status, virtual_cpus, wait_for, wait_for_state

pytestmark = pytest.mark.slow

ID = 'ti"ny\\<é>'


class Scraper:
    """Every scrape also checks that no counter has decreased or disappeared since the previous one."""

    def __init__(self, daemon):
        self._url = f"{daemon.url}/metrics"
        self._counters = {}

    def __call__(self, **labels):
        response = httpx.get(self._url, trust_env=False).raise_for_status()
        assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
        assert "private" not in response.text
        values, counters = {}, {}
        for family in text_string_to_metric_families(response.text):
            for name, own, value, *_ in family.samples:
                if family.type != "gauge":
                    counters[name, *sorted(own.items())] = value
                if labels.items() <= own.items():
                    others = [own[label] for label in own if label not in labels]
                    values[":".join([name.removeprefix("gpuloom_"), *others])] = value
        assert {key: counters[key] for key, value in self._counters.items() if counters[key] < value} == {}
        self._counters = counters
        return values


@pytest.fixture(scope="module")
def config(tiny_folder):
    model = {"id": ID, "model_name": tiny_folder, "max_seq_len": 256, "cache_size": 256, "max_batch_size": 2}
    return {
        "hardware": virtual_cpus(2, 1),
        "model": model | {"gpus": [0]},
        "draft_model": {"draft_mode": "ngram"},
    }


@pytest.fixture(scope="module")
def served(tmp_path_factory, config):
    with holdable_daemon(tmp_path_factory.mktemp("metrics"), config) as daemon:
        yield daemon


def complete(daemon, prompt, max_tokens, **extra):
    """The bias makes a text that repeats, which n-grams need."""
    body = {"model": "private", "prompt": prompt, "max_tokens": max_tokens, "logit_bias": {"301": 100}}
    return daemon.request("/v1/completions", body | {"temperature": 0} | extra)


def exercise(daemon, scrape):
    """Checks what a round of requests adds against their `usage` and the worker's own counts."""
    before, status_before = scrape(model=ID), model_status(daemon)
    repeated = complete(daemon, "private " * 20, 1)
    replies = [
        repeated,
        complete(daemon, "private " * 20, 30),
        complete(daemon, [[5, 6, 7], [8, 9]], 7, n=3),
        complete(daemon, [5, 6], 50, stop=repeated["choices"][0]["text"] * 3),
        complete(daemon, [[10] * 20, [11] * 20], 200),  # together they outgrow the cache
    ]
    usages = [reply["usage"] for reply in [*replies, complete(daemon, [5, 6, 7], 0)]]
    wait_for(lambda: not model_status(daemon)["replicas"][0]["running"])
    after, status = scrape(model=ID), model_status(daemon)
    added = {name: after[name] - value for name, value in before.items() if name in after}

    generated = sum(usage["completion_tokens"] for usage in usages)
    choices = sum(len(reply["choices"]) for reply in replies)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert added["prompt_tokens_total"] == sum(usage["prompt_tokens"] for usage in usages)
    assert added["generated_tokens_total"] == generated == 1 + 30 + 42 + 3 + 400
    assert added["cached_tokens_total"] == cached > 0
    for name, count in (("time_to_first_token", choices), ("inter_token", generated - choices)):
        assert added[f"{name}_seconds_count"] == added[f"{name}_seconds_bucket:+Inf"] == count
    for name in ("drafted_tokens", "accepted_tokens"):
        assert added[f"{name}_total"] == status[name] - status_before[name] > 0
    preemptions = [each["replicas"][0]["preemptions"] for each in (status, status_before)]
    assert added["preemptions_total"] == preemptions[0] - preemptions[1] > 0
    assert status["totals"] == {
        "prompt_tokens": after["prompt_tokens_total"],
        "generated_tokens": after["generated_tokens_total"],
        "first_tokens": after["time_to_first_token_seconds_count"],
        "first_token_s": after["time_to_first_token_seconds_sum"],
        "token_gaps": after["inter_token_seconds_count"],
        "token_gap_s": after["inter_token_seconds_sum"],
    }


def test_counters_follow_usage_through_a_restart_a_swap_and_a_return(served, config):
    scrape = Scraper(served)
    exercise(served, scrape)

    os.kill(pids(served)[ID][0], signal.SIGKILL)
    wait_for(lambda: scrape(model=ID)["restarts_total"])
    wait_for_state(served, "ready")
    exercise(served, scrape)

    assert save(served, config | {"model": config["model"] | {"id": "other"}}) is None
    gone = scrape(model=ID)
    assert "generated_tokens_total" in gone and "requests_waiting" not in gone
    assert save(served, config) is None
    exercise(served, scrape)
    values = scrape(model=ID)
    assert [values[f"loads_total:{outcome}"] for outcome in ("succeeded", "failed", "cancelled")] == [2, 0, 0]
    assert values["restarts_total"] == 1


def test_a_load_whose_worker_dies_counts_as_failed(served, config):
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(save, served, config | {"model": config["model"] | {"id": "doomed"}})
        os.kill(wait_for(lambda: pids(served).get("doomed"))[0], signal.SIGKILL)
        assert "doomed" in saving.result()
    values = Scraper(served)(model="doomed")
    assert (values["loads_total:failed"], values["loads_total:succeeded"]) == (1, 0)


def test_timings_are_those_of_usage(served):
    scrape = Scraper(served)
    before, usage, after = scrape(model=ID), complete(served, [5, 6, 7], 40)["usage"], scrape(model=ID)
    gaps, first = "inter_token_seconds_sum", "time_to_first_token_seconds_sum"
    assert after[gaps] - before[gaps] == pytest.approx(usage["completion_time"], abs=1e-5)
    assert after[first] - before[first] >= usage["prompt_time"] > 0


def test_the_queue_shows_while_the_worker_is_stuck_and_while_it_is_down(served):
    scrape = Scraper(served)

    def queue():
        values = scrape(model=ID)
        return values["requests_running"], values["requests_waiting"]

    wait_for(lambda: queue() == (0, 0))
    hold(served, pid := pids(served)[ID][0])
    with ThreadPoolExecutor(2) as pool:
        stuck = pool.submit(complete, served, [5, 6], 4, n=3)
        wait_for(lambda: queue() == (0, 3))
        (held_restart := served.log_file.with_name("hold-loads")).touch()
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not scrape(model=ID)["model_state:ready"])
        assert model_status(served)["bottleneck"] is None
        held = pool.submit(complete, served, [5, 6], 4)
        wait_for(lambda: queue() == (0, 4))
        held_restart.unlink()
        assert [reply.result()["usage"]["completion_tokens"] for reply in (stuck, held)] == [12, 4]

        busy = pool.submit(complete, served, [5, 6], 100, n=16)
        values = wait_for(lambda: (now := scrape(model=ID))["requests_running"] == 2 and now, 20)
        assert 0 < values["cache_used_tokens"] <= values["cache_capacity_tokens"] == 256
        busy.result()
    assert queue() == (0, 0)


def test_devices_and_states(served):
    scrape, status = Scraper(served), served.status()
    (model,), (taken, spare) = status["models"], status["devices"]
    assert (model["loaded_share"], taken["planned_bytes"]) == (1, model["workers"][0]["planned_bytes"])
    assert (spare["planned_bytes"], spare["used_bytes"], spare["utilization"]) == (0, 0, None)
    assert scrape(device="0") == {
        "device_memory_capacity_bytes": 2 * 2**30,
        "device_memory_budget_bytes": taken["budget_bytes"],
        "device_memory_planned_bytes": taken["planned_bytes"],
        "device_memory_used_bytes": pytest.approx(model["workers"][0]["memory_bytes"], rel=0.1),
    }
    states = [name for name, value in scrape(model=ID).items() if name.startswith("model_state") and value]
    assert states == ["model_state:ready"]
