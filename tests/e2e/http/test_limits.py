import json
import socket
from contextlib import ExitStack

import pytest

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = {"role": "user", "content": "Hi"}
BODIES = {TEXT: {"prompt": [5], "max_tokens": 1}, CHAT: {"messages": [HI], "max_tokens": 1}}


def nested(levels):
    return json.loads('{"a":' * levels + "1" + "}" * levels)


def history(*arguments):
    calls = [{"function": {"name": "f", "arguments": json.dumps(each)}} for each in arguments]
    return {"messages": [HI, {"role": "assistant", "tool_calls": calls}]}


def schema_text(levels):
    return {"json_schema": json.dumps({"const": nested(levels - 1)})}


# A key, the value that it is set to, a request that just passes, and one that just does not.
EDGES = [
    ("max_json_depth", 5, TEXT, {"x": nested(4)}, {"x": nested(5)}),
    ("max_json_values", 12, TEXT, {"x": [1] * 4}, {"x": [1] * 5}),
    ("max_json_depth", 8, CHAT, history(nested(8)), history(nested(9))),
    ("max_json_values", 50, CHAT, history({"a": [1] * 47}), history(*[{"a": [1] * 23}] * 2)),
    ("max_schema_depth", 3, TEXT, schema_text(3), schema_text(4)),
    ("max_messages", 2, CHAT, {"messages": [HI] * 2}, {"messages": [HI] * 3}),
    ("max_choices", 130, TEXT, {"n": 130}, {"n": 131.0}),
    ("max_sequences", 4, TEXT, {"prompt": ["a"] * 4}, {"prompt": ["a"] * 5}),
    ("max_sequences", 4, TEXT, {"prompt": [5] * 9, "n": 4}, {"prompt": [[5]] * 2, "n": 3}),
    ("max_request_tokens", 12, TEXT, {"prompt": [5] * 6, "n": 2}, {"prompt": [[5] * 6, [5]], "n": 2}),
    (
        "max_request_tokens",
        12,
        TEXT,
        {"prompt": [5] * 6, "n": 2, "negative_prompt": "a"},
        {"prompt": [5] * 6, "n": 2, "negative_prompt": "a", "cfg_scale": 2},
    ),
    ("max_request_tokens", 4, TEXT, {"n": 2, "stop": "a"}, {"n": 2, "stop": "a", "logit_bias": {"5": 1}}),
    ("max_tokens", 3, CHAT, {"max_tokens": 3}, {"max_tokens": None, "max_completion_tokens": 4}),
    ("max_top_logprobs", 30, TEXT, {"logprobs": 30}, {"logprobs": 31}),
    ("max_top_logprobs", 2, CHAT, {"logprobs": True, "top_logprobs": 2}, {"top_logprobs": 3}),
    ("max_request_logprobs", 12, TEXT, {"logprobs": 2, "n": 2, "max_tokens": 2}, {"logprobs": 12}),
    ("max_stops", 2, TEXT, {"stop": ["a", 5]}, {"stop_sequence": ["a", "b", 5]}),
    ("max_stop_characters", 3, TEXT, {"stop": ["ééé"]}, {"stop": "abcd"}),
    ("max_biased_tokens", 1, TEXT, {"logit_bias": {"5": 1}}, {"logit_bias": {"5": 1, "6": 1}}),
    ("max_biased_tokens", 2, TEXT, {"banned_tokens": [5, 6]}, {"custom_token_bans": "5,6,7"}),
]


def assert_names(response, key, status=400):
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, "limit_exceeded"), error
    assert f"limits.{key} is" in error["message"]


@pytest.mark.parametrize(("key", "value", "route", "within", "over"), EDGES, ids=[edge[0] for edge in EDGES])
def test_a_limit_changes_while_serving_and_is_exact(configure, http_client, key, value, route, within, over):
    configure(limits={key: value})
    assert http_client.post(route, json=BODIES[route] | within).status_code == 200
    assert_names(http_client.post(route, json=BODIES[route] | over), key)


@pytest.mark.parametrize("name", ["response_format", "json_schema", "tools", "functions"])
def test_schema_depth_is_checked_before_its_content(http_client, name):
    assert "max_schema_depth" not in http_client.post(CHAT, json=BODIES[CHAT] | {name: nested(32)}).text
    assert_names(http_client.post(CHAT, json=BODIES[CHAT] | {name: nested(33)}), "max_schema_depth")


