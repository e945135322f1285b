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


CLASSIFIER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}


@pytest.mark.parametrize(
    ("config", "has_modules", "task"),
    [
        ({"model_type": "bert", "architectures": ["BertModel"]}, False, "embed"),
        ({"model_type": "nomic_bert"}, True, "embed"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, True, "embed"),
        ({"model_type": "bert", **CLASSIFIER}, False, "rerank"),
        ({"model_type": "qwen3", **CLASSIFIER}, False, "rerank"),
        ({"model_type": "bert", **CLASSIFIER}, True, "embed"),
        ({"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}, True, None),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, False, None),
    ],
)
def test_the_folder_decides_the_task(tmp_path, config, has_modules, task):
    write_json(tmp_path / "config.json", {"vocab_size": 64, **SMALL, **config})
    if has_modules:
        write_modules(tmp_path, "Transformer", "Pooling")
    assert (read_model(tmp_path).task if encoder.is_encoder_folder(tmp_path) else None) == task


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"id2label": dict.fromkeys("012", "label")}, "a classifier with 3 labels"),
        ({"sbert_ce_default_activation_function": "os.abort"}, "never runs a folder's code"),
        ({"sentence_transformers": {"activation_fn": "torch.cuda.init"}}, "never runs a folder's code"),
    ],
)
def test_a_classifier_that_cannot_rerank_is_refused(tmp_path, config, message):
    write_json(
        tmp_path / "config.json", {"model_type": "bert", "vocab_size": 64, **SMALL, **CLASSIFIER, **config}
    )
    with pytest.raises(ModelFolderError, match=message):
        read_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("intfloat/e5-small-v2", "query: "),
        ("multilingual-e5-large", "query: "),
        ("multilingual-e5-large-instruct", None),
        ("e5-mistral-7b-instruct", None),
        ("table5-base", None),
    ],
)
def test_e5_gets_its_prompts_unless_the_folder_has_its_own(tmp_path_factory, name, prompt):
    folder = tmp_path_factory.mktemp("prompts")
    assert encoder.read_prompts(folder, name).get("query") == prompt
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "own: "}})
    assert encoder.read_prompts(folder, name) == {"query": "own: "}
