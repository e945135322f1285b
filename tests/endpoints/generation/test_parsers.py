import json
import random

import pytest

from backends.protocol.requests import ReasoningSpec
from endpoints.generation.parsers import gemma4, harmony
from endpoints.generation.parsers.output_parser import OutputParser, ParserConfig
from endpoints.generation.parsers.registry import TOOL_FORMATS, create_parser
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
BOTH = [("f", {"a": "x", "n": 1})]


def parse(text, config):
    """Parses the text in chunks of several sizes, and checks that the results agree."""
    generator, results = random.Random(text), []
    for longest in (len(text) + 1, 1, 3, 9, 30):
        parser, start = create_parser(config), 0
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
        (
            "qwen3_coder",
            "<function=f>\n<parameter=a>\nx\n<parameter=n>\n1\n</parameter></function>",
            "",
            BOTH,
        ),
        ("qwen3_coder", "<function=f>\n<parameter=n>\n1\n</function>\n</tool_call>" * 2, "", ONE * 2),
        (
            "qwen3_coder",
            "<function=f><parameter=a></function>\n<parameter=z></parameter></function>",
            "",
            [("f", {"a": "</function>\n<parameter=z>"})],
        ),
        ("mistral", '[TOOL_CALLS]f{"n": 1}', "", ONE),
        ("gemma4", 'Wait.<|tool_call>call:f{ a: <|"|>x<|"|>, n: 1, }\n<tool_call|>', "Wait.", BOTH),
        ("gemma4", '<|tool_call>call:f{"a": "x", <|"|>n<|"|>:1}', "", BOTH),
        ("gemma4", "<|tool_call>call:f{n:1}" * 2, "", ONE * 2),
        (
            "gemma4",
            '<|tool_call>call:f{a b:[None,true,-1e-07,[],{c:<|"|><|"|>}]}<tool_call|>',
            "",
            [("f", {"a b": [None, True, -1e-7, [], {"c": ""}]})],
        ),
    ],
)
def test_the_ways_that_models_write_calls(name, text, content, calls):
    assert calls_of(name, text) == (content, calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", "<function=f><parameter=a>x<parameter=n>1</parameter></function>"),
        ("qwen3_coder", "<function=f><parameter=a>x\n<parameter=a>y</parameter></function>"),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": "x"}, "n": 1}'),
        ("gemma4", '<|tool_call>call:f{a:<|"|>x,n:<|"|>y<|"|>}<tool_call|>'),
        ("gemma4", '<|tool_call>call:f{a:<|"|>x}<tool_call|>'),
        ("gemma4", "<|tool_call>call:f{a:Hello, see:1}<tool_call|>"),
        ("gemma4", "<|tool_call>call:f{n:007}<tool_call|>"),
        ("gemma4", "<|tool_call>call:f{n:1},a:2}<tool_call|>"),
    ],
)
def test_a_sloppy_call_that_could_be_misread_is_content(name, text):
    assert calls_of(name, text) == (text, [])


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
    ("text", "parts"),
    [
        ("<|channel>thought\n<channel|>Yes", ("", "Yes", [])),
        ("<channel|>Yes", ("", "Yes", [])),
        ("So<|channel>thought\nHm.<channel|> yes <|chan", ("Hm.", "So yes <|chan", [])),
        ("<|channel>thought\nHm.<|tool_call>call:f{n:1}<tool_call|>", ("Hm.", "", ONE)),
        ('<|tool_call>call:f{a:<|"|><channel|><|"|>}<tool_call|>', ("", "", [("f", {"a": "<channel|>"})])),
    ],
)
def test_gemmas_thoughts_are_reasoning_wherever_they_stand(text, parts):
    tags = ReasoningSpec(*gemma4.REASONING_TAGS, is_open=False)
    assert parse(text, ParserConfig(tags, gemma4.GEMMA4, SIGNATURES, True, output_format="gemma4")) == parts


HARMONY = ParserConfig(
    ReasoningSpec(*harmony.REASONING_TAGS, False), harmony.HARMONY, SIGNATURES, True, output_format="harmony"
)
ANALYSIS, NEXT, ARGUMENTS = harmony.REASONING_TAGS[0], "<|end|><|start|>assistant", '<|message|>{"n": 1}'


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|> json",
        " to=functions.f<|channel|>commentary json",
        "<|channel|>analysis to=functions.f code",
        "<|channel|>commentary to=f",
        "<|channel|>commentary to=functions.f<|channel|>commentary",
        "<|channel|>commentary to=assistant<|channel|>commentary to=functions.f json",
    ],
)
def test_the_ways_that_harmony_addresses_a_call(header):
    assert parse(header + ARGUMENTS, HARMONY) == ("", "", ONE)
    text = f"{ANALYSIS}Hm.{NEXT}{harmony.PREAMBLE}Wait.{NEXT}{header}{ARGUMENTS}<|call|>"
    assert parse(text, HARMONY) == ("Hm.", "Wait.", ONE)


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}{harmony.ANSWER} C ", "A\n\nB", " C "),
        (f"{harmony.PREAMBLE}A{NEXT}<|channel|>final <|constrain|>JSON<|message|>{{}}<|end|>", "", "A\n\n{}"),
        (f"{ANALYSIS}A<|start|>assistant{harmony.ANSWER}B", "A", "B"),
        (f"{ANALYSIS}A{NEXT}<|channel|>fin", "A", ""),
        (f"{harmony.ANSWER}<|end|> ends what `<|start|>` starts", "", "<|end|> ends what `<|start|>` starts"),
        ("assistants need no header", "", "assistants need no header"),
        (f"<|channel|>commentary to=functions.h{ARGUMENTS}", "", 'to=functions.h {"n": 1}'),
        (f" to=functions.f<|channel|>commentary to=f.g{ARGUMENTS}", "", 'to=functions.f,f.g {"n": 1}'),
        (f'<|channel|>commentary to=f{ARGUMENTS}, "a": "x"}}', "", 'to=f {"n": 1}, "a": "x"}'),
        (f"<|channel|>commentary to=f{ARGUMENTS[:-1]}", "", 'to=f {"n": 1'),
        ("<|channel|>analysis to=python code<|message|>print(1)", "", "to=python print(1)"),
    ],
)
def test_harmonys_other_messages_are_reasoning_or_content(text, reasoning, content):
    assert parse(text, HARMONY) == (reasoning, content, [])


def test_random_harmony_parses_the_same_in_any_chunking_and_loses_no_text():
    generator, calls = random.Random(0), []
    pieces = [*harmony.MARKUP, ANALYSIS, NEXT, harmony.HARMONY.write("f", HARD), "f", " ", "§", '"', "{", "<"]
    for _ in range(300):
        text = "".join(generator.choices(pieces, k=generator.randint(1, 9)))
        reasoning, content, found = parse(text, HARMONY)
        assert (reasoning + content).count("§") == text.count("§")
        calls += found
    assert calls == [("f", HARD)] * max(len(calls), 10)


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
