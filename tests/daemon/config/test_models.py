"""`models:`, inheritance, names and paths."""

from pathlib import Path

import pytest

from daemon.config.load import load_config


def test_entries_inherit_all_but_names(load):
    config = load("""
        model: {model_name: a, id: main, aliases: [gpt], max_seq_len: 512, gpus: [0]}
        models:
          - {model_name: org/b, max_seq_len: }
          - {model_name: c, max_seq_len: auto, gpus: [1]}
    """).config
    assert config.has_models_list
    assert [
        (model.served_id, model.aliases, model.max_seq_len, model.gpus) for model in config.served_models
    ] == [
        ("main", ("gpt",), 512, (0,)),
        ("b", (), 512, (0,)),
        ("c", (), None, (1,)),
    ]


def test_names_that_nothing_inherits_get_a_warning(load):
    loaded = load("model: {aliases: gpt}\nmodels: [{model_name: b}]")
    assert [model.served_id for model in loaded.config.served_models] == ["b"]
    assert "model.aliases: ignored" in loaded.warnings[0]


def test_an_entry_needs_its_own_model_name(errors):
    (error,) = errors("model: {model_name: a}\nmodels:\n  - id: b")
    assert error.startswith("config.yml, line 3: models[0]: add a model_name")


def test_an_inherited_mistake_is_reported_once(errors):
    assert len(errors("model: {dtype: x}\nmodels: [{model_name: a}, {model_name: b}]")) == 1


@pytest.mark.parametrize(
    "second", ["model_name: other/a", "model_name: b, id: gpt", "model_name: b, aliases: a"]
)
def test_names_are_unique(errors, second):
    (error,) = errors(f"model: {{model_name: a, aliases: [gpt]}}\nmodels: [{{{second}}}]")
    assert error.startswith("config.yml, line 2: models[0].")
    assert "is taken by model." in error


@pytest.mark.parametrize(
    ("shared", "own", "strategy"),
    [
        ("tensor_parallel: true", "", "tensor"),
        ("tensor_parallel: true", "gpu_strategy: replicas", "replicas"),
        ("tensor_parallel: true", "gpu_strategy: auto", "auto"),
        ("tensor_parallel: true", "tensor_parallel: false", "auto"),
        ("gpu_strategy: layers", "tensor_parallel: true", "tensor"),
        ("gpu_strategy: layers", "tensor_parallel: false", "layers"),
        ("gpu_strategy: tensor", "tensor_parallel: false", "auto"),
        ("", "tensor_parallel: false, gpu_strategy: tensor", "tensor"),
        ("", "tensor_parallel: true, gpu_strategy: auto", "tensor"),
    ],
)
def test_the_nearer_choice_of_strategy_wins(load, shared, own, strategy):
    config = load(f"model: {{{shared}}}\nmodels: [{{model_name: a, {own}}}]").config
    assert config.models[0].gpu_strategy == strategy


def test_relative_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    (tmp_path / "site").mkdir()
    (tmp_path / "real.yml").write_text(
        "models: [{model_name: a}, {model_name: b, model_dir: big}, {model_name: ~/c, model_dir: ~/models}]"
    )
    (tmp_path / "site/config.yml").symlink_to(tmp_path / "real.yml")

    loaded = load_config(Path("site/config.yml"), {}, {})
    assert loaded.folder == tmp_path / "site"
    assert loaded.keys_file == tmp_path / "site/api_tokens.yml"
    assert [model.model_dir for model in loaded.config.models] == [
        tmp_path / "site/models",
        tmp_path / "site/big",
        Path("/home/someone/models"),
    ]
    assert loaded.config.models[2].model_name == "/home/someone/c"

    variables = {"GPULOOM_NETWORK_API_TOKENS_FILE": "keys.yml"}
    assert load_config(Path("site/config.yml"), {}, variables).keys_file == tmp_path / "keys.yml"
