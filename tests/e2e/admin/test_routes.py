"""The admin routes that do not restart a model's workers."""

import httpx
import pytest

from tests.support.live import pids

pytestmark = pytest.mark.usefixtures("first")

MESSAGES = [
    {"role": "developer", "content": "a"},
    {"role": "user", "content": [{"type": "text", "text": "b"}]},
]
EXCHANGE = [
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "c"},
]
NEEDS_NO_KEY = {"/health", "/ready", "/metrics", "/.well-known/serviceinfo"}
ANY_KEY_MAY_POST = {
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
    "/v1/token/encode",
    "/v1/token/decode",
}


def get(client, route, **query):
    return client.get(route, params=query).raise_for_status().json()


def post(client, route, **body):
    return client.post(route, json=body).raise_for_status().json()


def test_every_route_asks_for_its_key(daemon, user):
    with httpx.Client(base_url=daemon.url, trust_env=False) as anonymous:
        routes = get(anonymous, "/openapi.json")["paths"]
        assert {"/v1/download", "/v1/model/load", "/props"} <= routes.keys()
        for route, methods in routes.items():
            if route.startswith("/api/"):  # Kobold's are off here
                continue
            for method in methods:
                assert anonymous.request(method, route).status_code == (200 if route in NEEDS_NO_KEY else 401)
            if "post" in methods:
                assert user.post(route).status_code == (400 if route in ANY_KEY_MAY_POST else 401), route


@pytest.mark.parametrize(
    ("headers", "permission"),
    [
        ({}, "api"),
        ({"Authorization": "Bearer {admin}"}, "admin"),
        ({"x-api-key": "{admin}"}, "admin"),
        ({"x-api-key": "{api}", "Authorization": "Bearer {admin}"}, "api"),
        ({"x-admin-key": "{admin}", "x-api-key": "{api}"}, "admin"),
        ({"x-admin-key": "wrong", "x-api-key": "{admin}"}, "api"),
    ],
)
def test_the_first_header_decides_the_permission(daemon, user, headers, permission):
    sent = {name: text.format(api=daemon.api_key, admin=daemon.admin_key) for name, text in headers.items()}
    assert user.get("/v1/auth/permission", headers=sent).json() == {"permission": permission}


@pytest.mark.parametrize("route", ["/v1/models", "/v1/model/list"])
def test_only_an_admin_sees_the_folders(admin, user, route):
    served = ["gpt-3.5-turbo", "first"]
    assert [card["id"] for card in get(user, route)["data"]] == served
    assert [card["id"] for card in get(admin, route)["data"]] == [*served, "damaged", "second", "tuned"]
    assert get(admin, "/v1/models/second")["id"] == "second"


def test_serviceinfo_leads_to_the_api(user):
    api = get(user, "/.well-known/serviceinfo")["api"]["openai"]
    assert get(user, f"{api['relative_url']}/models")["object"] == "list"
    assert user.get(api["documentation"]).status_code == 200


def test_the_card_and_props_give_the_limits_in_force(user):
    card = get(user, "/v1/model")
    parameters = card["parameters"]
    assert card["id"] == "first"
    assert [parameters[key] for key in ("max_seq_len", "cache_size", "max_batch_size")] == [256, 1024, 4]
    assert "messages" in parameters["prompt_template_content"]
    assert get(user, "/props") == {
        "total_slots": 4,
        "chat_template": parameters["prompt_template_content"],
        "default_generation_settings": {"n_ctx": 256},
    }


def test_a_server_with_no_adapter_draft_or_embedding_model_lists_none(admin, user):
    for route in (
        "/v1/loras",
        "/v1/lora/list",
        "/v1/lora",
        "/v1/model/draft/list",
        "/v1/model/embedding/list",
    ):
        assert get(user, route) == {"object": "list", "data": []}
    assert admin.post("/v1/lora/unload").json() is None
    assert admin.get("/v1/model/embedding").status_code == 503
    assert admin.post("/v1/model/embedding/unload").status_code == 503


