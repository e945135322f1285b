import json
import random
import sys
from dataclasses import replace

import pytest

from backends.protocol.requests import ReasoningSpec
from endpoints.generation.events import (
    BlockEnd,
    BlockMarker,
    BlockStart,
    ReasoningDelta,
    TextDelta,
    ToolArgumentsDelta,
    collect_blocks,
    join_deltas,
)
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
# A call is complete with this. In the other formats, it is with the last brace.
LAST_NEEDED = {
    "qwen3_coder": "</function>",
    "glm4_5": "</tool_call>",
    "minimax_m2": "</invoke>",
    "muse_glimmer": "</atem:invoke>",
    **dict.fromkeys(["deepseek_v3", "deepseek_v3_1"], "call\u2581end\uff5c>"),
}
INVOKE = '<invoke name="f">\n<parameter name="n">1</parameter>\n</invoke>\n'


def events_of(text, config):
    """Parses the text in chunks of several sizes, and checks that the events agree."""
    generator, results = random.Random(text), []
    for longest in (len(text) + 1, 1, 3, 9, 30):
        parser, start = create_parser(config), 0
        while start < len(text):
            parser.add(text[start : (start := start + generator.randint(longest // 2, longest))])
        parser.add("", is_last=True)
        events = join_deltas(parser.reply.events)
        results.append([BlockStart(e.kind, e.name) if isinstance(e, BlockStart) else e for e in events])
    assert results == results[:1] * len(results), text
    return results[0]


def parse(text, config):
    """Returns the parts of a whole reply, and checks that a stream has the same until a call fails."""
    whole, streamed = events_of(text, config), events_of(text, replace(config, streams=True))
    if BlockEnd(is_complete=False) in streamed:
        *before, start, arguments, end = streamed
        assert (start.kind, end) == ("tool_call", BlockEnd(is_complete=False)), text
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments.text)
        if before and isinstance(before[-1], TextDelta | ReasoningDelta):  # The whole reply's text goes on.
            assert whole[len(before) - 1].text.startswith(before.pop().text), text
        assert whole[: len(before)] == before, text
    else:
        assert streamed == whole, text
    blocks = collect_blocks(BlockMarker().mark(whole))
    reasoning, content = ("".join(b.text for b in blocks if b.kind == kind) for kind in ("reasoning", "text"))
    return reasoning, content, [(b.name, json.loads(b.text)) for b in blocks if b.kind == "tool_call"]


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
        ("mistral", '[TOOL_CALLS]f[ARGS]{"n": 1}}', "", ONE),
        ("mistral_old", f"[TOOL_CALLS][{F},]", "", ONE),
        ("mistral_old", f'[TOOL_CALLS][{F}, {{"name": "h"}}]', '{"name": "h"}]', ONE),
        ("hermes", f"<tool_call>{F[:-1]}\n</tool_call>", "", ONE),
        ("hermes", f"<tool_call>{F}}}\n</tool_call>", "", ONE),
        ("hermes", f"<tool_call>{F}\n<tool_call>{F}\n{F}</tool_call>", "", ONE * 3),
        ("hermes", f"<tool_call>\n```json\n{F}\n```\n</tool_call>", "", ONE),
        ("hermes", "<tool_call>{'name': 'functions.f', 'arguments': {'n': 1},}</tool_call>", "", ONE),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}</tool_call>', "", [("f", {})]),
        ("hermes", '<tool_call>{"name": "f", "arguments": ""}</tool_call>', "", [("f", {})]),
        ("llama3", '{"type": "function", "function": "f", "parameters": {"n": 1}}', "", ONE),
        ("qwen3_coder", f"<tool_call>\n{F}\n</tool_call>", "", ONE),
        ("qwen3_coder", '<function="f">\n<parameter="n">\n1\n</parameter>\n</tool_call>', "", ONE),
        (
            "qwen3_coder",
            "<function=f>\n<parameter=a>\nEnd with </parameter> here.\n</parameter>\n</function>",
            "",
            [("f", {"a": "End with </parameter> here."})],
        ),
        (
            "qwen3_coder",
            "<function=f.g><parameter=a>\nTrue\n</parameter><parameter=b>\nNone\n</parameter>"
            "<parameter=c>\nfalse\n</parameter><parameter=d>\nnull\n</parameter></function>",
            "",
            [("f.g", {"a": True, "b": None, "c": False, "d": None})],
        ),
        ("gemma4", 'Wait.<|tool_call>call:f{ a: <|"|>x<|"|>, n: 1, }\n<tool_call|>', "Wait.", BOTH),
        ("gemma4", '<|tool_call>call:f{"a": "x", <|"|>n<|"|>:1}', "", BOTH),
        ("gemma4", "<|tool_call>call:f{n:1}" * 2, "", ONE * 2),
        (
            "glm4_5",
            "So\n<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
            "So",
            ONE,
        ),
        ("glm4_5", "<tool_call>f <arg_key>n</arg_key> <arg_value>1</arg_value> </tool_call>", "", ONE),
        ("glm4_5", "<tool_call>f.g\n</tool_call>", "", [("f.g", {})]),
        ("glm4_5", f"<tool_call>{F}</tool_call>", "", ONE),
        (
            "glm4_5",
            "<tool_call>f<arg_key>a</arg_key><arg_value>\nEnd </arg_value> so\n</arg_value></tool_call>",
            "",
            [("f", {"a": "\nEnd </arg_value> so\n"})],
        ),
        ("minimax_m2", f"So\n<minimax:tool_call>\n{INVOKE * 2}</minimax:tool_call>", "So", ONE * 2),
        ("minimax_m2", "<minimax:tool_call>" + INVOKE.replace('"', ""), "", ONE),
        (
            "minimax_m2",
            f"<minimax:tool_call>{INVOKE.replace('</parameter>', '') * 2}</minimax:tool_call>",
            "",
            ONE * 2,
        ),
        ("glm4_0414", 'f \n{"n": 1}<|assistant|>f\n{"n": 1}', "", ONE * 2),
        ("glm4_0414", 'f is called as f\n{"n": 1}', 'f is called as f\n{"n": 1}', []),
        ("cohere2", f"<|START_ACTION|>[\n{F},\n{F}\n]<|END_ACTION|>", "", ONE * 2),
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
        ("qwen3_coder", "<function=f><parameter=a>\nx\n<parameter=z>\ny\n</parameter></function>"),
        ("qwen3_coder", "<function=f><parameter=a>\nx\n</parameter>\ny\n</parameter></function>"),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": "x"}, "n": 1}'),
        ("llama3", '{"name": "f", "parameters": {"a": "x"}}, "n": 1}}'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "x"}, "id": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "x"}, "n": 1}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": {"n": 1}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}, "name": "f.g"}</tool_call>'),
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
    last_needed = LAST_NEEDED.get(name, "}")
    broken = [whole[:end] for end in range(whole.rindex(last_needed) + len(last_needed))]
    others = [write("unknown", {}), '{"name": "f"}', " a < b [T {x} \n", '{"answer": {"name": "f"}}']
    if "}" in whole:
        others += [write("f", [1]), whole.replace("1", "NaN"), write("f", {"a": 7}).replace("7", "[" * 3000)]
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
        assert join_deltas(parser.reply.events) == [TextDelta(released)]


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
    ReasoningSpec(*harmony.CHANNELS.reasoning_tags, False),
    harmony.HARMONY,
    SIGNATURES,
    True,
    output_format="harmony",
)
PREAMBLE, ANSWER = harmony.CHANNELS.preamble_header, harmony.CHANNELS.answer_header
ANALYSIS, NEXT, ARGUMENTS = (
    harmony.CHANNELS.reasoning_header,
    "<|end|><|start|>assistant",
    '<|message|>{"n": 1}',
)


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
    text = f"{ANALYSIS}Hm.{NEXT}{PREAMBLE}Wait.{NEXT}{header}{ARGUMENTS}<|call|>"
    assert parse(text, HARMONY) == ("Hm.", "Wait.", ONE)


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}{ANSWER} C ", "A\n\nB", " C "),
        (f"{PREAMBLE}A{NEXT}<|channel|>final <|constrain|>JSON<|message|>{{}}<|end|>", "", "A\n\n{}"),
        (f"{ANALYSIS}A<|start|>assistant{ANSWER}B", "A", "B"),
        (f"{ANALYSIS}A{NEXT}<|channel|>fin", "A", ""),
        (f"{ANSWER}<|end|> ends what `<|start|>` starts", "", "<|end|> ends what `<|start|>` starts"),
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
    pieces = [
        *harmony.CHANNELS.markup,
        ANALYSIS,
        NEXT,
        harmony.HARMONY.write("f", HARD),
        "f",
        " ",
        "§",
        '"',
        "{",
        "<",
    ]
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
        ({"type": "boolean"}, "true", True),
        ({"type": "string"}, "True", "True"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["array", "string"]}, "['a']", "['a']"),
        ({"type": ["string", "null"]}, "None of it", "None of it"),
        ({"type": ["string", "null"]}, " null    ", None),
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
    parameters = {"properties": {"key": schema}, "$defs": {"word": {"type": "string"}}}
    values = UnquotedArguments(parameters)
    assert values.as_json("key", text) == json.dumps(value)
    call = f"<function=f><parameter=key>\n{text}\n</parameter></function>"
    config = ParserConfig(None, TOOL_FORMATS["qwen3_coder"], {"f": Signature(parameters)})
    assert parse(call, config)[2] == [("f", {"key": value})]


