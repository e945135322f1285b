"""The `bare` model runs one request at a time, so one that is not aborted would block it for minutes."""

import httpx
import pytest

ENDLESS = {"model": "bare", "prompt": "a", "max_tokens": 65000, "ignore_eos": True, "n": 100}


def assert_the_model_is_free(http):
    reply = http.post("/v1/completions", json=ENDLESS | {"max_tokens": 1, "n": 1}, timeout=30)
    assert reply.json()["usage"]["completion_tokens"] == 1


def start_stream(http):
    return http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True})


def abandon_unstreamed_request(http):
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/completions", json=ENDLESS, timeout=httpx.Timeout(30, read=0.5))


def test_a_disconnect_aborts_a_running_stream(http):
    with start_stream(http) as running:
        assert next(running.iter_lines()).startswith(("data: {", ": ping"))
    assert_the_model_is_free(http)


def test_a_disconnect_aborts_an_unstreamed_request(http):
    abandon_unstreamed_request(http)
    assert_the_model_is_free(http)


def test_a_queued_stream_is_pinged_and_a_disconnect_aborts_it(http, daemon):
    with start_stream(http) as running:
        lines = running.iter_lines()
        next(lines)
        with start_stream(http) as queued:
            assert next(queued.iter_lines()) == ": ping"
        abandon_unstreamed_request(http)
    assert_the_model_is_free(http)
    assert "Traceback" not in daemon.log()


def test_a_stop_string_aborts_the_sequence_in_the_engine(http):
    hello = {"22557": 100}
    body = ENDLESS | {"logit_bias": hello, "stop": "Hello", "n": 20}
    assert http.post("/v1/completions", json=body, timeout=30).json()["usage"]["completion_tokens"] == 20
