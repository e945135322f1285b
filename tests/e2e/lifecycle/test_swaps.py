"""Whatever is swapped, a client notices no more than a wait."""

from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import psutil
import pytest

from tests.support.daemon import running_daemon
from tests.support.live import (
    config_file,
    config_text,
    hold,
    holdable_daemon,
    load,
    logprobs_of,
    pids,
    refusal,
    repeating,
    save,
    single_model,
    stream,
)
from tests.support.serving import model_status, virtual_cpus, wait_for, wait_for_state

ONE_COPY_GIB = 0.1  # holds one tiny model, whose overhead is about 60 MiB


def single(model_dir, name, *memory_gib, **settings):
    return single_model(model_dir, name, *memory_gib, max_batch_size=16, **settings)


def states(daemon):
    return {model["id"]: model["state"] for model in daemon.status()["models"]}


@pytest.mark.slow
@pytest.mark.parametrize("memory_gib", [[1], [ONE_COPY_GIB]], ids=["side by side", "one after the other"])
def test_16_clients_stream_through_10_swaps(tmp_path, model_dir, ask, memory_gib):
    swaps = [("file", "b"), ("api", "c"), ("api", "a"), ("file", "c"), ("api", "broken")]
    swaps += [("file", "a"), ("api", "b"), ("file", "c"), ("file", "b"), ("api", "a")]
    with running_daemon(tmp_path, single(model_dir, "a", *memory_gib)) as daemon:
        serving = "a"
        with repeating(16, lambda: ask(daemon)) as answers:
            for way, name in swaps:
                config = single(model_dir, name, *memory_gib)
                error = save(daemon, config) if way == "file" else load(daemon, name)
                assert (error is None) == (name != "broken"), error
                serving = serving if error else name
                assert ask(daemon) == serving and states(daemon) == {serving: "ready"}
                wait_for(lambda serving=serving: answers[-16:] == [serving] * 16)
        print(f"{len(answers)} streams, none failed")
        assert len(daemon.child_processes()) == 1


def test_with_memory_for_both_the_old_serves_until_the_new_is_ready_and_then_finishes(
    tmp_path, model_dir, ask, author
):
    with (
        holdable_daemon(tmp_path, single(model_dir, "a", 1), fork_workers=False) as daemon,
        ThreadPoolExecutor() as pool,
    ):
        (old_worker,) = map(psutil.Process, pids(daemon)["a"])
        running = stream(daemon, 1000)
        first = next(running)
        release = hold(daemon, old_worker.pid)
        swap = pool.submit(load, daemon, "b")
        wait_for(lambda: states(daemon) == {"a": "ready", "b": "loading"})
        wait_for(lambda: states(daemon) == {"a": "draining", "b": "ready"})
        assert ask(daemon) == ask(daemon, "a") == "b" and not swap.done()
        release()
        assert author([first, *running]) == "a"
        assert swap.result() is None and not old_worker.is_running()


def test_without_memory_for_both_requests_wait_in_a_bounded_queue_and_a_failure_brings_the_old_back(
    tmp_path, model_dir, ask, author
):
    config = single(model_dir, "a", ONE_COPY_GIB) | {"limits": {"max_queued_requests": 2}}
    with holdable_daemon(tmp_path, config) as daemon, ThreadPoolExecutor(8) as pool:
        (old_worker,) = map(psutil.Process, pids(daemon)["a"])
        running = stream(daemon, 1000)
        first = next(running)
        release = hold(daemon, old_worker.pid)
        swap = pool.submit(save, daemon, config | single(model_dir, "broken", ONE_COPY_GIB))
        wait_for(lambda: states(daemon) == {"a": "draining", "broken": "loading"})
        waiting = [pool.submit(ask, daemon, name) for name in ("a", "any")]
        wait_for(lambda: model_status(daemon, "broken")["held_requests"] == 2)
        status, body = refusal(lambda: ask(daemon))
        assert status == 429 and "limits.max_queued_requests" in body
        assert list(pids(daemon)) == ["a"] and daemon.request("/health")["status"] == "healthy"

        release()
        assert author([first, *running]) == "a"
        assert "not finite" in swap.result()
        assert [request.result() for request in waiting] == ["a", "a"]
        assert states(daemon) == {"a": "ready"}


