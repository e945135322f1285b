"""Histories as agents send them, on templates with the demands of the published ones."""

import random

import pytest

from tests.support.tool_models import TEMPLATES

_TURN = (
    "[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %};"
)


def refuse_if(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


def template(each="", before=""):
    tools = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    return before + tools + "{% for m in messages %}" + each + _TURN + "{% endfor %}"


_USERS = "messages | selectattr('role', 'eq', 'user') | list"
_LATER_USERS = _USERS.replace("messages", "messages[loop.index:]")
_PREVIOUS = "(loop.previtem.role if loop.previtem else '')"
SOURCES = {
    "lenient": template(),
    # As Qwen3.5's: one system message, some user message, and reasoning only since the last of those.
    "one_system": template(
        refuse_if("m.role == 'system' and not loop.first")
        + "{% if not " + _LATER_USERS + " %}{{ m.reasoning_content }}{% endif %}",
        refuse_if(f"not {_USERS}"),
    ),
    # As gpt-oss's: other system messages vanish.
    "dropping": template("{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}"),
    # As Gemma 2's: no system message, and user and assistant in turn.
    "alternating": TEMPLATES["generic"].partition("{{ eos_token }}")[0] + ";{% endfor %}",
    # As Mistral's: it depends on the role before.
    "ordered": template(
        refuse_if(f"m.role == 'system' and {_PREVIOUS} in ('assistant', 'tool')")
        + refuse_if(f"m.role == 'user' and {_PREVIOUS} == 'tool'")
        + refuse_if("m.role == 'assistant' and (loop.first or not (m.content or m.tool_calls))")
    ),
    "efforts": refuse_if("reasoning_effort | default('low') not in ('low', 'medium', 'xhigh')")
    + "{% set turns = messages + [] %}{{ reasoning_effort }}/{{ enable_thinking }}",
    # As DeepSeek-V3.1's and Muse Glimmer's.
    "other_names": "{{ reasoning_strength }}/{{ thinking }}",
}  # fmt: skip
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def render(prepare, tool_folder):
    for name, source in SOURCES.items():
        (tool_folder.parent / "templates" / f"{name}.jinja").write_text(source)
    return lambda name, letters="U", **fields: (
        prepare(name, **{"messages": conversation(letters)} | fields).prompt.text
    )


def conversation(letters, arguments="{}"):
    roles = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "T": "tool"}
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    others = {"C": {"reasoning_content": "hm", "tool_calls": [call]}, "E": {"content": ""}}
    return [
        {"role": "assistant"} | others[letter]
        if letter in others
        else {"role": roles[letter], "content": f"{letter}{index}"}
        for index, letter in enumerate(letters)
    ]


@pytest.mark.parametrize(
    ("name", "letters", "expected"),
    [
        ("lenient", "SDAAUUSE", "[system]S0;[system]D1;[assistant]A2;[assistant]A3;[user]U4;[user]U5;"
         "[system]S6;[assistant];"),
        ("one_system", "SDU", "[system]S0\n\nD1;[user]U2;"),
        ("one_system", "UADU", "[user]U0;[assistant]A1;[user]D2;[user]U3;"),
        ("one_system", "UCTS", f"[user]U0;hm[assistant]{CALL};[tool]T2\n\nS3;"),
        ("one_system", "UCST", f"[user]U0;hm[assistant]{CALL};[tool]T3\n\nS2;"),
        ("one_system", "S", "[system]S0;[user];"),
        ("dropping", "SSUCTS", f"[system]S0\n\nS1;[user]U2;[assistant]{CALL};[tool]T4;[user]S5;"),
        ("alternating", "SUUAASU", "user:S0\n\nU1\n\nU2;assistant:A3\n\nA4;user:S5\n\nU6;"),
        ("alternating", "AU", "user:;assistant:A0;user:U1;"),
        ("ordered", "SSUSASU", "[system]S0;[system]S1;[user]U2;[system]S3;[assistant]A4;[user]S5;[user]U6;"),
        ("ordered", "UEUCTU", f"[user]U0;[user]U2;[assistant]{CALL};[tool]T4\n\nU5;"),
    ],
)  # fmt: skip
def test_only_what_a_template_would_refuse_or_drop_is_rewritten(render, name, letters, expected):
    assert render(name, letters) == expected


@pytest.mark.parametrize("name", ["lenient", "one_system", "dropping", "alternating", "ordered"])
def test_each_prompt_of_a_tool_loop_extends_the_last_and_holds_every_text_in_order(render, name):
    generator = random.Random(0)
    for _ in range(6):
        letters = "".join(generator.choices("SDUA", k=generator.randint(0, 5))) + "U"
        previous = render(name, letters)
        for _ in range(3):
            letters += "CT" + "S" * generator.randint(0, 2)
            text = render(name, letters)
            assert text.startswith(previous), letters
            previous = text
        places = [previous.index(turn["content"]) for turn in conversation(letters) if "content" in turn]
        assert places == sorted(places), letters


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("arguments", ['{"path": "a.txt', "['a.txt']", '"a.txt"', ["a.txt"]])
def test_a_call_whose_arguments_are_no_object_is_shown_as_it_was(prepare, name, arguments):
    text = prepare(name, messages=conversation("UCT", arguments)).prompt.text
    assert text.index("invalid_arguments") < text.index("a.txt") < text.index("T2")


@pytest.mark.parametrize(("depth", "is_shown_as_text"), [(255, False), (256, True), (600, True)])
def test_arguments_may_be_as_deep_as_those_of_a_parsed_call(render, depth, is_shown_as_text):
    arguments = '{"a": ' + "[" * depth + "]" * depth + "}"
    text = render("lenient", messages=conversation("UCT", arguments))
    assert ("invalid_arguments" in text, "[" * depth in text) == (is_shown_as_text, True)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reasoning_effort": "medium"}, "medium/"),
        ({"reasoning_effort": "high"}, "xhigh/"),
        ({"reasoning": {"effort": "max"}}, "xhigh/"),
        ({"chat_template_kwargs": {"reasoning_effort": "minimal"}}, "low/"),
        ({"reasoning_effort": "none"}, "low/False"),
        ({"reasoning_effort": "none", "enable_thinking": True}, "low/True"),
        ({"reasoning_effort": "turbo", "verbosity": "low"}, "/"),
    ],
)
def test_a_hint_takes_the_nearest_value_that_the_template_accepts(render, fields, expected):
    assert render("efforts", **fields) == expected
    assert render("lenient", **fields) == render("lenient")


def test_a_hint_reaches_a_template_that_has_another_name_for_it(render):
    assert render("other_names", reasoning_effort="low", enable_thinking=True) == "low/True"
    assert render("other_names", enable_thinking=True, template_vars={"thinking": False}) == "/False"
