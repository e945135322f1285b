"""Streams from a model that recites its replies, and that loads at its first request."""

import json

import httpx
import pytest

from tests.support.daemon import running_daemon
from tests.support.reciting import cue, reciting_config, reply

ARGUMENTS = {"path": "a.txt", "text": "one\ntwo " * 20}
WRITTEN = reply("Saving.", ("save", ARGUMENTS), reasoning="I will save it.").replace("\\n", "\n")
REQUEST = {
    "model": "reciter",
    "messages": [{"role": "user", "content": cue("save")}],
    "tools": [{"type": "function", "function": {"name": "save"}}],
    "temperature": 0,
}


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    config = reciting_config(folder, {"save": [WRITTEN]}, load="on_demand")
    config["network"] = {"sse_ping_interval": 0.02}
    with running_daemon(folder, config, environment={"OMP_NUM_THREADS": "1"}) as daemon:
        yield daemon


def test_a_stream_pings_while_its_model_loads_but_a_quick_refusal_keeps_its_status(reciter):
    """This is the first test, so the model is not loaded yet. The request is refused only once it is."""
    headers = {"Authorization": f"Bearer {reciter.api_key}"}
    body = REQUEST | {"stream": True, "tool_choice": {"function": {"name": "other"}}}
    with httpx.Client(base_url=reciter.url, headers=headers, timeout=120, trust_env=False) as http:
        slow, quick = (http.post("/v1/chat/completions", json=body) for _ in range(2))
    assert (slow.status_code, quick.status_code) == (200, 400)
    *pings, error = slow.text.strip().split("\n\n")
    assert (set(pings), error) == ({": ping"}, f"data: {quick.text}")


def test_a_call_with_raw_line_breaks_is_the_same_whole_and_streamed(reciter):
    with reciter.client() as client:
        whole = client.chat.completions.create(**REQUEST)
        with client.chat.completions.stream(**REQUEST, stream_options={"include_usage": True}) as stream:
            streamed = stream.get_final_completion()
    for answer in (whole, streamed):
        message = answer.choices[0].message
        assert (message.reasoning, message.content) == ("I will save it.\n", "Saving.")
        assert [call.function.arguments for call in message.tool_calls] == [json.dumps(ARGUMENTS)]
        assert (
            0 < answer.usage.completion_tokens_details.reasoning_tokens < answer.usage.completion_tokens / 2
        )
