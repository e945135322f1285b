"""Workers that die, freeze or run out of memory, and a daemon that is told to stop."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.daemon import running_daemon
from tests.support.live import hold, holdable_daemon, load, logprobs_of, pids, refusal, single_model, stream
from tests.support.serving import greedy, model_status, virtual_cpus, wait_for, wait_for_state, with_faults


def served(daemon):
    return [replica["served"] for replica in model_status(daemon)["replicas"]]


def test_killing_one_of_two_replicas_fails_only_its_started_requests(tmp_path, model_dir, ask, author):
    with (
        holdable_daemon(tmp_path, single_model(model_dir, "a", 1, 1)) as daemon,
        ThreadPoolExecutor(4) as pool,
    ):
        killed, survivor = map(psutil.Process, pids(daemon)["a"])
        started, releases = [], []
        for worker in (killed, survivor):
            started.append((running := stream(daemon, 1000), next(running)))
            releases.append(hold(daemon, worker.pid))
        unstarted = [pool.submit(ask, daemon) for _ in range(4)]
        wait_for(lambda: served(daemon) == [3, 3])
        killed.kill()
        assert "its worker was killed" in list(started[0][0])[-1]["error"]["message"]
        assert daemon.request("/health")["status"] == "healthy"
        releases[1]()
        assert author([started[1][1], *started[1][0]]) == "a"
        assert [request.result() for request in unstarted] == ["a"] * 4

        wait_for(lambda: all(replica["serving"] for replica in model_status(daemon)["replicas"]))
        assert [replica["restarts"] for replica in model_status(daemon)["replicas"]] == [1, 0]
        assert pids(daemon)["a"][1] == survivor.pid and model_status(daemon)["error"] is None


def test_a_lone_frozen_worker_is_replaced_while_requests_wait(tmp_path, model_dir, ask):
    config = single_model(model_dir, "a", 1)
    config["hardware"]["step_timeout_s"] = 600
    with running_daemon(tmp_path, config, fork_workers=False) as daemon, ThreadPoolExecutor(2) as pool:
        (worker,) = map(psutil.Process, pids(daemon)["a"])
        worker.suspend()
        early = pool.submit(ask, daemon)
        assert "is frozen" in wait_for_state(daemon, "failed", timeout_s=30)["error"]
        assert refusal(lambda: daemon.request("/health"))[0] == 503
        assert (pool.submit(ask, daemon).result(), early.result()) == ("a", "a")
        assert daemon.request("/health")["status"] == "healthy" and not worker.is_running()


@pytest.mark.slow
@pytest.mark.parametrize(("state", "error"), [("asleep", "is frozen"), ("computing", "step_timeout_s")])
def test_a_silent_worker_is_frozen_only_if_it_does_nothing(tmp_path, model_dir, state, error):
    config = single_model(model_dir, "a", 1)
    config["hardware"]["step_timeout_s"] = 15
    with holdable_daemon(tmp_path, config) as daemon:
        running = stream(daemon, 8000)
        next(running)
        (pid,) = pids(daemon)["a"]
        (tmp_path / f"hold-{pid}.{state}").touch()
        hold(daemon, pid)
        assert error in list(running)[-1]["error"]["message"]


@pytest.mark.slow
def test_restarts_back_off_and_requests_do_not_wait_after_one_has_failed(tmp_path, model_dir, ask):
    folder = shutil.copytree(model_dir / "a", tmp_path / "models" / "a")
    with running_daemon(tmp_path, single_model(folder.parent, "a", 1)) as daemon:
        folder.rename(away := tmp_path / "away")
        psutil.Process(pids(daemon)["a"][0]).kill()
        wait_for(lambda: "Restarting in 2 s" in daemon.log())
        assert "Restarting in 0.5 s" in daemon.log() and "Restarting in 1 s" in daemon.log()
        status, body = refusal(lambda: ask(daemon))
        assert status == 503 and "weight reading failed" in body
        away.rename(folder)
        wait_for_state(daemon, "ready")
        assert ask(daemon) == "a"
        shutil.copytree(model_dir / "broken", folder, dirs_exist_ok=True)
        assert "failed on device 0" in load(daemon, "a")


@pytest.mark.slow
def test_a_request_that_kills_every_worker_is_given_up(tmp_path, model_dir, ask):
    environment = with_faults(long_prompts="crash")
    with running_daemon(tmp_path, single_model(model_dir, "a", 1), environment=environment) as daemon:
        status, body = refusal(lambda: greedy(daemon, [5] * 500, 1))
        assert status == 503 and "its worker" in body
        assert ask(daemon) == "a" and model_status(daemon)["replicas"][0]["restarts"] == 3


def test_running_out_of_memory_costs_one_request(tmp_path, model_dir):
    environment = with_faults(long_prompts="exhaust memory")
    with running_daemon(tmp_path, single_model(model_dir, "a", 1), environment=environment) as daemon:
        workers, expected = pids(daemon), logprobs_of(list(stream(daemon, 600)))
        bystander = stream(daemon, 600)
        first = next(bystander)
        status, body = refusal(lambda: greedy(daemon, [5] * 500, 1))
        assert status == 503 and "ran out of memory" in body
        assert logprobs_of([first, *bystander]) == pytest.approx(expected, abs=1e-3)
        assert pids(daemon) == workers


@pytest.mark.parametrize("in_time", [True, False])
def test_sigterm_drains_within_its_deadline(tmp_path, model_dir, author, in_time):
    config = single_model(model_dir, "a", 1) | {"limits": {"shutdown_timeout_s": 60 if in_time else 0.5}}
    with holdable_daemon(tmp_path, config) as daemon:
        (worker,) = map(psutil.Process, pids(daemon)["a"])
        running = stream(daemon, 1000)
        first = next(running)
        release = hold(daemon, worker.pid)
        daemon.process.terminate()
        wait_for(lambda: "Stopping" in daemon.log())
        if in_time:
            release()
            assert author([first, *running]) == "a"
        else:
            assert "shutting down" in list(running)[-1]["error"]["message"]
        assert daemon.process.wait(20) == 0 and not worker.is_running()
        assert "Traceback" not in daemon.log()


def test_sigterm_during_a_load_leaves_nothing(tmp_path, model_dir):
    with running_daemon(
        tmp_path, single_model(model_dir, "a", 1), wait_ready=False, fork_workers=False
    ) as daemon:
        worker = psutil.Process(wait_for(lambda: pids(daemon).get("a"))[0])
        daemon.process.terminate()
        assert daemon.process.wait(20) == 0 and not worker.is_running()
        assert "Traceback" not in daemon.log()


@pytest.mark.slow
def test_a_restart_that_the_system_refuses_is_tried_again(tmp_path, tiny_folder):
    (scratch := tmp_path / "scratch").mkdir()
    config = {"model": {"model_name": tiny_folder}, "hardware": virtual_cpus(1)}
    with running_daemon(tmp_path, config, environment={"TMPDIR": str(scratch)}) as daemon:
        before = greedy(daemon, [5, 6, 7], 4)["text"]
        shutil.rmtree(scratch)
        psutil.Process(model_status(daemon)["workers"][0]["pid"]).kill()
        wait_for(lambda: "No such file" in (model_status(daemon)["error"] or ""))
        assert "No such file" in load(daemon, str(tiny_folder))  # its workers are kept, but they are down
        scratch.mkdir()
        wait_for_state(daemon, "ready")
        assert greedy(daemon, [5, 6, 7], 4)["text"] == before
