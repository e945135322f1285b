import pytest

from backends.structured_output.constraint import ConstraintError


def test_a_string_is_held_back_and_then_banned_where_it_began(smol):
    output = smol.ids("I", " am", " very", " SO", "RR", "Y")
    constraint = smol.constraint(banned_strings=["very sorry"])
    reviews = [constraint.review(output[:count], finished=False) for count in range(1, 7)]
    assert reviews == [(1, 1), (2, 2), (3, 2), (4, 2), (5, 2), (2, 2)]
    mask = constraint.token_mask(output[:2])
    assert output[2] not in mask and len(mask.ids()) == smol.size - 1
    assert constraint.token_mask([*output[:2], output[0]]) is None


def test_a_near_miss_is_released(smol):
    constraint = smol.constraint(banned_strings=["very sorry"])
    assert constraint.review(smol.ids(" very"), finished=False) == (1, 0)
    assert constraint.review(smol.ids(" very", " good"), finished=False) == (2, 2)
    assert constraint.review(smol.ids(" very", " good", " very"), finished=True) == (3, 3)


def test_a_character_may_be_split_across_tokens(engine):
    output = engine.ids("1", b"\xc3", b"\x89", b"\xf0", b"\x9f", b"\xa6", b"\x99")
    constraint = engine.constraint(banned_strings=["é🦙"])
    reviews = [constraint.review(output[:count], finished=False) for count in range(1, 8)]
    assert reviews == [*((count, 1) for count in range(1, 7)), (1, 1)]


@pytest.mark.parametrize("grammar", ["", "start: /[abABÉéß ]{30}/"])
def test_no_banned_string_gets_out(engine, grammar):
    banned = ["aab", "B A", "abab", "éa", "bÉ", "ssb", "bbb"]
    among = engine.ids("a", "b", "A", "B", "ab", " a", " b", "ba", "é", "ß", b"\xc3", b"\x89")
    for seed in range(12):
        text = engine.text(among=among, seed=seed, max_tokens=70, grammar=grammar, banned_strings=banned)
        assert len(text) > 30
        assert not [string for string in banned if string.casefold() in text.casefold()]


def test_a_letter_that_most_tokens_hold_can_be_banned(smol):
    text = smol.text(max_tokens=300, stops=[], banned_strings=list("eatoins"))
    assert len(text) > 300
    assert not set(text.lower()) & set("eatoins")


def test_where_the_grammar_forces_the_first_token_a_later_one_is_banned(smol):
    grammar = 'start: "I am " ("sad" | "happy")'
    text = smol.text(
        smol.ids("I", " am", " sad"), among=smol.ids(" happy"), grammar=grammar, banned_strings=["am s"]
    )
    assert text == "I am happy$"


def test_a_forced_banned_string_is_an_error(smol):
    with pytest.raises(ConstraintError, match="no way around the banned string 'am sad'"):
        smol.write(grammar='start: "I am sad"', banned_strings=["am sad"])


@pytest.mark.parametrize("seed", range(4))
def test_the_one_way_out_is_found(smol, seed):
    banned = [f"{number:03b}" for number in range(8) if number != 5]
    assert smol.text(grammar="start: /[01]{3}/", banned_strings=banned, seed=seed) == "101$"


def test_rollbacks_are_bounded(smol):
    banned = [f"{number:03}" for number in range(1000)]
    with pytest.raises(ConstraintError, match="keeps writing banned strings"):
        smol.write(grammar="start: /[0-9]{3}/", banned_strings=banned)


def test_a_stop_token_is_no_text(smol):
    assert smol.text(smol.ids("a", "b"), stops=smol.ids("b"), banned_strings=["ab"]) == "a$"
