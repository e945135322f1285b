"""Verdicts of a real daemon, each awaited under a steady load."""

import random
import re
import time
from contextlib import contextmanager

import httpx
import pytest

from tests.support.daemon import running_daemon
from tests.support.live import repeating, save
from tests.support.serving import greedy, model_status, virtual_cpus, wait_for, with_faults

pytestmark = pytest.mark.slow


def config(folder, devices=1, **settings):
    return {"model": {"model_name": folder, **settings}, "hardware": virtual_cpus(*[2] * devices)}


@pytest.fixture(scope="module")
def daemon(tiny_folder, tmp_path_factory):
    settings = config(tiny_folder, max_batch_size=4, cache_size=4096)
    folder = tmp_path_factory.mktemp("bottlenecks")
    with running_daemon(folder, settings, environment=with_faults(slowable=True)) as daemon:
        yield daemon


def load(daemon, clients, prompt_tokens=8, output_tokens=120):
    def ask():
        return greedy(daemon, random.choices(range(10, 1000), k=prompt_tokens), output_tokens)

    return repeating(clients, ask)


@contextmanager
def slowed(daemon, part):
    (marker := daemon.log_file.with_name(f"slow-{part}")).touch()
    try:
        yield
    finally:
        marker.unlink()


def await_verdict(daemon, *causes, evidence="", steady_s=0.3):
    """The verdict, once it has had one of the causes for a while."""
    since_s = began_s = time.monotonic()
    while True:
        verdict, now_s = model_status(daemon)["bottleneck"], time.monotonic()
        if not (verdict and verdict["cause"] in causes and re.search(evidence, verdict["evidence"])):
            since_s = now_s
        elif now_s - since_s >= steady_s:
            return verdict
        assert now_s - began_s < 90, verdict
        time.sleep(0.1)


def await_quiet(daemon):
    await_verdict(daemon, "none", evidence="idle", steady_s=0)


def test_an_idle_model_and_one_short_chat_get_no_verdict(daemon):
    await_quiet(daemon)
    lines = daemon.log().count("bottleneck ")
    greedy(daemon, list(range(10, 200)), 2)
    assert model_status(daemon)["bottleneck"]["cause"] == "none"
    metrics = httpx.get(f"{daemon.url}/metrics", trust_env=False).text
    assert set(re.findall(r"^gpuloom_bottleneck\{.*\} (.*)", metrics, re.MULTILINE)) == {"0.0"}
    await_quiet(daemon)
    assert daemon.log().count("bottleneck ") == lines


def test_one_stream_is_too_few_and_is_logged(daemon):
    with load(daemon, 1, output_tokens=600):
        await_verdict(daemon, "too_few_requests", evidence=r"Only 1 request ran .* GB/s")
        wait_for(lambda: re.search(r"tiny: bottleneck too_few_requests\. .* Send more", daemon.log()))


def test_long_prompts_are_prefill(daemon):
    await_quiet(daemon)
    with load(daemon, 2, prompt_tokens=2000, output_tokens=1):
        await_verdict(daemon, "prefill", evidence="Prefill took")


def test_a_slow_scheduler_is_the_host(daemon):
    await_quiet(daemon)
    with load(daemon, 1), slowed(daemon, "host"):
        await_verdict(daemon, "host", evidence="Scheduling")


def test_the_advised_batch_ends_the_queue(daemon, tiny_folder):
    await_quiet(daemon)
    with load(daemon, 16):
        verdict = await_verdict(daemon, "max_batch_size")
        assert verdict["advice"].endswith("in this model's entry of the config.")
        change = verdict["settings"]
        assert change == {"max_batch_size": 16}
        assert save(daemon, config(tiny_folder, cache_size=4096, **change)) is None
        await_verdict(daemon, "hardware_limit", evidence=" 0 waited")


def test_the_advised_cache_ends_the_queue(daemon, tiny_folder):
    settings = {"max_batch_size": 16, "max_seq_len": 256}
    assert save(daemon, config(tiny_folder, cache_size=256, **settings)) is None
    with load(daemon, 8):
        change = await_verdict(daemon, "cache_full")["settings"]
        assert 8 * 128 <= change["cache_size"] <= 2 * 8 * 128
        assert save(daemon, config(tiny_folder, **settings, **change)) is None
        await_verdict(daemon, "too_few_requests", evidence="Only .* ran at once")
        assert model_status(daemon)["replicas"][0]["waiting"] == 0


def test_a_pipeline_tells_a_slow_stage_from_a_slow_link(daemon, tiny_folder):
    assert save(daemon, config(tiny_folder, devices=2, pipeline_parallel_size=2)) is None
    with load(daemon, 4, output_tokens=30), slowed(daemon, "stage"):
        await_verdict(daemon, "uneven_stage", evidence=r"device 0 computed for \d+%")
    await_quiet(daemon)
    with load(daemon, 4, output_tokens=30), slowed(daemon, "links"):
        verdict = await_verdict(daemon, "link", evidence=r"transport gloo took \d+%")
    assert "`gpu_strategy: compact`" in verdict["advice"]
