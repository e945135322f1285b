import json

import pytest

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BODIES = {
    CHAT: {"model": "tagged", "max_tokens": 2, "messages": [{"role": "user", "content": "Hi"}]},
    TEXT: {"model": "tagged", "max_tokens": 2, "prompt": "Hi"},
}
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}

# The fields of the openai package's request types, less the hints and those that only label a request.
OPENAI_PARAMETERS = {
    TEXT: """model prompt best_of echo frequency_penalty logit_bias logprobs max_tokens n presence_penalty
        seed stop stream stream_options suffix temperature top_p""",
    CHAT: """messages model audio frequency_penalty function_call functions logit_bias logprobs
        max_completion_tokens max_tokens modalities moderation n presence_penalty reasoning_effort
        response_format seed stop stream stream_options temperature tool_choice tools top_logprobs top_p
        verbosity web_search_options""",
}

# SillyTavern sends every sampler that it knows with every request, switched off like this.
SWITCHED_OFF = json.loads("""{
    "min_tokens": 0, "n": 1, "stop": [], "temperature": 0.7, "temperature_last": true, "top_k": -1,
    "top_p": 1, "min_p": 0, "top_a": 0, "tfs": 1, "typical": 1, "typical_p": 1, "skew": 0,
    "smoothing_factor": 0, "repetition_penalty": 1.1, "rep_pen": 1.1, "rep_pen_range": 0,
    "repetition_decay": 0, "frequency_penalty": 0, "dry_multiplier": 0, "dry_base": 1.75,
    "dry_allowed_length": 2, "dry_sequence_breakers": "[\\":\\"]", "xtc_probability": 0,
    "xtc_threshold": 0.1, "mirostat_mode": 0, "mirostat": 0, "mirostat_tau": 5, "add_bos_token": true,
    "ban_eos_token": false, "ignore_eos": false, "skip_special_tokens": true, "custom_token_bans": "",
    "banned_strings": [], "grammar_string": "", "json_schema": {}, "seed": -1, "guidance_scale": 1,
    "negative_prompt": "", "speculative_ngram": false, "adaptive_target": -0.01, "dynatemp_low": 1,
    "dynatemp_high": 1, "max_new_tokens": 2, "n_predict": 2, "api_type": "tabby", "nsigma": 0
}""")

SWITCHED_ON = {
    "suffix": "end",
    "best_of": 3,
    "audio": {"voice": "alloy", "format": "wav"},
    "modalities": ["text", "audio"],
    "moderation": {"model": "m"},
    "web_search_options": {},
    "token_healing": True,
    "loop_detect_window": 800,
    "adaptive_target": 0.5,
    "skew": 1,
    "mirostat": 2,
    "reasoning_budget_tokens": 100,
    "prompt_template": "chatml",
}
HINTS = {
    "prediction": {"type": "content", "content": "x"},
    "store": True,
    "service_tier": "priority",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
    "stream_options": {"include_obfuscation": True},
    "reasoning_effort": "high",
    "verbosity": "low",
    "enable_thinking": True,
}


def error_of(response, status=400):
    assert response.status_code == status, response.text
    body = response.json()
    assert set(body["error"]) == {"message", "type", "param", "code"}
    assert body["detail"] == body["error"]["message"]
    assert len(body["detail"]) < 500
    return body["error"]


