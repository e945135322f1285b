import json
import shutil
from importlib.metadata import distribution

import pytest

from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.tokenization.model_text import load_model_text


@pytest.fixture(scope="session")
def load():
    def load(folder, **settings):
        return load_model_text(
            open_source(folder), ModelSettings(model_name="m", **settings), folder / "templates"
        )

    return load


@pytest.fixture(scope="session")
def make_sentencepiece_folder(tmp_path_factory):
    """Makes folders that hold one of Mistral's real tokenizer.model files."""

    def make(model="tokenizer.model.v1", **config):
        folder = tmp_path_factory.mktemp("sentencepiece")
        source = distribution("mistral_common").locate_file(f"mistral_common/data/{model}")
        shutil.copy(source, folder / "tokenizer.model")
        tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **tokens, **config}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return folder

    return make


@pytest.fixture(scope="session")
def folders(smol_folder, make_sentencepiece_folder, tmp_path_factory):
    """One folder for each kind of tokenizer."""
    from transformers import AutoTokenizer

    added = {
        "32000": {"content": "<|im_end|>", "special": True},
        "32001": {"content": "<|im_start|>", "special": True},
        "32002": {"content": "<think>", "special": False, "normalized": False},
    }
    sentencepiece = make_sentencepiece_folder(added_tokens_decoder=added)
    converted = tmp_path_factory.mktemp("converted")
    AutoTokenizer.from_pretrained(sentencepiece).save_pretrained(converted)
    (converted / "tokenizer.model").unlink(missing_ok=True)
    return {"byte-level json": smol_folder, "sentencepiece": sentencepiece, "byte-fallback json": converted}


@pytest.fixture(scope="session", params=["byte-level json", "sentencepiece", "byte-fallback json"])
def pair(request, folders, load):
    """Our tokenizer and transformers', from the same folder."""
    from transformers import AutoTokenizer

    folder = folders[request.param]
    return load(folder).tokenizer, AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def random_text():
    words = ["Hello", "world", "the", "naïve", "日本語", "😀", "🧑‍🚀", "𓀀"]
    words += ["Привет", "1234", "don't", "é", ".", ","]
    spaces = [" ", " ", " ", "\n", "\n\n", "\t", "    x"]

    def make(generator, extra=()):
        return "".join(generator.choices([*words, *spaces, *extra], k=generator.randint(1, 14)))

    return make
