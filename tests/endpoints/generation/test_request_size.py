"""A small request cannot make the server build a large prompt or hold a large response."""

from types import SimpleNamespace

import pytest

from endpoints.generation.parameters import ChatParameters, CompletionParameters
from endpoints.generation.preparation import count_chat_tokens, prepare_chat, prepare_completion
from endpoints.http.body import validate
from endpoints.http.errors import ApiError
from loaders.settings.limits import LimitSettings
from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.tokenization import chat_template
from loaders.tokenization.chat_template import ChatTemplate, ChatTemplateError, PromptTooLongError
from loaders.tokenization.model_text import load_model_text

CONTEXT = 131_072
HI = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def model(tool_folder):
    settings = ModelSettings(model_name="m", prompt_template="hermes")
    text = load_model_text(open_source(tool_folder), settings, tool_folder.parent / "templates")
    sizes = {"vocab_size": len(text.tokenizer.pieces), "max_seq_len": CONTEXT}
    plan = SimpleNamespace(spec=SimpleNamespace(loras=()))
    return SimpleNamespace(id="m", plan=plan, text=text, settings=settings, **sizes)


def prepare(model, fields):
    if "prompt" in fields:
        return prepare_completion(validate(CompletionParameters, fields), model, LimitSettings(), None)
    return prepare_chat(validate(ChatParameters, {"messages": [HI]} | fields), model, LimitSettings(), None)


class Repeated:
    """A template variable of 64 KiB that counts how often it is written."""

    times = 0

    def __str__(self):
        self.times += 1
        return "x" * 2**16


@pytest.mark.parametrize("way", ["generate", "continue", "count"])
def test_rendering_stops_once_the_prompt_cannot_fit(model, way):
    variable = Repeated()
    fields = {"messages": [HI] * 8000, "template_vars": {"eos_token": variable}}
    if way == "continue":
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    with pytest.raises(ApiError, match=f"more than {CONTEXT} tokens") as refusal:
        if way == "count":
            count_chat_tokens(validate(ChatParameters, fields), model)
        else:
            prepare(model, fields)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")
    assert variable.times <= 65


def test_indentation_stops_at_the_cap_even_inside_a_macro():
    source = "{% macro size(v) %}{{ v | tojson(indent=4) | length }}{% endmacro %}{{ size(value) }}"
    template = ChatTemplate("t", source, from_model=True)
    assert template.render([], {"value": [[1]]}, 100) == str(len("[\n    [\n        1\n    ]\n]"))
    with pytest.raises(PromptTooLongError):
        template.render([], {"value": [[1] * 10]}, 100)


def test_rendering_stops_when_its_time_is_spent(monkeypatch):
    variable = Repeated()
    monkeypatch.setattr(chat_template, "time", SimpleNamespace(thread_time=lambda: variable.times))
    template = ChatTemplate(
        "t", "{% for m in messages %}{{ (slow | string)[0] }}{% endfor %}", from_model=True
    )
    with pytest.raises(ChatTemplateError, match="more than 10 s"):
        template.render([HI] * 8000, {"slow": variable})
    assert variable.times <= 64


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [5] * 16_000, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0}, "logprobs"),
        ({"prompt": ["a"] * 2048, "logprobs": 0, "max_tokens": 2**24, "stream": True}, "logprobs"),
        ({"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 2**24}, "top_logprobs"),
        ({"n": 128, "logprobs": True, "top_logprobs": 20, "min_tokens": 2000}, "top_logprobs"),
    ],
)
def test_too_many_logprobs_are_refused_before_any_is_computed(model, fields, param):
    with pytest.raises(ApiError, match=r"logprobs: limits\.max_request_logprobs is 4194304") as refusal:
        prepare(model, fields)
    assert (refusal.value.code, refusal.value.param) == ("limit_exceeded", param)


@pytest.mark.parametrize(
    ("fields", "max_tokens"),
    [
        ({"prompt": [[5] * 8192] * 128, "echo": True, "logprobs": 1, "max_tokens": 1}, 1),  # lm-eval
        ({"prompt": [[5] * 4096] * 64, "echo": True, "logprobs": 10, "max_tokens": 0}, 0),
        ({"n": 64, "logprobs": True, "max_tokens": 32_768}, 32_768),
        ({"n": 128, "logprobs": True, "top_logprobs": 20}, 2**22 // (128 * 21)),
        ({"logprobs": True, "top_logprobs": 20, "max_tokens": 2**24}, None),
        ({"logprobs": True, "top_logprobs": 20}, None),
        ({"n": 128}, None),
    ],
)
def test_ordinary_requests_for_logprobs_pass(model, fields, max_tokens):
    request = prepare(model, fields).choices[-1].request
    assert request.max_tokens == (CONTEXT - len(request.prompt) if max_tokens is None else max_tokens)
