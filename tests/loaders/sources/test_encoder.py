"""What is read from a sentence-transformers folder before any weights are loaded."""

import pytest
import torch
from transformers import AutoConfig, AutoModel

from loaders.errors import ModelFolderError
from loaders.sources import encoder
from tests.support.embeddings import SMALL, read_model, write_json, write_modules

QWEN = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}


@pytest.fixture
def folder(tmp_path):
    config = {"model_type": "bert", "vocab_size": 64, "max_position_embeddings": 512, **SMALL}
    write_json(tmp_path / "config.json", config)
    return tmp_path


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        *((family, {}) for family in ("bert", "distilbert", "mpnet", "xlm-roberta", "modernbert")),
        ("qwen3", QWEN),
        ("gemma3_text", {}),
    ],
)
def test_the_config_alone_bounds_the_weights_closely(tmp_path, family, shape):
    config = AutoConfig.for_model(family, **shape)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        parameters = AutoModel.from_config(config).num_parameters()
    assert parameters <= read_model(tmp_path, "config").parameters <= 1.05 * parameters


def test_max_tokens_comes_from_the_most_specific_file(folder):
    assert read_model(folder).max_tokens == 512
    write_json(folder / "tokenizer_config.json", {"model_max_length": 10**30})
    assert read_model(folder).max_tokens == 512
    write_json(folder / "tokenizer_config.json", {"model_max_length": 384})
    assert read_model(folder).max_tokens == 384
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 100})
    assert read_model(folder).max_tokens == 100


def test_only_serving_needs_the_extra(folder, monkeypatch):
    monkeypatch.setattr(encoder, "find_spec", lambda name: None)
    assert read_model(folder, "config").id == folder.name
    with pytest.raises(ModelFolderError, match="`embeddings` extra"):
        read_model(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", [{"type": "custom.Transformer", "path": ""}], "never runs a folder's code"),
        ("modules.json", [{"type": "sentence_transformers.models.Router", "path": ""}], "'Router' module"),
        ("modules.json", {"type": 1}, "is not a list of modules"),
        ("2_Dense/config.json", {"activation_function": "custom.Tanh"}, "never runs a folder's code"),
        ("config.json", {"model_type": "clip"}, "gives no hidden_size"),
    ],
)
def test_a_folder_that_cannot_be_run_is_refused_with_the_reason(folder, name, content, message):
    write_modules(folder, "Transformer", "Pooling", "Dense")
    write_json(folder / "2_Dense/config.json", {"in_features": 64, "out_features": 8})
    read_model(folder)
    write_json(folder / name, content)
    with pytest.raises(ModelFolderError, match=message):
        read_model(folder)


def test_a_missing_folder_names_the_embedding_keys(tmp_path):
    with pytest.raises(ModelFolderError, match=r"embedding_model_dir .* Set embedding_model_name"):
        read_model(tmp_path / "absent")