def post(http, route, changes):
    # The standard library's encoder writes NaN and lone surrogates, as careless clients do.
    return http.post(route, content=json.dumps(BODIES[route] | changes))


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("route", "changes", "param"),
    [
        (TEXT, {"temperature": -0.1}, "temperature"),
        (TEXT, {"temperature": "0.5"}, "temperature"),
        (TEXT, {"temperature": float("nan")}, "temperature"),
        (TEXT, {"temperature": 10**400}, "temperature"),
        (TEXT, {"top_p": 1.1}, "top_p"),
        (TEXT, {"min_p": float("inf")}, "min_p"),
        (TEXT, {"top_k": -2}, "top_k"),
        (TEXT, {"rep_pen": 0}, "rep_pen"),
        (TEXT, {"presence_penalty": 2.5}, "presence_penalty"),
        (TEXT, {"max_tokens": -1}, "max_tokens"),
        (TEXT, {"max_tokens": True}, "max_tokens"),
        (TEXT, {"max_tokens": 1.5}, "max_tokens"),
        (TEXT, {"min_tokens": 3}, "min_tokens"),
        (TEXT, {"n": 0}, "n"),
        (TEXT, {"n": 129}, "n"),
        (TEXT, {"n": 128, "prompt": ["a"] * 17}, "n"),
        (TEXT, {"seed": 2**64}, "seed"),
        (TEXT, {"logprobs": 21}, "logprobs"),
        (TEXT, {"stream": "yes"}, "stream"),
        (TEXT, {"stream_options": []}, "stream_options"),
        (TEXT, {"model": ["a"]}, "model"),
        (TEXT, {"lora": True}, "lora"),
        (TEXT, {"response_format": {"properties": {"a": {}}}}, "response_format"),
        (TEXT, {"prompt": None}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": [[]]}, "prompt"),
        (TEXT, {"prompt": [1, "a"]}, "prompt"),
        (TEXT, {"prompt": [True]}, "prompt"),
        (TEXT, {"prompt": [5, -1]}, "prompt"),
        (TEXT, {"prompt": [[5], [32064]]}, "prompt"),
        (TEXT, {"prompt": [10**30]}, "prompt"),
        (TEXT, {"prompt": "half \ud83d"}, "prompt"),
        (TEXT, {"stop": ["a", "\udc00"]}, "stop[1]"),
        (TEXT, {"stop": [32064]}, "stop"),
        (TEXT, {"stop": [1.5]}, "stop"),
        (TEXT, {"stop": ["a"] * 257}, "stop"),
        (TEXT, {"stop": "a" * 1025}, "stop"),
        (TEXT, {"logit_bias": {"32064": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {"-1": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {"word": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {"5": 101}}, "logit_bias"),
        (TEXT, {"logit_bias": {"5": float("-inf")}}, "logit_bias.5"),
        (TEXT, {"logit_bias": dict.fromkeys(range(4097), 1)}, "logit_bias"),
        (TEXT, {"banned_tokens": [5] * 4097}, "banned_tokens"),
        (TEXT, {"banned_tokens": [32064]}, "banned_tokens"),
        (TEXT, {"custom_token_bans": "1,x"}, "custom_token_bans"),
        (TEXT, {"allowed_tokens": [32064]}, "allowed_tokens"),
        (TEXT, {"allowed_tokens": [5], "banned_tokens": [5]}, "allowed_tokens"),
        (TEXT, {"typical_p": 1.5}, "typical_p"),
        (TEXT, {"dynatemp_high": 11}, "dynatemp_high"),
        (TEXT, {"xtc_probability": 0.5, "xtc_threshold": 2}, "xtc_threshold"),
        (TEXT, {"dry_multiplier": 1, "dry_base": 0.5}, "dry_base"),
        (TEXT, {"dry_multiplier": 1, "dry_sequence_breakers": "[1]"}, "dry_sequence_breakers"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        (TEXT, {"tools": [TOOL]}, "tools"),
        (TEXT, {"thinking_budget": 100}, "thinking_budget"),
        (CHAT, user(None), "messages[0].content"),
        (CHAT, user(5), "messages[0].content"),
        (CHAT, user([IMAGE]), "messages[0].content[0]"),
        (CHAT, user([{"type": "text"}]), "messages[0].content"),
        (CHAT, user("\ud83d"), "messages[0].content"),
        (CHAT, user("word " * 600), "messages"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
        (CHAT, {"reasoning": {"max_tokens": 5}}, "reasoning.max_tokens"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_value_is_a_400_that_names_it(http, route, changes, param):
    error = error_of(post(http, route, changes))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert param in error["message"] or error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("name", SWITCHED_ON)
def test_a_known_parameter_that_is_not_honoured_is_refused(http, name):
    error = error_of(post(http, CHAT, {name: SWITCHED_ON[name]}))
    assert (error["param"], error["code"]) == (name, "unsupported_parameter")


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize(
    "changes",
    [
        SWITCHED_OFF,
        dict.fromkeys([*SWITCHED_ON, "temperature", "stop", "n", "logit_bias", "stream_options", "logprobs"]),
        {
            "tools": [],
            "tool_choice": "auto",
            "response_format": {"type": "text"},
            "best_of": 1,
            "store": False,
        },
        {"user": "u", "metadata": {"a": "b"}, "num_ctx": 5, "max_tokens": 2.0, "top_k": 10**30},
        HINTS,
    ],
    ids=["sillytavern", "nulls", "openai", "others", "hints"],
)
def test_parameters_that_ask_for_nothing_pass(http, route, changes):
    response = post(http, route, changes)
    assert response.json().get("usage", {}).get("completion_tokens") == 2, response.text


@pytest.mark.parametrize("route", BODIES)
def test_no_parameter_of_openai_that_bears_on_the_answer_goes_unread(http, route):
    nonsense = {"mode": "?", "include_usage": "?"}
    for name in OPENAI_PARAMETERS[route].split():
        assert error_of(post(http, route, {"max_tokens": None, name: nonsense}))["param"].startswith(name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "Hi",}', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "Hi", "seed": ' + b"9" * 5000 + b"}", "more than 500 digits"),
        (b'{"prompt": "Hi", "top_p": 1e999}', "top_p is not a finite number"),
        (b'{"\\ud83d": 1}', "surrogate"),
        (b"[]", "must be a JSON object"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_body_that_is_not_a_json_object(http, content, message):
    assert message in error_of(http.post(TEXT, content=content))["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_from_a_file_saved_on_windows(http, encoding):
    body = json.dumps(BODIES[TEXT] | {"prompt": "é", "echo": True, "max_tokens": 0}, ensure_ascii=False)
    assert http.post(TEXT, content=body.encode(encoding)).json()["choices"][0]["text"] == "é"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit(http, chunked):
    chunks = [b" " * 2**20] * 33
    response = http.post(TEXT, content=iter(chunks) if chunked else b"".join(chunks))
    assert "limits.max_body_mib is 32" in error_of(response, 413)["message"]


def test_unknown_models_routes_and_methods(http):
    assert error_of(post(http, TEXT, {"model": "gpt-4", "stream": True}), 404)["code"] == "model_not_found"
    assert error_of(http.get("/v1/models/gpt-4"), 404)["code"] == "model_not_found"
    error_of(http.get("/v1/nothing"), 404)
    error_of(http.get(TEXT), 405)
