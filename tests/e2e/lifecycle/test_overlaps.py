"""Things that happen while a change is under way."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.live import (
    config_file,
    config_text,
    hold,
    holdable_daemon,
    load,
    pids,
    refusal,
    single_model,
    stream,
)
from tests.support.serving import model_status, virtual_cpus, wait_for, wait_for_state


def held_stream(daemon, name="a"):
    """Starts a stream and pauses its worker. Returns the stream, and a function that resumes it."""
    running = stream(daemon, 1000, name)
    next(running)
    return running, hold(daemon, pids(daemon)[name][0])


def test_a_request_for_a_model_that_is_unloading_waits_and_loads_it_again(tmp_path, model_dir, ask):
    config = single_model(model_dir, "a", 1, load="on_demand")
    with holdable_daemon(tmp_path, config) as daemon, ThreadPoolExecutor() as pool:
        status, body = refusal(
            lambda: daemon.request("/v1/template/switch", {"model": "a", "name": "absent"})
        )
        assert status == 400 and "no such template" in body

        running, release = held_stream(daemon)
        unload = pool.submit(daemon.request, "/v1/model/unload", {})
        wait_for_state(daemon, "draining")
        later = pool.submit(ask, daemon)
        wait_for(lambda: later.done() or model_status(daemon)["held_requests"])
        release()
        assert "error" not in list(running)[-1]
        assert (unload.result(), later.result()) == (None, "a")


def test_skip_queue_ends_running_requests_and_no_others(tmp_path, model_dir, ask):
    with holdable_daemon(tmp_path, single_model(model_dir, "a", 1)) as daemon:
        running, _ = held_stream(daemon)
        assert load(daemon, "b", skip_queue=True) is None
        assert list(running)[-1]["error"]["message"] == "a was unloaded before this request ended."
        assert ask(daemon) == "b"

        running, _ = held_stream(daemon, "b")
        daemon.request("/v1/model/unload", {"skip_queue": True})
        assert list(running)[-1]["error"]["message"] == "b was unloaded before this request ended."
        assert pids(daemon) == {}


def test_inline_requests_wait_in_a_bounded_queue_and_start_nothing_at_shutdown(tmp_path, model_dir, ask):
    config = single_model(model_dir, "a", 0.1, inline_model_loading=True)
    config["limits"] = {"max_queued_requests": 2, "shutdown_timeout_s": 0}
    with holdable_daemon(tmp_path, config) as daemon, ThreadPoolExecutor() as pool:
        running, _ = held_stream(daemon)
        waiting = [pool.submit(refusal, lambda: ask(daemon, "b"))]
        wait_for_state(daemon, "draining", "a")
        waiting += [pool.submit(refusal, lambda: ask(daemon, "c")) for _ in range(2)]
        (refused,) = wait_for(lambda: [call for call in waiting if call.done()], timeout_s=20)
        assert refused.result()[0] == 429 and "limits.max_queued_requests" in refused.result()[1]

        daemon.process.terminate()
        waiting.remove(refused)
        for status, body in (call.result() for call in waiting):
            assert status == 503 and "shutting down" in body
        assert "shutting down" in list(running)[-1]["error"]["message"]
        assert daemon.process.wait(20) == 0 and "Traceback" not in daemon.log()


@pytest.mark.slow
def test_a_cache_grows_even_if_its_worker_is_restarting_just_then(tmp_path, model_dir, ask):
    config = {"hardware": virtual_cpus(1), "model": {"model_dir": model_dir, "max_seq_len": 2048}}
    config["models"] = [{"model_name": name, "cache_size": 2048} for name in "ab"]
    with holdable_daemon(tmp_path, config, fork_workers=False) as daemon:
        running, release = held_stream(daemon, "b")
        config["models"] = [{"model_name": "a", "cache_size": 4096}]
        config_file(daemon).write_text(config_text(daemon, config))
        wait_for_state(daemon, "draining", "b")
        (first,) = pids(daemon)["a"]
        psutil.Process(first).kill()
        (second,) = wait_for(lambda: set(pids(daemon).get("a", ())) - {first})
        psutil.Process(second).suspend()
        release()
        assert "error" not in list(running)[-1]
        wait_for(lambda: not daemon.status()["config"]["applying"])
        psutil.Process(second).resume()
        assert ask(daemon, "a") == "a"
        assert model_status(daemon, "a")["replicas"][0]["cache_tokens"] == 4096


@pytest.mark.slow
def test_a_change_to_one_model_hides_no_failure_of_another(tmp_path, model_dir, ask):
    for name in "ab":
        shutil.copytree(model_dir / name, tmp_path / "models" / name)
    config = {"hardware": virtual_cpus(1), "model": {"max_seq_len": 2048, "cache_size": 2048}}
    config["models"] = [{"model_name": "a"}, {"model_name": "b"}]
    with holdable_daemon(tmp_path, config) as daemon, ThreadPoolExecutor() as pool:
        shutil.rmtree(tmp_path / "models" / "a")
        psutil.Process(pids(daemon)["a"][0]).kill()
        wait_for(lambda: "Restarting in 1 s" in daemon.log())
        running, release = held_stream(daemon, "b")
        unload = pool.submit(daemon.request, "/v1/model/unload", {"model_name": "b"})
        wait_for_state(daemon, "draining", "b")
        try:
            assert (
                refusal(lambda: daemon.request("/health"))[0] == refusal(lambda: ask(daemon, "a"))[0] == 503
            )
        finally:
            release()
        assert "error" not in list(running)[-1] and unload.result() is None