def test_a_value_that_is_not_listed_is_typed_by_additional_properties():
    assert UnquotedArguments({"additionalProperties": {"type": "string"}}).as_json("key", "12") == '"12"'


CONFIGS = {name: ParserConfig(TAGS, known, SIGNATURES, True) for name, known in TOOL_FORMATS.items()}
CONFIGS["gemma4"] = replace(CONFIGS["gemma4"], output_format="gemma4")
CONFIGS["harmony"] = HARMONY
JSON_FORMATS = [
    name for name in CONFIGS if "{}" in CONFIGS[name].tool_format.write("f", {}) and name != "gemma4"
]


def with_arguments(name, arguments):
    return CONFIGS[name].tool_format.write("f", {}).replace("{}", arguments)


@pytest.mark.parametrize("name", JSON_FORMATS)
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"a": "one\ntwo\tthree\\n\x1b"}', {"a": "one\ntwo\tthree\n\x1b"}),
        ('{"a": [1, 2,], "n": 1,\n}', {"a": [1, 2], "n": 1}),
        ("{'a': 'say \"it\\'s\"', n: [True, False, None]}", {"a": 'say "it\'s"', "n": [True, False, None]}),
        (
            r'{"a": "\d+\.\"", "b": "C:\users\xy", "c": "\u00e9\\"}',
            {"a": '\\d+\\."', "b": r"C:\users\xy", "c": "é\\"},
        ),
        (r'{"a": "C:\dir\new"}', None),
        (r'{"a": "\bword\s"}', None),
        (r'{"a": "\x1b[0m"}', None),
        ('{"a": "say "hi" now"}', None),
        ('{"a": "x" "n": 1}', None),
        ('{"n": 1,000}', None),
        ('{"n": [1,,2]}', None),
        ('{"a": yes}', None),
        ("{...}", None),
    ],
)
def test_sloppy_json_is_mended_only_if_it_has_one_reading(name, written, meant):
    assert parse(with_arguments(name, written), CONFIGS[name])[2] == ([("f", meant)] if meant else [])


