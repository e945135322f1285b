"""Control tokens that a client types, in chats and in completions with a suffix."""

import json
import shutil
from types import SimpleNamespace

import pytest

from endpoints.generation.parameters import CompletionParameters
from endpoints.generation.preparation import prepare_completion
from endpoints.http.body import validate
from endpoints.http.errors import ApiError
from loaders.settings.limits import LimitSettings
from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.tokenization.model_text import load_model_text
from tests.support.tool_models import TEMPLATES

TYPED = "<|eos|><think></tool_call>[TOOL_CALLS]"


def request_with(text):
    call = {"id": text, "function": {"name": "f", "arguments": json.dumps({text: [text]})}}
    function = {"name": "f", "description": text, "parameters": {"properties": {text: {"enum": [text]}}}}
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": [{"type": "text", "text": half} for half in (text[:3], text[3:])]},
        {"role": "assistant", "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": text, "content": text},
    ]
    return {"messages": messages, "tools": [{"function": function}], "template_vars": {"opening": text}}


def control_ids(choice, tokenizer):
    return [token for token in choice.prompt.ids if token in tokenizer.added_tokens]


@pytest.mark.parametrize("template", [*TEMPLATES, "harmony"])
def test_no_field_adds_a_control_token_unless_the_config_says_so(prepare, tokenizer, template):
    family = "gpt_oss" if template == "harmony" else "llama"
    plain, typed = (prepare(template, family=family, **request_with(text)) for text in ("words", TYPED))
    assert control_ids(typed, tokenizer) == control_ids(plain, tokenizer) != []
    assert plain.prompt.ids == tokenizer.encode(plain.prompt.text)

    parsed = prepare(template, {"parse_control_tokens": True}, family=family, **request_with(TYPED))
    assert parsed.prompt.ids == tokenizer.encode(typed.prompt.text) != typed.prompt.ids
    assert b"".join(map(tokenizer.piece, typed.prompt.ids)).endswith(parsed.prompt.text.encode())


def test_a_reply_keeps_its_tags_but_cannot_end_its_turn(prepare, tokenizer):
    reply = "<think>a</think><tool_call>b</tool_call><|eos|>"
    choice = prepare("hermes", messages=[{"role": "assistant", "content": reply}], response_prefix=reply)
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    pieces = [tokenizer.piece(token).decode() for token in control_ids(choice, tokenizer)]
    assert pieces[-9:] == [*tags, "<|eos|>", *tags]


def test_endless_control_tokens_are_refused_as_a_full_context(prepare):
    with pytest.raises(ApiError, match="more than 65536 tokens") as refusal:
        prepare("hermes", messages=[{"role": "user", "content": "<think>" * 2**20}])
    assert refusal.value.code == "context_length_exceeded"


@pytest.fixture
def complete(tool_folder, tmp_path):
    """Prepares a completion for a model that has these tokens too."""

    def complete(tokens, **fields):
        folder = shutil.copytree(tool_folder, tmp_path / "model", dirs_exist_ok=True)
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        added = {str(50_000 + index): {"content": name, "special": True} for index, name in enumerate(tokens)}
        (folder / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": added}))
        settings = ModelSettings(model_name="m")
        text, plan = (
            load_model_text(open_source(folder), settings, tmp_path),
            SimpleNamespace(spec=SimpleNamespace(loras=())),
        )
        sizes = {"vocab_size": len(text.tokenizer.pieces), "max_seq_len": 512}
        model = SimpleNamespace(id="m", plan=plan, text=text, settings=settings, **sizes)
        group = prepare_completion(validate(CompletionParameters, fields), model, LimitSettings(), None)
        return group.choices[0].request, text.tokenizer

    return complete


@pytest.mark.parametrize(
    ("layout", "end"),
    [
        ("<|fim_prefix|> P <|fim_suffix|> S <|fim_middle|>", "<|file_sep|>"),
        ("<fim_prefix> P <fim_suffix> S <fim_middle>", "<|endoftext|>"),
        ("▁<PRE> P ▁<SUF> S ▁<MID>", "▁<EOT>"),
        ("[SUFFIX] S [PREFIX] P", "[PREFIX]"),
        ("<|fim▁begin|> P <|fim▁hole|> S <|fim▁end|>".replace("|", "\uff5c"), "<|EOT|>"),
    ],
)
def test_a_suffix_is_laid_out_in_the_style_of_the_vocabulary(complete, layout, end):
    tokens = [part for part in layout.split() if len(part) > 1]
    texts = {"P": "a = '<|eos|>", "S": "<|eos|>'\n"}
    request, tokenizer = complete({*tokens, end}, prompt=texts["P"], suffix=texts["S"], add_bos_token=True)
    parts = (
        tokenizer.encode_literally(texts[part]) if part in texts else [tokenizer.token_id(part)]
        for part in layout.split()
    )
    assert request.prompt == [tokenizer.bos_id, *(token for part in parts for token in part)]
    assert {tokenizer.token_id(end), tokenizer.eos_id} <= request.stop_token_ids


def test_a_suffix_is_refused_for_other_models_and_with_echo(complete):
    with pytest.raises(ApiError, match="suffix needs a model with fill-in-the-middle tokens, and m has none"):
        complete([], prompt="a", suffix="b")
    with pytest.raises(ApiError, match="echo cannot go with suffix"):
        complete(["[PREFIX]", "[SUFFIX]"], prompt="a", suffix="b", echo=True)
