import pytest

from daemon.config.model_overrides import apply_tabby_config
from daemon.config.problems import ConfigError


@pytest.fixture
def settings(load):
    return load(
        "model: {model_name: llama, max_seq_len: 4096, chunk_size: 512, gpu_strategy: layers}"
    ).config.model


@pytest.fixture
def apply(settings, tmp_path):
    def apply(text, encoding="utf-8"):
        (tmp_path / "tabby_config.yml").write_text(text, encoding=encoding, newline="\r\n")
        return apply_tabby_config(settings, tmp_path)

    return apply


def test_no_file_and_an_empty_one_change_nothing(settings, apply, tmp_path):
    assert apply_tabby_config(settings, tmp_path) == (settings, ())
    assert apply("# nothing yet\nmodel:\n") == (settings, ())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("heading", ["model:", ""])
def test_the_file_is_strongest_and_says_where(settings, apply, heading, encoding):
    keys = "  max_seq_len: 1024\n  chunk_size: 512\n  dtype: bf16\n  tensor_parallel: yes\n"
    revised, warnings = apply(f"{heading}\n{keys}", encoding)
    assert revised == settings.model_copy(
        update={"max_seq_len": 1024, "dtype": "bfloat16", "gpu_strategy": "tensor"}
    )
    assert len(warnings) == 2
    assert "tabby_config.yml, line 2" in warnings[0]
    assert "overrides the max_seq_len" in warnings[0]
    assert "overrides the gpu_strategy" in warnings[1]


@pytest.mark.parametrize(
    "text",
    [
        *(f"model: {{{key}: other}}" for key in ("model_name", "id", "aliases", "model_dir")),
        "load: on_demand",
        "idle_unload_s: 5",
        "inline_model_loading: true",
        "network: {disable_auth: true}",
        "models: [{model_name: other}]",
        "draft: {draft_model_dir: /}",
        "lora: {lora_dir: /}",
        "use_as_default: [loras]",
        "embeddings: {embedding_model_name: other}",
    ],
)
def test_what_is_not_the_models_to_set_is_ignored_with_a_warning(settings, apply, text):
    revised, warnings = apply(text)
    assert revised == settings
    assert len(warnings) == 1
    assert "ignored" in warnings[0]


def test_errors_read_as_the_configs_do(apply):
    with pytest.raises(ConfigError, match=r"tabby_config.yml, line 2: .* did you mean max_seq_len\?"):
        apply("model:\n  max_seq_length: 5\n")
