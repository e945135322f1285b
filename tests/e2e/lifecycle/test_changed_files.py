"""A model's files change on disk while it serves. One name never answers as two versions."""

import json
import shutil

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.support.daemon import running_daemon
from tests.support.embeddings import make_encoder
from tests.support.live import load, pids, save
from tests.support.serving import model_status, virtual_cpus, wait_for


def repoint(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def swap_two_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def test_weights_and_tokenizer_change_together_on_a_reload_or_a_load(tmp_path, model_dir, ask):
    def encode(text):
        return daemon.request("/v1/token/encode", {"text": text})["tokens"]

    swap_two_tokens(other := shutil.copytree(model_dir / "b", tmp_path / "other"))
    repoint(tmp_path / "current", model_dir / "a")
    config = {"hardware": virtual_cpus(1), "model": {"model_dir": tmp_path, "model_name": "current"}}
    with running_daemon(tmp_path, config) as daemon:
        a_ids, b_ids = encode("a"), encode("b")
        repoint(tmp_path / "current", other)
        assert (ask(daemon), encode("a")) == ("a", a_ids)
        assert save(daemon, config | {"logging": {"log_prompt": True}}) is None
        assert (ask(daemon), encode("a")) == ("b", b_ids)

        workers = pids(daemon)
        (other / "README.md").write_text("Neither weights nor tokenizer.")
        assert load(daemon, "current") is None and pids(daemon) == workers
        shutil.copytree(model_dir / "c", other, copy_function=shutil.copy, dirs_exist_ok=True)
        assert load(daemon, "current") is None
        assert (ask(daemon), encode("a")) == ("c", a_ids)


def test_a_template_edit_and_unread_files_are_no_new_version(tmp_path, model_dir, ask):
    folder = shutil.copytree(model_dir / "a", tmp_path / "models" / "chat")
    with running_daemon(tmp_path, {"hardware": virtual_cpus(1), "model": {"model_name": "chat"}}) as daemon:
        for name in ("training_args.bin", "consolidated.safetensors", "tokenizer.json.bak", "modules.json"):
            (folder / name).write_text("[]")
        config = json.loads((path := folder / "tokenizer_config.json").read_text())
        path.write_text(json.dumps(config | {"chat_template": "edited"}))
        (killed,) = pids(daemon)["chat"]
        psutil.Process(killed).kill()
        wait_for(lambda: model_status(daemon)["state"] == "ready" and pids(daemon)["chat"] != [killed])
        workers = pids(daemon)
        assert load(daemon, "chat") is None and pids(daemon) == workers and ask(daemon) == "a"
        assert daemon.request("/v1/model")["parameters"]["prompt_template_content"] == "edited"

        path.write_text(json.dumps(config | {"add_bos_token": False}))
        assert load(daemon, "chat") is None and pids(daemon) != workers


def test_a_model_whose_files_changed_is_not_drained_to_move_it(tmp_path, model_dir, ask):
    for name in "ab":
        shutil.copytree(model_dir / name, tmp_path / "models" / name)
    config = {"hardware": virtual_cpus(0.1, 0.1), "models": [{"model_name": "a", "gpu_strategy": "compact"}]}
    with running_daemon(tmp_path, config) as daemon:
        workers, (worker,) = pids(daemon), model_status(daemon)["workers"]
        next((tmp_path / "models/a").glob("*.safetensors")).touch()
        error = load(daemon, "b", keep_others=True, gpus=[worker["device"]])
        assert error.startswith("a: the files in") and pids(daemon) == workers and ask(daemon, "a") == "a"


@pytest.mark.parametrize("padding", ["", "x" * 64], ids=["same size", "another size"])
def test_a_replica_does_not_restart_from_other_weights(tmp_path, model_dir, ask, padding):
    folder = shutil.copytree(model_dir / "a", tmp_path / "models" / "chat")
    config = {"hardware": virtual_cpus(1, 1), "model": {"model_name": "chat", "gpu_strategy": "replicas"}}
    with running_daemon(tmp_path, config) as daemon:
        (path,) = folder.glob("*.safetensors")
        size_bytes = path.stat().st_size
        shutil.copy(model_dir / "b" / path.name, path)
        if padding:
            save_file(load_file(model_dir / "b" / path.name), path, {"padding": padding})
        assert (path.stat().st_size == size_bytes) == (not padding)

        psutil.Process(pids(daemon)["chat"][0]).kill()
        wait_for(lambda: "Load the model again" in (model_status(daemon)["error"] or ""))
        assert {ask(daemon) for _ in range(3)} == {"a"}
        assert load(daemon, "chat") is None
        assert [replica["serving"] for replica in model_status(daemon)["replicas"]] == [True, True]
        assert {ask(daemon) for _ in range(3)} == {"b"}


@pytest.mark.slow
def test_an_embedding_model_follows_the_same_rules(tmp_path):
    def dimensions():
        return len(daemon.request("/v1/embeddings", {"input": "a text"})["data"][0]["embedding"])

    wide, narrow = make_encoder(tmp_path / "wide"), make_encoder(tmp_path / "narrow", hidden_size=32)
    repoint(tmp_path / "current", narrow)
    config = {"embeddings": {"embedding_model_dir": tmp_path, "embedding_model_name": "current"}}
    with running_daemon(tmp_path, config) as daemon:
        repoint(tmp_path / "current", wide)
        assert dimensions() == 32
        assert save(daemon, config | {"logging": {"log_prompt": True}}) is None and dimensions() == 64

        shutil.copytree(narrow, wide, dirs_exist_ok=True)
        psutil.Process(daemon.status()["embedding"]["workers"][0]["pid"]).kill()
        wait_for(lambda: "Load the model again" in (daemon.status()["embedding"]["error"] or ""))
        daemon.request("/v1/model/embedding/load", {"name": "current"})
        assert dimensions() == 32
