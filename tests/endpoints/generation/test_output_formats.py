"""The families whose reasoning, calls and end tokens need no setting, from the request to the reply."""

import json
import random

import jsonschema
import pytest

from backends.protocol.requests import Logprobs, Output
from endpoints.generation.parsers.gemma4 import GEMMA4
from endpoints.generation.parsers.harmony import CHANNELS, HARMONY
from endpoints.generation.parsers.registry import TOOL_FORMATS
from endpoints.http.errors import ApiError
from tests.support.tool_models import TEMPLATES

ANALYSIS, PREAMBLE, ANSWER = CHANNELS.reasoning_header, CHANNELS.preamble_header, CHANNELS.answer_header
NEXT = "<|end|><|start|>assistant"
GLIMMER = "muse_glimmer_text"
# Each family's template, its text before and after the reasoning, and its header for an answer.
FAMILIES = {
    "gpt_oss": ("harmony", ANALYSIS, NEXT, ANSWER),
    "gemma4_text": ("gemma4", "<|channel>thought\n", "<channel|>", ""),
    "qwen3_5_text": ("qwen3_coder", "<think>\n", "</think>\n\n", ""),
    "qwen3_next": ("hermes", "<think>\n", "</think>\n\n", ""),
    "ministral3": ("mistral", "[THINK]", "[/THINK]", ""),
    GLIMMER: (
        "muse_glimmer",
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        " to=user<|message|>",
    ),
    "glm4_moe": ("glm4_5", "<think>", "</think>", ""),
    "minimax_m2": ("minimax_m2", "<think>\n", "</think>\n\n", ""),
    "cohere2": ("cohere2", "<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>"),
}
COUNT = {"properties": {"n": {"type": "integer", "minimum": 1, "maximum": 9}}, "required": ["n"]}
TOOLS = [{"function": {"name": name, "parameters": COUNT}} for name in ("f", "fg")]
HI = {"role": "user", "content": "Hi"}


@pytest.fixture
def chat(prepare):
    def chat(family, settings=None, **fields):
        return prepare(FAMILIES[family][0], settings, family=family, **fields)

    return chat


def thought(family, text="Hm."):
    return FAMILIES[family][1] + text + FAMILIES[family][2]


def said(family, text):
    return FAMILIES[family][3] + text


def written(family, name="f", **arguments):
    header = f" to={name}<|message|>" if family == GLIMMER else ""
    return header + TOOL_FORMATS.get(FAMILIES[family][0], HARMONY).write(name, arguments)


def parts(reply):
    message = reply["message"]
    functions = [call["function"] for call in message.get("tool_calls", [])]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message.get("reasoning_content"), message["content"], calls


def sample(constraints, choice, generator, preferred=()):
    """Samples under the constraint, taking each preferred token if it is allowed."""
    constraint, ids = constraints(choice), []
    while not ids or ids[-1] not in choice.request.stop_token_ids:
        mask = constraint.token_mask(ids)
        wanted = preferred[len(ids) :][:1]
        is_allowed = wanted and (mask is None or wanted[0] in mask)
        ids.append(wanted[0] if is_allowed else generator.choice(mask.ids()))
        del ids[constraint.review(ids, False).kept_tokens :]
    return ids[:-1]


@pytest.mark.parametrize("family", FAMILIES)
def test_reasoning_and_calls_are_separated_with_no_setting(chat, answer, family):
    assert parts(answer(chat(family), thought(family) + said(family, "Yes"))) == ("Hm.", "Yes", [])
    reply = answer(chat(family, tools=TOOLS), thought(family) + written(family, n=1))
    assert (parts(reply), reply["finish_reason"]) == (("Hm.", None, [("f", {"n": 1})]), "tool_calls")


