"""Draft models and the embedding model change as any model does."""

import os
import shutil
import signal

import pytest

from tests.support.daemon import running_daemon
from tests.support.embeddings import make_encoder
from tests.support.live import events, pids, refusal, repeating, save
from tests.support.serving import model_status, virtual_cpus, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """Only a worker can find the fault in `damaged`."""
    folder = tmp_path_factory.mktemp("home") / "encoders"
    make_encoder(folder / "small")
    make_encoder(folder / "narrow", hidden_size=32)
    shutil.copytree(folder / "small", folder / "damaged")
    shutil.copytree(folder / "small", folder / "../outside")
    os.truncate(folder / "damaged/model.safetensors", 100)
    return folder


def embed(daemon):
    answer = daemon.request("/v1/embeddings", {"model": "text-embedding-3-small", "input": "a text"})
    return answer["model"], len(answer["data"][0]["embedding"])


def embedder_pids(daemon):
    return [worker["pid"] for worker in daemon.status()["embedding"]["workers"]]


def ids(daemon, route):
    return [card["id"] for card in daemon.request(route)["data"]]


def test_a_draft_is_reported_as_a_part_of_its_own_and_its_settings_reload_the_model(tmp_path, model_dir, ask):
    def config(**draft):
        model = {"model_dir": model_dir, "model_name": "a", "max_batch_size": 4, "max_seq_len": 256}
        return {"model": model, "draft_model": {"draft_model_dir": model_dir, **draft}}

    def load(**fields):
        steps = events(daemon, "/v1/model/load", {"model_name": "a", **fields})
        return [(step["model_type"], step["module"], step["modules"], step["status"]) for step in steps]

    with running_daemon(tmp_path, config()) as daemon:
        assert daemon.request("/v1/model")["parameters"]["draft"] is None
        assert ids(daemon, "/v1/model/draft/list") == ["a", "b", "broken", "c"]
        draft = {"draft_model_name": "b", "draft_rope_alpha": 2}
        assert load(draft_model=draft) == [
            *(("draft", module, 2, "processing") for module in (1, 2)),
            ("draft", 2, 2, "finished"),
            *(("model", module, 3, "processing") for module in (1, 2, 3)),
            ("model", 3, 3, "finished"),
        ]
        card, before = daemon.request("/v1/model")["parameters"]["draft"], pids(daemon)
        assert (card["id"], card["parameters"]["rope_alpha"], ask(daemon)) == ("b", 2, "a")
        assert load(draft_model=draft) == [("draft", 1, 1, "finished"), ("model", 1, 1, "finished")]
        for name in ("../b", str(model_dir / "b")):
            assert refusal(lambda name=name: load(draft_model={"draft_model_name": name}))[0] == 400
        assert "missing" in save(daemon, config(draft_model_name="missing")) and pids(daemon) == before

        assert save(daemon, config(**draft, dynamic_draft=True)) is None
        assert pids(daemon) != before and ask(daemon) == "a"


def test_an_embedding_model_alone_serves_through_edits_and_calls(tmp_path, encoders):
    def config(name):
        return {"embeddings": {"embedding_model_dir": encoders, "embedding_model_name": name}}

    with running_daemon(tmp_path, config("small")) as daemon:
        assert daemon.request("/v1/model/embedding")["id"] == "small" and ids(daemon, "/v1/models") == [
            "small"
        ]
        assert ids(daemon, "/v1/model/embedding/list") == ["small", "damaged", "narrow"]
        before = embedder_pids(daemon)
        for name in ("../outside", str(encoders / "narrow"), "owner/repository"):
            status, body = refusal(
                lambda name=name: daemon.request("/v1/model/embedding/load", {"name": name})
            )
            assert status == 400 and "inside embedding_model_dir" in body
        assert save(daemon, config("small") | {"logging": {"log_requests": True}}) is None
        assert embedder_pids(daemon) == before

        with repeating(2, lambda: embed(daemon)) as answers:
            assert "damaged" in save(daemon, config("damaged")) and embed(daemon) == ("small", 64)
            assert daemon.request("/v1/model/embedding/load", {"embedding_model_name": "narrow"}) == {
                "model_type": "embedding_model",
                "module": 1,
                "modules": 1,
                "status": "finished",
            }
            wait_for(lambda: answers[-1] == ("narrow", 32))


