"""The tokens that a language model is given when it is used for embeddings."""

import json
import shutil
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from endpoints.openai.pooling import pooling_requests, read_pooling_config
from loaders.settings.limits import LimitSettings
from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.tokenization.model_text import load_model_text


@pytest.mark.parametrize("add_eos_token", [None, False, True])
@pytest.mark.parametrize("post_processor", ["absent", "without EOS", "with EOS"])
def test_eos_is_appended_once_if_either_tokenizer_file_asks_for_it(
    tiny_folder, tmp_path, post_processor, add_eos_token
):
    folder = shutil.copytree(tiny_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {"add_eos_token": add_eos_token}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    reference, eos = Tokenizer.from_file(str(folder / "tokenizer.json")), config["eos_token"]
    eos_id, tokenizer = reference.token_to_id(eos), json.loads(reference.to_str())
    if post_processor == "absent":
        tokenizer["post_processor"] = None
    elif post_processor == "with EOS":
        tokenizer["post_processor"]["single"].append({"SpecialToken": {"id": eos, "type_id": 0}})
        tokenizer["post_processor"]["special_tokens"][eos] = {"id": eos, "ids": [eos_id], "tokens": [eos]}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    text = load_model_text(open_source(folder), ModelSettings(model_name="m"), folder)
    sizes = {"max_seq_len": 64, "vocab_size": reference.get_vocab_size()}
    model = SimpleNamespace(id="m", folder=folder, text=text, **sizes)
    [request] = pooling_requests(["Hello"], model, read_pooling_config(model), LimitSettings())
    appends_eos = bool(add_eos_token) or post_processor == "with EOS"
    assert request.prompt == text.tokenizer.encode("Hello") + [eos_id] * appends_eos
