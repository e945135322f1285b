"""The prompts that Messages requests make, with the reciting model's template, which is like Qwen's."""

import json
from types import SimpleNamespace

import pytest
from anthropic.types import ErrorResponse

from backends.protocol.requests import Output
from backends.structured_output.grammar_check import GrammarChecker
from endpoints.anthropic.protocol import Messages
from endpoints.generation.parameters import ChatParameters
from endpoints.generation.preparation import prepare_chat
from endpoints.http.body import validate
from endpoints.http.errors import ApiError
from loaders.settings.limits import LimitSettings
from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.tokenization.model_text import load_model_text
from tests.support.reciting import make_reciting_model, reply

HI = {"role": "user", "content": "Hi"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("read", "write")]
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(*blocks, **fields):
    return {"type": "tool_result", "tool_use_id": "1", "content": list(blocks), **fields}


def translate(*messages, protocol=None, **fields):
    request = (protocol or Messages()).to_request({"messages": list(messages or [HI]), **fields})
    return validate(ChatParameters, request.fields)


def turns(*messages, **fields):
    return [(message.role, message.content) for message in translate(*messages, **fields).messages]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = make_reciting_model(tmp_path_factory.mktemp("reciter"), {"any": ["It is never run."]})
    settings = ModelSettings(model_name="m", reasoning=True)
    loaded = load_model_text(open_source(folder), settings, folder)
    sizes = {"vocab_size": len(loaded.tokenizer.pieces), "max_seq_len": 8192}
    plan = SimpleNamespace(spec=SimpleNamespace(loras=()))
    return SimpleNamespace(id="m", plan=plan, text=loaded, settings=settings, **sizes)


def prepare(model, parameters):
    return prepare_chat(parameters, model, LimitSettings(), GrammarChecker())


def prompt(model, *messages, **fields):
    return prepare(model, translate(*messages, **fields)).choices[0].prompt.text


@pytest.mark.parametrize("display", ["summarized", "omitted"])
@pytest.mark.parametrize(
    "written",
    [
        reply("Two\n\nlines, é. "),
        reply("An answer.", reasoning="First,\n\nthink 🙂"),
        reply("Both.", ("read", {"z": 1.0, "a": [None, "é\n"]}), ("write", {}), reasoning="Hm."),
        reply("", ("write", {"text": "</think>"})),
    ],
)
def test_a_reply_that_is_sent_back_renders_as_it_was_written(model, written, display):
    protocol, tokenizer = Messages(), model.text.tokenizer
    fields = {"tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
    parameters = translate(protocol=protocol, **fields)
    group = prepare(model, parameters)
    protocol.start(parameters, model, group, None)
    [choice] = group.choices
    for token_id in tokenizer.encode_raw(written):
        choice.add(Output(0, token_id))
    choice.add(Output(0, tokenizer.eos_id, "stop"))
    sent_back = {"role": "assistant", "content": json.loads(protocol.encode_response(group))["content"]}
    assert prompt(model, HI, sent_back, HI, **fields).startswith(f"{choice.prompt.text}{written}<|im_end|>")


def test_the_billing_header_is_dropped():
    header = "x-anthropic-billing-header: cc_version=2.1.0.a1b; cch=12345;"
    for system in ([text(header), text("One."), text("Two.")], f"{header}\nOne.\n\nTwo."):
        assert turns(system=system)[0] == ("system", "One.\n\nTwo.")
    assert turns(system=[text(header)]) == [("user", "Hi")]


def test_consecutive_messages_are_one_turn_and_system_messages_stay_in_place():
    note = {"role": "system", "content": [text("Note.")]}
    assert turns(HI, user(text("a"), text("b")), note) == [("user", "Hi\n\na\n\nb"), ("system", "Note.")]
    passing = note | {"clear_at": "next_user_message"}
    assert [role for role, _ in turns(HI, passing, CALL, user(result()), passing)] == [
        "user",
        "assistant",
        "tool",
        "system",
    ]


def test_a_last_assistant_message_is_continued(model):
    assert prompt(model, HI, {"role": "assistant", "content": "It is ("}).endswith("<|reply_0|>It is (")
    assert prompt(model, HI, {"role": "assistant", "content": []}) == prompt(model, HI)


def test_blocks_of_other_servers_are_left_out():
    blocks = [
        {"type": "redacted_thinking", "data": "EmwK"},
        {"type": "thinking", "thinking": "", "signature": "RXF3Qg=="},
        {"type": "thinking", "thinking": "", "signature": "gpuloom:damagéd"},
        {"type": "thinking", "thinking": "Kept.", "signature": "RXF3Qg=="},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"error_code": "unavailable"}},
        text("Hello"),
    ]
    message = translate(HI, {"role": "assistant", "content": blocks}, HI).messages[1]
    assert (message.content, message.reasoning_content, message.tool_calls) == ("Hello", "Kept.", None)


