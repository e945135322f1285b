import json
import random

import jsonschema
import pytest

from endpoints.generation.parsers.registry import TOOL_FORMATS

SCHEMAS = {
    "plan": {
        "type": "object",
        "properties": {
            "unit": {"$ref": "#/$defs/unit"},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "again": {"$ref": "#/properties/days"},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "mode": {"enum": ["1", 'a "b"', None]},
            "stops": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
            "fast": {"type": ["boolean", "null"]},
        },
        "required": ["unit", "days", "code", "mode"],
        "$defs": {"unit": {"type": "string", "enum": ["km", "kmh"]}},
    },
    "plan_b": {"type": "object", "properties": {}},
}
TOOLS = [{"function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
NOTE = {"properties": {"text": {"type": "string"}, "n": {"type": "integer"}}, "required": ["text"]}


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_every_path_through_a_forced_grammar_is_a_call_that_fits(
    prepare, answer, constraints, tokenizer, name
):
    generator, seen = random.Random(name), set()
    for _ in range(12):
        choice = prepare(name, tools=TOOLS, tool_choice="required")
        constraint, ids = constraints(choice), []
        while (token_id := generator.choice(constraint.token_mask(ids).ids())) != tokenizer.eos_id:
            ids.append(token_id)
        reply = answer(choice, ids)
        assert (reply["finish_reason"], reply["message"]["content"]) == ("tool_calls", None)
        for call in reply["message"]["tool_calls"]:
            function = call["function"]
            jsonschema.validate(json.loads(function["arguments"]), SCHEMAS[function["name"]])
            seen.add((function["name"], call["index"] > 0))
    assert {tool for tool, _ in seen} == set(SCHEMAS)
    assert any(is_later for _, is_later in seen) == (name != "llama3")


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_named_choice_admits_one_call_of_that_tool(prepare, admits, name):
    write = TOOL_FORMATS[name].write
    tools = [*TOOLS, {"function": {"name": "note", "parameters": NOTE}}]
    choice = prepare(name, tools=tools, tool_choice={"type": "function", "function": {"name": "note"}})
    good = write("note", {"text": "a <b>\n\n", "n": 12})
    assert admits(choice, good)
    for bad in ("", "Hi", f"{good}\n{good}", write("plan_b", {}), write("note", {"text": "", "other": 1})):
        assert not admits(choice, bad)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_strict_tool_is_constrained_and_text_stays_free(prepare, admits, name):
    write = TOOL_FORMATS[name].write
    loose = {"name": "loose", "parameters": {"type": "no schema"}}
    choice = prepare(
        name, tools=[{"function": {"name": "note", "parameters": NOTE, "strict": True}}, {"function": loose}]
    )
    lead = "" if TOOL_FORMATS[name].bare_start else "Wait. "
    for good in ("Just <text> [T]", write("note", {"text": "a"}), lead + write("loose", {"any": 1})):
        assert admits(choice, good)
    assert not admits(choice, write("note", {"n": 1}))
    assert not admits(choice, lead + write("note", {"text": "a", "n": "many"}))


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_with_a_response_format_the_reply_is_a_call_or_in_that_format(prepare, admits, name):
    choice = prepare(
        name, tools=TOOLS, response_format={"type": "json_schema", "json_schema": {"schema": NOTE}}
    )
    assert admits(choice, '{"text":"a"}')
    opener = TOOL_FORMATS[name].openers[0]
    assert admits(choice, opener + TOOL_FORMATS[name].write("plan_b", {}).removeprefix(opener))
    assert not admits(choice, "Hi")


def test_structured_output_that_looks_like_a_call_is_content(prepare, admits, answer):
    choice = prepare("llama3", tools=TOOLS, response_format={"type": "json_object"})
    text = TOOL_FORMATS["llama3"].write("plan", {"invented": 1})
    assert admits(choice, text)
    assert answer(choice, text)["message"] == {"role": "assistant", "content": text, "refusal": None}


def test_a_value_that_is_constrained_to_json_is_parsed_as_json(prepare, admits, answer):
    schema = {"properties": {"code": {"type": "string", "minLength": 1}}}
    choice = prepare("qwen3_coder", tools=[{"function": {"name": "f", "parameters": schema, "strict": True}}])
    text = TOOL_FORMATS["qwen3_coder"].write("f", {"code": '"</parameter>"'})
    assert admits(choice, text)
    [call] = answer(choice, text)["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"code": "</parameter>"}
