import json
import random
import re

import pytest

from endpoints.openai.responses.lark_regex import LarkError, lark_to_regex
from endpoints.openai.responses.tools import CustomInputReader

SUMS = r"""
// A comment, and an alternative on a line of its own.
?start: term (" " OP " " term)* -> sum
    | "none"i
term.2: ["-"] NUMBER | "(" NAME~1..3 ")" | /x\/y/ "\n"{2} | "a.b"
OP: "+" | "*"
NAME: "a".."c"
%import common.INT -> NUMBER
"""


def read(pieces):
    reader = CustomInputReader()
    return [*map(reader.add, pieces), reader.finish()]


def test_any_chunking_of_the_arguments_gives_the_text():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices('a "\\\n/u{}é😀\x00', k=rng.randrange(12)))
        arguments = json.dumps(
            {"input": text, "more": "x"}, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1])
        )
        cuts = sorted(rng.sample(range(len(arguments)), rng.randrange(len(arguments))))
        *streamed, last = read(
            arguments[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)
        )
        assert ("".join(streamed), last) == (text, "")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ("{}", ""),
        ('{"input": 1}', '{"input": 1}'),
        ('{"a": "1", "b": "2"}', '{"a": "1", "b": "2"}'),
        (r'{"input": "\ud83d\u0041\ud83d"}', "?A?"),
    ],
)
def test_arguments_of_another_form(arguments, text):
    assert "".join(read(arguments)) == "".join(read([arguments])) == text


def test_a_grammar_becomes_a_regex_of_the_same_language():
    regex = re.compile(lark_to_regex(SUMS, 1000))
    good = ["1", "-12 + (abc) * 3", "NoNe", "x/y\n\n", "a.b"]
    bad = ["", "1 +", "(abca)", "(d)", "--1", "x/y\n", "axb", "1 + none"]
    assert [text for text in good + bad if regex.fullmatch(text)] == good


@pytest.mark.parametrize(
    ("grammar", "problem"),
    [
        ('start: "(" inner ")"\ninner: start?', "'start' is recursive"),
        ("start: other", "'other' is not a rule"),
        ('start: "a"\n%ignore " "', "neither a rule nor an import"),
        ("%import python.NAME", "cannot be imported"),
        ('start: ("a"', "not closed"),
        ('start: "a', "not a string"),
        ('start: "a"~', "not a number of repetitions"),
        ("start: " + "(" * 500, "nested"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "a"', "expand"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused(grammar, problem):
    with pytest.raises(LarkError, match=problem):
        lark_to_regex(grammar, 1000)


def test_a_damaged_grammar_raises_no_other_error():
    rng, refused = random.Random(0), 0
    for _ in range(1000):
        start = rng.randrange(len(SUMS))
        try:
            lark_to_regex(SUMS[:start] + rng.choice('"/|(\n?') + SUMS[start + rng.randrange(9) :], 1000)
        except LarkError:
            refused += 1
    assert 100 < refused < 1000