@pytest.mark.parametrize(
    ("family", "settings", "ends", "others"),
    [
        ("gpt_oss", {}, "<|return|><|call|>", "<|end|>"),
        ("llama", {"tool_format": "harmony"}, "<|return|><|call|>", "<|end|>"),
        ("llama", {"tool_format": "muse_glimmer"}, "<|eot|>", "<|eom|>"),
        ("gemma4_text", {}, "<turn|><|tool_response>", "<channel|><tool_call|>"),
        ("phi3", {}, "<|end|>", "<|call|><turn|>"),
    ],
)
def test_end_tokens(prepare, tokenizer, family, settings, ends, others):
    stop_ids = prepare("harmony", settings, family=family).request.stop_token_ids
    assert stop_ids >= set(tokenizer.encode_raw(ends))
    assert stop_ids.isdisjoint(tokenizer.encode_raw(others))


@pytest.mark.parametrize(
    ("family", "settings", "text", "expected"),
    [
        ("qwen3_next", {"reasoning": False}, "<think>a</think>b", (None, "ab")),
        ("gpt_oss", {"reasoning": False}, f"{ANALYSIS}a{NEXT}{ANSWER}b", (None, "a\n\nb")),
        ("ministral3", {"reasoning_start_token": "<think>"}, "<think>a[/THINK]b", ("a", "b")),
        ("gemma4_text", {"reasoning_end_token": "</think>"}, "<|channel>thought\na</think>b", ("a", "b")),
    ],
)
def test_a_setting_wins_over_the_family(chat, answer, family, settings, text, expected):
    assert parts(answer(chat(family, settings), text))[:2] == expected


def test_harmony_says_that_it_ignores_reasoning_tags(chat, caplog):
    chat("gpt_oss", {"reasoning_end_token": "</a>"})
    assert "reasoning_end_token is ignored for m" in caplog.text


def test_another_tool_format_stands_inside_harmonys_answer(chat, answer, admits):
    text = thought("gpt_oss") + ANSWER + written("qwen3_next", n=1)
    choice = chat("gpt_oss", {"tool_format": "generic"}, tools=TOOLS, tool_choice="required")
    assert admits(choice, text)
    assert parts(answer(choice, text)) == ("Hm.", None, [("f", {"n": 1})])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("fields", [{"tools": TOOLS, "tool_choice": "required"}, {"json_schema": COUNT}])
def test_every_path_after_the_reasoning_fits_the_grammar(
    chat, answer, constraints, tokenizer, family, fields
):
    generator, schema = random.Random(family), COUNT | {"type": "object", "additionalProperties": False}
    fields = {"json_schema": schema} if "json_schema" in fields else fields
    for start in ("", FAMILIES[family][1]) * 3:
        choice = chat(family, thinking_budget=3, reasoning_budget_message="So.", **fields)
        reasoning, content, calls = parts(
            answer(choice, sample(constraints, choice, generator, tokenizer.encode_raw(start)))
        )
        assert not start or reasoning.endswith("So.")
        assert bool(calls) == (content is None) == ("tools" in fields)
        for value in [arguments for _, arguments in calls] or [json.loads(content)]:
            jsonschema.validate(value, schema)


def test_harmony_with_a_strict_tool_may_explain_answer_or_call(chat, admits):
    choice = chat("gpt_oss", tools=[{"function": TOOLS[0]["function"] | {"strict": True}}])
    by_role = " to=functions.f<|channel|>commentary json<|message|>"
    for lead in ("", thought("gpt_oss"), f"{thought('gpt_oss')}{PREAMBLE}Wait.{NEXT}"):
        for good in (ANSWER + "Yes", written("gpt_oss", n=1), by_role + '{"n": 1}'):
            assert admits(choice, lead + good)
        for bad in ("Yes", written("gpt_oss", n=0), by_role + "{}", written("gpt_oss", "fg", n=1)):
            assert not admits(choice, lead + bad)


def test_harmonys_budget_rules_out_more_reasoning(chat, admits):
    choice = chat("gpt_oss", thinking_budget=50)
    assert admits(choice, thought("gpt_oss") + ANSWER + "Yes")
    assert not admits(choice, thought("gpt_oss") * 2 + ANSWER + "Yes")


def test_a_constrained_answer_may_spell_harmonys_markers(chat, answer, tokenizer):
    text = json.dumps({"a": NEXT + ANALYSIS})
    ids = tokenizer.encode_raw(ANSWER) + tokenizer.encode_literally(text)
    assert parts(answer(chat("gpt_oss", response_format={"type": "json"}), ids)) == (None, text, [])


