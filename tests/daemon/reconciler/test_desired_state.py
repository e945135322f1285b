"""How admin calls and later edits combine, as docs/operations.md tells it."""

import json

import pytest

from backends.errors import RefusedChangeError
from daemon.config.load import load_config
from daemon.config.model_overrides import resolve_load_request
from daemon.reconciler.desired_state import DesiredState
from loaders.settings.model import LoraChoice


@pytest.fixture
def file(tmp_path, model_dir):
    def write(model=None, **sections):
        (path := tmp_path / "config.yml").write_text(
            json.dumps({"model": {"model_dir": str(model_dir), **(model or {})}, **sections})
        )
        return load_config(path, environment={})

    return write


def load(desired, name, keep_others=False, **fields):
    fields["model_name"] = name
    return desired.with_load(fields, resolve_load_request(desired.loaded, fields)[0], keep_others)


def test_a_replacing_load_holds_until_a_model_in_the_file_is_edited(file):
    desired = load(DesiredState.at_start(file({"model_name": "a", "gpu_split": [3]})), "b")
    assert list(desired.models) == ["b"] and desired.running["b"].gpu_split == (3,)
    same_models = file(
        {"model_name": "a", "gpu_split": [3], "use_dummy_models": True}, logging={"log_prompt": True}
    )
    assert list(desired.with_file(same_models).running) == ["b"]
    assert list(desired.with_file(file({"model_name": "a", "gpu_split": [4]})).running) == ["a"]


def test_a_loaded_model_follows_what_it_inherits_and_keeps_what_it_was_given(file):
    desired = load(DesiredState.at_start(file({"chunk_size": 64})), "b", max_seq_len=100)
    (settings,) = desired.with_file(file({"chunk_size": 32, "max_seq_len": 200})).running.values()
    assert (settings.chunk_size, settings.max_seq_len) == (32, 100)
    assert load(desired, "b").running["b"].max_seq_len == 100
    assert load(desired, "b", max_seq_len=50).running["b"].max_seq_len == 50


def test_an_unload_an_addition_and_a_template_hold_until_that_model_is_edited(file):
    a, b = {"model_name": "a"}, {"model_name": "b"}
    desired = load(DesiredState.at_start(file(models=[a, b])), "c", keep_others=True)
    desired = desired.with_unload("a").with_template("b", "chatml")
    assert list(desired.running) == ["b", "c"] and "a" in desired.models

    edited_b = desired.with_file(file(models=[a, b | {"chunk_size": 8}]))
    assert list(edited_b.running) == ["b", "c"] and edited_b.templates == {}
    edited_a = desired.with_file(file(models=[a | {"chunk_size": 8}, b]))
    assert list(edited_a.running) == ["a", "b", "c"] and edited_a.templates == {"b": "chatml"}


def test_on_demand_models_stay_available_and_an_edit_neither_loads_nor_unloads_them(file):
    models = [{"model_name": "a"}, {"model_name": "b"}]
    desired = DesiredState.at_start(file({"load": "on_demand"}, models=models)).with_running("a")
    assert list(desired.with_file(file({"load": "on_demand", "chunk_size": 8}, models=models)).running) == [
        "a"
    ]
    assert list(desired.with_file(file(models=models)).running) == ["a", "b"]
    assert load(desired, "c").deferred == desired.with_unload("a").deferred == {"a", "b"}


def test_two_models_never_share_a_name(file):
    desired = DesiredState.at_start(file(models=[{"model_name": "a", "aliases": ["chat"]}]))
    with pytest.raises(RefusedChangeError, match="both answer to 'chat'"):
        load(desired, "b", keep_others=True, aliases=["chat"])


def test_a_load_may_go_back_to_the_value_of_the_config(file):
    desired = load(DesiredState.at_start(file({"model_name": "a", "max_seq_len": 200})), "a", max_seq_len=100)
    assert load(desired, "a", max_seq_len=0, gpu_split=[], id=None).running["a"].max_seq_len == 100
    assert load(desired, "a", max_seq_len=200).running["a"].max_seq_len == 200


def test_another_folder_of_the_same_name_is_another_model(file, tmp_path, model_dir):
    for run in ("old", "new"):
        (tmp_path / run).symlink_to(model_dir)
    desired = DesiredState.at_start(file({"model_dir": str(tmp_path), "model_name": "old/a"}))
    after = load(desired.with_adapters("a", [LoraChoice(name="red")]), "new/a").running["a"]
    assert (after.model_name, after.lora.loras) == ("new/a", ())


def test_adapters_and_a_template_outlast_a_load_by_name_but_not_one_with_settings(file):
    red = (LoraChoice(name="red"),)
    start = DesiredState.at_start(file({"model_name": "a"}))
    for before in (start, start.with_unload("a"), start.with_deferred("a"), start.with_failures({"a": "no"})):
        desired = before.with_adapters("a", red).with_template("a", "chatml")
        by_name, in_full = load(desired, "a"), load(desired, "a", lora={"loras": []})
        assert (by_name.running["a"].lora.loras, by_name.templates) == (red, {"a": "chatml"})
        assert (in_full.running["a"].lora.loras, in_full.templates) == ((), {})
