"""The targets that a start-up or a save prepares. No worker is started."""

import asyncio
import json
import os
import shutil

import pytest

from backends.serving.launcher import ProcessLauncher
from daemon.config.load import load_config
from daemon.config.model_overrides import resolve_load_request
from daemon.reconciler.diff import same_workers
from daemon.reconciler.preparation import Change
from daemon.reconciler.reconciler import Reconciler
from loaders.errors import GpuloomError
from tests.support.adapters import save_adapter
from tests.support.embeddings import make_encoder
from tests.support.serving import virtual_cpus


@pytest.fixture
def prepare(tmp_path, model_dir):
    """The first call starts up, and each later one saves. What it prepares becomes the current target.

    `calls` are an admin's changes, which follow the file.
    """
    reconciler = None

    def prepare(model=None, memory_gib=1, calls=(), **sections):
        nonlocal reconciler
        config = {
            "hardware": virtual_cpus(memory_gib),
            "model": {"model_dir": model_dir, "max_batch_size": 4, **(model or {})},
            "draft_model": {"draft_model_dir": model_dir},
        }
        (path := tmp_path / "config.yml").write_text(json.dumps(config | sections, default=str))
        loaded = load_config(path, environment={})
        reconciler = reconciler or Reconciler(loaded, ProcessLauncher())
        for change in (Change.reload(loaded), *calls):
            reconciler.current = asyncio.run(reconciler.prepare(change))
            reconciler.registry.started = True
        return reconciler.current

    return prepare


def drafted(**drafts):
    return [
        {"model_name": name, "draft_model": {"draft_model_name": draft}} for name, draft in drafts.items()
    ]


def test_a_part_that_one_model_cannot_load_is_skipped_for_that_model_alone(prepare):
    target = prepare(models=drafted(a="gone", b="c"))
    assert [bool(model.spec.draft) for model in target.plan.models] == [False, True]
    (warning,) = target.desired.loaded.warnings
    assert warning.startswith("Serving a without draft_model_name: There is no model folder")
    with pytest.raises(GpuloomError, match="typo"):
        prepare(models=drafted(a="gone", b="typo"))
    assert list(prepare(models=drafted(c="gone", b="c")).launch_specs) == ["c", "b"]
    assert prepare(models=drafted(a="c", b="c")).desired.loaded.warnings == ()


def test_each_part_that_is_skipped_has_its_own_reason_and_none_blocks_an_edit(prepare):
    parts = {"lora": {"loras": ["chat"]}, "embeddings": {"embedding_model_name": "gone"}}
    for aliases in (["chat"], ["chat", "other"]):
        target = prepare({"model_name": "a", "aliases": aliases}, **parts)
        lora_warning, embedding_warning = target.desired.loaded.warnings
        assert "a without loras" in lora_warning and "both answer to 'chat'" in lora_warning
        assert "without embedding_model_name" in embedding_warning and "models/gone" in embedding_warning


def test_a_context_that_was_sized_to_fill_the_device_gives_way_to_adapters(prepare, tmp_path, model_dir):
    def context(target):
        return target.plan.models[0].limits.max_seq_len

    save_adapter(model_dir / "a", tmp_path / "loras/red", 1)
    adapted = {"memory_gib": 0.06, "lora": {"loras": ["red"]}}
    assert context(prepare({"model_name": "a"}, 0.06)) == 512
    assert context(prepare({"model_name": "a"}, **adapted)) == 256

    prepare({"model_name": "a", "max_seq_len": 512}, 0.06)
    with pytest.raises(GpuloomError, match="no room for these"):
        prepare({"model_name": "a", "max_seq_len": 512}, **adapted)


def test_a_model_that_a_call_loaded_in_place_of_an_on_demand_one_blocks_no_later_change(prepare):
    def load_b(desired):
        fields = {"model_name": "b"}
        return desired.with_load(fields, resolve_load_request(desired.loaded, fields)[0], keep_others=False)

    room_for_one = {"memory_gib": 0.08, "models": [{"model_name": "a", "load": "on_demand"}]}
    unload_adapters = Change(lambda desired: desired.with_adapters("b", []), reread=("b",))
    assert list(prepare(calls=[Change(load_b), unload_adapters], **room_for_one).launch_specs) == ["b"]
    assert list(prepare(logging={"log_requests": True}, **room_for_one).launch_specs) == ["b"]
    room_for_one["models"].append({"model_name": "c"})
    with pytest.raises(GpuloomError, match="does not fit"):
        prepare(**room_for_one)


def test_a_draft_that_was_downloaded_over_is_checked_and_needs_new_workers(prepare, tmp_path, model_dir):
    def launch_spec():
        return prepare(models=drafted(a=draft)).launch_specs["a"]

    draft = shutil.copytree(model_dir / "b", tmp_path / "draft")
    before = launch_spec()
    assert same_workers(before, launch_spec())
    shutil.copytree(model_dir / "c", draft, copy_function=shutil.copy, dirs_exist_ok=True)
    assert not same_workers(before, launch_spec())

    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(GpuloomError, match="is 'b' in the draft"):
        launch_spec()


def test_a_quantizers_own_file_is_part_of_the_fingerprint(prepare, tmp_path, model_dir):
    folder = shutil.copytree(model_dir / "a", tmp_path / "model")
    (fingerprint,) = prepare({"model_name": str(folder)}).launch_specs["model"].files.fingerprints
    assert fingerprint.is_current()
    (folder / "hf_quant_config.json").write_text("{}")
    assert not fingerprint.is_current()


def test_an_adapter_behind_a_repointed_link_is_another_adapter(prepare, tmp_path, model_dir):
    """The two have the same size and mtime, as in a container image."""
    (link := tmp_path / "loras/current").parent.mkdir()
    adapters = []
    for seed in (1, 2):
        folder = save_adapter(model_dir / "a", tmp_path / str(seed), seed)
        os.utime(folder / "adapter_model.safetensors", (1, 1))
        link.unlink(missing_ok=True)
        link.symlink_to(folder)
        adapters += prepare({"model_name": "a"}, lora={"loras": ["current"]}).plan.models[0].spec.loras
    assert adapters[0] != adapters[1]


def test_an_encoder_warns_of_its_own_language_model_keys_and_inherits_none(prepare, tmp_path):
    folder = make_encoder(tmp_path / "encoder")
    shared = {"max_seq_len": 64, "dtype": "bfloat16", "tensor_parallel_size": 4, "quantization": "int4"}
    models = [
        {"id": "plain", "model_name": folder},
        {"id": "own", "model_name": folder, "max_seq_len": 32, "dtype": "float16", "cache_mode": "Q8"},
        {"id": "later", "model_name": folder, "load": "on_demand", "lora": {"loras": ["red"]}},
    ]
    target = prepare(shared, models=models)
    plain, own = (encoder.spec for encoder in target.plan.encoders)
    assert [(spec.max_tokens, spec.dtype) for spec in (plain, own)] == [(128, "float32"), (32, "float16")]
    assert all(key in plain.notes[0] for key in shared)
    assert target.desired.warnings == (
        "cache_mode is ignored for own, which is an embedding model.",
        "loras is ignored for later, which is an embedding model.",
    )
    target = prepare(models=[{"model_name": "a", "encoder_device": "cpu"}])
    assert target.desired.warnings == ("encoder_device is ignored for a, which is a language model.",)