@pytest.mark.parametrize(
    ("fields", "prompt_end", "text", "expected"),
    [
        ({"response_prefix": "It is"}, f"assistant{ANSWER}It is", " so", (None, " so", [])),
        ({"response_prefix": ANALYSIS + "H"}, f"assistant{ANALYSIS}H", f"m{NEXT}{ANSWER}a", ("m", "a", [])),
        (
            {"response_prefix": " to=functions."},
            "assistant to=functions.",
            "f<|message|>{}",
            (None, None, [("f", {})]),
        ),
        (
            {"messages": [HI, {"role": "assistant", "content": "It is"}]}
            | {"continue_final_message": True, "add_generation_prompt": False},
            f"assistant{ANSWER}It is",
            " so",
            (None, " so", []),
        ),
    ],
)
def test_a_prefilled_harmony_reply_goes_on_in_its_channel(chat, answer, fields, prompt_end, text, expected):
    choice = chat("gpt_oss", tools=TOOLS, **fields)
    assert choice.prompt.text.endswith(prompt_end)
    assert parts(answer(choice, text)) == expected


def test_a_grammar_follows_a_prefilled_harmony_reply(chat, answer, admits):
    for prefix, rest in (("It is ", "42"), (ANALYSIS, f"Hm.{NEXT}{ANSWER}42")):
        choice = chat("gpt_oss", response_prefix=prefix, regex_pattern=r"\d+")
        assert admits(choice, rest)
        assert parts(answer(choice, rest))[1] == "42"
    choice = chat("gpt_oss", response_prefix="Wait.", tools=TOOLS, tool_choice="required")
    assert admits(choice, text := NEXT + written("gpt_oss", n=1))
    assert parts(answer(choice, text)) == (None, None, [("f", {"n": 1})])
    with pytest.raises(ApiError, match="regex_pattern cannot be enforced after a prefix"):
        chat("gpt_oss", response_prefix="<|channel|>", regex_pattern="a")


def test_glimmer_sends_each_call_as_a_message_to_its_tool(chat, admits, answer):
    family, between = GLIMMER, FAMILIES[GLIMMER][2]
    calls = written(family, n=1) + between + written(family, "fg", n=2)
    text = thought(family) + said(family, "Wait.") + between + calls
    assert parts(answer(chat(family, tools=TOOLS), text)) == (
        "Hm.",
        "Wait.",
        [("f", {"n": 1}), ("fg", {"n": 2})],
    )

    choice = chat(family, tools=[{"function": tool["function"] | {"strict": True}} for tool in TOOLS])
    misaddressed = written(family, n=1).replace("to=f", "to=fg")
    for lead in ("", thought(family)):
        for good in (calls, said(family, "Yes"), "<|message|>Yes"):
            assert admits(choice, lead + good)
        for bad in (
            "Yes",
            written(family, n=0),
            misaddressed,
            written(family, n=0).replace("to=f", "to=user"),
        ):
            assert not admits(choice, lead + bad)


def test_a_prefilled_glimmer_reply_goes_on_in_its_message(prepare, tool_folder, answer, admits):
    source = TEMPLATES["muse_glimmer"].replace("assistant:", "<|start|>assistant")
    (tool_folder.parent / "templates" / "headers.jinja").write_text(source)
    _, reasoning, between, header = FAMILIES[GLIMMER]
    call = between + written(GLIMMER, n=1)
    for fields, shown, text, expected in (
        ({"regex_pattern": "42"}, header, "42", (None, "42", [])),
        ({"regex_pattern": "42"}, reasoning, f"m{between}{header}42", ("m", "42", [])),
        ({"tools": TOOLS, "tool_choice": "required"}, header, call, (None, None, [("f", {"n": 1})])),
    ):
        prefix = shown.removeprefix(header) + "H"
        choice = prepare("headers", {"tool_format": "muse_glimmer"}, response_prefix=prefix, **fields)
        assert choice.prompt.text.endswith(f"<|start|>assistant{shown}H")
        assert (admits(choice, text), parts(answer(choice, text))) == (True, expected)