def random_text(generator):
    characters = [
        "a",
        "b c",
        "\n",
        "\n",
        " ",
        '"',
        "'",
        "\\",
        "{",
        "}",
        "]",
        ",",
        "<",
        "é😀",
        "\t",
        "\0",
        "null",
        "1",
    ]
    return "".join(generator.choices(characters, k=generator.randrange(9)))


def random_value(generator, depth):
    members = [random_value(generator, depth - 1) for _ in range(generator.randrange(3) if depth else 0)]
    by_key = {f"k{index}": member for index, member in enumerate(members)}
    return generator.choice([None, True, -1.5e-9, 10**25, f"s{random_text(generator)}", members, by_key])


@pytest.mark.parametrize("name", CONFIGS)
def test_random_calls_stream_as_they_read_whole_even_if_cut_or_damaged(name):
    """`parse` compares the events of every chunking, and of a stream with those of a whole reply."""
    generator, config, failures = random.Random(name), CONFIGS[name], 0
    for _ in range(25):
        calls = [
            ("f", {"a": random_text(generator), "other": random_value(generator, depth=2)})
            for _ in range(generator.randint(1, 2))
        ]
        text = (NEXT if name == "harmony" else "\n").join(config.tool_format.write(*call) for call in calls)
        assert parse(text, config) == ("", "", calls)
        cut = generator.randrange(len(text))
        found = parse(text[:cut], config)[2]
        assert found == calls[: len(found)]
        parse(text[:cut] + generator.choice(["", '"', "}", "<", "\\"]) + text[cut + 1 :], config)
        failures += BlockEnd(is_complete=False) in events_of(text[:cut], replace(config, streams=True))
    assert failures > 5


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("schema", [{"type": "string"}, {"type": ["string", "null"]}, {}])
def test_a_long_string_is_passed_on_as_it_is_written(name, schema):
    signatures = {"f": Signature({"properties": {"a": schema}})}
    parser = create_parser(replace(CONFIGS[name], signatures=signatures, streams=True))
    parser.add(CONFIGS[name].tool_format.write("f", {"a": 'Line "one"\nand§'}).partition("§")[0])
    start, arguments = join_deltas(parser.reply.events)
    assert (start.name, arguments) == ("f", ToolArgumentsDelta(r'{"a": "Line \"one\"\nand'))


