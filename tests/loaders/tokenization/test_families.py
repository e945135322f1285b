"""Each family's tokenizer.json, as its transformers class saves it with a real vocabulary."""

import json
import random

import pytest
import transformers
from tokenizers import AddedToken

from loaders.errors import ModelFolderError

CHAT = [{"role": "user", "content": " Hi, 世界 12"}, {"role": "assistant", "content": "Yes?\n"}]
# The class, whose vocabulary it gets, and the tokens that open and close a turn.
KINDS = {
    "gemma": ("GemmaTokenizer", "byte-fallback json", "<start_of_turn>", "<end_of_turn>"),
    "phi3": ("LlamaTokenizer", "byte-fallback json", "<|user|>", "<|end|>"),
    "qwen": ("Qwen2Tokenizer", "byte-level json", "<|im_start|>", "<|im_end|>"),
    "cohere": ("CohereTokenizer", "byte-level json", "<|START_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>"),
}


@pytest.fixture(scope="module", params=KINDS)
def family(request, folders, load, tmp_path_factory):
    class_name, source, opening, closing = KINDS[request.param]
    model = json.loads((folders[source] / "tokenizer.json").read_bytes())["model"]
    merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
    oracle = getattr(transformers, class_name)(vocab=model["vocab"], merges=merges)
    swallows_space = request.param == "phi3"
    oracle.add_tokens([AddedToken(text, special=True, rstrip=swallows_space) for text in (opening, closing)])
    oracle.chat_template = (
        "{{ bos_token }}{% for m in messages %}"
        + opening
        + "{{ m.role }}\n{{ m.content | trim }}"
        + closing
        + "\n{% endfor %}"
    )
    if request.param == "cohere":
        oracle.chat_template = {
            "rag": "{{ documents }}",
            "default": oracle.chat_template,
            "tool_use": "tools",
        }
    folder = tmp_path_factory.mktemp(request.param)
    oracle.save_pretrained(folder, save_jinja_files=request.param != "cohere")
    return load(folder), oracle, opening, closing


def test_ids_and_text_equal_transformers(family, random_text):
    (text, oracle, *marks), generator = family, random.Random(0)
    for _ in range(200):
        sample = random_text(generator, marks)
        ids = text.tokenizer.encode(sample, add_bos=False)
        assert ids == oracle.encode(sample, add_special_tokens=False)
        spelled = b"".join(map(text.tokenizer.piece, ids)).decode(errors="replace")
        spelled = spelled.removeprefix(" ") if text.tokenizer.adds_prefix_space else spelled
        assert spelled == oracle.decode(ids, clean_up_tokenization_spaces=False)


def test_a_chat_has_transformers_ids_and_stops_at_the_end_of_a_turn(family):
    text, oracle, opening, closing = family
    ids = text.tokenizer.encode(text.template.render(CHAT, text.default_variables), add_bos=False)
    assert ids == oracle.apply_chat_template(CHAT, return_dict=False)
    assert text.eos_token_ids == {oracle.eos_token_id, oracle.convert_tokens_to_ids(closing)}
    assert oracle.convert_tokens_to_ids(opening) in ids


def test_an_end_of_turn_marker_of_several_tokens_is_not_eos(make_sentencepiece_folder, load):
    assert load(make_sentencepiece_folder(), prompt_template="chatml").eos_token_ids == {2}


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_dangling_link_is_named(name, make_sentencepiece_folder, load):
    (path := make_sentencepiece_folder() / name).unlink(missing_ok=True)
    path.symlink_to("../../blobs/1f")
    with pytest.raises(ModelFolderError, match=f"{name} is a link to ../../blobs/1f"):
        load(path.parent)
