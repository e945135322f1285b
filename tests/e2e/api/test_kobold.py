import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.serving import wait_for

COUNTING = {"prompt": "1, 2, 3, 4,", "temperature": 0, "max_length": 3}
# The random model, with its end tokens banned, goes on for minutes.
ENDLESS = {"model": "bare", "prompt": "a", "use_default_badwordsids": True, "genkey": "KCPP1234"}
# Fields that Kobold's clients send with every request.
USUAL = {
    "n": 1,
    "max_context_length": 4096,
    "rep_pen": 1,
    "rep_pen_range": 320,
    "rep_pen_slope": 0.7,
    "top_p": 1,
    "top_k": 0,
    "top_a": 0,
    "typical": 1,
    "tfs": 1,
    "sampler_order": [6, 0, 1, 3, 4, 2, 5],
    "memory": "",
    "trim_stop": True,
    "dynatemp_range": 0,
    "dynatemp_exponent": 1,
    "banned_tokens": [],
    "logit_bias": {},
    "logprobs": False,
    "grammar": "",
    "quiet": True,
    "stop_sequence": [],
    "use_default_badwordsids": False,
}


@pytest.fixture
def generate(http):
    def generate(route="/api/v1/generate", **fields):
        [result] = http.post(route, json=COUNTING | fields).raise_for_status().json()["results"]
        return result

    return generate


@pytest.mark.parametrize("route", ["/api/v1/generate", "/api/latest/generate"])
def test_the_first_model_answers_as_it_does_a_completion(generate, complete, route):
    assert generate(route, **USUAL) == {
        "text": complete(max_tokens=3).choices[0].text,
        "finish_reason": "length",
    }


def test_a_stream_joins_to_the_whole_text(http, generate):
    body = COUNTING | {"stop_sequence": [" 6"], "max_length": 8}
    events = http.post("/api/extra/generate/stream", json=body).text.strip().split("\n\n")
    chunks = [json.loads(each.removeprefix("event: message\ndata: ")) for each in events if each[0] != ":"]
    assert (
        "".join(chunk["token"] for chunk in chunks) == generate(**body | {"max_length": 0})["text"] == " 5,"
    )
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


@pytest.mark.parametrize(
    ("kobolds", "ours"),
    [
        ({"memory": "a, b, ", "prompt": "c,"}, {"prompt": "a, b, c,"}),
        ({"grammar": 'root ::= "yes" | "no"'}, {"extra": {"grammar_string": 'root ::= "yes" | "no"'}}),
        ({"temperature": 3, "sampler_seed": 5}, {"temperature": 3, "seed": 5}),
        (
            {"temperature": 2, "dynatemp_range": 6, "dynatemp_exponent": 0.1, "sampler_seed": 5},
            {"temperature": 2, "seed": 5, "extra": {"min_temp": 0, "max_temp": 8, "temp_exponent": 0.1}},
        ),
    ],
)
def test_kobold_fields_map_to_completion_fields(generate, complete, kobolds, ours):
    assert generate(**kobolds)["text"] == complete(max_tokens=3, **ours).choices[0].text != " 5,"


@pytest.mark.parametrize(
    "fault",
    [{"n": 2}, {"images": ["AAAA"]}, {"prompt": ["a", "b"]}, {"dynatemp_range": "x"}, {"rep_pen": -1}],
)
def test_an_error_names_the_kobold_field(http, fault):
    response = http.post("/api/extra/generate/stream", json=COUNTING | fault)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fault)


def test_only_its_own_caller_sees_and_aborts_a_generation(http, daemon):
    named = {"genkey": ENDLESS["genkey"]}
    another = {"Authorization": f"Bearer {daemon.admin_key}"}

    def check(**options):
        return http.post("/api/extra/generate/check", json=named, **options).json()["results"]

    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(http.post, "/api/v1/generate", json=ENDLESS)
        [seen] = wait_for(check)
        assert check(headers=another) == []
        assert http.post("/api/extra/abort", json=named, headers=another).json() == {"success": False}
        assert http.post("/api/extra/abort", json=named).json() == {"success": True}
    assert answer.result().json()["results"][0]["text"].startswith(seen["text"])
    assert check() == []
    assert http.post("/api/extra/abort").json() == {"success": False}


def test_only_versions_and_soft_prompts_need_no_key(http):
    paths = http.get("/openapi.json").json()["paths"]
    open_paths = {
        path.rpartition("/")[2]
        for path in paths
        for method in paths[path]
        if path.startswith("/api/")
        and http.request(method, path, headers={"x-api-key": "x"}).status_code != 401
    }
    assert open_paths == {"version", "soft_prompt", "soft_prompts_list"}


def test_what_clients_ask_before_they_generate(http, smol_tokenizer):
    assert http.get("/api/v1/model").json() == {"result": "gpuloom/smol"}
    assert http.get("/api/latest/config/max_context_length").json() == {"value": 512}
    ids = smol_tokenizer.encode("Hello, wörld")
    assert http.post("/api/extra/tokencount", json={"prompt": "Hello, wörld"}).json() == {
        "value": len(ids),
        "ids": ids,
    }
    assert http.get("/.well-known/serviceinfo").json()["api"]["koboldai"]["relative_url"] == "/api"
    choosing = [http.put("/api/v1/config/soft_prompt", json={"value": name}) for name in ("", "poetry")]
    assert [response.status_code for response in choosing] == [200, 400]
