"""Variables and flags."""

import pytest

TWO_MODELS = """
model: {max_seq_len: 512}
models:
  - {id: first, model_name: llama, gpus: [0]}
  - {id: second, aliases: [gpt], model_name: llama, gpus: [1]}
"""


def test_precedence(load):
    file = "network: {port: 1, host: 0.0.0.0}"
    both = {"TABBY_NETWORK_PORT": "2", "GPULOOM_NETWORK_PORT": "3"}
    assert load(file, GPULOOM_NETWORK_PORT="").config.network.port == 1
    assert load(file, TABBY_NETWORK_PORT="2").config.network.port == 2
    assert load(file, {"network.port": None}, **both).config.network.port == 3
    network = load(file, {"network.port": 4}, **both).config.network
    assert (network.port, network.host) == (4, "0.0.0.0")


def test_variables_of_every_shape(load):
    loaded = load(
        "model: {tensor_parallel: true}",
        GPULOOM_NETWORK_HOST="[::1]",
        GPULOOM_MODEL_MODEL_NAME="3.10",
        GPULOOM_MODEL_GPU_SPLIT="20,22.5",
        GPULOOM_MODEL_GPU_STRATEGY="Layers",
        GPULOOM_MODEL_TEMPLATE_VARS_FORCE='{"enable_thinking": false}',
        GPULOOM_HARDWARE_VIRTUAL_GPUS="[{device: cpu, memory_gib: 1}]",
        TABBY_LOGGING_PROMPT="True",
        TABBY_DRAFT_MODEL_DRAFT_MODEL_NAME="tiny",
    )
    config, model = loaded.config, loaded.config.model
    assert (config.network.host, config.logging.log_prompt) == ("::1", True)
    assert (model.model_name, model.gpu_split, model.gpu_strategy) == ("3.10", (20, 22.5), "layers")
    assert model.template_vars_force == {"enable_thinking": False}
    assert config.hardware.virtual_gpus[0].memory_gib == 1
    assert (loaded.config.model.draft_model.draft_model_name, loaded.warnings) == ("tiny", ())


def test_errors_name_the_variable_or_flag(errors):
    found = errors(
        "",
        {"network.port": 70000},
        TABBY_MODEL_GPU_SPLIT="[1, x]",
        GPULOOM_MODEL_GPUS="[0",
        GPULOOM_MODEL_DIR="/models",
    )
    assert sorted(error.partition(":")[0] for error in found) == [
        "flag --port",
        "variable GPULOOM_MODEL_DIR",
        "variable GPULOOM_MODEL_GPUS",
        "variable TABBY_MODEL_GPU_SPLIT",
    ]
    assert "did you mean GPULOOM_MODEL_MODEL_DIR?" in "".join(found)


def test_other_programs_variables_change_nothing(load):
    assert load("") == load(
        "",
        GPULOOM_LOG_LEVEL="debug",
        TABBY_LOG_LEVEL="DEBUG",
        GPULOOM_API_KEY="secret",
        GPULOOM_PORT="tcp://10.0.0.1:5000",
        GPULOOM_SERVICE_HOST="10.0.0.1",
        GPULOOM_PORT_5000_TCP_ADDR="10.0.0.1",
        GPULOOM_MODEL_SERVICE_PORT_HTTP="5000",
        GPULOOM_NETWORK_PORT="tcp://10.0.0.1:5000",
    )


@pytest.mark.parametrize("name", ["GPULOOM_PORT", "GPULOOM_NETWROK_PORT", "TABBY_NETWORK_PROT"])
def test_near_misses_get_a_warning(load, name):
    (warning,) = load("", **{name: "1"}).warnings
    assert warning.startswith(f"variable {name}: ignored")
    assert warning.endswith("_NETWORK_PORT?")


@pytest.mark.parametrize(
    ("name", "served_id", "gpus"),
    [("second", "second", (1,)), ("gpt", "second", (1,)), ("org/new", "new", None)],
)
def test_model_flag_serves_one_model_of_a_list(load, name, served_id, gpus):
    loaded = load(TWO_MODELS, {"model.model_name": name})
    (model,) = loaded.config.served_models
    assert (model.served_id, model.gpus, model.max_seq_len) == (served_id, gpus, 512)
    assert not loaded.config.has_models_list
    assert f"only {served_id} is served" in loaded.warnings[0]


def test_model_flag_must_be_unambiguous_and_not_empty(errors):
    assert "name one of first, second" in errors(TWO_MODELS, {"model.model_name": "llama"})[0]
    assert "give the flag a value" in errors("", {"model.model_name": ""})[0]


@pytest.mark.parametrize(
    ("keys", "served_id", "warnings"),
    [
        ("model_name: old", "new", 0),
        ("model_name: old, id: chat", "new", 1),
        ("model_name: new, id: chat", "chat", 0),
        ("id: chat", "chat", 0),
    ],
)
def test_model_flag_never_serves_under_another_models_id(load, keys, served_id, warnings):
    loaded = load(f"model: {{{keys}}}", {"model.model_name": "new"})
    (model,) = loaded.config.served_models
    assert (model.model_name, model.served_id, len(loaded.warnings)) == ("new", served_id, warnings)


def test_model_flag_takes_a_path_from_the_working_folder(load, tmp_path):
    (tmp_path / "runs/last").mkdir(parents=True)
    (tmp_path / "runs/last/config.json").touch()
    for name in ("./runs/last/", "runs/last"):
        assert load("", {"model.model_name": name}).config.model.model_name == str(tmp_path / "runs/last")
    (tmp_path / "models/runs/last").mkdir(parents=True)
    assert load("", {"model.model_name": "runs/last"}).config.model.model_name == "runs/last"
