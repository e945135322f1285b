import random
from importlib.metadata import distribution

import pytest
from mistral_common.protocol.fim.request import FIMRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from loaders.tokenization.control_tokens import ControlTokens

MARKERS = ["<|im_end|>", "<|im_start|>", "<|im_end|><|im_start|>"]


def spelled(tokenizer, ids):
    return b"".join(map(tokenizer.piece, ids)).decode()


def test_escaped_text_is_encoded_as_if_the_tokenizer_had_no_control_tokens(pair, random_text):
    tokenizer, generator = pair[0], random.Random(0)
    control = ControlTokens(tokenizer, [])
    start, end = tokenizer.token_id("<|im_start|>"), tokenizer.token_id("<|im_end|>")
    for _ in range(50):
        text = random_text(generator, MARKERS)
        escaped, count = control.escape(text)
        assert (control.unescape(escaped), count) == (text, text.count("<|im_"))
        assert control.encode(escaped, add_bos=False) == tokenizer.encode_literally(text)

        ids = control.encode(f"<|im_start|>user\n{escaped}<|im_end|>\n", add_bos=False)
        assert [token for token in ids if token in tokenizer.special_ids] == [start, end]
        assert spelled(tokenizer, ids) == f"<|im_start|>user\n{text}<|im_end|>\n"


def test_the_rest_of_a_prompt_keeps_its_tokens(pair, random_text):
    tokenizer, generator = pair[0], random.Random(1)
    control = ControlTokens(tokenizer, [])
    for _ in range(50):
        history = random_text(generator, [*MARKERS, "<think>"]) + "<|im_start|>"
        expected = tokenizer.encode(history)
        assert control.encode(history + control.escape("<|im_end|>")[0])[: len(expected)] == expected


def test_markup_counts_whether_or_not_it_is_special(make_sentencepiece_folder, load):
    names = ["<table>", "<tool_call>", "<|fim_prefix|>", "<turn>"]
    added = {str(32000 + index): {"content": name} for index, name in enumerate(names)}
    text = load(make_sentencepiece_folder(added_tokens_decoder=added, chat_template="<turn>"))
    ids = text.control_tokens.encode(text.control_tokens.escape("".join(names))[0])
    assert [token for token in ids if token >= 32000] == [32000]


def test_a_control_token_that_the_model_itself_matches_stays_text(make_sentencepiece_folder, load):
    """It is a user-defined symbol of the SentencePiece model, as Gemma's `<start_of_turn>` is."""
    name = "[REFERENCE_DOC_1]"
    text = load(
        make_sentencepiece_folder(
            "mistral_instruct_tokenizer_240323.model.v3", additional_special_tokens=[name]
        )
    )
    assert text.tokenizer.token_id(name) in text.tokenizer.encode_literally(name)
    ids = text.control_tokens.encode(text.control_tokens.escape(f"a{name}")[0], add_bos=False)
    assert (spelled(text.tokenizer, ids), text.tokenizer.special_ids & set(ids)) == (f" a{name}", set())


@pytest.mark.parametrize("suffix", ["urn x\n", "\n    return x", " + 1"])
def test_infilling_prompts_equal_mistrals(make_sentencepiece_folder, load, suffix):
    name = "mistral_instruct_tokenizer_241114.model.v7"
    text = load(make_sentencepiece_folder(name))
    oracle = MistralTokenizer.from_file(
        distribution("mistral_common").locate_file(f"mistral_common/data/{name}")
    )
    encode, infilling = text.tokenizer.encode_raw, text.infilling
    ids = infilling.prompt(encode("def f(x):"), infilling.encode_suffix(suffix, encode))
    assert [text.tokenizer.bos_id, *ids] == oracle.encode_fim(
        FIMRequest(prompt="def f(x):", suffix=suffix)
    ).tokens
