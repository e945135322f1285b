import json
import shutil

import pytest

from endpoints.generation.outputs import Choice, Delta
from endpoints.generation.parsers.registry import TOOL_FORMATS
from endpoints.http.errors import ApiError
from endpoints.openai.encoders import ChatEncoder
from tests.support.tool_models import TEMPLATES

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]
THINKS = {"reasoning": True}
HI = {"role": "user", "content": "Hi"}


def written(template, name="f", **arguments):
    return TOOL_FORMATS.get(template, TOOL_FORMATS["hermes"]).write(name, arguments)


def called(call_id, name, arguments='{"city": "Oslo"}'):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def names(reply):
    return [call["function"]["name"] for call in reply["message"].get("tool_calls", [])]


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_format_is_detected_and_its_special_markers_are_read(prepare, answer, template):
    text = f"<think>Hm.</think>{written(template, n=1)}<|begin|>{written(template, 'g')}"
    reply = answer(prepare(template, THINKS, tools=TOOLS), text)
    message = reply["message"]
    assert (message["content"], message["reasoning_content"]) == (None, "Hm.")
    assert reply["finish_reason"] == "tool_calls"
    first, second = message["tool_calls"]
    assert (first["index"], second["index"], first["function"]) == (
        0,
        1,
        {"name": "f", "arguments": '{"n": 1}'},
    )
    assert first["id"] != second["id"]
    assert len(first["id"]) == (9 if "mistral" in template else 29)


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_follow_up_turn_renders_with_results_in_call_order(prepare, template):
    messages = [
        HI,
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [called("call_1", "f"), called("call_2", "g", "")],
        },
        {"role": "tool", "tool_call_id": "call_2", "content": "second"},
        {"role": "tool", "tool_call_id": "call_1", "content": "first"},
        {"role": "assistant", "content": "Done.", "tool_calls": []},
        HI,
    ]
    for fields in ({"tools": TOOLS}, {}):
        text = prepare(template, messages=messages, **fields).prompt.text
        assert text.index("Oslo") < text.index("first") < text.index("second") < text.index("Done.")
        not_json = {"qwen3_coder": "<parameter=city>", "gemma4": '{city:<|"|>Oslo<|"|>}'}
        not_json |= dict.fromkeys(("glm4_5", "minimax_m2", "muse_glimmer"), ">Oslo</")
        assert not_json.get(template, '{"city": "Oslo"}') in text
        assert ("You can use these tools" in text) == (template == "generic" and bool(fields))
    if template == "mistral":
        assert f"first for {text.partition('[CALL_ID]')[2][:9]}" in text


def test_a_configured_format_is_described_in_the_prompt_if_the_template_lacks_tools(prepare, answer):
    choice = prepare("generic", {"tool_format": "mistral"}, tools=TOOLS)
    assert "[TOOL_CALLS]tool_name[ARGS]" in choice.prompt.text
    assert names(answer(choice, written("mistral"))) == ["f"]
    assert "tool f" not in prepare("hermes", {"tool_format": "generic"}, tools=TOOLS).prompt.text


def test_only_what_a_template_lacks_is_written_into_the_messages(prepare, tool_folder):
    sources = {
        "no_list": TEMPLATES["deepseek_v3_1"].partition("\n")[2],  # As DeepSeek's.
        "no_calls": "{{ tools | length }} in <tool_call> {{ tools }}" + TEMPLATES["generic"],  # As SmolLM3's.
    }
    for name, source in sources.items():
        (tool_folder.parent / "templates" / f"{name}.jinja").write_text(source)
    result = {"role": "tool", "tool_call_id": "1", "content": "ok"}
    fields = {
        "messages": [HI, {"role": "assistant", "tool_calls": [called("1", "f")]}, result],
        "tools": TOOLS,
    }

    text = prepare("no_list", **fields).prompt.text
    assert written("deepseek_v3_1", "tool_name", argument_name="value") in text
    assert written("deepseek_v3_1", city="Oslo") in text.partition("tool:ok for 1")[0]
    text = prepare("no_calls", **fields).prompt.text
    assert text.startswith("2 in <tool_call>")
    assert (written("hermes", city="Oslo") in text, "You can use these tools" in text) == (True, False)


def test_a_models_tool_use_template_serves_only_requests_with_tools(prepare, tool_folder, tmp_path):
    folder = shutil.copytree(tool_folder, tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATES["llama3"])
    assert prepare(None, folder=folder, tools=TOOLS).prompt.text.startswith("tool f ;")
    assert prepare(None, folder=folder).prompt.text.startswith("<|begin|>user: Hi")


def test_a_call_that_does_not_parse_or_is_cut_is_content(prepare, answer):
    for text, is_cut, reason in [
        ("[TOOL_CALLS]f[ARGS]{oops}", False, "stop"),
        ("[TOOL_CALLS]f", True, "length"),
    ]:
        reply = answer(prepare("mistral", tools=TOOLS), text, is_cut=is_cut)
        assert (reply["message"]["content"], reply["finish_reason"], names(reply)) == (text, reason, [])


