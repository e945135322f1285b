"""Schemas that refer to themselves, as pydantic and the official client write them."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from endpoints.generation.parsers.registry import TOOL_FORMATS
from endpoints.http.errors import ApiError


class Tree(BaseModel):
    name: Literal["1", "2"]
    children: list["Tree"] = Field(max_length=2)
    twin: "Tree | None" = Field(default=None, deprecated=True, json_schema_extra={"x-order": 1})


class Truth(BaseModel):
    kind: Literal["truth"] = "truth"
    value: bool


class Negation(BaseModel):
    kind: Literal["not"] = "not"
    of: "Truth | Negation" = Field(discriminator="kind")


LEAF = {"name": "2", "children": [], "twin": None}
TREE = {"name": "1", "children": [LEAF | {"children": [LEAF, LEAF]}], "twin": LEAF}
NEGATION = {"kind": "not", "of": {"kind": "not", "of": {"kind": "truth", "value": True}}}
# As pydantic 1 writes them.
WRAPPED = {
    "allOf": [{"$ref": "#/definitions/Link"}],
    "definitions": {
        "Digit": {"enum": ["1", "2"]},
        "Link": {
            "type": "object",
            "properties": {
                "name": {"description": "Its name.", "allOf": [{"$ref": "#/definitions/Digit"}]},
                "next": {"description": "The rest.", "allOf": [{"$ref": "#/definitions/Link"}]},
            },
        },
    },
}
# A schema, a value that fits it, and one that fails only deep inside.
CASES = {
    "tree": (Tree.model_json_schema(), TREE, TREE | {"twin": LEAF | {"twin": LEAF | {"name": "3"}}}),
    "union": (
        Negation.model_json_schema(),
        NEGATION,
        NEGATION | {"of": {"kind": "not", "of": {"value": True}}},
    ),
    "strict": (
        openai.pydantic_function_tool(Negation)["function"]["parameters"],
        NEGATION,
        NEGATION | {"of": {"kind": "not", "of": {"kind": "not", "value": True}}},
    ),
    "wrapped": (WRAPPED, {"name": "1", "next": {"name": "2", "next": {}}}, {"next": {"next": {"name": "3"}}}),
}


def offered(schema):
    return [{"function": {"name": "f", "parameters": schema}}]


@pytest.mark.parametrize("case", CASES)
def test_a_format_holds_at_every_depth(prepare, admits, case):
    schema, good, bad = CASES[case]
    choice = prepare("hermes", response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    assert admits(choice, json.dumps(good))
    assert not admits(choice, json.dumps(bad))


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize("case", CASES)
def test_a_forced_call_holds_at_every_depth_and_invents_no_argument(prepare, admits, answer, case, name):
    (schema, good, bad), write = CASES[case], TOOL_FORMATS[name].write
    choice = prepare(name, tools=offered(schema), tool_choice="required")
    assert admits(choice, write("f", good))
    assert not admits(choice, write("f", bad))
    assert not admits(choice, write("f", good | {"invented": 1}))
    [call] = answer(choice, write("f", good))["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == good


def test_a_template_finds_the_properties_at_the_top(prepare):
    text = prepare("generic", tools=offered(Tree.model_json_schema())).prompt.text
    shown = json.loads(text.splitlines()[1])["parameters"]
    assert list(shown["properties"]) == ["name", "children", "twin"]
    assert "Tree" in shown["$defs"]


def test_a_schema_error_does_not_cite_a_position_in_the_generated_grammar(prepare):
    schema = Negation.model_json_schema()
    schema["$defs"]["Truth"]["properties"]["kind"]["const"] = "not"
    with pytest.raises(ApiError, match=r"^tools does not compile: failed to compile JSON schema"):
        prepare("hermes", tools=offered(schema), tool_choice="required")


def test_a_name_or_a_constant_is_never_taken_for_a_keyword(prepare, admits):
    constant = {"$ref": "#/a", "deprecated": True}
    properties = {"$ref": {"const": constant}, "x-id": {"type": "null"}}
    schema = {
        "properties": {"a": {"type": "object", "properties": properties, "additionalProperties": False}}
    }
    choice = prepare("qwen3_coder", tools=offered(schema), tool_choice="required")
    assert admits(choice, TOOL_FORMATS["qwen3_coder"].write("f", {"a": {"$ref": constant, "x-id": None}}))
