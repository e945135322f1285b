"""LoRA adapters come and go in running workers, and compute what peft computes."""

import copy
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from tests.support.adapters import save_adapter
from tests.support.daemon import running_daemon
from tests.support.live import hold, holdable_daemon, logprobs_of, pids, refusal, save, stream
from tests.support.oracle import Oracle
from tests.support.serving import greedy, model_status, virtual_cpus, wait_for, wait_for_state

TOKENS = 12
MEMORY_GIB = 0.09  # less than the cache could use
PROMPT = [5, 6, 7]  # that of `stream`


@pytest.fixture(scope="module")
def lora_dir(model_dir, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("home") / "adapters", model_dir / "a"
    save_adapter(model, folder / "red", 1)
    save_adapter(
        model, folder / "blue", 2, r=8, lora_alpha=32, target_modules=["v_proj", "o_proj", "up_proj"]
    )
    for name in ("cut", "infinite", "chat", "../outside"):
        shutil.copytree(folder / "red", folder / name)
    os.truncate(folder / "cut/adapter_model.safetensors", 9000)
    tensors = load_file(path := folder / "infinite/adapter_model.safetensors")
    tensors[max(tensors)][-1, -1] = -torch.inf
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, path)
    return folder


@pytest.fixture(scope="module")
def expected(model_dir, lora_dir):
    """peft's greedy logprobs, under adapters with these scalings."""
    bare = Oracle(model_dir / "a")

    @cache
    def expected(**scalings):
        oracle = copy.deepcopy(bare)
        if scalings:
            first, *others = scalings
            oracle.model = PeftModel.from_pretrained(oracle.model, lora_dir / first, first)
            for name in others:
                oracle.model.load_adapter(lora_dir / name, name)
            oracle.model.base_model.set_adapter(list(scalings))
            for layer in oracle.model.modules():
                for name in scalings if hasattr(layer, "set_scale") else ():
                    layer.set_scale(name, scalings[name])
        return oracle.greedy(PROMPT, TOKENS)[1]

    return lambda **scalings: pytest.approx(expected(**scalings), abs=2e-4)


@pytest.fixture(scope="module")
def config(model_dir, lora_dir):
    def config(*loras, memory_gib=(MEMORY_GIB,), **settings):
        model = {"model_dir": model_dir, "model_name": "a", "aliases": ["chat"], "max_batch_size": 16}
        lora = {"lora_dir": lora_dir, "loras": loras}
        return {"hardware": virtual_cpus(*memory_gib), "model": model | settings, "lora": lora}

    return config


@pytest.fixture(scope="module")
def daemon(config, tmp_path_factory):
    with holdable_daemon(tmp_path_factory.mktemp("adapters"), config()) as daemon:
        yield daemon


@pytest.fixture
def same_workers(daemon):
    before = pids(daemon)
    yield
    assert pids(daemon) == before


def logprobs(daemon, model="any", **fields):
    return greedy(daemon, PROMPT, TOKENS, model, logprobs=0, **fields)["logprobs"]["token_logprobs"]


def load_adapters(daemon, *loras, **fields):
    choices = [{"name": lora} if isinstance(lora, str) else lora for lora in loras]
    return daemon.request("/v1/lora/load", {"loras": choices, **fields})


def loaded(daemon):
    return {card["id"]: (card["scaling"], card["active"]) for card in daemon.request("/v1/lora")["data"]}


def check_against_peft(daemon, expected):
    """Red at 0.5 and blue at 2 are loaded. The leader is held until one step can take every request."""
    asked = [
        ({}, expected(red=0.5, blue=2)),
        ({"model": "red"}, expected(red=0.5)),
        ({"model": "chat:blue"}, expected(blue=2)),
        ({"lora": "blue"}, expected(blue=2)),
        ({"lora": False}, expected()),
    ]
    served = model_status(daemon)["replicas"][0]["served"]
    releases = [hold(daemon, pid) for pid in pids(daemon)["a"]]
    with ThreadPoolExecutor(len(asked)) as pool:
        answers = [pool.submit(logprobs, daemon, **fields) for fields, _ in asked]
        try:
            wait_for(lambda: model_status(daemon)["replicas"][0]["served"] == served + len(asked), 30)
        finally:
            for release in releases:
                release()
    assert [answer.result() for answer in answers] == [wanted for _, wanted in asked]
    assert answers[0].result() != expected() and answers[1].result() != expected(red=1)


BOTH = ({"name": "red", "scaling": 0.5}, {"name": "blue", "scaling": 2})