def test_a_call_that_is_only_sketched_in_reasoning_does_not_end_a_stream():
    sketch = with_arguments("hermes", '{"a": ...}')
    events = events_of(f"<think>{sketch}</think>Yes", replace(CONFIGS["hermes"], streams=True))
    assert events == [ReasoningDelta(sketch), TextDelta("Yes")]


def test_text_reasoning_and_calls_keep_their_order():
    tags = ReasoningSpec(*gemma4.REASONING_TAGS, is_open=False)
    config = ParserConfig(tags, gemma4.GEMMA4, SIGNATURES, True, output_format="gemma4", streams=True)
    call = [BlockStart("tool_call", "f"), ToolArgumentsDelta('{"n": 1}'), BlockEnd()]
    text = "A <<|tool_call>call:f{n:1}<tool_call|>B<|channel>thought\nC<channel|>D"
    assert events_of(text, config) == [
        TextDelta("A <"),
        *call,
        TextDelta("\nB"),
        ReasoningDelta("C"),
        TextDelta("D"),
    ]


def work_of(text, config):
    """Counts function calls, and the characters that they return. Unlike time, this is exact."""
    work = 0

    def count(frame, kind, argument):
        nonlocal work
        work += 1 + (len(argument) if kind == "return" and isinstance(argument, str) else 0)

    parser = create_parser(config)
    sys.setprofile(count)
    try:
        for start in range(0, len(text), 4):
            parser.add(text[start : start + 4])
        parser.add("", is_last=True)
    finally:
        sys.setprofile(None)
    return work


@pytest.mark.parametrize("name", CONFIGS)
def test_the_work_of_parsing_is_linear_in_the_reply(name):
    config = replace(CONFIGS[name], streams=True)
    call = config.tool_format.write("f", {"a": "§", "n": 1})
    for piece in ("word\n", " ", "<parameter=z> </function> ", "\\\\"):
        short, long = (work_of(call.replace("§", piece * count), config) for count in (100, 400))
        assert long < 4.2 * short
    for piece in (call, call[:20], " "):
        assert work_of(piece * 80, config) < 4.2 * work_of(piece * 20, config)
