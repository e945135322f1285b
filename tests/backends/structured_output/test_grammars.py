import json
import random
import re

import jsonschema
import pytest

from backends.protocol.requests import ConstraintSpec, Request
from backends.structured_output.constraint import ConstraintError
from backends.structured_output.grammars import json_expression, lark_from_gbnf, regex_expression

SCHEMA = {
    "type": "object",
    "properties": {
        "naïve 🦙": {"type": "string", "maxLength": 6},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 40}, "maxItems": 3},
        "kind": {"enum": ["日本", "<|im_end|>", "</s>", None]},
    },
    "required": ["naïve 🦙", "sizes", "kind"],
    "additionalProperties": False,
}


def pattern(text):
    return f"start: {regex_expression(text)}"


@pytest.mark.parametrize("opens_text", [False, True])
def test_random_tokens_make_valid_json(engine, opens_text):
    for seed in range(4):
        text = engine.text(grammar=f"start: {json_expression(SCHEMA)}", seed=seed, opens_text=opens_text)
        assert text.startswith("{") and text.endswith("}$")
        jsonschema.validate(json.loads(text[:-1]), SCHEMA)


def test_white_space_in_json_runs_out(smol):
    grammar = f"start: {json_expression({'type': 'object'})}"
    for blank in (" ", "\n"):
        assert smol.text(smol.ids("{", blank, blank), among=smol.ids("}"), grammar=grammar) == f"{{{blank}}}$"


@pytest.mark.parametrize("regex", [r" yes| no", r"Paris", r"\d{2}/\w\n", r"^é+$", r" ?a"])
@pytest.mark.parametrize("opens_text", [False, True])
def test_the_text_that_is_shown_matches(engine, regex, opens_text):
    for seed in range(4):
        text = engine.text(grammar=pattern(regex), seed=seed, opens_text=opens_text, among=[2])
        assert re.fullmatch(regex, text.removesuffix("$"), re.ASCII)


def test_a_reply_may_open_with_the_space_that_is_dropped(mistral):
    (paris,) = mistral.ids(" Paris")
    assert paris in mistral.constraint(grammar=pattern("[A-Za-z]+"), opens_text=True).token_mask([])
    assert paris not in mistral.constraint(grammar=pattern("[A-Za-z]+")).token_mask([])


def test_padding_and_special_tokens_are_no_text(mistral):
    mask = mistral.constraint(grammar=pattern("(?s:.)+")).token_mask([])
    assert len(ids := mask.ids()) > 31000 and ids[0] >= 3 and ids[-1] < 32000


def test_every_stop_id_waits_for_the_grammar(smol):
    one, comma = smol.ids("1", ",")
    stops = [0, 2, comma]
    constraint = smol.constraint(grammar=pattern("[1,]{2,3}"), stops=stops)
    assert set(stops).isdisjoint(constraint.token_mask([one]).ids())
    assert set(stops) <= set(constraint.token_mask([one, one]).ids())
    assert constraint.token_mask([one] * 3).ids() == stops


def test_forced_text_is_tokenized_around_a_stop_id(smol):
    assert smol.text(grammar='start: "hello world"', stops=smol.ids(" world")) == "hello world$"
    with pytest.raises(ConstraintError, match="rules out"):
        smol.write(grammar='start: "1"', stops=smol.ids("1"))


def test_a_grammar_may_name_special_tokens(smol):
    assert smol.write(grammar='start: <|im_start|> "1" <|im_end|>', stops=[0, 2]) == [1, *smol.ids("1"), 2]


@pytest.mark.parametrize("grammar", ["start: /1{3}|2{4}/", "start: a\na[max_tokens=9]: /1{3}|2{4}/"])
def test_an_output_may_be_rolled_back(smol, grammar):
    one, two = smol.ids("1", "2")
    constraint = smol.constraint(grammar=grammar)
    for output, following in ([one] * 3, [2]), ([one], [one]), ([two] * 3, [two]), ([], [one, two]):
        assert constraint.token_mask(output).ids() == following


def test_errors_are_for_the_client(smol):
    with pytest.raises(ConstraintError, match="unknown name"):
        smol.constraint(grammar="start: missing")
    with pytest.raises(ConstraintError, match="no token can follow"):
        smol.write(grammar="start: /[12]/ NEVER\nNEVER: /a/ & /b/")
    with pytest.raises(ConstraintError, match="rules out"):
        smol.constraint(grammar=pattern("1")).review(smol.ids("2"), finished=False)


LISTS = r"""
# Lists of lists
root ::= "[" ws (item ("," ws item)*)? "]"
item ::= root | [0-9]+ ws
ws ::= [ \t]?
"""


@pytest.mark.parametrize(
    ("gbnf", "text"),
    [
        ('root ::= [a-z]+ "s"', "glasses"),
        (r'root ::= "\u00e9\x41\\u0041" [\u3041-\u3093] "\U0001F999"', "éA\\u0041の🦙"),
        ('root ::= start myRule my-rule\nstart ::= .\nmyRule ::= "a"\nmy-rule ::= "/" | ', "\na/"),
        (LISTS, "[1, [], [22 ,3]]"),
    ],
)
def test_gbnf_means_what_it_does_in_llama_cpp(smol, gbnf, text):
    constraint, ids = smol.constraint(grammar=lark_from_gbnf(gbnf)), smol.tokenizer.encode(text)
    assert 2 in constraint.token_mask(ids)
    assert 2 not in constraint.token_mask([])


def test_choices_that_share_a_compiled_grammar_get_the_masks_that_they_would_alone(engine):
    items = {"anyOf": [{"type": "string", "maxLength": 6}, {"type": "integer", "multipleOf": 7}]}
    grammar = f"start: {json_expression({'type': 'array', 'items': items, 'minItems': 40})}"
    spec = ConstraintSpec(grammar, opens_text=True)
    request = Request([1], 99, stop_token_ids=frozenset([2]), constraint=spec)
    compiled, generator = engine.factory.compile(request), random.Random(0)
    choices = [(compiled.create(99), engine.factory.compile(request).create(99), []) for _ in range(4)]
    for _ in range(120):
        shared, alone, output = generator.choice(choices)
        if output and generator.random() < 0.2:
            output.pop()
        mask = shared.token_mask(output)
        assert mask == alone.token_mask(output)
        output.append(generator.choice(mask.ids()))
    assert len({tuple(output) for *_, output in choices}) == 4
