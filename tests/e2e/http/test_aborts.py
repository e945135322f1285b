"""Requests that are aborted, because the client disconnects or the daemon shuts down."""

import asyncio
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import pytest

from tests.support.daemon import running_daemon

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


def engine(daemon):
    [replica] = daemon.status()["models"][0]["replicas"]
    return replica


async def send_and_disconnect(session, rng, kind):
    """Returns how far the request had come when its client left."""
    prompt = [7] * rng.choice([0, 64]) + rng.choices(range(3, 1000), k=rng.choice([1, 20, 600]))
    body = {"prompt": prompt, "n": rng.choice([1, 1, 3]), "stream": kind != "whole"} | ENDLESS
    if kind == "stays":
        body |= {"max_tokens": 4, "stream": rng.random() < 0.5}
    reached = "no reply"
    try:
        async with (
            asyncio.timeout(rng.uniform(0, 0.3) if kind in ("hurried", "whole") else 300),
            session.post("/v1/completions", json=body) as response,
        ):
            assert response.status == 200
            reached = "no token"
            if kind == "stays":
                assert b'"finish_reason":"length"' in await response.read()
                return "finished"
            for _ in range(rng.randint(1, 10) if kind == "reads" else 10**6):
                await response.content.readuntil(b"\n\n")
                reached = "mid-stream"
    except TimeoutError:
        assert kind in ("hurried", "whole")
    return reached


async def disconnect_during_prefill(session, rng, daemon):
    """On an idle engine, a running request that has produced no token is still in prefill."""
    body = {"prompt": rng.choices(range(3, 1000), k=6000), "stream": True} | ENDLESS
    async with session.post("/v1/completions", json=body) as response:
        while not (await asyncio.to_thread(engine, daemon))["running"]:
            pass
        return "mid-stream" if response.content.total_bytes else "mid-prefill"


def wait_until_idle(daemon):
    deadline_s = time.monotonic() + 20
    while any((replica := engine(daemon))[key] for key in ("used_cache_tokens", "running", "waiting")):
        assert time.monotonic() < deadline_s, replica
        time.sleep(0.05)


@pytest.mark.slow
def test_500_requests_with_random_disconnects_leak_no_kv_blocks(tiny_folder, tmp_path):
    model = {"model_name": tiny_folder, "max_batch_size": 4, "chunk_size": 64, "cache_size": 8192}
    endings, max_waiting = Counter(), 0

    async def client(session, numbers):
        for number in numbers:
            rng = random.Random(number)
            endings[
                await send_and_disconnect(session, rng, rng.choice(["hurried", "whole", "reads", "stays"]))
            ] += 1

    async def run_clients(daemon):
        nonlocal max_waiting
        async with aiohttp.ClientSession(daemon.url, headers={"x-api-key": daemon.api_key}) as session:
            for number in range(20):
                endings[await disconnect_during_prefill(session, random.Random(number), daemon)] += 1
                await asyncio.to_thread(wait_until_idle, daemon)
            clients = asyncio.gather(*(client(session, range(first, 480, 12)) for first in range(12)))
            while not (await asyncio.wait([clients], timeout=0.1))[0]:
                max_waiting = max(max_waiting, (await asyncio.to_thread(engine, daemon))["waiting"])
            await clients

    with running_daemon(tmp_path, {"model": model}, environment=ONE_THREAD) as daemon:
        asyncio.run(run_clients(daemon))
        wait_until_idle(daemon)
        # This needs every block of the KV cache, whatever the counters say.
        whole_cache = daemon.request("/v1/completions", {"prompt": [9] * 8191, "max_tokens": 1})
        assert whole_cache["usage"]["total_tokens"] == 8192
        assert "Traceback" not in daemon.log()
    print(endings, max_waiting)
    assert endings.total() == 500
    assert set(endings) == {"no reply", "no token", "mid-prefill", "mid-stream", "finished"}
    assert max_waiting > 0


def test_replies_end_cleanly_when_the_daemon_shuts_down(tiny_folder, tmp_path):
    config = {"model": {"model_name": tiny_folder}, "limits": {"shutdown_timeout_s": 0.3}}
    body = {"prompt": "a", "n": 16} | ENDLESS
    with (
        running_daemon(tmp_path, config, environment=ONE_THREAD) as daemon,
        httpx.Client(
            base_url=daemon.url, headers={"x-api-key": daemon.api_key}, timeout=60, trust_env=False
        ) as http,
        ThreadPoolExecutor(1) as pool,
    ):
        whole = pool.submit(http.post, "/v1/completions", json=body)
        with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as stream:
            while engine(daemon)["served"] < 32:
                time.sleep(0.02)
            daemon.process.terminate()
            *_, last = filter(None, stream.iter_lines())  # httpx raises if the body is cut short
        assert json.loads(last.removeprefix("data: "))["error"]["type"] == "server_error"
        assert whole.result().status_code == 503
        assert daemon.process.wait(20) == 0
        assert "Traceback" not in daemon.log()