@pytest.mark.usefixtures("same_workers")
def test_a_load_replaces_the_set_and_requests_in_one_batch_pick_their_own(daemon, expected):
    assert load_adapters(daemon, *BOTH) == {"success": ["red", "blue"], "failure": [], "reasons": {}}
    assert loaded(daemon) == {"red": (0.5, True), "blue": (2, True)}
    assert [card.id for card in daemon.client().models.list()] == ["a", "chat", "red", "blue"]
    check_against_peft(daemon, expected)

    load_adapters(daemon, {"name": "red", "active": False})
    assert (logprobs(daemon), logprobs(daemon, "a:red")) == (expected(), expected(red=1))
    for name in ("blue", "a:blue", "a:green"):
        status, body = refusal(lambda name=name: logprobs(daemon, name))
        assert status == 404 and "a has: red" in body
    load_adapters(daemon, {"name": "red", "scaling": -1})
    assert logprobs(daemon) == expected(red=-1)
    assert daemon.request("/v1/lora/unload", {}) is None
    assert loaded(daemon) == {} and logprobs(daemon) == expected()


@pytest.mark.slow
@pytest.mark.parametrize("key", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_sharded_model_computes_the_same(tmp_path, config, expected, key):
    with holdable_daemon(tmp_path, config("red", memory_gib=(1, 1), **{key: 2})) as daemon:
        before = pids(daemon)
        assert len(before["a"]) == 2 and logprobs(daemon) == expected(red=1)
        load_adapters(daemon, *BOTH)
        check_against_peft(daemon, expected)
        assert pids(daemon) == before


def test_a_prefix_is_reused_only_under_the_same_adapters(daemon):
    def cached(**fields):
        body = {"prompt": list(range(10, 110)), "max_tokens": 1, **fields}
        return daemon.request("/v1/completions", body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    load_adapters(daemon, *BOTH)
    for fields in ({}, {"lora": "red"}, {"lora": "blue"}, {"lora": False}):
        assert (cached(**fields), cached(**fields)) == (0, 96), fields
    load_adapters(daemon, "red")
    assert cached(lora="red") == 0


@pytest.mark.usefixtures("same_workers")
@pytest.mark.parametrize("skip_queue", [False, True])
def test_a_running_stream_ends_under_its_adapters_and_later_requests_wait_for_the_new_ones(
    daemon, expected, skip_queue
):
    load_adapters(daemon, "red")
    undisturbed = logprobs_of(list(stream(daemon, 60)))
    with ThreadPoolExecutor() as pool:
        release = hold(daemon, pids(daemon)["a"][0])
        served = model_status(daemon)["replicas"][0]["served"]
        running = pool.submit(lambda: list(stream(daemon, 2000 if skip_queue else 60)))
        wait_for(lambda: model_status(daemon)["replicas"][0]["served"] > served)
        change = pool.submit(load_adapters, daemon, "blue", skip_queue=skip_queue)
        try:
            wait_for_state(daemon, "draining", timeout_s=30)
            waiting = [pool.submit(logprobs, daemon, name) for name in ("any", "blue")]
            wait_for(lambda: model_status(daemon)["held_requests"] == 2, 30)
            assert not change.done() and daemon.request("/ready") == {"ready": True}
            assert load_adapters(daemon, "missing")["failure"] == ["missing"]  # it is still "the" model
        finally:
            release()
        assert change.result()["success"] == ["blue"]
        assert [request.result() for request in waiting] == [expected(blue=1)] * 2
        if skip_queue:
            assert "adapters were changed" in str(running.exception() or running.result()[-1])
        else:
            assert logprobs_of(running.result()) == pytest.approx(undisturbed, abs=1e-5)


@pytest.mark.usefixtures("same_workers")
def test_a_bad_adapter_changes_nothing_and_is_told_why(daemon, expected, lora_dir):
    load_adapters(daemon, "red")
    causes = {
        "missing": "no adapter folder",
        "\u201cblue\u201d": "typographic quotes",
        "cut": "adapter_model.safetensors",
        "chat": "both answer to 'chat'",
        "infinite": "not finite",
    }
    causes |= dict.fromkeys(("../outside", str(lora_dir / "blue"), ""), "inside lora_dir")
    answer = load_adapters(daemon, *causes)
    assert answer["success"] == [] and set(answer["failure"]) == causes.keys()
    assert all(cause in answer["reasons"][name] for name, cause in causes.items()), answer
    assert "scaling" in load_adapters(daemon, {"name": "blue", "scaling": 1e7})["reasons"]["blue"]
    for loras, cause in (
        ((), "/v1/lora/unload"),
        (("blue", "./blue"), "twice"),
        (({"name": "blue", "scale": 2},), "scale"),
    ):
        status, body = refusal(lambda loras=loras: load_adapters(daemon, *loras))
        assert status == 400 and cause in body
    assert loaded(daemon) == {"red": (1, True)} and logprobs(daemon) == expected(red=1)

    answer = load_adapters(daemon, "blue", "cut")
    assert (answer["success"], answer["failure"], list(loaded(daemon))) == (["blue"], ["cut"], ["blue"])
    assert [card["id"] for card in daemon.request("/v1/loras")["data"]] == [
        "blue",
        "chat",
        "cut",
        "infinite",
        "red",
    ]


@pytest.mark.usefixtures("same_workers")
def test_the_plan_counts_adapters_and_refuses_those_that_do_not_fit(daemon, expected, model_dir, lora_dir):
    def cache_tokens():
        return model_status(daemon)["replicas"][0]["cache_tokens"]

    big = lora_dir / "big"
    load_adapters(daemon, "red")
    before = cache_tokens()
    load_adapters(
        daemon, save_adapter(model_dir / "a", big / "fits", 3, r=128).relative_to(lora_dir).as_posix()
    )
    assert (
        cache_tokens() < before and model_status(daemon)["workers"][0]["planned_bytes"] <= MEMORY_GIB * 2**30
    )

    load_adapters(daemon, "red")
    for number in range(15):
        (big / str(number)).symlink_to("fits")
    status, body = refusal(lambda: load_adapters(daemon, *(f"big/{number}" for number in range(15))))
    assert status == 400 and "does not fit" in body and "short" in body, body
    assert logprobs(daemon) == expected(red=1)


@pytest.mark.usefixtures("same_workers")
def test_edits_change_adapters_and_tool_keys_in_place_and_override_earlier_calls(daemon, config, expected):
    load_adapters(daemon, "blue")
    assert save(daemon, config() | {"logging": {"log_requests": True}}) is None
    assert list(loaded(daemon)) == ["blue"]
    assert (
        save(daemon, config(*BOTH, tool_format="hermes", reasoning=True, reasoning_budget_tokens=9)) is None
    )
    assert logprobs(daemon) == expected(red=0.5, blue=2)
    assert "adapter_model.safetensors" in save(daemon, config("cut"))
    assert "not finite" in save(daemon, config("infinite"))
    assert "both answer to 'chat'" in save(daemon, config("chat"))
    assert logprobs(daemon) == expected(red=0.5, blue=2)
    assert save(daemon, config()) is None and logprobs(daemon) == expected()


@pytest.mark.usefixtures("same_workers")
def test_an_adapter_that_was_trained_further_is_read_again(daemon, lora_dir, expected):
    for source in ("red", "blue"):
        shutil.copytree(
            lora_dir / source, lora_dir / "runs/last", copy_function=shutil.copy, dirs_exist_ok=True
        )
        load_adapters(daemon, "runs/last")
        assert logprobs(daemon) == expected(**{source: 1})


@pytest.mark.slow
def test_a_restart_applies_a_change_and_an_adapter_that_ends_its_worker_is_undone(daemon, expected, lora_dir):
    load_adapters(daemon, "red")
    (old,) = pids(daemon)["a"]
    os.kill(old, signal.SIGKILL)
    wait_for(lambda: pids(daemon).get("a", [old]) != [old])
    load_adapters(daemon, {"name": "red", "scaling": 0.5})
    assert logprobs(daemon) == expected(red=0.5)

    shutil.copytree(lora_dir / "blue", lora_dir / "runs/fleeting")
    release = hold(daemon, pids(daemon)["a"][0])
    served = model_status(daemon)["replicas"][0]["served"]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(logprobs, daemon)
        wait_for(lambda: model_status(daemon)["replicas"][0]["served"] > served)
        change = pool.submit(refusal, lambda: load_adapters(daemon, "runs/fleeting"))
        wait_for_state(daemon, "draining")
        shutil.rmtree(lora_dir / "runs/fleeting")
        release()
    status, body = change.result()
    assert status == 400 and "fleeting" in body and running.result() == expected(red=0.5)
    assert logprobs(daemon) == expected(red=0.5) and loaded(daemon) == {"red": (0.5, True)}


@pytest.mark.slow
def test_with_several_models_an_adapter_selects_its_model_and_loads_it_on_demand(tmp_path, config, expected):
    several = config(model_name=None, aliases=[], load="on_demand", memory_gib=(1,))
    several["models"] = [{"model_name": name, "lora": {"loras": ["red"]}} for name in "ab"]
    with running_daemon(tmp_path, several) as daemon:
        assert [card.id for card in daemon.client().models.list()] == ["a", "b", "a:red", "b:red"]
        status, body = refusal(lambda: logprobs(daemon, "red"))
        assert status == 404 and "a:red, b:red" in body
        load_adapters(daemon, "red", "blue", model_name="a")
        assert logprobs(daemon, "blue") == expected(blue=1) and list(pids(daemon)) == ["a"]