def test_an_embedding_model_is_not_ready_while_it_loads_or_restarts(tmp_path, encoders):
    config = {"embeddings": {"embedding_model_dir": encoders, "embedding_model_name": "small"}}
    with running_daemon(tmp_path, config, wait_ready=False, fork_workers=False) as daemon:
        assert refusal(lambda: daemon.request("/ready"))[0] == 503
        assert daemon.status()["embedding"]["state"] == "loading"
        assert embed(daemon) == ("small", 64)
        daemon.wait_ready()

        os.kill(*embedder_pids(daemon), signal.SIGKILL)
        wait_for(lambda: daemon.status()["embedding"]["state"] == "failed")
        assert refusal(lambda: daemon.request("/health"))[0] == 503
        assert daemon.request("/v1/model/embedding/unload", {}) is None
        assert daemon.status()["embedding"] is None and not daemon.child_processes()
        assert refusal(lambda: embed(daemon))[0] == 503 and daemon.request("/ready") == {"ready": True}


def test_an_embedding_model_on_a_card_takes_its_memory_from_the_kv_cache(tmp_path, model_dir, encoders, ask):
    def cache_tokens():
        return model_status(daemon)["replicas"][0]["cache_tokens"]

    config = {
        "hardware": virtual_cpus(0.2),
        "model": {"model_dir": model_dir, "model_name": "a", "max_batch_size": 32},
        "embeddings": {"embedding_model_dir": encoders},
    }
    with running_daemon(tmp_path, config) as daemon:
        workers, alone = pids(daemon), cache_tokens()
        daemon.request("/v1/model/embedding/load", {"name": "small", "embeddings_device": "cuda"})
        (embedder,), (worker,) = daemon.status()["embedding"]["workers"], model_status(daemon)["workers"]
        assert embedder["device"] == 0 and embedder["planned_bytes"] + worker["planned_bytes"] <= 0.2 * 2**30
        assert cache_tokens() < alone and (ask(daemon), embed(daemon)) == ("a", ("small", 64))
        daemon.request("/v1/model/embedding/unload", {})
        assert (cache_tokens(), pids(daemon)) == (alone, workers)


def test_a_file_with_parts_that_cannot_be_loaded_still_serves_and_can_be_edited(tmp_path, model_dir, ask):
    def config(draft, **model):
        return {
            "model": {
                "model_dir": model_dir,
                "model_name": "a",
                "max_seq_len": 256,
                "use_cfg": True,
                **model,
            },
            "draft_model": {"draft_model_dir": model_dir, "draft_model_name": draft},
            "lora": {"loras": [{"name": "gone"}]},
            "embeddings": {"embedding_model_name": "gone"},
        }

    def skipped():
        warnings = daemon.status()["config"]["warnings"]
        assert all("gone" in text and text in daemon.log() for text in warnings)
        return [text.partition(":")[0].rpartition(" without ")[2] for text in warnings]

    with running_daemon(tmp_path, config("gone")) as daemon:
        assert skipped() == ["loras", "embedding_model_name", "draft_model_name"]
        assert ask(daemon) == "a" and daemon.request("/health")["status"] == "healthy"
        before = pids(daemon)
        assert save(daemon, config("gone", aliases=["other"])) is None and pids(daemon) == before
        assert "missing" in save(daemon, config("gone", model_name="missing"))

        assert save(daemon, config("b")) is None and skipped() == ["loras", "embedding_model_name"]
        assert daemon.request("/v1/model")["parameters"]["draft"]["id"] == "b"
        assert "gone" in save(daemon, config("gone"))
