import pytest

from backends.protocol.requests import ReasoningSpec

DIGITS = "start: /[0-9]{2}/"


def thinking(is_open, **budget):
    return ReasoningSpec("<think>", "</think>", is_open, **budget)


def test_the_grammar_binds_what_follows_the_end_tag(engine):
    preferred = engine.ids("Well", "</", "think", ">", "\n", "\n", "4", "2")
    assert engine.text(preferred, grammar=DIGITS, reasoning=thinking(True)) == "Well</think>\n\n42$"
    constraint = engine.constraint(grammar=DIGITS, reasoning=thinking(True))
    assert [2 in constraint.token_mask(preferred[:count]) for count in range(9)] == [False] * 8 + [True]
    assert len(constraint.token_mask(preferred[:3]).ids()) == engine.size - 1
    assert preferred[5] not in constraint.token_mask(preferred[:6])


def test_the_model_may_open_its_reasoning_or_answer_at_once(smol):
    rules = {"grammar": DIGITS, "reasoning": thinking(False)}
    assert smol.text(smol.ids("4", "2"), **rules) == "42$"
    preferred = smol.ids("<", "think", ">", "Well", "</", "think", ">", "4", "2")
    assert smol.text(preferred, **rules) == "<think>Well</think>42$"
    assert smol.constraint(**rules).token_mask(preferred[:1]).ids() == preferred[1:2]


def test_an_answer_may_begin_like_the_start_tag(smol):
    rules = {"grammar": "start: /<[a-z]+>1/", "reasoning": thinking(False)}
    assert smol.text(smol.ids("<", "b", ">"), **rules) == "<b>1$"
    preferred = smol.ids("<", "think", ">", "</", "think", ">", "<", "b", ">")
    assert smol.text(preferred, **rules) == "<think></think><b>1$"
    constraint = smol.constraint(**rules)
    constraint.token_mask(preferred)
    assert 2 in constraint.token_mask(smol.ids("<", "b", ">", "1"))


def test_tags_may_be_special_tokens(smol):
    reasoning = ReasoningSpec("<|im_start|>", "<|endoftext|>", False)
    preferred = [1, *smol.ids("Well"), 0, *smol.ids("4", "2"), 2]
    assert smol.write(preferred, grammar=DIGITS, reasoning=reasoning) == preferred


def test_the_end_tags_token_cannot_begin_the_answer(smol):
    preferred = smol.ids("</", "think", ">.", "4", "2")
    assert (
        smol.text(preferred, among=smol.ids(">"), grammar=DIGITS, reasoning=thinking(True)) == "</think>42$"
    )


@pytest.mark.parametrize("budget_tokens", [0, 3])
@pytest.mark.parametrize("grammar", ["", "start: /[ab]{2}/"])
@pytest.mark.parametrize("is_open", [False, True])
def test_a_spent_budget_closes_the_reasoning(smol, budget_tokens, grammar, is_open):
    closing, start = smol.ids(" Enough", "</", "think", ">"), [] if is_open else smol.ids("<", "think", ">")
    reasoning = thinking(is_open, budget_tokens=budget_tokens, closing_ids=closing)
    rules = {"grammar": grammar, "reasoning": reasoning, "banned_strings": ["enough"]}
    text = smol.text(start, among=smol.ids("a"), max_tokens=16, **rules)
    assert text.removeprefix("<think>").startswith("a" * budget_tokens + " Enough</think>aa")
    assert text.endswith("$") == bool(grammar)


def test_the_budget_leaves_an_answer_alone(smol):
    reasoning = thinking(False, budget_tokens=1, closing_ids=smol.ids("</", "think", ">"))
    assert smol.text(among=smol.ids("a"), max_tokens=5, reasoning=reasoning) == "aaaaa"
