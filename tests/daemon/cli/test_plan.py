import json

import pytest
import yaml

from tests.support.commands import call_command, run_and_list_imports, run_command
from tests.support.hub import hub_environment, running_hub
from tests.support.planning import EXAMPLES, remedy_steps


def gpuloom_plan(*arguments, folder=EXAMPLES):
    return call_command(folder, "plan", *arguments, environment={"CUDA_VISIBLE_DEVICES": ""})


def write_config(folder, hardware=None, **model):
    config = {"model": {"model_dir": str(EXAMPLES / "shapes"), **model}, "hardware": hardware}
    (folder / "config.yml").write_text(yaml.safe_dump(config))


def test_it_draws_a_plan_from_config_json_alone_and_imports_no_torch():
    result, imported = run_and_list_imports(EXAMPLES, "plan", "--config=one-card-busy.yml", "--gpus=4xA10G")
    assert result.returncode == 0
    assert result.stdout.count("A10G  [#") == 4
    assert "loaders.planner.planner" in imported
    assert "torch" not in imported


def test_what_does_not_fit_exits_with_1_and_is_still_json():
    result = gpuloom_plan("--config", "load-hangs.yml", "--gpus", "A10G", "--json")
    plan = json.loads(result.stdout)
    assert (result.returncode, plan["fits"]) == (1, False)
    assert "add 1 device like device 0 (A10G)" in remedy_steps(plan["problems"])


@pytest.mark.parametrize("name", ["models/mine", "./models/mine", "mine", "{folder}/models/mine"])
def test_a_named_model_needs_no_config_file(tmp_path, name):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/mine").symlink_to(EXAMPLES / "shapes/Llama-3.2-1B")
    flags = "--gpus=3090", "--quantization=int4", "--max-seq-len=4096", "--cache-mode=q8", "--json"
    result = gpuloom_plan("--model", name.format(folder=tmp_path), *flags, folder=tmp_path)
    (model,) = json.loads(result.stdout)["models"]
    settings = [model[key] for key in ("id", "quantization", "max_seq_len", "cache_mode")]
    assert (settings, result.stderr) == (["mine", "int4", 4096, "Q8"], "")


def test_a_named_model_takes_the_other_settings_from_the_config_file(tmp_path):
    write_config(tmp_path, model_name="Llama-3.1-8B", max_seq_len=512, max_batch_size=3)
    result = gpuloom_plan("--model=tiny", "--max-seq-len=256", "--json", folder=tmp_path)
    (model,) = json.loads(result.stdout)["models"]
    assert (model["id"], model["max_seq_len"], model["max_batch_size"]) == ("tiny", 256, 3)
    assert f"the other settings come from {tmp_path / 'config.yml'}" in result.stderr


def test_a_flag_replaces_a_listed_models_own_setting(tmp_path):
    listed = {"model_name": str(EXAMPLES / "shapes/tiny"), "max_seq_len": 512}
    (tmp_path / "config.yml").write_text(yaml.safe_dump({"models": [listed]}))
    plan = json.loads(gpuloom_plan("--max-seq-len=256", "--json", folder=tmp_path).stdout)
    assert plan["models"][0]["max_seq_len"] == 256
    assert gpuloom_plan("--quantization=int3", folder=tmp_path).stderr.count("flag --quantization") == 1


def test_of_a_hub_id_only_the_config_is_fetched(tmp_path):
    with running_hub() as hub:
        flags = "--model=owner/large", "--quantization=int4", "--gpus=3090", "--json"
        result = run_command(tmp_path, "plan", *flags, environment=hub_environment(hub, tmp_path / "hub"))
    assert (result.returncode, hub.fetched) == (0, ["config.json"])
    assert json.loads(result.stdout)["models"][0]["state_slots"] > 0


def test_without_gpus_it_plans_for_this_machine(tmp_path):
    write_config(tmp_path, model_name="tiny")
    plan = json.loads(gpuloom_plan("--json", folder=tmp_path).stdout)
    assert [device["name"] for device in plan["devices"]] == ["CPU"]
    assert plan["models"][0]["strategy"] == "single"


def test_virtual_gpus_are_planned_for_unless_gpus_is_given(tmp_path):
    write_config(tmp_path, {"virtual_gpus": [{"device": "cpu", "memory_gib": 1}] * 3}, model_name="tiny")
    assert len(json.loads(gpuloom_plan("--json", folder=tmp_path).stdout)["models"][0]["replicas"]) == 3
    result = gpuloom_plan("--json", "--gpus", "24", folder=tmp_path)
    assert len(json.loads(result.stdout)["devices"]) == 1
    assert "takes the place of hardware.virtual_gpus" in result.stderr


def test_a_draft_and_an_embedding_model_are_planned_from_config_json_alone(tmp_path):
    shapes = str(EXAMPLES / "shapes")
    config = {
        "model": {"model_dir": shapes, "model_name": "Llama-3.1-8B"},
        "draft_model": {"draft_model_dir": shapes, "draft_model_name": "Llama-3.2-3B"},
        "embeddings": {
            "embedding_model_dir": shapes,
            "embedding_model_name": "tiny",
            "embeddings_device": "auto",
        },
    }
    (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    plan = json.loads(gpuloom_plan("--json", "--gpus", "40", folder=tmp_path).stdout)
    assert (plan["embedding"]["id"], plan["embedding"]["device"]) == ("tiny", 0)
    assert (plan["models"][0]["draft_tokens"], plan["models"][0]["draft"]["devices"]) == (4, [0])


def test_parts_that_cannot_be_read_are_left_out_as_at_start_up(tmp_path):
    write_config(tmp_path, model_name="Llama-3.1-8B")
    bare = gpuloom_plan("--json", "--gpus", "40", folder=tmp_path)
    parts = {"draft_model": {"draft_model_name": "no-draft"}, "lora": {"loras": ["no-adapter"]}}
    write_config(tmp_path, model_name="Llama-3.1-8B", **parts)
    result = gpuloom_plan("--json", "--gpus", "40", folder=tmp_path)
    assert (result.returncode, result.stdout) == (0, bare.stdout)
    of_adapters, of_draft = result.stderr.splitlines()
    assert "without loras" in of_adapters and "no-adapter" in of_adapters
    assert "without draft_model_name" in of_draft and "no-draft" in of_draft


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "pinned-models.yml", "--gpus", "24"], "gpus of second names 1, which is not a device"),
        (["--config", "load-hangs.yml", "--gpus", "2xA11G"], "Did you mean A10G?"),
        ([], "There is no model to plan"),
    ],
)
def test_errors_go_to_standard_error_without_a_traceback(arguments, message):
    result = run_command(EXAMPLES, "plan", *arguments, environment={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