def test_tokens_are_the_tokenizers_own_and_decode_again(user, tiny_folder):
    from tokenizers import Tokenizer

    text = "naïve 😀 text " * 100  # longer than the context
    expected = Tokenizer.from_file(str(tiny_folder / "tokenizer.json")).encode(text).ids
    assert post(user, "/v1/token/encode", text=text) == {"tokens": expected, "length": len(expected)}
    assert post(user, "/v1/token/encode", text=text, add_bos_token=False)["tokens"] == expected[1:]
    assert post(user, "/v1/token/decode", tokens=expected, decode_special_tokens=False) == {"text": text}

    bos = post(user, "/v1/token/decode", tokens=expected[:1])["text"]
    assert post(user, "/v1/token/encode", text=bos)["tokens"] == expected[:1]
    assert post(user, "/v1/token/encode", text=bos, encode_special_tokens=False)["length"] > 2


@pytest.mark.parametrize("messages", [MESSAGES, [*MESSAGES, *EXCHANGE]], ids=["plain", "with a call"])
def test_messages_count_as_they_do_in_a_chat(user, messages):
    reply = post(user, "/v1/chat/completions", messages=messages, add_generation_prompt=False, max_tokens=1)
    assert post(user, "/v1/token/encode", text=messages)["length"] == reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("route", "body", "reason"),
    [
        ("encode", {"text": 5}, "a string, or a list"),
        ("encode", {"text": [{"role": "robot"}]}, "role"),
        ("encode", {"text": "a" * (2**20 + 1)}, "limit of 1048576"),
        ("decode", {"tokens": [-1]}, "token id -1"),
        ("decode", {"tokens": [10**9]}, "token id 1000000000"),
    ],
    ids=["type", "role", "length", "negative id", "large id"],
)
def test_bad_token_requests(user, route, body, reason):
    reply = user.post(f"/v1/token/{route}", json=body)
    assert reply.status_code == 400
    assert reason in reply.json()["detail"]


def test_templates_switch_under_running_workers(daemon, admin, user):
    workers = pids(daemon)
    assert {"plain", "chatml"} <= set(get(admin, "/v1/templates")["data"])
    assert post(admin, "/v1/template/switch", name="plain") is None
    tokens = post(user, "/v1/token/encode", text=MESSAGES, template_vars={"end": "!"})["tokens"]
    assert post(user, "/v1/token/decode", tokens=tokens, decode_special_tokens=False) == {"text": "a!b!"}

    for name in ("missing", "broken", "../outside"):
        assert admin.post("/v1/template/switch", json={"prompt_template_name": name}).status_code == 400
    assert get(user, "/v1/template/list")["data"] == ["plain"]

    assert admin.post("/v1/template/unload").json() is None
    assert get(user, "/v1/templates")["data"] == []
    refusal = user.post("/v1/chat/completions", json={"messages": MESSAGES}).json()
    assert refusal["error"]["code"] == "no_chat_template"
    post(admin, "/v1/template/switch", name="default")
    assert pids(daemon) == workers


def test_presets_reach_requests(admin, user):
    def tokens_made(**fields):
        return post(user, "/v1/completions", prompt="a", ignore_eos=True, **fields)["usage"][
            "completion_tokens"
        ]

    post(admin, "/v1/sampling/override/switch", preset="short", overrides={"max_tokens": {"override": 9}})
    assert (tokens_made(), tokens_made(max_length=5)) == (3, 5)
    state = {"selected_preset": "short", "overrides": {"max_tokens": {"override": 3}}}
    assert get(user, "/v1/sampling/overrides") == state | {"presets": []}
    assert get(admin, "/v1/sampling/override/list")["presets"] == ["safe_defaults", "sample_preset", "short"]

    post(admin, "/v1/sampling/override/switch", overrides={"max_tokens": {"override": 2, "force": True}})
    bad_values = [
        {"banned_tokens": [10**9]},
        {"stop": ["x"] * 5000},
        {"max_tokens": 10**15},
        {"logprobs": 9999},
    ]
    bad_overrides = [{name: {"override": value} for name, value in each.items()} for each in bad_values]
    for body in ({}, {"preset": "../config"}, *({"overrides": each} for each in bad_overrides)):
        assert admin.post("/v1/sampling/override/switch", json=body).status_code == 400
    assert tokens_made(max_tokens=5) == 2

    post(admin, "/v1/sampling/override/unload")
    assert tokens_made() == 16
