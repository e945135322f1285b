"""Two keys on one real daemon: turns, counted in the worker's steps, and their prefix caches."""

import json
import random
import shutil
from contextlib import ExitStack

import httpx
import pytest
import yaml

from tests.support.daemon import running_daemon
from tests.support.live import save, single_model
from tests.support.serving import model_status, wait_for, with_faults

ANN, BO = "ann-" + "a" * 28, "bo-" + "b" * 29


@pytest.fixture(scope="module")
def config(tiny_folder, tmp_path_factory):
    """Pooling the last token can reuse a prefix, which a mean over all tokens cannot."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("models") / "tiny")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "lasttoken"}')
    model = single_model(folder.parent, "tiny", 0.5, max_batch_size=4, max_seq_len=4096)
    return model | {"network": {"api_servers": ["oai", "kobold"]}}


@pytest.fixture(scope="module")
def daemon(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    (folder / "api_tokens.yml").write_text(yaml.safe_dump({"api_key": [ANN, BO], "admin_key": "c" * 32}))
    with running_daemon(folder, config, environment=with_faults(records_steps=True)) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def http(daemon):
    with httpx.Client(base_url=daemon.url, timeout=120, trust_env=False) as client:
        yield client


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def replica(daemon):
    return model_status(daemon)["replicas"][0]


def chat_body(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 4}


@pytest.mark.parametrize(
    ("key", "batches"),
    [(BO, [256]), (ANN, [256]), (BO, [1100, 1100])],
    ids=["another key's 256 prompts", "its own key's 256 prompts", "another key's two requests of 1,100"],
)
def test_a_chat_is_admitted_within_a_few_steps_beside(daemon, http, key, batches):
    steps_file = daemon.log_file.with_name("steps.jsonl")
    with ExitStack() as streams:
        for size in batches:
            body = {"prompt": [[5, 6]] * size, "max_tokens": 4000, "ignore_eos": True, "stream": True}
            reply = streams.enter_context(
                http.stream("POST", "/v1/completions", json=body, headers=bearer(ANN))
            )
            assert reply.status_code == 200
        wait_for(lambda: (replica(daemon)["running"], replica(daemon)["waiting"]) == (4, sum(batches) - 4))
        before = steps_file.read_text().count("\n")
        assert http.post("/v1/chat/completions", json=chat_body("Hi"), headers=bearer(key)).status_code == 200
        log = steps_file.read_text()
    wait_for(lambda: not replica(daemon)["running"] + replica(daemon)["waiting"])

    first, *steps = map(json.loads, log.split("\n")[before - 1 : -1])
    (chat,) = {tuple(group) for step in steps for group in step["running"] if group not in first["waiting"]}
    assert sum(list(chat) in step["waiting"] for step in steps) <= 2
    assert all(len(step["running"]) > 1 for step in steps if list(chat) in step["running"])
    assert ANN not in log and BO not in log


BODIES = {
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/chat/completions": chat_body,
    "/v1/messages": lambda text: chat_body(text) | {"model": "tiny"},
    "/v1/responses": lambda text: {"model": "tiny", "input": text, "max_output_tokens": 16},
    "/api/v1/generate": lambda text: {"prompt": text, "max_length": 1},
    "/v1/embeddings": lambda text: {"model": "tiny", "input": text},
}


@pytest.fixture
def is_hit(daemon, http, request):
    text = random.Random(request.node.name).randbytes(100).hex()

    def is_hit(route, key, **fields):
        before = replica(daemon)["reused_tokens"]
        http.post(route, json=BODIES[route](text) | fields, headers=bearer(key)).raise_for_status()
        return replica(daemon)["reused_tokens"] - before >= 96

    return is_hit


@pytest.mark.parametrize("route", BODIES)
def test_a_prefix_is_reused_only_with_the_same_key_and_salt(is_hit, route):
    for expected in (False, True):
        for key, salt in ((ANN, None), (BO, None), (ANN, "one"), (ANN, "two"), (BO, "one")):
            assert is_hit(route, key, cache_salt=salt) == expected


def test_a_reload_shares_the_prefix_cache_and_salts_still_divide_it(daemon, config, is_hit):
    route = "/v1/completions"
    assert save(daemon, config | {"network": config["network"] | {"share_prefix_cache": True}}) is None
    assert [is_hit(route, ANN), is_hit(route, BO), is_hit(route, BO, cache_salt="one")] == [
        False,
        True,
        False,
    ]
    assert is_hit(route, ANN, cache_salt="one")
    assert save(daemon, config) is None
    assert [is_hit(route, ANN), is_hit(route, BO)] == [False, False]


@pytest.mark.parametrize("salt", [7, "x" * 1025])
def test_a_bad_salt_is_refused_by_name(http, salt):
    reply = http.post("/v1/completions", json={"prompt": "a", "cache_salt": salt}, headers=bearer(ANN))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "cache_salt")
