"""Finds GGUF models in folders, and in a small hub on loopback."""

import json
import os
from pathlib import Path

import msgspec
import pytest

from daemon.config.load import load_config
from daemon.config.model_overrides import resolve_load_request
from daemon.reconciler.desired_state import DesiredState
from daemon.reconciler.resolve import read_model_files, resolve_model
from loaders.checkpoint.gguf_file import SUMMARY_SUFFIX, open_gguf
from loaders.errors import ModelFolderError
from loaders.files.folder_names import list_model_folders, safe_relative_path
from loaders.files.gguf_names import gguf_models
from loaders.settings.model import EmbeddingSettings, ModelSettings
from loaders.sources.hub import locate_embedder, locate_model
from tests.support.commands import call_command, run_and_list_imports, run_command
from tests.support.daemon import running_daemon
from tests.support.gguf_files import write_gguf
from tests.support.hub import REPOSITORIES, content_of, hub_environment, running_hub, weights_fetched
from tests.support.live import load
from tests.support.serving import model_status

SPLIT_SET = [f"F32/m-F32-0000{number}-of-00002.gguf" for number in (1, 2)]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Like a published one, it has a config.json and an image encoder. One file is cut short."""
    folder = tmp_path_factory.mktemp("models") / "several"
    write_gguf(folder / "m-Q8_0.gguf", "Q8_0", num_tokens=20_000)
    write_gguf(folder / "m-Q4_0.gguf", "Q4_0", num_tokens=20_000)
    write_gguf(folder / "F32/m-F32.gguf", num_tokens=20_000, tensors_per_part=12)
    (folder / "m-Q5_0.gguf").write_bytes(write_gguf(folder / "m-Q5_0.gguf", "Q5_0").read_bytes()[:-1])
    (folder / "mmproj-F16.gguf").write_bytes(b"GGUF")
    (folder / "config.json").write_bytes(content_of("config.json"))
    return folder


@pytest.fixture
def hub(repository, monkeypatch):
    files = {str(own.relative_to(repository)): own.read_bytes() for own in repository.rglob("*.*")}
    monkeypatch.setitem(REPOSITORIES, "owner/several", files)
    monkeypatch.setitem(REPOSITORIES, "owner/single", {"model.gguf": files["m-Q8_0.gguf"]})
    monkeypatch.setitem(REPOSITORIES, "owner/half", {SPLIT_SET[0]: files[SPLIT_SET[0]]})
    with running_hub() as server:
        yield server


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (
            ["Qwen3-8B-Q4_K_M.gguf", "Qwen3-8B-UD-Q4_K_XL.gguf", "BF16/Qwen3-8B-BF16-00002-of-00002.gguf"],
            "BF16 Q4_K_M UD-Q4_K_XL",
        ),
        (
            ["llama-2-7b.Q5_K_S.gguf", "m.i1-IQ4_XS.gguf", "qwen2.5-fp16.gguf", "oss_mxfp4.GGUF"],
            "Q5_K_S IQ4_XS MXFP4 FP16",
        ),
        (["a-Q8_0.gguf", "b-Q8_0.gguf", "model.gguf"], "a-Q8_0 b-Q8_0 model"),
        (
            ["mmproj-F16.gguf", "imatrix_unsloth.gguf", "mtp-m-Q8_0.gguf", "._m.gguf", "m-imatrix-Q4_0.gguf"],
            "Q4_0",
        ),
    ],
)
def test_models_are_labelled_by_their_quantization(names, labels):
    assert set(gguf_models(names)) == set(labels.split())


def test_a_file_a_folder_and_one_quantization_of_a_folder(tmp_path, repository):
    def locate(name):
        return locate_model(ModelSettings(model_dir=tmp_path, model_name=name), download="everything")

    (tmp_path / "several").symlink_to(repository)
    for name in ("one/model.gguf", "loose.gguf", "blobs/sha256-0123"):
        assert locate(str(write_gguf(tmp_path / name).relative_to(tmp_path))) == tmp_path / name
    assert locate("one") == tmp_path / "one/model.gguf"
    assert locate("several:q8_0") == locate("several:m-Q8_0.gguf") == tmp_path / "several/m-Q8_0.gguf"
    assert locate("several:F32") == tmp_path / "several" / SPLIT_SET[0]
    with pytest.raises(ModelFolderError, match="Name one of F32, Q4_0, Q5_0, Q8_0, as in"):
        locate("several")
    with pytest.raises(ModelFolderError, match="has no quantization 'F16'"):
        locate("several:F16")
    with pytest.raises(ModelFolderError, match=r"no model file .* holds: loose\.gguf, one, several:F32"):
        locate("lose.gguf")
    assert all(map(locate, list_model_folders(tmp_path)))
    with pytest.raises(ModelFolderError, match="is a GGUF model"):
        locate_embedder(EmbeddingSettings(embedding_model_name=str(tmp_path / "one")), download="config")


def resolve_in(model_dir, name):
    return resolve_model(ModelSettings(model_dir=model_dir, model_name=name), "config")


@pytest.mark.parametrize("other", ["training_args.bin", "adapter_model.safetensors"])
def test_a_trainers_files_do_not_hide_the_gguf_file_beside_them(tmp_path, other):
    file = write_gguf(tmp_path / "tuned/m.gguf")
    file.with_name(other).touch()
    assert resolve_in(tmp_path, "tuned").folder == file and list_model_folders(tmp_path) == ["tuned"]


def test_a_folder_whose_first_file_is_missing_names_it(tmp_path):
    (first := write_gguf(tmp_path / "m/m.gguf", tensors_per_part=12)).unlink()
    with pytest.raises(ModelFolderError, match=f"{first.name}: No such file"):
        resolve_in(tmp_path, "m")
    first.symlink_to("../blobs/0123")
    with pytest.raises(ModelFolderError, match=f"{first.name} is a link to .* does not exist"):
        resolve_in(tmp_path, "m")


def test_a_name_too_long_for_the_file_system_is_refused_with_that_reason(tmp_path):
    with pytest.raises(ModelFolderError, match="File name too long"):
        resolve_in(tmp_path, "a" * 300)


def test_a_summary_in_model_dir_cannot_stand_for_a_file_outside_it(tmp_path):
    outside = open_gguf(write_gguf(tmp_path / "outside.gguf"))
    (model_dir := tmp_path / "models").mkdir()
    (model_dir / f"m{SUMMARY_SUFFIX}").write_bytes(msgspec.msgpack.encode(outside))
    with pytest.raises(ModelFolderError, match="is not a folder"):
        resolve_in(model_dir, f"m{SUMMARY_SUFFIX}")


@pytest.mark.parametrize("name", ["..:Q8_0", "..:other/m", "m/..:Q8_0"])
def test_a_clients_quantization_cannot_be_one_of_the_folder_above(name):
    assert safe_relative_path(name) is None
    assert safe_relative_path(name.replace("..", "m")) == name.replace("..", "m")


@pytest.mark.parametrize(
    ("file", "name"),
    [("m/Q8_0/m-Q8_0.gguf", "m:Q8_0"), ("m/m-Q8_0.gguf", "m"), ("m/m-Q8_0.gguf", "m/m-Q8_0.gguf")],
)
def test_a_tabby_config_applies_and_a_load_request_hears_its_warnings(tmp_path, file, name):
    (tmp_path / file).parent.mkdir(parents=True)
    write_gguf(tmp_path / file)
    (tmp_path / "m/tabby_config.yml").write_text("model: {max_seq_len: 512}")
    loaded = load_config(Path(os.devnull), {"model.model_dir": str(tmp_path)})
    settings, [warning] = resolve_load_request(loaded, {"model_name": name, "max_seq_len": 256})
    assert "overrides the max_seq_len" in warning
    assert resolve_model(settings, "config").settings.max_seq_len == 512


def test_the_fingerprint_covers_every_part_and_a_tabby_config_beside_them_applies(tmp_path):
    first = write_gguf(tmp_path / "m/m.gguf", tensors_per_part=12)
    (first.parent / "tabby_config.yml").write_text("model: {max_seq_len: 512}")
    (config := tmp_path / "config.yml").write_text("model: {model_dir: ., model_name: m}")
    loaded = load_config(config)
    model = resolve_model(loaded.config.model, "everything")
    (fingerprint,) = read_model_files(model, DesiredState.at_start(loaded)).fingerprints
    assert model.settings.max_seq_len == 512 and fingerprint.is_current()
    with first.with_name("m-00002-of-00002.gguf").open("ab") as file:
        file.write(b"\0")
    assert not fingerprint.is_current()


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_plan_lists_a_repositorys_quantizations_from_their_headers(tmp_path, hub, repository, serves_ranges):
    hub.serves_ranges, environment = serves_ranges, hub_environment(hub, tmp_path / "hub")
    result = run_command(
        tmp_path, "plan", "--model=owner/several", "--gpus=1", "--json", environment=environment
    )
    listed = {own["name"]: own for own in json.loads(result.stdout)["quantizations"]}
    assert (result.returncode, list(listed), hub.fetched) == (0, ["Q4_0", "Q8_0", "F32", "Q5_0"], [])
    assert "owner/several/m-Q5_0.gguf is cut short" in listed.pop("Q5_0")["error"]
    assert listed["F32"]["file_bytes"] == sum((repository / name).stat().st_size for name in SPLIT_SET)
    for name, own in listed.items():
        plan = json.loads(
            call_command(tmp_path, "plan", f"--model={repository}:{name}", "--gpus=1", "--json").stdout
        )
        assert own["max_seq_len"] == plan["models"][0]["max_seq_len"]
        assert own["model"]["replicas"] == plan["models"][0]["replicas"]


def test_the_list_shows_what_does_not_fit(repository):
    result = call_command(repository.parent, "plan", "--model=several", "--gpus=3090")
    assert "131,072" in result.stdout and "cannot be served" in result.stdout and result.returncode == 0
    result = call_command(repository.parent, "plan", "--model=several", "--gpus=0.3")
    assert (result.stdout.count("does not fit"), result.returncode) == (3, 1)


def test_a_plan_of_one_quantization_imports_no_heavy_package(repository):
    result, imported = run_and_list_imports(repository, "plan", "--model=m-Q8_0.gguf", "--gpus=3090")
    assert result.returncode == 0 and "Q8_0 weights" in result.stdout
    assert imported.isdisjoint(("torch", "transformers", "gguf"))


@pytest.mark.parametrize(
    ("name", "reason"),
    [("owner/half:F32", f"lacks {SPLIT_SET[1]}"), ("owner/missing:F32", "no such repository")],
)
def test_a_hub_model_is_refused_before_any_download(tmp_path, hub, name, reason):
    result = run_command(
        tmp_path, "plan", f"--model={name}", environment=hub_environment(hub, tmp_path / "hub")
    )
    assert (result.returncode, hub.fetched) == (1, []) and reason in result.stderr


def test_download_fetches_one_quantization(tmp_path, hub):
    result = call_command(
        tmp_path, "download", "owner/several:f32", environment=hub_environment(hub, tmp_path)
    )
    assert "warning" not in result.stderr and sorted(hub.fetched) == SPLIT_SET
    assert list_model_folders(tmp_path / "models") == ["several:f32"]


@pytest.mark.slow
def test_a_client_loads_a_listed_file_that_drafts_with_another(tmp_path, repository):
    write_gguf(tmp_path / "models/loose.gguf", "Q8_0", num_tokens=20_000)
    (tmp_path / "models/several").symlink_to(repository)
    with running_daemon(tmp_path, {"model": {"max_seq_len": 64, "inline_model_loading": True}}) as daemon:
        listed = {model["id"] for model in daemon.request("/v1/models")["data"]}
        assert listed >= {"loose.gguf", "several:Q4_0"}
        assert load(daemon, "loose.gguf", draft_model={"draft_model_name": "several:Q4_0"}) is None
        body = {"prompt": "ab", "max_tokens": 8, "ignore_eos": True}
        assert daemon.request("/v1/completions", body)["usage"]["completion_tokens"] == 8
        assert model_status(daemon)["plan"]["draft"]["quantization"] == "Q4_0"
        assert daemon.request("/v1/completions", body | {"model": "several:Q8_0"})["model"] == "several:Q8_0"


@pytest.mark.slow
def test_only_the_named_quantization_is_fetched_and_a_restart_needs_no_hub(tmp_path, hub):
    models = [{"model_name": name, "max_seq_len": 64} for name in ("owner/several:F32", "owner/single")]

    def serve():
        environment = hub_environment(hub, tmp_path / "hub")
        with running_daemon(tmp_path / "daemon", {"models": models}, environment=environment) as daemon:
            for name in ("several:F32", "single"):
                body = {"model": name, "prompt": "ab", "max_tokens": 3, "ignore_eos": True}
                assert daemon.request("/v1/completions", body)["usage"]["total_tokens"] == 5

    serve()
    assert sorted(weights_fetched(hub)) == [*SPLIT_SET, "model.gguf"]
    requests = hub.requests
    serve()
    assert hub.requests == requests
