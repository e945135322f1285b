import json
import os
import signal

import anthropic
import httpx
import pytest
from openai.types import Model

from tests.support.daemon import running_daemon


@pytest.fixture(scope="module")
def anonymous(daemon):
    with httpx.Client(base_url=daemon.url, trust_env=False) as anonymous:
        yield anonymous


def test_models_are_listed_by_id_and_alias(client):
    cards = client.models.list().data
    assert [card.id for card in cards] == ["smol", "team/chat", "bare", "tagged"]
    for card in cards:
        Model.model_validate(card.to_dict(), strict=True)
        assert client.models.retrieve(card.id) == card


def test_a_card_gives_the_context_length_in_each_clients_terms(client, daemon):
    tokens = daemon.request("/v1/model?model_name=smol")["parameters"]["max_seq_len"]
    card = client.models.retrieve("team/chat")
    assert (card.max_model_len, card.context_length, card.max_input_tokens) == (tokens,) * 3
    with anthropic.Anthropic(base_url=daemon.url, api_key=daemon.api_key) as other:
        cards = list(other.models.list())
    assert [card.id for card in cards] == [card.id for card in client.models.list()]
    assert anthropic.types.ModelInfo.model_validate(cards[0].to_dict()).max_input_tokens == tokens


def test_health_and_readiness_need_no_key(anonymous):
    assert anonymous.get("/health").raise_for_status().json() == {"status": "healthy", "issues": []}
    assert anonymous.get("/ready").raise_for_status().json() == {"ready": True}


def test_status(daemon):
    status = daemon.status()
    assert status["config"]["error"] is None
    assert {model["id"]: model["state"] for model in status["models"]} == dict.fromkeys(
        ["smol", "bare", "tagged"], "ready"
    )


@pytest.mark.parametrize(
    ("headers", "opens_models", "opens_status"),
    [
        ({}, False, False),
        ({"Authorization": "Bearer"}, False, False),
        ({"Authorization": "Bearer wrong é"}, False, False),
        ({"Authorization": "Basic {api}"}, False, False),
        ({"Authorization": "bearer  {api}"}, True, False),
        ({"Authorization": "Bearer {admin}"}, True, True),
        ({"x-api-key": "{api}"}, True, False),
        ({"x-api-key": "{admin}"}, True, False),
        ({"x-admin-key": "{api}"}, False, False),
        ({"x-admin-key": "{admin}"}, False, True),
        ({"x-api-key": "wrong", "Authorization": "Bearer {admin}"}, False, True),
    ],
)
def test_which_key_opens_which_route(anonymous, daemon, headers, opens_models, opens_status):
    sent = {
        name: value.format(api=daemon.api_key, admin=daemon.admin_key).encode()
        for name, value in headers.items()
    }
    statuses = [anonymous.get(route, headers=sent).status_code for route in ("/v1/models", "/v1/status")]
    assert statuses == [200 if opens else 401 for opens in (opens_models, opens_status)]


def test_every_documented_route_under_v1_needs_a_key(anonymous):
    paths = anonymous.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths if path.startswith("/v1/") for method in paths[path]]
    assert ("post", "/v1/chat/completions") in routes
    for method, path in routes:
        response = anonymous.request(method, path)
        is_anthropics = path.startswith("/v1/messages")
        key, value = ("type", "authentication_error") if is_anthropics else ("code", "invalid_api_key")
        assert (response.status_code, response.json()["error"][key]) == (401, value), path


def test_a_page_of_another_origin_may_call_with_a_key(anonymous):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    response = anonymous.options("/v1/completions", headers={"Origin": "http://localhost:8000", **asking})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "*")


def test_logged_text_cannot_forge_a_line_and_keys_stay_out(complete, http, daemon):
    forgery = "\nFORGED\rFORGED\u2028FORGED\x1b[2K[/bold]"
    logged_before = len(daemon.log())
    http.get("/v1/%0AFORGED", params={"key": daemon.api_key})
    reply = complete(forgery, model="tagged", stop=forgery, max_tokens=1, temperature=0.25)
    log = daemon.log()[logged_before:]
    assert f"{reply.id} prompt: {forgery!r}" in log
    assert "temperature=0.25" in log
    assert "GET '/v1/\\nFORGED' from '127.0.0.1': 404" in log
    assert not any(line.startswith("FORGED") for line in log.splitlines())
    assert daemon.api_key not in log


def test_a_single_model_without_auth_serves_any_name_and_reports_a_dead_worker(tiny_folder, tmp_path):
    config = {"network": {"disable_auth": True}, "model": {"model_name": tiny_folder}}
    body = {"model": "gpt-4", "prompt": "a private prompt", "max_tokens": 1}
    with (
        running_daemon(tmp_path, config) as daemon,
        httpx.Client(base_url=daemon.url, trust_env=False) as http,
    ):
        response = http.post("/v1/completions", json=body, headers={"Origin": "http://localhost:8000"})
        assert response.json()["model"] == "tiny"
        assert "access-control-allow-origin" not in response.headers

        [worker] = http.get("/v1/status").json()["models"][0]["workers"]
        long = body | {"max_tokens": 10**6, "n": 128, "ignore_eos": True, "stream": True}
        with http.stream("POST", "/v1/completions", json=long, timeout=60) as stream:
            lines = filter(None, stream.iter_lines())
            next(lines)
            os.kill(worker["pid"], signal.SIGKILL)
            *_, last = lines
        assert json.loads(last.removeprefix("data: "))["error"]["type"] == "server_error"
        health = http.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "unhealthy")
        assert "private" not in daemon.log()
