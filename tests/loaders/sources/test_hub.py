"""Downloads run the real hub client, in a process of its own, against a small hub on loopback."""

import subprocess
import sys
from pathlib import Path

import pytest

from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.errors import ModelFolderError
from loaders.models.spec import EMBEDDING
from loaders.settings.model import ModelSettings
from loaders.sources.hub import locate_model
from tests.support.daemon import checkout_environment
from tests.support.hub import REPOSITORIES, SHARDS, TEXT_FILES, hub_environment, running_hub, weights_fetched

# Each line of input is answered by a fork, which starts as clean as a restart but imports nothing again.
LOCATE = """
import os, sys
from huggingface_hub import snapshot_download
from loaders.errors import ModelFolderError
from loaders.settings.model import ModelSettings
from loaders.sources.hub import locate_model
for name, download in map(str.split, sys.stdin):
    if os.fork() == 0:
        try:
            print(locate_model(ModelSettings(model_name=name), download=download))
        except ModelFolderError as error:
            print(error)
        break
    if os.wait()[1]:
        sys.exit(1)
"""


@pytest.fixture(scope="module")
def hub():
    with running_hub() as server:
        yield server


@pytest.fixture
def locate(hub, tmp_path):
    environment = {
        name: value for name, value in checkout_environment().items() if not name.startswith("HF_")
    }
    environment |= hub_environment(hub, tmp_path / "hub")

    def locate(name, download="everything"):
        print(name, download, file=process.stdin, flush=True)
        answer = process.stdout.readline().strip()
        assert answer
        return answer

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LOCATE], env=environment, cwd=tmp_path, **pipes) as process:
        yield locate


def files_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*")}


def test_only_the_needed_files_are_downloaded_and_only_once(locate, hub):
    assert files_in(locate("owner/sharded", "config")) == {"config.json"}
    folder = locate("owner/sharded")
    assert files_in(folder) == {*TEXT_FILES, *SHARDS, "model.safetensors.index.json"}
    requests = hub.requests
    assert locate("owner/sharded") == folder
    assert hub.requests == requests

    (Path(folder) / SHARDS[1]).unlink()
    assert SHARDS[1] in files_in(locate("owner/sharded"))


def test_other_copies_of_the_weights_are_not_fetched(locate, hub, monkeypatch):
    copies = ["original/model.safetensors", "original/config.json", "metal/model.bin"]
    copies += ["consolidated.safetensors", "consolidated.safetensors.index.json", "params.json"]
    monkeypatch.setitem(REPOSITORIES, "owner/copies", [*TEXT_FILES, "model.safetensors", *copies])
    assert files_in(locate("owner/copies")) == {*TEXT_FILES, "model.safetensors"}
    monkeypatch.setitem(REPOSITORIES, "owner/only-copies", [*TEXT_FILES, *copies])
    assert "Mistral's or Meta's own format" in locate("owner/only-copies")


def test_no_shard_of_an_incomplete_set_is_fetched(locate, hub, monkeypatch):
    monkeypatch.setitem(REPOSITORIES, "owner/half", [*TEXT_FILES, "model.safetensors.index.json", SHARDS[0]])
    hub.fetched.clear()
    assert "no complete set of weights" in locate("owner/half")
    assert weights_fetched(hub) == []


def test_pickled_weights_are_taken_when_there_are_no_others(locate):
    assert files_in(locate("owner/pickled")) == {*TEXT_FILES, "pytorch_model.bin"}


def test_a_hub_id_that_cannot_be_served_says_why(locate):
    assert "the hub has no such repository" in locate("owner/missing")
    assert "no complete set of weights" in locate("owner/broken")
    assert "owner/gguf/model.gguf is a file, but not a GGUF file" in locate("owner/gguf", "config")


def test_a_quantizers_own_files_are_fetched(locate, hub, monkeypatch):
    files = [*TEXT_FILES, "quantize_config.json", "gptq_model-4bit-128g.safetensors"]
    monkeypatch.setitem(REPOSITORIES, "owner/gptq", files)
    assert files_in(locate("owner/gptq", "config")) == {"config.json", "quantize_config.json"}
    assert files_in(folder := locate("owner/gptq")) == set(files)
    requests = hub.requests
    assert (locate("owner/gptq"), hub.requests) == (folder, requests)


def test_a_folder_of_the_hub_cache_resolves_to_its_snapshot(smol_folder):
    folder = locate_model(ModelSettings(model_name=str(smol_folder.parents[1])), download="everything")
    assert folder == smol_folder
    assert (folder / "model.safetensors").is_symlink()
    assert find_checkpoint(folder, read_model_spec(folder))[f"{EMBEDDING}.weight"].shape == (49152, 576)


def test_among_several_snapshots_the_reference_decides(tmp_path):
    for name in ("snapshots/aa", "snapshots/bb", "refs"):
        (tmp_path / name).mkdir(parents=True)
    settings = ModelSettings(model_name=str(tmp_path))
    with pytest.raises(ModelFolderError, match="has 2 snapshots"):
        locate_model(settings, download="config")
    (tmp_path / "refs/main").write_text("bb\n")
    assert locate_model(settings, download="config") == tmp_path / "snapshots/bb"


def test_a_local_folder_comes_first(tmp_path):
    folder = tmp_path / "owner/sharded"
    folder.mkdir(parents=True)
    for settings in (
        ModelSettings(model_dir=tmp_path, model_name="owner/sharded"),
        ModelSettings(model_name=str(folder)),
    ):
        assert locate_model(settings, download="everything") == folder


def test_a_missing_folder_lists_the_models_that_are_there(tmp_path):
    for name in ("llama", "qwen", "not-a-model"):
        (tmp_path / name).mkdir()
    for name in ("llama", "qwen"):
        (tmp_path / name / "config.json").touch()
    with pytest.raises(ModelFolderError, match=r"no model folder .*lama\. .* holds: llama, qwen\."):
        locate_model(ModelSettings(model_dir=tmp_path, model_name="lama"), download="config")