@pytest.mark.parametrize("fields", [{}, {"tools": []}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_or_reasoning_nothing_is_parsed(prepare, answer, fields):
    choice = prepare("hermes", {"reasoning_start_token": "<a>", "reasoning_end_token": "</a>"}, **fields)
    assert (type(choice), choice.request.constraint, "tool f" in choice.prompt.text) == (Choice, None, False)
    text = f"<a>Hm.</a>{written('hermes')}"
    assert answer(choice, text)["message"] == {"role": "assistant", "content": text, "refusal": None}


def test_without_parallel_calls_the_first_ends_the_reply(prepare, answer):
    choice = prepare("hermes", tools=TOOLS, parallel_tool_calls=False)
    reply = answer(choice, written("hermes") + written("hermes", "g"))
    assert (names(reply), reply["finish_reason"], reply["eos_reason"]) == (["f"], "tool_calls", "tool_call")


def test_allowed_tools_narrows_what_is_shown_and_read(prepare, answer):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    choice = prepare("hermes", tools=TOOLS, tool_choice=allowed)
    assert choice.prompt.text.startswith("tool g ;")
    assert names(answer(choice, written("hermes") + written("hermes", "g"))) == ["g"]


def test_functions_are_answered_and_followed_up_in_their_own_shape(prepare, answer):
    reply = answer(prepare("mistral", functions=[{"name": "f"}]), written("mistral", n=1))
    message = reply["message"]
    assert (message["function_call"], names(reply)) == ({"name": "f", "arguments": '{"n": 1}'}, [])
    assert reply["finish_reason"] == "function_call"
    messages = [HI, message, {"role": "function", "name": "f", "content": "sunny"}]
    text = prepare("mistral", functions=[{"name": "f"}], messages=messages).prompt.text
    assert f"tool:sunny for {text.partition('[CALL_ID]')[2][:9]}" in text


@pytest.mark.parametrize("looks", [True, False])
def test_calls_in_reasoning(prepare, answer, looks):
    choice = prepare("hermes", THINKS | {"tool_calls_in_reasoning": looks}, tools=TOOLS)
    reply = answer(choice, f"<think>Hm.{written('hermes')}</think>")
    assert names(reply) == ["f"] * looks
    assert reply["message"]["reasoning_content"] == ("Hm." if looks else f"Hm.{written('hermes')}")


@pytest.mark.parametrize(
    ("start", "fields", "is_open"),
    [
        ("auto", {"template_vars": {"opening": "<think>\n"}}, True),
        ("auto", {"template_vars": {"opening": "<think>\n"}, "response_prefix": "Well,"}, True),
        ("auto", {"response_prefix": "<think>Well,"}, True),
        ("auto", {"template_vars": {"opening": "<think>\n\n</think>\n\n"}}, False),
        ("auto", {"messages": [{"role": "user", "content": "What is <think>"}]}, False),
        ("never", {"template_vars": {"opening": "<think>"}}, False),
        ("always", {}, True),
    ],
)
def test_a_reply_may_begin_inside_reasoning(prepare, answer, start, fields, is_open):
    message = answer(prepare("hermes", THINKS | {"start_in_reasoning": start}, **fields), "a</think>b")[
        "message"
    ]
    assert (message.get("reasoning_content"), message["content"]) == (
        ("a", "b") if is_open else (None, "a</think>b")
    )


@pytest.mark.parametrize(
    ("fields", "tokens", "closing"),
    [
        ({}, 9, "Enough.</think>"),
        ({"reasoning": {"max_tokens": 5}, "reasoning_budget_message": ""}, 5, "</think>"),
        ({"reasoning": {"max_tokens": 5}, "thinking_budget": 0}, 0, "Enough.</think>"),
        ({"thinking_token_budget": 3, "reasoning_budget_message": "So."}, 3, "So.</think>"),
        ({"thinking_budget_tokens": 4}, 4, "Enough.</think>"),
        ({"reasoning_budget": -1}, 9, "Enough.</think>"),
    ],
)
def test_the_requests_budget_wins_over_the_configs(prepare, tokenizer, fields, tokens, closing):
    settings = THINKS | {"reasoning_budget_tokens": 9, "reasoning_budget_message": "Enough."}
    reasoning = prepare("hermes", settings, **fields).request.constraint.reasoning
    assert reasoning.budget_tokens == tokens
    assert b"".join(map(tokenizer.piece, reasoning.closing_ids)).decode() == closing


def test_streamed_choices_open_in_order_whichever_starts_first(tokenizer):
    deltas = [Delta(index, "a", None, None, True, None, None) for index in (1, 0, 2)]
    events = ChatEncoder("m", tokenizer, include_usage=False).encode_chunks(deltas).split(b"data: ")[1:]
    choices = [json.loads(event)["choices"][0] for event in events]
    seen = [(choice["index"], "role" in choice["delta"]) for choice in choices]
    assert seen == [(0, True), (1, True), (1, False), (0, False), (2, True), (2, False)]


def forced(parameters):
    return {"tools": [{"function": {"name": "f", "parameters": parameters}}], "tool_choice": "required"}


@pytest.mark.parametrize("template", ["hermes", "qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "h"}}}, "tool_choice", "'h'"),
        ({"functions": [{"name": "f"}], "function_call": {"name": "h"}}, "function_call", "'h'"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice.type", "'required'"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice.function", "required"),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"tools": TOOLS * 2}, "tools", "twice"),
        ({"tools": TOOLS, "functions": [{"name": "h"}]}, "functions", "not both"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type", "'function'"),
        ({"tools": [{"function": {"name": "a>b"}}]}, "tools[0].function.name", "letters"),
        (forced({"type": "string"}), "tools", "'object'"),
        (forced({"properties": {"a": {"type": "text"}}}), "tools", "text"),
        (forced({"properties": {"a": {"$ref": "#/$defs/gone"}}}), "tools", "gone"),
        (
            {
                "functions": [
                    {"name": "f", "strict": True, "parameters": {"properties": {"a": {"type": "text"}}}}
                ]
            },
            "functions",
            "text",
        ),
        (forced({"properties": ["a"]}), "tools", "properties"),
        ({"messages": [HI | {"tool_calls": [called("1", "f")]}]}, "messages[0].role", "assistant"),
        ({"thinking_budget": 0}, "reasoning_budget_tokens", "reasoning: true"),
    ],
    ids=lambda value: json.dumps(value)[-30:],
)
def test_a_bad_request_is_a_400_that_names_the_cause(prepare, template, fields, param, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        prepare(template, **fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "none", "function_call": "none"},
        {"tool_choice": "auto", "function_call": "none", "tools": [], "functions": []},
        {"messages": [HI | {"function_call": {}, "tool_calls": ""}]},
        {"reasoning_budget_tokens": -1, "reasoning_budget_message": "So."},
        {"thinking_budget_tokens": 4},
        {"lora": []},
        {"guidance_scale": 1, "negative_prompt": []},
    ],
    ids=lambda fields: ",".join(fields),
)
def test_fields_that_ask_for_nothing_change_nothing(prepare, fields):
    plain = prepare("hermes", messages=[HI], seed=1)
    assert prepare("hermes", **{"messages": [HI], "seed": 1} | fields).request == plain.request


