"""Config keys that change how the HTTP layer responds, switched while it serves."""

import os

import psutil

from tests.support.daemon import running_daemon
from tests.support.serving import model_status


def test_kobolds_routes_answer_only_while_they_are_listed(configure, http_client):
    response = http_client.get("/api/extra/version")
    assert (response.status_code, "network.api_servers" in response.text) == (404, True)
    configure(network={"api_servers": ["Kobold"]})
    assert http_client.get("/api/extra/version").json()["result"] == "KoboldCpp"
    assert http_client.get("/v1/models").status_code == 200


def test_with_streaming_disabled_a_stream_is_answered_whole(configure, http_client):
    body = {"prompt": "a", "max_tokens": 3, "ignore_eos": True, "stream": True}
    assert http_client.post("/v1/completions", json=body).text.endswith("data: [DONE]\n\n")
    configure(developer={"disable_request_streaming": True})
    assert http_client.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 3


def test_priority_waits_for_a_restart(configure, open_daemon):
    configure(developer={"realtime_process_priority": True})
    assert open_daemon.status()["config"]["restart_needed"] == ["developer.realtime_process_priority"]


def test_priority_reaches_the_workers_or_is_warned_of(tiny_folder, tmp_path):
    config = {"model": {"model_name": tiny_folder}, "developer": {"realtime_process_priority": True}}
    with running_daemon(tmp_path, config, fork_workers=False) as daemon:
        pids = [daemon.process.pid, model_status(daemon)["workers"][0]["pid"]]
        expected = os.nice(0) if "needs root or CAP_SYS_NICE" in daemon.log() else -10
        assert [psutil.Process(pid).nice() for pid in pids] == [expected] * 2