@pytest.mark.parametrize("route", [TEXT, "/v1/token/encode"])
@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit_is_exact(configure, http_client, route, chunked):
    configure(limits={"max_body_mib": 0.25})
    content = json.dumps(BODIES[TEXT] | {"text": "a"}).encode().ljust(2**18)
    assert http_client.post(route, content=[content] if chunked else content).status_code == 200
    content += b" "
    assert_names(
        http_client.post(route, content=iter([content]) if chunked else content), "max_body_mib", 413
    )


@pytest.mark.parametrize(
    ("rest", "status", "key"),
    [
        (b"content-length: 9\r\n\r\n{", b"408", b"receive_timeout_s"),
        (b"content-length: 99999\r\n\r\n", b"413", b"max_body_mib"),
        (b"transfer-encoding: chunked\r\n\r\nfffff\r\n" + b" " * 2000, b"413", b"max_body_mib"),
    ],
    ids=["stalled", "announced", "chunked"],
)
def test_a_body_is_refused_without_waiting_for_its_end(configure, http_client, rest, status, key):
    configure(limits={"receive_timeout_s": 0.5, "max_body_mib": 0.001})
    with socket.create_connection(
        (http_client.base_url.host, http_client.base_url.port), timeout=20
    ) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nconnection: close\r\n" + rest)
        reply = client.makefile("rb").read()
    assert (reply[9:12], key in reply) == (status, True)


def test_an_absurd_max_tokens(http_client):
    for absurd in (2**24 + 1, 1e300, 10**400):
        assert_names(http_client.post(TEXT, json=BODIES[TEXT] | {"max_tokens": absurd}), "max_tokens")


def test_a_huge_prompt_is_refused_after_a_part_of_it(http_client):
    error = http_client.post(TEXT, json={"prompt": "word " * 6_000_000}).json()["error"]
    assert (error["code"], "max_seq_len" in error["message"]) == ("context_length_exceeded", True)
    assert int(error["message"].partition("more than ")[2].split()[0]) <= 2**18


def test_a_full_queue_is_a_429(configure, http_client):
    configure(limits={"max_queued_requests": 3})
    long = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with ExitStack() as open_streams:
        replies = [open_streams.enter_context(http_client.stream("POST", TEXT, json=long)) for _ in range(5)]
        assert [reply.status_code for reply in replies] == [200] * 4 + [429]
        assert int(replies[-1].headers["retry-after"]) > 0
        assert b"limits.max_queued_requests" in replies[-1].read()


def test_large_bodies_share_a_budget_and_small_ones_pass_it(configure, http_client):
    configure(limits={"max_body_mib": 0.25})
    long = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "stream": True}
    small = json.dumps(long).encode()
    large = small.ljust(2**18)  # 192 KiB of it count, toward 4 MiB
    for _ in range(2):  # the second round finds all of the budget back
        with ExitStack() as streams:
            bodies = [large] * 22 + [small]
            *taken, refused, last = [
                streams.enter_context(http_client.stream("POST", TEXT, content=b)) for b in bodies
            ]
            assert [reply.status_code for reply in (*taken, last, refused)] == [200] * 22 + [429]
            assert int(refused.headers["retry-after"]) > 0 and b"limits.max_body_mib" in refused.read()
        assert (
            http_client.post(TEXT, json=BODIES[TEXT]).status_code == 200
        )  # it runs once the others are gone


def test_a_reader_that_falls_far_behind_loses_nothing(configure, http_client):
    configure(model={"max_batch_size": 32})
    body = BODIES[CHAT] | {"n": 32, "max_tokens": 200, "logprobs": 20, "logit_bias": {"100": 100}}
    texts, scores = [""] * 32, [0] * 32
    with http_client.stream("POST", CHAT, json=body | {"stream": True}) as stream:
        # Its 10 MB fill the socket's buffers while the same work is done once more, unhindered.
        whole = http_client.post(CHAT, json=body).json()["choices"]
        for line in stream.iter_lines():
            for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
                texts[choice["index"]] += choice["delta"].get("content", "")
                scores[choice["index"]] += len(choice["logprobs"]["content"]) if choice["logprobs"] else 0
    assert (texts, scores) == ([choice["message"]["content"] for choice in whole], [200] * 32)
