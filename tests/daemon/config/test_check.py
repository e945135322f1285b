"""`gpuloom check`, and the effective config that it prints."""

import json
import random
from pathlib import Path

import pytest
import yaml

from daemon.config.effective import effective_config, effective_yaml
from daemon.config.load import load_config
from tests.support.commands import call_command, run_and_list_imports

ROOT = Path(__file__).parents[3]
EXAMPLES = {
    "first-prompt-crashes.yml": [{"gpu_split": (6, 6, 6, 6), "optimize_for": "latency"}],
    "idle-h100s.yml": [{"gpu_strategy": "tensor", "dtype": "bfloat16", "max_batch_size": 1024}],
    "load-hangs.yml": [{"gpu_strategy": "tensor", "gpu_memory_utilization": 0.95}],
    "one-card-busy.yml": [{"gpu_strategy": "auto", "served_id": "Llama-2-7b-chat-hf"}],
    "pinned-models.yml": [
        {"served_id": "first", "gpus": (0,), "max_seq_len": 8192},
        {"served_id": "second", "gpus": (1,), "max_seq_len": 8192},
    ],
}


def _check(folder, *arguments):
    return call_command(folder, "check", *arguments)


def _assert_round_trip(config, folder):
    def reloaded(printed):
        (folder / "elsewhere").mkdir(exist_ok=True)
        (folder / "elsewhere/printed.yml").write_text(printed)
        again = load_config(folder / "elsewhere/printed.yml", {}, {})
        assert again.warnings == ()
        return again.config

    assert reloaded(effective_yaml(config)) == config
    # The JSON has a value for the keys that depend on the model while they are unset.
    assert effective_config(reloaded(json.dumps(effective_config(config)))) == effective_config(config)


def test_only_the_json_fills_in_the_keys_that_depend_on_the_model(load):
    config = load("models: [{model_name: a}, {model_name: b, max_batch_size: 8, reasoning: true}]").config
    printed = [(own["max_batch_size"], own["reasoning"]) for own in effective_config(config)["models"]]
    assert printed == [(128, False), (8, True)]
    assert [own.max_batch_size for own in load(effective_yaml(config)).config.models] == [None, 8]


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yml")), ids=lambda path: path.name)
def test_every_example_loads_and_survives_a_round_trip(path, tmp_path):
    loaded = load_config(path, {}, {})
    assert loaded.warnings == ()
    _assert_round_trip(loaded.config, tmp_path)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_mean_what_they_say(name):
    models = load_config(ROOT / "examples" / name, {}, {}).config.served_models
    for model, expected in zip(models, EXAMPLES[name], strict=True):
        assert {key: getattr(model, key) for key in expected} == expected
        assert (model.model_dir / model.model_name / "config.json").is_file()


def test_awkward_configs_survive_a_round_trip(load, tmp_path):
    loaded = load("""
        model:
          model_name: "null"
          id: 3.10
          aliases: [no, "a, b", "\u6a21\u578b \U0001f600"]
          gpus: [0, GPU-abc123]
          gpu_split: [1e-7, 22.125]
          gpu_memory_utilization: 33.3%
          max_seq_len: 512
          replicas: 2
          prompt_template: chatml
          force_enable_thinking: true
          tool_format: qwen
          reasoning_budget_tokens: 0
          reasoning_end_token: "\\n</think> "
          use_as_default: loras
          template_vars_default:
            {a: "1e5", b: "nO", c: 1e22, d: "x\\n\\ty ", "<<": "", "null": ~, "e:f": [{g: -0.0}]}
        models:
          - model_name: b
            gpus: all
            gpu_split: []
            gpu_memory_utilization: auto
            max_seq_len: -1
            replicas: auto
            prompt_template: auto
            force_enable_thinking: false
            template_vars_default: {}
            tool_format: auto
            reasoning_budget_tokens: -1
            draft_model: {draft_rope_scale: 1, draft_rope_alpha: auto}
        draft_model: {draft_model_name: small, draft_rope_scale: 2, draft_rope_alpha: 3}
        lora: {loras: [no, {name: "a, b", scaling: 1e-7, active: off}]}
        embeddings: {embedding_model_name: 1.10}
        hardware: {virtual_gpus: [{device: cuda, memory_gib: 1}]}
    """)
    _assert_round_trip(loaded.config, tmp_path)
    assert "\u6a21\u578b" in effective_yaml(loaded.config)


def test_any_text_in_template_variables_survives_a_round_trip(load, tmp_path):
    pieces = [*"\t\n :-#'\"\\*[{,.01e\xa0\x85\x7f\u2028\ufeff\u00e9\U0001f600", "null", "No", "<<", "a"]
    generator = random.Random(0)
    texts = ["".join(generator.choices(pieces, k=generator.randint(0, 4))) for _ in range(500)]
    variables = {text: [text, {"inner": text}] for text in texts}
    loaded = load(json.dumps({"model": {"template_vars_force": variables}}).encode())
    assert loaded.config.model.template_vars_force == variables
    _assert_round_trip(loaded.config, tmp_path)


def test_prints_the_config_with_warnings_apart_and_no_secret(tmp_path):
    (tmp_path / "old.yml").write_text("logging: {prompt: yes}\ndeveloper: {seqlog_api_key: SECRET}")
    (tmp_path / "api_tokens.yml").write_text("api_key: SECRET\nadmin_key: SECRET")
    as_yaml = _check(tmp_path, "--config", "old.yml")
    as_json = _check(tmp_path, "--config", "old.yml", "--json")
    assert (as_yaml.returncode, as_json.returncode) == (0, 0)
    printed = yaml.safe_load(as_yaml.stdout)
    printed["model"] |= {"max_batch_size": 128, "chunk_size": 2048, "reasoning": False}
    printed["model"] |= {"reasoning_start_token": "<think>", "reasoning_end_token": "</think>"}
    printed["draft_model"]["draft_num_tokens"] = 4
    assert printed == json.loads(as_json.stdout)
    assert json.loads(as_json.stdout)["logging"]["log_prompt"] is True
    assert "warning: old.yml, line 2: developer.seqlog_api_key: " in as_yaml.stderr
    assert "SECRET" not in as_yaml.stdout + as_yaml.stderr


def test_a_bad_file_exits_1_with_the_message_alone(tmp_path):
    (tmp_path / "config.yml").write_text("model:\n  dtype: '[bold]'\n")
    result = _check(tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == (
        "error: config.yml, line 2: model.dtype is [bold]: write auto, bfloat16, float16 or float32\n"
    )


def test_imports_nothing_heavy(tmp_path):
    _, imported = run_and_list_imports(tmp_path, "check")
    assert "pydantic" in imported
    assert not imported & {"torch", "fastapi", "transformers", "huggingface_hub"}