@pytest.mark.slow
def test_replicas_roll_one_at_a_time(tmp_path, model_dir, ask):
    def config(name):
        return single(model_dir, name, *[ONE_COPY_GIB] * 3, id="chat", gpu_strategy="replicas")

    def counts():
        model = model_status(daemon)
        return sum(replica["serving"] for replica in model["replicas"]), len(model["workers"])

    with running_daemon(tmp_path, config("a")) as daemon:
        with repeating(1, counts) as seen, repeating(4, lambda: ask(daemon)) as answers:
            assert save(daemon, config("b")) is None
        assert min(serving for serving, _ in seen) == 2 and max(workers for _, workers in seen) == 3
        assert len(list(groupby(answers))) > 2, "old and new never served together"
        assert {ask(daemon) for _ in range(3)} == {"b"}

        before = pids(daemon)["chat"]
        fewer = config("b")
        fewer["model"]["gpus"] = [0, 1]
        assert save(daemon, fewer) is None and pids(daemon)["chat"] == before[:2]


@pytest.mark.parametrize("strategy", ["tensor", pytest.param("layers", marks=pytest.mark.slow)])
def test_a_second_model_shrinks_a_kv_cache_under_a_running_stream(tmp_path, model_dir, ask, author, strategy):
    alone = {
        "hardware": virtual_cpus(0.2, 0.2, link_route="host"),
        "model": {"model_dir": model_dir},
        "models": [{"model_name": "a", "gpu_strategy": strategy}],
    }
    together = alone | {"models": [*alone["models"], {"model_name": "b", "gpus": [1]}]}

    def cache_tokens():
        return model_status(daemon, "a")["replicas"][0]["cache_tokens"]

    with running_daemon(tmp_path, alone) as daemon:
        workers, whole, expected = (
            pids(daemon)["a"],
            cache_tokens(),
            logprobs_of(list(stream(daemon, 300, "a"))),
        )
        with repeating(2, lambda: logprobs_of(list(stream(daemon, 300, "a")))) as answers:
            assert save(daemon, together) is None
            assert cache_tokens() < whole / 2 and ask(daemon, "b") == "b"
            daemon.request("/v1/model/unload", {"model_name": "b"})
            assert cache_tokens() == whole
        assert all(answer == pytest.approx(expected, abs=1e-3) for answer in answers)
        assert pids(daemon) == {"a": workers}


def test_a_stream_that_outlasts_the_drain_is_told_why(tmp_path, model_dir):
    config = single(model_dir, "a", 1) | {"limits": {"drain_timeout_s": 0.2}}
    with holdable_daemon(tmp_path, config) as daemon:
        (worker,) = map(psutil.Process, pids(daemon)["a"])
        running = stream(daemon, 8000)
        next(running)
        hold(daemon, worker.pid)
        daemon.request("/v1/model/unload", {})
        assert not worker.is_running() and states(daemon) == {"a": "unloaded"}
        assert "limits.drain_timeout_s" in list(running)[-1]["error"]["message"]
        assert refusal(lambda: list(stream(daemon, 1)))[0] == 503
        assert daemon.request("/health")["status"] == "healthy"


@pytest.mark.slow
def test_the_newest_save_cuts_a_stuck_load_short(tmp_path, model_dir, ask):
    with running_daemon(tmp_path, single(model_dir, "a", ONE_COPY_GIB), fork_workers=False) as daemon:
        config_file(daemon).write_text(config_text(daemon, single(model_dir, "b", ONE_COPY_GIB)))
        stuck = psutil.Process(wait_for(lambda: pids(daemon).get("b"))[0])
        stuck.suspend()
        config_file(daemon).write_text("model: [")
        wait_for(lambda: daemon.status()["config"]["error"])
        assert stuck.is_running()
        assert save(daemon, single(model_dir, "c", ONE_COPY_GIB)) is None
        assert ask(daemon) == "c" and states(daemon) == {"c": "ready"} and not stuck.is_running()


@pytest.mark.slow
def test_a_model_that_failed_at_the_start_blocks_no_edit(tmp_path, model_dir, ask):
    config = {"model": {"model_dir": model_dir}, "models": [{"model_name": "broken"}, {"model_name": "a"}]}
    with running_daemon(tmp_path, config, wait_ready=False) as daemon:
        wait_for_state(daemon, "failed", "broken")
        assert ask(daemon, "a") == "a" and refusal(lambda: ask(daemon, "broken"))[0] == 503
        config["models"][1]["aliases"] = ["first"]
        assert save(daemon, config) is None and ask(daemon, "first") == "a"
        config["models"][0] = {"model_name": "b", "id": "broken"}
        assert save(daemon, config) is None and ask(daemon, "broken") == "b"
        assert daemon.request("/ready") == {"ready": True}
