"""Random models of the families that Ollama stores in a layout of its own, converted by Ollama."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.tokenization.model_text import load_model_text
from tests.e2e.gguf.test_converted_families import PROMPT, save_tokenizer
from tests.support import ollama
from tests.support.engine import load, scored
from tests.support.families import FAMILIES, randomize, save_model
from tests.support.packers import GPT_OSS, quantize_folder
from tests.support.vision import VISION_FAMILIES

pytestmark = pytest.mark.slow

_YARN = FAMILIES["gpt_oss"]["rope_parameters"]
# Ollama assumes these values of the larger Gemma 3 models.
_GEMMA_3 = {
    "num_hidden_layers": 7,
    "sliding_window_pattern": 6,
    "query_pre_attn_scalar": 32,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
}
_MSCALES = {"mscale": 1.0, "mscale_all_dim": 0.5}
# These set aside what Ollama cannot store.
_CHANGES = {
    "gemma3": _GEMMA_3,
    "gemma4": {"use_bidirectional_attention": None},
    "mistral3": {"rope_parameters": FAMILIES["ministral3"]["rope_parameters"] | _MSCALES},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_next": {"mlp_only_layers": []},
    "gpt_oss": {},
}
# Ollama reads these keys of the published configs, which transformers no longer writes.
_PUBLISHED_KEYS = {
    "gemma3": {"num_attention_heads": 6, "num_key_value_heads": 3},
    "gpt_oss": {
        "experts_per_token": 4,
        "initial_context_length": 64,
        "rope_theta": 1e4,
        "rope_scaling": _YARN,
    },
}


def save_as_published(folder, name):
    if name in VISION_FAMILIES:
        config = copy.deepcopy(VISION_FAMILIES[name])
        config["text_config"] |= _CHANGES[name]
        torch.manual_seed(0)
        randomize(model := AutoModelForImageTextToText.from_config(AutoConfig.for_model(name, **config)))
        model.save_pretrained(folder)
    else:
        save_model(folder, name, **FAMILIES[name] | _CHANGES[name])
    for path in folder.glob("*.safetensors"):  # Ollama rounds the matrices likewise.
        save_file({key: values.half().float() for key, values in load_file(path).items()}, path)
    if name == "gpt_oss":
        floats = folder.rename(folder.with_name("floats"))
        quantize_folder(floats, folder.with_name("mxfp4"), GPT_OSS, lambda _: False)[0].rename(folder)
    config = json.loads((folder / "config.json").read_text()) | _PUBLISHED_KEYS.get(name, {})
    if name == "gemma4":
        config["text_config"] |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def converted(tmp_path_factory, tiny_folder):
    """Holds the folder NAME and the blob NAME.gguf of each case."""
    root = tmp_path_factory.mktemp("ollama")
    for name in _CHANGES:
        save_as_published(root / name, name)
        save_tokenizer(root / name, f"{name}_text", tiny_folder)
    ollama.convert(root / "home", *(root / name for name in _CHANGES))
    return root


@pytest.mark.parametrize("name", _CHANGES)
def test_a_blob_gives_the_logprobs_and_tokens_of_its_folder(converted, name):
    paths = converted / f"{name}.gguf", converted / name
    ours, expected = (scored(load(path)[0], PROMPT, 1)[1][:-1] for path in paths)
    assert ours == pytest.approx(expected, abs=1e-3)
    texts = (load_model_text(open_source(path), ModelSettings(), converted) for path in paths)
    # Unlike Gemma's own, the test's SentencePiece model puts a space before a text that starts with a word.
    sample = "</s>" * (name == "gemma3") + "ab a model"
    ours, expected = (text.tokenizer.encode(sample, add_bos=False) for text in texts)
    assert ours == expected


def test_gemma_3_gets_the_chat_template_that_its_blob_lacks(converted):
    template = load_model_text(open_source(converted / "gemma3.gguf"), ModelSettings(), converted).template
    turns = ("system", "Be brief."), ("user", "Hi "), ("assistant", "Hello"), ("user", "Bye")
    messages = [{"role": role, "content": content} for role, content in turns]
    assert template.render(messages, {"bos_token": "<bos>", "add_generation_prompt": True}) == (
        "<bos><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello<end_of_turn>\n"
        "<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"
    )
