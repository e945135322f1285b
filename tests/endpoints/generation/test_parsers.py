import json
import random

import pytest

from backends.protocol.requests import ReasoningSpec
from endpoints.generation.parsers.output_parser import OutputParser, ParserConfig
from endpoints.generation.parsers.registry import TOOL_FORMATS
from endpoints.generation.parsers.tool_format import Signature
from endpoints.generation.parsers.unquoted_arguments import UnquotedArguments

SIGNATURES = {
    "f": Signature({"properties": {"a": {"type": "string"}, "n": {"type": "integer"}}}),
    "f.g": Signature({}),
}
TAGS = ReasoningSpec("<think>", "</think>", is_open=False)
HARD = {"a": ' \\"}] </tool_call> [TOOL_CALLS] é😀\n\n{', "n": 10**30}
F = '{"name": "f", "arguments": {"n": 1}}'
ONE = [("f", {"n": 1})]


def parse(text, config):
    """Parses the text in chunks of several sizes, and checks that the results agree."""
    generator, results = random.Random(text), []
    for longest in (len(text) + 1, 1, 3, 9, 30):
        parser, start = OutputParser(config), 0
        while start < len(text):
            parser.add(text[start : (start := start + generator.randint(longest // 2, longest))])
        parser.add("", is_last=True)
        calls = [(call.name, json.loads(call.arguments)) for call in parser.calls]
        results.append(("".join(parser.reasoning), "".join(parser.content), calls))
    assert results == results[:1] * len(results), text
    return results[0]


def calls_of(name, text):
    return parse(text, ParserConfig(None, TOOL_FORMATS[name], SIGNATURES))[1:]


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_format_parses_what_it_writes(name):
    write = TOOL_FORMATS[name].write
    assert calls_of(name, f"\n{write('f', HARD)}\n{write('f.g', {})}\n") == ("", [("f", HARD), ("f.g", {})])


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", f"Wait.\n<tool_call>{F}</tool_call>\nDone. ", "Wait.\nDone. ", ONE),
        ("hermes", f"<tool_call>\n{F}\n", "", ONE),
        ("hermes", '<tool_call>{"arguments": "{\\"n\\": 1}", "name": "f"}</tool_call>', "", ONE),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', "", [("f", {})]),
        ("hermes", f'<tool_call>{{"name": <tool_call>{F}</tool_call>', '<tool_call>{"name":', ONE),
        ("llama3", f"Wait.<|python_tag|>{F}; {F}", "Wait.", ONE * 2),
        ("llama3", '{"type": "function", "name": "f", "parameters": {"n": 1}}', "", ONE),
        ("mistral", 'Wait.[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"n": 1}', "Wait.", ONE),
        ("mistral_old", f'[TOOL_CALLS] [{F}, {F[:-1]}, "id": "a1b2c3d4e"}}]', "", ONE * 2),
        (
            "qwen3_coder",
            "Wait.\n<function=f>\n<parameter=n>1</parameter></function>\n</tool_call>",
            "Wait.",
            ONE,
        ),
    ],
)
def test_the_ways_that_models_write_calls(name, text, content, calls):
    assert calls_of(name, text) == (content, calls)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_text_that_is_not_a_call_is_returned_unchanged(name):
    write = TOOL_FORMATS[name].write
    whole = write("f", {"a": "text", "n": 1})
    last_needed = whole.rindex("</function>") + 10 if name == "qwen3_coder" else whole.rindex("}")
    broken = [whole[:end] for end in range(last_needed + 1)]
    others = [write("unknown", {}), '{"name": "f"}', " a < b [T {x} \n", '{"answer": {"name": "f"}}']
    if name != "qwen3_coder":
        others += [write("f", [1]), whole.replace("1", "NaN"), write("f", {"a": 0}).replace("0", "[" * 3000)]
    for text in broken + others:
        assert calls_of(name, text) == (text, [])


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_random_text_parses_the_same_in_any_chunking_and_loses_nothing(name):
    generator, call = random.Random(name), TOOL_FORMATS[name].write("f", {"n": 1})
    pieces = [call, call, "<think>", "</think>", " ", "\n", "§", '"', "\\", "{", "<", "[", ";"]
    for _ in range(150):
        start = generator.randrange(len(call))
        text = "".join(generator.choices([*pieces, call[:start], call[start:]], k=generator.randint(1, 9)))
        reasoning, content, calls = parse(text, ParserConfig(TAGS, TOOL_FORMATS[name], SIGNATURES, True))
        if not calls and not text.lstrip().startswith("<think>"):
            assert content == text
        assert (reasoning + content + json.dumps(calls, ensure_ascii=False)).count("§") == text.count("§")


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_nothing_follows_the_only_call_allowed(name):
    call = TOOL_FORMATS[name].write("f", {"n": 1})
    config = ParserConfig(None, TOOL_FORMATS[name], SIGNATURES, allows_parallel_calls=False)
    assert parse(f"{call}\nNow {call}", config) == ("", "", ONE)


def test_text_is_released_as_soon_as_it_cannot_be_a_call():
    for name, text, released in [
        ("hermes", "So <tool", "So"),
        ("llama3", '{"answer": "lo', '{"answer": "lo'),
    ]:
        parser = OutputParser(ParserConfig(TAGS, TOOL_FORMATS[name], SIGNATURES))
        parser.add(text)
        assert "".join(parser.content) == released


@pytest.mark.parametrize(
    ("is_open", "text", "reasoning", "content"),
    [
        (False, "\n<think>\nHm.\n</think>\n\nYes", "Hm.\n", "Yes"),
        (False, " Write <think>x</think>", "", " Write <think>x</think>"),
        (False, "<think>Cut </thi", "Cut </thi", ""),
        (False, "<thi", "", "<thi"),
        (True, "Hm.</think>A </think>", "Hm.", "A </think>"),
        (True, "<think>Hm.</think>A", "Hm.", "A"),
    ],
)
def test_reasoning_is_recognized_only_at_the_start(is_open, text, reasoning, content):
    assert parse(text, ParserConfig(ReasoningSpec("<think>", "</think>", is_open))) == (
        reasoning,
        content,
        [],
    )


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '"quoted" ', '"quoted" '),
        ({"type": "string"}, "null", "null"),
        ({"type": "string", "pattern": "^2"}, "2024", "2024"),
        ({"type": "string", "minLength": 1}, '"a\\n"', '"a\\n"'),
        ({"type": "integer"}, " 7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"enum": ["1", "None", None]}, "None", "None"),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/$defs/word"}, "[1]", "[1]"),
        ({"$ref": "#/properties/key"}, "[1]", [1]),
        ({"type": "object"}, '{"a": [1]}', {"a": [1]}),
        ({"type": {"junk": []}, "enum": 5}, "x", "x"),
        (None, "1.5", 1.5),
    ],
)
def test_an_unquoted_value_is_typed_by_its_schema(schema, text, value):
    values = UnquotedArguments({"properties": {"key": schema}, "$defs": {"word": {"type": "string"}}})
    assert values.as_json("key", text) == json.dumps(value)


def test_a_value_that_is_not_listed_is_typed_by_additional_properties():
    assert UnquotedArguments({"additionalProperties": {"type": "string"}}).as_json("key", "12") == '"12"'
