import json

import pytest
from transformers import AutoTokenizer

from loaders.errors import ModelFolderError
from loaders.tokenization.chat_template import ChatTemplate, ChatTemplateError

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "<b>Bye</b> & {{ é }}"},
]

EVERY_FEATURE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% if tools is not none %}TOOLS{% endif %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}
    {{ message | tojson(indent=1) if loop.index == 2 }}{{ strftime_now('%%') }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}next{{ undefined_variable }}{% endif %}
"""


def render(text, messages=CHAT):
    return text.template.render(messages, {**text.default_variables, "add_generation_prompt": True})


@pytest.fixture(scope="module")
def oracle(smol_folder):
    return AutoTokenizer.from_pretrained(smol_folder)


@pytest.mark.parametrize("messages", [CHAT, CHAT[1:]])
def test_the_models_own_template_renders_as_in_transformers(messages, smol_folder, load, oracle):
    expected = oracle.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert render(load(smol_folder), messages) == expected


def test_template_features_render_as_in_transformers(oracle):
    template = ChatTemplate("t", EVERY_FEATURE, from_model=True)
    expected = oracle.apply_chat_template(
        CHAT, chat_template=EVERY_FEATURE, tokenize=False, add_generation_prompt=True
    )
    assert template.render(CHAT, {**oracle.special_tokens_map, "add_generation_prompt": True}) == expected


@pytest.mark.parametrize("trim", ["", "| trim"])
def test_a_continued_message_renders_as_in_transformers(trim, oracle):
    source = "{% for m in messages %}[{{ m.content " + trim + " }}]{% endfor %}"
    messages = [*CHAT, {"role": "assistant", "content": "Well, "}]
    expected = oracle.apply_chat_template(
        messages, chat_template=source, tokenize=False, continue_final_message=True
    )
    assert ChatTemplate("t", source, from_model=True).render_continuation(messages, {}) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("fine\n{% if %}", "does not compile: line 2"),
    ],
)
def test_a_template_that_fails_says_why(source, message):
    with pytest.raises(ChatTemplateError, match=message):
        ChatTemplate("t", source, from_model=True).render(list(CHAT), {})


def test_template_files_are_preferred_in_order(make_sentencepiece_folder, load):
    assert load(make_sentencepiece_folder()).template is None
    listed = [{"name": "rag", "template": "listed rag"}, {"name": "default", "template": "listed default"}]
    folder = make_sentencepiece_folder(chat_template=listed)
    assert render(load(folder)) == "listed default"
    assert render(load(folder, prompt_template="rag")) == "listed rag"
    for name, content in [
        ("chat_template.json", json.dumps({"chat_template": "chat_template.json"})),
        ("chat_template.jinja", "chat_template.jinja"),
        ("tabby_template.jinja", "tabby_template.jinja"),
    ]:
        (folder / name).write_text(content)
        assert render(load(folder)) == name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_in_templates_dir_comes_before_a_built_in(encoding, make_sentencepiece_folder, load):
    folder = make_sentencepiece_folder(chat_template="own")
    (folder / "templates").mkdir()
    source = "{% set stop_strings = ['###', eos_token] %}\nmy\nchatml é\n"
    (folder / "templates/chatml.jinja").write_text(source, encoding=encoding, newline="\r\n")
    text = load(folder, prompt_template="chatml")
    assert render(text) == "my\nchatml é"
    assert text.template.stop_strings == ("###",)


@pytest.mark.parametrize("name", ["chatlm", "../chat_template"])
def test_an_unknown_template_lists_the_known_ones(name, make_sentencepiece_folder, load):
    folder = make_sentencepiece_folder()
    (folder / "templates").mkdir()
    (folder / "chat_template.jinja").write_text("own")
    with pytest.raises(ModelFolderError, match=r"prompt_template .* default, alpaca, chatml, llama2, vicuna"):
        load(folder, prompt_template=name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vicuna", "Be brief. USER: Hi ASSISTANT: Hello</s>USER: Bye ASSISTANT:"),
        ("llama2", "[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Hello </s><s>[INST] Bye [/INST]"),
        (
            "chatml",
            "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
            "<|im_start|>assistant\nHello<|im_end|>\n<|im_start|>user\nBye<|im_end|>\n<|im_start|>assistant\n",
        ),
        (
            "alpaca",
            "Be brief.\n\n### Instruction:\nHi\n\n### Response:\nHello\n\n"
            "### Instruction:\nBye\n\n### Response:\n",
        ),
    ],
)
def test_built_in_templates(name, expected, make_sentencepiece_folder, load):
    text = load(make_sentencepiece_folder(), prompt_template=name)
    assert render(text, [*CHAT[:3], {"role": "user", "content": "Bye"}]) == expected
    assert "Hi" in render(text, CHAT[1:2])
    assert "Be brief." in render(text, CHAT[:1])
