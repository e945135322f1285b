"""Bad input, keys, origins, limits and cancellation on the routes of the Responses API."""

import json

import httpx
import pytest

HELLO = {"input": "Hi"}
ENDLESS = HELLO | {"ignore_eos": True}
USER = {"role": "user", "content": "Hi"}
FUNCTION = {"type": "function", "name": "f"}
HOSTED = {"type": "web_search"}
CALL = {"type": "function_call", "name": "f", "call_id": "1", "arguments": "{}"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}


def custom(definition):
    return {
        "type": "custom",
        "name": "f",
        "format": {"type": "grammar", "syntax": "lark", "definition": definition},
    }


def create(http, body=HELLO, **options):
    return http.post("/v1/responses", json=body, **options)


def each_route(http, response_id, **options):
    url = f"/v1/responses/{response_id}"
    continued = create(http, HELLO | {"previous_response_id": response_id}, **options)
    return [reply.status_code for reply in (continued, http.get(url, **options), http.delete(url, **options))]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [USER, {"role": "user"}]}, "input[1].content"),
        ({"input": [{"role": "tool", "content": ""}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0]"),
        ({"input": [USER, {"type": "compaction", "encrypted_content": "x"}]}, "input[1].type"),
        ({"input": [{"type": "reasoning", "encrypted_content": "gpuloom:é"}]}, "input[0].encrypted_content"),
        ({"tools": [HOSTED, FUNCTION | {"name": "a b"}]}, "tools[1].name"),
        (
            {"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom"}]}]},
            "tools[0].tools[0].name",
        ),
        ({"tools": [custom('start: "(" start ")"')]}, "tools[0].format.definition"),
        ({"tools": [HOSTED, custom("start: /(?=a)/")]}, "tools"),
        ({"tools": [FUNCTION, FUNCTION]}, "tools"),
        ({"tools": [HOSTED], "tool_choice": HOSTED}, "tool_choice.type"),
        ({"tools": [HOSTED], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [FUNCTION], "tool_choice": FUNCTION | {"name": "g"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "n"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"max_output_tokens": 2**30}, "max_output_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"moderation": {"model": "m"}}, "moderation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"n": 2}, "n"),
    ],
)
def test_an_error_names_the_callers_field(http, fields, param):
    reply = create(http, HELLO | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert param in error["message"]


def test_hints_and_what_agents_leave_in_a_history_are_accepted(http):
    history = [
        {"role": "developer", "content": "One."},
        {"role": "developer", "content": "Two."},
        USER,
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAA"},
        {"type": "tool_search_call", "arguments": {"query": "f"}},
        CALL | {"arguments": '{"cut": "of'},
        {"type": "function_call_output", "call_id": "1", "output": [IMAGE]},
        {"role": "developer", "content": "Three."},
    ]
    hints = {
        "truncation": "auto",
        "service_tier": "flex",
        "prompt_cache_key": "k",
        "prompt_cache_retention": "24h",
        "stream_options": {"include_obfuscation": True},
        "text": {"verbosity": "low"},
        "client_metadata": {"a": "b"},
        "background": False,
        "top_logprobs": 0,
    }
    reply = create(http, {"input": history, "tools": [FUNCTION, HOSTED], **hints})
    assert reply.json().get("status") == "completed", reply.text


def test_each_key_has_its_own_store(http):
    response = create(http).json()
    for key, statuses in (
        ("wrong", [401] * 3),
        ("second-key", [400, 404, 404]),
        ("admin-key", [400, 404, 404]),
    ):
        headers = {"Authorization": f"Bearer {key}"}
        assert each_route(http, response["id"], headers=headers) == statuses
        referred = create(http, {"input": [{"id": response["output"][0]["id"]}]}, headers=headers)
        assert referred.status_code == statuses[1]
    assert each_route(http, response["id"]) == [200] * 3


def test_an_untrusted_page_is_refused_when_keys_are_off(http, configure):
    configure(network={"disable_auth": True})
    response_id = create(http).json()["id"]
    assert each_route(http, response_id, headers={"Origin": "http://stranger.test"}) == [403] * 3
    assert each_route(http, response_id) == [200] * 3


def test_limits_count_what_is_recalled(http, configure):
    configure(limits={"max_messages": 50, "max_body_mib": 0.01, "max_stored_responses_mib": 0.1})

    def limit_of(body):
        error = create(http, body).json()["error"]
        return error["param"], error["message"].rpartition("limits.")[2].split()[0]

    assert limit_of({"input": "a" * 11_000}) == (None, "max_body_mib")
    assert limit_of({"input": [USER] * 51}) == ("input", "max_messages")
    first = create(http, {"input": [USER] * 48 + [{"role": "user", "content": "a" * 6000}]}).json()["id"]
    assert limit_of(HELLO | {"previous_response_id": first}) == ("input", "max_messages")
    assert limit_of({"input": "a" * 6000, "previous_response_id": first}) == ("input", "max_body_mib")
    for letter in "bcd":
        newest = create(http, {"input": [{"role": "user", "content": letter}] * 49}).json()["id"]
    assert [http.get(f"/v1/responses/{name}").status_code for name in (first, newest)] == [404, 200]


def test_a_waiting_stream_gets_events_and_a_disconnect_cancels(http):
    def events(stream):
        return (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: "))

    with http.stream("POST", "/v1/responses", json=ENDLESS | {"stream": True}) as running:
        running_events = events(running)
        response_id = next(running_events)["response"]["id"]
        with http.stream("POST", "/v1/responses", json=ENDLESS | {"stream": True}) as queued:
            kinds = [event["type"] for _, event in zip(range(3), events(queued), strict=False)]
        assert kinds == ["response.created", "response.in_progress", "response.in_progress"]
        with pytest.raises(httpx.ReadTimeout):
            create(http, ENDLESS, timeout=httpx.Timeout(30, read=0.3))
    assert create(http, timeout=20).json()["status"] == "completed"
    assert http.get(f"/v1/responses/{response_id}").status_code == 404