def test_a_tool_result_gives_all_the_text_that_it_has():
    blocks = [
        {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Plain."}},
        {"type": "document", "source": {"type": "content", "content": [text("Custom.")]}},
        {"type": "search_result", "title": "Found", "source": "a.txt", "content": [text("Hit.")]},
        {"type": "tool_reference", "tool_name": "write"},
    ]
    expected = "Notes\n\nPlain.\n\nCustom.\n\nFound\n\na.txt\n\nHit.\n\nThe tool write is available."
    assert turns(HI, CALL, user(result(*blocks)))[-1] == ("tool", expected)
    assert turns(HI, CALL, user(result(text("No file."), is_error=True)))[-1] == ("tool", "Error: No file.")


def test_only_reminders_join_a_tool_result():
    reminder = "<system-reminder>Be brief.</system-reminder>"
    assert turns(HI, CALL, user(result(text("a")), text(reminder)))[2:] == [("tool", f"a\n\n{reminder}")]
    assert turns(HI, CALL, user(result(text("a")), text("Stop.")))[2:] == [("tool", "a"), ("user", "Stop.")]


@pytest.mark.parametrize("block", [IMAGE, PDF, {"type": "hologram"}])
def test_what_cannot_be_read_becomes_a_note_unless_the_question_is_about_it(model, block):
    for rendered in (
        prompt(model, HI, CALL, user(result(block))),
        prompt(model, HI, CALL, user(result(), block)),
        prompt(model, user(block), tools=TOOLS),
        prompt(model, user(block), {"role": "assistant", "content": "A cat."}, HI),
    ):
        assert (f"[{block['type']} omitted" in rendered, "AAAA" in rendered) == (True, False)
    if block is not IMAGE:  # Whether a question may have an image depends on the model.
        with pytest.raises(ApiError, match=r"messages\[0\].content\[1\] has type"):
            translate(user(text("What is this?"), block))


def test_the_tools_that_are_offered():
    def names(*messages, tools):
        return [tool.function.name for tool in translate(*messages, tools=tools).tools]

    indirect = {"name": "inner", "allowed_callers": ["code_execution_20250825"]}
    assert names(tools=[SEARCH, indirect, {"type": "mcp_toolset"}, *TOOLS]) == ["read", "write"]
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "read"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "list"}}},
    ]
    assert names(HI, {"role": "system", "content": changes}, tools=TOOLS) == ["write", "list"]


def test_forced_and_strict_tools_are_enforced(model):
    def is_enforced(**fields):
        return prepare(model, translate(**fields)).choices[0].request.constraint is not None

    assert not is_enforced(tools=TOOLS)
    assert is_enforced(tools=[TOOLS[0] | {"strict": True}])
    assert is_enforced(tools=TOOLS, tool_choice={"type": "any"})
    forced = translate(tools=TOOLS, tool_choice={"type": "tool", "name": "write"})
    assert forced.tool_choice.function.name == "write"


def test_thinking_is_off_unless_it_is_asked_for():
    settings = [None, {"type": "disabled"}, {"type": "adaptive"}, {"type": "enabled", "budget_tokens": 9}]
    found = [translate(thinking=thinking).reasoning for thinking in settings]
    expected = [(False, None), (False, 0), (True, None), (True, 9)]
    assert [(reasoning.enabled, reasoning.max_tokens) for reasoning in found] == expected


def test_extra_fields_reach_the_pipeline():
    parameters = translate(top_k=5, min_p=0.1, chat_template_kwargs={"a": 1})
    assert (parameters.top_k, parameters.min_p, parameters.template_vars) == (5, 0.1, {"a": 1})


@pytest.mark.parametrize(
    ("messages", "fields", "param"),
    [
        ([], {"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ([], {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ([], {"compaction": {"type": "summarize"}}, "compaction"),
        ([], {"output_config": {"format": {"type": "regex"}}}, "output_config.format.type"),
        ([HI, {"role": "assistant", "content": "{"}], {"output_format": SCHEMA}, "output_format"),
        ([user(result(text(3)))], {}, "messages[0].content[0].content[0].text"),
        ([user(*CALL["content"])], {}, "messages[0].content[0]"),
        ([{"role": "assistant", "content": ""}], {}, "messages"),
    ],
)
def test_what_cannot_be_honoured_is_refused(messages, fields, param):
    with pytest.raises(ApiError) as raised:
        translate(*messages, **fields)
    assert (raised.value.status, raised.value.param) == (400, param)
    assert str(raised.value).startswith(param)


def test_a_stream_can_fail_before_it_starts():
    name, data = (
        Messages().encode_error(ApiError("It did not load.", status=503)).decode().strip().split("\n")
    )
    error = ErrorResponse.model_validate_json(data.removeprefix("data: ")).error
    assert (name, error.type, error.message) == ("event: error", "api_error", "It did not load.")