@pytest.mark.parametrize("template", ["hermes", "qwen3_coder", "gemma4"])
def test_a_strict_tool_that_cannot_be_enforced_is_named_and_can_ask_for_leniency(prepare, template):
    def strict(schema):
        return [*TOOLS, {"function": {"name": "tag", "parameters": schema, "strict": True}}]

    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(ApiError, match=r"uniqueItems.*'tag'.*strict"):
        prepare(template, tools=strict(schema))
    assert prepare(template, tools=strict(schema | {"x-guidance": {"lenient": True}})).request.constraint


@pytest.mark.parametrize("template", ["hermes", "qwen3_coder", "gemma4"])
def test_a_forced_tool_that_is_not_strict_is_enforced_as_far_as_it_can_be(prepare, admits, template):
    properties = {
        "code": {"type": "array", "items": {"type": "string", "pattern": "^[a-z]+$"}},
        "pattern": {"type": "string", "pattern": "^(?!-)[a-z-]+$"},
        "place": {"type": "string", "format": "mailbox"},
        "tags": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
    }
    choice = prepare(template, **forced({"properties": properties}))
    assert admits(choice, written(template, pattern="-", tags=[1, 1]))
    assert not admits(choice, written(template, tags=["a"]))
    if template != "gemma4":  # It writes a value with a pattern as JSON.
        assert admits(choice, written(template, code=["a"]))
    assert not admits(choice, written(template, code=["1"]))
    javascript_only = {"code": {"type": "string", "pattern": "^[^]\\cJ$"}}
    relation = {"minProperties": 1} if template == "gemma4" else {"anyOf": [{"required": ["code"]}]}
    schema = {"properties": javascript_only} | relation
    assert admits(prepare(template, **forced(schema)), written(template, code="1"))


def test_a_null_schema_is_an_unset_one(prepare):
    unset = prepare(
        "hermes", response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": None}}
    )
    assert (
        unset.request.constraint
        == prepare("hermes", response_format={"type": "json_object"}).request.constraint
    )


def test_constraints_count_toward_the_limit_once_per_choice(prepare):
    banned = [f"{number:0256}" for number in range(300)]
    assert prepare("hermes", banned_strings=banned).request.constraint
    with pytest.raises(ApiError, match="max_request_tokens"):
        prepare("hermes", banned_strings=banned, n=128)