@pytest.mark.parametrize("fields", [{}, {"regex_pattern": "Yes"}, {"regex_pattern": "Yes", "tools": TOOLS}])
def test_the_tags_around_coheres_answer_are_allowed_and_left_out(chat, answer, admits, fields):
    choice, text = chat("cohere2", **fields), "<|START_RESPONSE|>Yes<|END_RESPONSE|>"
    assert not fields or (admits(choice, text) and not admits(choice, text.replace("Yes", "No")))
    assert parts(answer(choice, text)) == (None, "Yes", [])


def test_gemmas_prompt_may_open_or_close_the_thought(chat, answer):
    for opening, expected in (("", ("a", "b")), ("<channel|>", (None, "ab"))):
        choice = chat("gemma4_text", template_vars={"opening": "<|channel>thought\n" + opening})
        assert parts(answer(choice, "a<channel|>b"))[:2] == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_stop_strings_bind_only_the_answer_and_logprobs_keep_pace(chat, tokenizer, family):
    choice = chat(family, stop=["END", "final", "thought", "<|end|>"], logprobs=True)
    kept = tokenizer.encode_raw(thought(family, "END it.") + said(family, "Yes"))
    deltas = []
    for token_id in kept + tokenizer.encode_raw("END more"):
        if choice.finish_reason is None:
            choice.add(Output(0, token_id, logprobs=Logprobs(-1.0, [])))
            deltas.append(choice.take())
    assert "".join(delta.parts.reasoning for delta in deltas) == "END it."
    assert ("".join(delta.text for delta in deltas), deltas[-1].stop_str) == ("Yes", "END")
    assert [token.token_id for delta in deltas for token in delta.tokens] == kept
    assert all(delta.tokens for delta in deltas if delta.parts.reasoning)


def test_text_that_might_be_a_stop_string_is_sent_when_a_call_ends_the_reply(chat, answer):
    choice = chat("gemma4_text", stop="Wait!", tools=TOOLS, parallel_tool_calls=False)
    assert parts(answer(choice, "Wait" + written("gemma4_text", n=1) * 2)) == (
        None,
        "Wait",
        [("f", {"n": 1})],
    )


@pytest.mark.parametrize(("family", "word"), [("gpt_oss", "final"), ("gemma4_text", "thought")])
def test_a_banned_word_is_allowed_only_in_a_header(chat, answer, constraints, tokenizer, family, word):
    choice = chat(family, banned_strings=[word, "assistant", "analysis"], regex_pattern=f"{word}|x")
    wanted = tokenizer.encode_raw(thought(family) + said(family, word))
    assert parts(answer(choice, sample(constraints, choice, random.Random(0), wanted))) == ("Hm.", "x", [])


def exchange(*names):
    calls = [{"id": name, "function": {"name": name, "arguments": '{"n": 1}'}} for name in names]
    asked = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls}
    return [HI, asked, *({"role": "tool", "tool_call_id": name, "content": "ok"} for name in names)]


