"""What Anthropic's routes do on a daemon with no keys, whose model is small and does not reason."""

import pytest

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/messages/count_tokens"])
def test_an_untrusted_page_is_refused(http_client, route):
    refused = http_client.post(route, json=HI, headers={"Origin": "http://stranger.test"})
    assert (refused.status_code, refused.json()["error"]["type"]) == (403, "permission_error")
    assert http_client.post(route, json=HI, headers={"Origin": "http://friend.test:8000"}).status_code == 200


@pytest.mark.parametrize(
    "thinking", [{"type": "enabled", "budget_tokens": 1024}, {"type": "adaptive"}, {"type": "disabled"}]
)
def test_thinking_may_be_set_for_any_model(http_client, thinking):
    response = http_client.post("/v1/messages", json=HI | {"thinking": thinking})
    assert response.status_code == 200, response.text


def test_a_reply_that_fills_the_context_says_so(http_client):
    def asking(digits):
        return {"messages": [{"role": "user", "content": "1" * digits}], "max_tokens": 50, "ignore_eos": True}

    context = http_client.get("/v1/model").json()["parameters"]["max_seq_len"]
    frame = http_client.post("/v1/messages/count_tokens", json=asking(1)).json()["input_tokens"]
    message = http_client.post("/v1/messages", json=asking(context - frame - 4)).json()
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("model_context_window_exceeded", 5)
