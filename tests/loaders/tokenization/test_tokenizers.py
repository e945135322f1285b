import json
import random
import re
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from loaders.errors import ModelFolderError
from tests.support.daemon import checkout_environment

MARKUP = ["<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>", "<think>", "<|im_", "[INST]", "[/INST]"]


def assert_same_ids(ours, theirs, random_text):
    # transformers 5 rebuilds a tokenizer from its vocabulary, and so departs from the model's own on runs of
    # white space: it drops SmolLM2's rule for digits, and Mistral's merge scores. Other tests cover those.
    generator = random.Random(1)
    for _ in range(400):
        text = re.sub(r"(\s)\s+", r"\1", random_text(generator, MARKUP))
        assert ours.encode(text, add_bos=False) == theirs.encode(text, add_special_tokens=False), repr(text)
    assert ours.encode("Hello world") == theirs.encode("Hello world")


def test_ids_equal_transformers(pair, random_text):
    assert_same_ids(*pair, random_text)


@pytest.mark.parametrize(
    "config",
    [
        {"legacy": True},
        {"add_prefix_space": False, "add_bos_token": False},
        {"added_tokens_decoder": {"32000": {"content": "<|im_end|>", "lstrip": True, "rstrip": True}}},
        {"model": "mistral_instruct_tokenizer_240323.model.v3"},
    ],
    ids=["legacy", "no prefix space", "stripping token", "control tokens"],
)
def test_sentencepiece_options_equal_transformers(config, make_sentencepiece_folder, load, random_text):
    folder = make_sentencepiece_folder(**config)
    assert_same_ids(load(folder).tokenizer, AutoTokenizer.from_pretrained(folder), random_text)


def test_special_tokens_can_be_read_as_plain_text(pair):
    ours, _ = pair
    text = "a<|im_end|> b"
    before = ours.encode(text, add_bos=False)
    spelled = ours.encode(text, add_bos=False, read_special=False)
    assert ours.special_ids.isdisjoint(spelled)
    assert b"".join(map(ours.piece, spelled)).lstrip() == text.encode()
    assert not ours.special_ids.isdisjoint(before)
    assert ours.encode(text, add_bos=False) == before


def test_a_lone_tokenizer_model_gives_its_own_ids(make_sentencepiece_folder, load, random_text):
    folder = make_sentencepiece_folder()
    (folder / "tokenizer_config.json").unlink()
    own = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    loaded = load(folder)
    generator = random.Random(6)
    for _ in range(400):
        text = "x" + random_text(generator)
        assert loaded.tokenizer.encode(text) == own.encode(text, add_bos=True)
    assert loaded.eos_token_ids == {own.eos_id()}


def test_tokenizer_json_is_followed_as_it_is_written(smol_folder, load, random_text):
    ours = load(smol_folder).tokenizer
    as_written = PreTrainedTokenizerFast(tokenizer_file=str(smol_folder / "tokenizer.json"))
    generator = random.Random(7)
    for _ in range(400):
        text = random_text(generator, MARKUP)
        assert ours.encode(text) == as_written.encode(text)


def test_added_tokens_of_older_folders(make_sentencepiece_folder, load):
    folder = make_sentencepiece_folder()
    (folder / "added_tokens.json").write_text(json.dumps({"<|im_end|>": 32000, "<pad>": 32003}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|im_end|>"}}))
    text = load(folder)
    assert text.tokenizer.encode("Hello<|im_end|><pad>") == [1, 22557, 32000, 32003]
    assert text.eos_token_ids == {32000}
    assert text.tokenizer.piece(32001) == b""


@pytest.mark.parametrize("kind", ["sentencepiece", "byte-fallback json"])
def test_a_text_gets_exactly_one_bos(kind, folders, load):
    tokenizer = load(folders[kind]).tokenizer
    assert tokenizer.encode("Hello") == [1, 22557]
    assert tokenizer.encode("<s> Hello") == [1, 22557]
    assert tokenizer.encode("Hello", add_bos=False) == [22557]


def test_truncation_and_padding_left_from_training_are_dropped(smol_folder, tmp_path, load):
    backend = tokenizers.Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    expected = [backend.encode(text).ids for text in ("one", "one two three four five six")]
    backend.enable_truncation(4)
    backend.enable_padding(length=4)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load(tmp_path).tokenizer
    assert [tokenizer.encode("one"), tokenizer.encode("one two three four five six")] == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_windows_editors(encoding, smol_folder, tmp_path, load):
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        text = (smol_folder / name).read_text(encoding="utf-8")
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    saved, clean = load(tmp_path), load(smol_folder)
    assert saved.tokenizer.encode("naïve 😀") == clean.tokenizer.encode("naïve 😀")
    assert saved.template.source == clean.template.source


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", "{", "tokenizer.json is not a tokenizer"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.model", "IQ== 0\nIg== 1\n", "tokenizer.model is not a SentencePiece model"),
        ("tokenizer.model", "", "tokenizer.model is not a SentencePiece model"),
        ("tokenizer_config.json", "{,}", "tokenizer_config.json is not valid JSON"),
        ("tokenizer_config.json", '{"eos_token": 2}', "tokenizer_config.json: eos_token"),
        ("generation_config.json", '{"top_p": 3}', "generation_config.json: top_p is 3"),
        ("generation_config.json", '{"temperature": NaN}', "generation_config.json: temperature is nan"),
        ("config.json", '{"eos_token_id": "</s>"}', "config.json: eos_token_id is '</s>'"),
    ],
)
def test_a_damaged_file_is_named(name, content, message, make_sentencepiece_folder, load):
    folder = make_sentencepiece_folder()
    (folder / name).write_text(content)
    with pytest.raises(ModelFolderError, match=message):
        load(folder)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path, load):
    with pytest.raises(ModelFolderError, match=r"neither tokenizer\.json nor tokenizer\.model"):
        load(tmp_path)


def test_a_folder_with_only_mistrals_tokenizer_is_told_that_it_is_not_read(tmp_path, load):
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(ModelFolderError, match=r"model\. gpuloom does not read Mistral's tekken\.json"):
        load(tmp_path)


def test_end_ids_come_from_all_three_configs(make_sentencepiece_folder, load):
    folder = make_sentencepiece_folder()
    (folder / "config.json").write_text('{"eos_token_id": 7}')
    (folder / "generation_config.json").write_text('{"eos_token_id": [8, 9]}')
    assert load(folder).eos_token_ids == {2, 7, 8, 9}


def test_sampling_defaults(make_sentencepiece_folder, load):
    folder = make_sentencepiece_folder()
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9, "top_k": null}')
    defaults = load(folder).sampling_defaults
    assert (defaults.temperature, defaults.top_p, defaults.top_k) == (0.6, 0.9, 0)
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": false}')
    assert load(folder).sampling_defaults.temperature == 0


def test_neither_torch_nor_transformers_is_imported(smol_folder):
    script = (
        "import sys, pathlib, endpoints.app, loaders.sources.hub\n"
        "from loaders.settings.model import ModelSettings\n"
        "from loaders.sources.model_source import open_source\n"
        "from loaders.tokenization.model_text import load_model_text\n"
        "folder = pathlib.Path(sys.argv[1])\n"
        "load_model_text(open_source(folder), ModelSettings(model_name='m'), folder).tokenizer.encode('Hi')\n"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, smol_folder]
    assert subprocess.check_output(command, env=checkout_environment(), text=True) == "set()\n"
