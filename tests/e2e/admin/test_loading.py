import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.daemon import running_daemon
from tests.support.gguf_files import write_gguf
from tests.support.serving import wait_for


def serving(daemon):
    """The process ids of each model that is ready."""
    ready = (model for model in daemon.status()["models"] if model["state"] == "ready")
    return {model["id"]: [worker["pid"] for worker in model["workers"]] for model in ready}


def complete(client, model):
    return client.post("/v1/completions", json={"model": model, "prompt": "a", "max_tokens": 1})


@pytest.mark.usefixtures("first")
def test_an_unchanged_model_is_finished_at_once(daemon, admin, load):
    before = serving(daemon)
    assert load("first") == [{"model_type": "model", "module": 1, "modules": 1, "status": "finished"}]
    (only,) = load(None, name="first", gpu_split=[], draft=None, colour="red")
    assert only["warnings"] == ["the request: colour: ignored, as a load has no such field"]
    plan = admin.post("/v1/model/plan", json={"model_name": "first", "colour": "red"}).json()
    assert plan["warnings"] == only["warnings"] and only["warnings"][0] in daemon.log()
    load("first", **{"x\nforged": 1})
    assert "forged" in daemon.log() and "\nforged" not in daemon.log()
    assert admin.post("/v1/config/reload").json() == {"warnings": [], "restart_needed": []}
    assert serving(daemon) == before


@pytest.mark.usefixtures("first")
@pytest.mark.parametrize("route", ["/v1/model/load", "/v1/model/plan"])
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({}, "model_name: this field is required"),
        ({"model_name": "missing"}, "no such folder"),
        ({"model_name": "../outside"}, "inside model_dir"),
        ({"model_name": "outside", "model_dir": "."}, "no such folder"),
        ({"model_name": "second", "max_seq_len": "long"}, "max_seq_len is long"),
        ({"model_name": "second", "keep_others": "no"}, "keep_others"),
    ],
)
def test_a_bad_load_is_a_400(admin, route, body, reason):
    reply = admin.post(route, json=body)
    assert reply.status_code == 400
    assert reason in reply.json()["detail"]


@pytest.mark.usefixtures("first")
def test_a_plan_and_a_failed_load_leave_the_old_model_serving(daemon, admin, load):
    before = serving(daemon)
    plan = admin.post("/v1/model/plan", json={"model_name": "tuned", "keep_others": True}).json()
    assert plan["fits"]
    assert {model["id"]: model["max_seq_len"] for model in plan["models"]} == {"first": 256, "tuned": 128}
    (failure,) = load("damaged")
    assert "safetensors" in failure["error"]["message"]
    assert serving(daemon) == before


@pytest.mark.usefixtures("first")
def test_two_models_load_and_unload(daemon, admin, user, load):
    *counted, last = load("tuned", keep_others=True, max_batch_size=2)
    assert serving(daemon).keys() == {"first", "tuned"}
    parts = last["modules"]
    assert (last["status"], last["module"]) == ("finished", parts)
    assert [(each["module"], each["modules"], each["status"]) for each in counted] == [
        (part, parts, "processing") for part in range(1, parts + 1)
    ]
    assert "overrides the max_seq_len" in last["warnings"][0]
    parameters = user.get("/v1/model?model_name=tuned").json()["parameters"]
    assert [parameters[key] for key in ("max_seq_len", "cache_size", "max_batch_size")] == [128, 1024, 2]
    assert user.post("/v1/token/encode", json={"text": "a"}).status_code == 200

    undecided = admin.post("/v1/model/unload")
    assert undecided.status_code == 400
    assert "first, tuned" in undecided.json()["detail"]
    assert admin.post("/v1/model/unload", json={"model_name": "first"}).json() is None
    assert admin.post("/v1/model/unload", json={"model_name": "typo"}).status_code == 404
    assert admin.post("/v1/model/unload", json={"modelname": "first"}).status_code == 400
    assert serving(daemon).keys() == {"tuned"}

    assert admin.post("/v1/model/unload").json() is None
    assert [card["id"] for card in user.get("/v1/models").json()["data"]] == ["gpt-3.5-turbo"]
    assert [user.get(route).status_code for route in ("/v1/model", "/props")] == [503, 503]
    assert user.post("/v1/token/encode", json={"text": "a"}).status_code == 503
    assert admin.post("/v1/model/unload").status_code == 503
    assert (user.get("/v1/lora").json()["data"], admin.post("/v1/lora/unload").status_code) == ([], 200)
    assert user.get("/v1/templates").json()["data"] == []


def test_a_load_sends_pings_and_continues_after_a_disconnect(home, tmp_path):
    """The worker is not forked, so that it is still starting when the first ping is due."""
    config = {"network": {"sse_ping_interval": 0.2}, "model": {"model_dir": home / "models"}}
    with running_daemon(tmp_path, config, fork_workers=False) as daemon:
        options = {"headers": {"x-admin-key": daemon.admin_key}, "timeout": 60, "trust_env": False}
        with httpx.stream(
            "POST", f"{daemon.url}/v1/model/load", json={"model_name": "second"}, **options
        ) as reply:
            assert ": ping" in reply.iter_lines()
        assert "second" not in serving(daemon)
        wait_for(lambda: serving(daemon).keys() == {"second"})


def test_inline_loading(daemon, admin, user, load):
    load("second")
    before = serving(daemon)
    assert complete(user, "tuned").status_code == 401
    for client in (user, admin):
        for name in ("second", "gpt-3.5-turbo", "no-such-folder", "not-a-model", "../outside"):
            assert complete(client, name).json()["model"] == "second"
    assert "safetensors" in complete(admin, "damaged").json()["detail"]
    assert serving(daemon) == before

    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: complete(admin, "team/nested"), range(6)))
    assert [reply.json()["model"] for reply in replies] == ["nested"] * 6
    assert serving(daemon).keys() == {"nested"}
    assert daemon.log().count("nested is ready") == 1


@pytest.mark.slow
@pytest.mark.usefixtures("first")
def test_an_inline_load_takes_a_quantization_in_any_case(home, daemon, admin):
    file = write_gguf(home / "models/packed/model-Q8_0.gguf", "Q8_0")
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda name: complete(admin, name), ["packed:q8_0", "packed:Q8_0"]))
    assert len({reply.json()["model"] for reply in (*replies, complete(admin, "packed:q8_0"))}) == 1
    assert daemon.log().lower().count("packed:q8_0 is ready") == 1
    shutil.rmtree(file.parent)


@pytest.mark.slow
@pytest.mark.usefixtures("first")
def test_inline_requests_for_two_models_each_get_their_own(admin):
    names = ["second", "tuned"] * 3
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda name: complete(admin, name), names))
    assert [reply.json()["model"] for reply in replies] == names