def test_harmonys_template_gets_the_default_of_a_choice_as_text(prepare, tool_folder):
    """The published template appends such a default to a string, and writes any other as JSON."""
    source = (
        "{% for tool in tools or [] %}{% for p in tool.function.parameters.properties.values() %}"
        "{% if p.default is defined %}{{ '=' + (p.default if p.enum or p.oneOf else p.default | tojson) }}"
        "{% endif %}{% endfor %}{% endfor %}"
    )
    templates = tool_folder.parent / "templates"
    source += (templates / f"{FAMILIES['gpt_oss'][0]}.jinja").read_text()
    (templates / "defaults.jinja").write_text(source)
    properties = {
        "a": {"enum": [1, 2], "default": 1},
        "b": {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "c": {"enum": ["x"], "default": "x"},
        "d": {"type": "integer", "default": 3},
        "e": {"enum": [4]},
    }
    tools = [{"function": {"name": "f", "parameters": {"properties": properties}}}]
    assert prepare("defaults", family="gpt_oss", tools=tools).prompt.text.startswith("=1=null=x=3<")


def test_harmonys_template_gets_all_of_a_conversation(chat):
    system = [{"role": role, "content": role.upper()} for role in ("system", "developer", "system")]
    messages = [*system[:2], *exchange("f", "fg"), system[2]]
    text = chat("gpt_oss", messages=messages, tools=TOOLS, reasoning_effort="low").prompt.text
    assert text == (
        "<|start|>system<|message|>effort low\ntool f;tool fg;SYSTEM\n\nDEVELOPER<|end|>"
        f"<|start|>user<|message|>Hi{NEXT}{ANALYSIS}Hm.\n\nWait."
        + "".join(
            f'{NEXT} to=functions.{name}<|channel|>commentary json<|message|>{{"n": 1}}<|call|>'
            f"<|start|>{name}<|message|>ok"
            for name in ("f", "fg")
        )
        + f"<|end|><|start|>user<|message|>SYSTEM{NEXT}"
    )


@pytest.mark.parametrize(
    ("family", "comment", "shown"),
    [
        ("gemma4_text", "", "Hm.\n\nWait.|"),
        ("qwen3_5_text", "", "Hm.|Wait."),
        (GLIMMER, "", "Hm.\n\nWait.|"),
        ("cohere2", "", "Hm.\n\nWait.Hm.\n\nWait.|"),
        ("ministral3", "{# [THINK] #}", "|[THINK]Hm.[/THINK]Wait."),
        ("ministral3", "", "Hm.|Wait."),
    ],
)
def test_earlier_reasoning_goes_where_the_template_reads_it(prepare, tool_folder, family, comment, shown):
    source = comment + "{% set m = messages[-2] %}{{ m.tool_plan }}{{ m.reasoning_content }}|{{ m.content }}"
    calls = "{{ tools }}{{ messages[-1].tool_calls }}"
    templates = tool_folder.parent / "templates"
    (templates / "fields.jinja").write_text(f"{calls}^{{% if messages[2] %}}{source}{{% endif %}}")
    settings = {"tool_format": FAMILIES[family][0]}
    text = prepare("fields", settings, family=family, messages=exchange("f")).prompt.text
    assert text.partition("^")[2] == shown


TREE = {
    "type": "object",
    "properties": {
        "word": {"type": ["string", "null"], "minLength": 1, "maxLength": 2},
        "Kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
        "pair": {"type": "array", "items": {"enum": ["", "a", 1]}, "minItems": 2, "maxItems": 3},
        "a:b": {"anyOf": [{"const": "x"}, {"type": "boolean"}]},
        "map": {"type": "object", "additionalProperties": {"type": "null"}, "maxProperties": 0},
    },
    "additionalProperties": False,
}


def forced(chat, schema):
    tools = [{"function": {"name": "f", "parameters": schema}}]
    return chat("gemma4_text", {"reasoning": False}, tools=tools, tool_choice={"function": {"name": "f"}})


def test_every_path_through_gemmas_notation_fits_the_schema(chat, answer, constraints):
    generator, seen = random.Random(0), set()
    for _ in range(40):
        choice = forced(chat, TREE)
        [(_, arguments)] = parts(answer(choice, sample(constraints, choice, generator)))[2]
        jsonschema.validate(arguments, TREE)
        seen.update(arguments)
    assert seen == set(TREE["properties"])


def test_gemmas_grammar_admits_what_its_template_writes(chat, admits, constraints, tokenizer):
    good = {"word": "é", "Kids": [{"word": None}], "a:b": "x"}
    assert admits(forced(chat, TREE), GEMMA4.write("f", good))
    for bad in ({"word": "abc"}, {"Kids": [{}, {}]}, {"pair": [1]}, {"Kids": [{"other": 1}]}):
        assert not admits(forced(chat, TREE), GEMMA4.write("f", bad))
    anything = forced(chat, {"type": "object"})
    assert admits(anything, GEMMA4.write("f", {"a": [1.5, {"b": 'x"\n'}, None, ""]}))
    # Ordinary tokens may not spell the quote, or the parser would end the string there.
    ids = tokenizer.encode_raw('<|tool_call>call:f{a:<|"|>') + tokenizer.encode_literally('<|"|')
    assert tokenizer.token_id(">") not in constraints(anything).token_mask(ids)
