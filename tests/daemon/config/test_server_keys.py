"""Keys about the server: origins, the ones that TabbyAPI keeps under `model:`, and the YAML limits."""

import pytest

from daemon.config.effective import effective_yaml
from daemon.config.tree import DEPTH_VARIABLE, EXPANSION_VARIABLE


def test_origins_are_spelled_as_browsers_send_them(load):
    written = "['HTTP://LocalHost:8000/', 'https://a.test:443', 'http://[::1]:80', 'app://obsidian.md', '*']"
    loaded = load(f"network: {{allowed_origins: {written}}}")
    spelled = ("http://localhost:8000", "https://a.test", "http://[::1]", "app://obsidian.md", "*")
    assert loaded.config.network.allowed_origins == spelled


@pytest.mark.parametrize("origin", ["localhost:8000", "http://a.test/page", "http://*.a.test", "null"])
def test_what_is_not_an_origin(errors, origin):
    (error,) = errors(f"network: {{allowed_origins: ['{origin}']}}")
    assert "network.allowed_origins" in error
    assert "such as http://localhost:8000" in error


@pytest.mark.parametrize(
    "setting", ["inline_model_loading: true", "use_dummy_models: false", "dummy_model_names: [b]"]
)
def test_a_server_wide_key_belongs_under_model(load, errors, setting):
    (error,) = errors(f"models: [{{model_name: a, {setting}}}]")
    assert f"models[0].{setting.partition(':')[0]}: this key is for the whole server" in error

    first = load(f"model: {{{setting}}}\nmodels: [{{model_name: a}}]")
    again = load(effective_yaml(first.config))
    assert (again.config, again.warnings, first.warnings) == (first.config, (), ())


def test_variables_move_the_yaml_limits(load, errors, monkeypatch):
    deep = "model: {template_vars_force: {a: " + "[" * 97 + "]" * 97 + "}}"
    assert f"32 levels ({DEPTH_VARIABLE})" in errors(deep)[0]
    monkeypatch.setenv(DEPTH_VARIABLE, "100")
    loaded = load(deep, **{DEPTH_VARIABLE: "100", EXPANSION_VARIABLE: "512"})
    assert (loaded.warnings, load(effective_yaml(loaded.config)).config) == ((), loaded.config)

    monkeypatch.setenv(EXPANSION_VARIABLE, "1")
    assert f"1 KiB ({EXPANSION_VARIABLE})" in errors(f"model: {{id: &a {'x' * 600}, model_name: *a}}")[0]
    monkeypatch.setenv(DEPTH_VARIABLE, "deep")
    assert f"{DEPTH_VARIABLE}: write a whole number from 1 to 100" in errors("model:")[0]
