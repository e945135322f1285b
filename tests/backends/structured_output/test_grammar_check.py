"""A grammar is compiled in a child process, and each checker remembers its own results."""

import pytest

from backends.structured_output import grammar_check
from backends.structured_output.grammar_check import GrammarCheck, GrammarChecker
from backends.structured_output.grammars import GrammarError
from loaders.errors import GpuloomError


def test_a_checker_starts_one_child_for_each_grammar(monkeypatch):
    started, start_child = [], grammar_check.start_child

    def counting_start(*arguments, **options):
        started.append(arguments)
        return start_child(*arguments, **options)

    monkeypatch.setattr(grammar_check, "start_child", counting_start)
    checker = GrammarChecker()
    for _ in range(2):
        assert checker.check(GrammarCheck('start: "a"', vocab_size=4)) == 'start: "a"'
        with pytest.raises(GrammarError, match="unknown name"):
            checker.check(GrammarCheck("start: missing"))
    assert len(started) == 2


def test_a_grammar_that_overflows_the_stack_ends_only_the_child():
    chain = "\n".join(f'r{index}: "a" r{index + 1}' for index in range(20_000))
    with pytest.raises(GrammarError, match="nested too deeply"):
        GrammarChecker().check(GrammarCheck(f'start: r0\n{chain}\nr20000: "a"'))


def test_a_failure_of_the_checker_is_not_blamed_on_the_grammar():
    token_outside_the_vocabulary = ((10_000, b"<x>"),)
    with pytest.raises(GpuloomError, match="checks grammars failed: IndexError"):
        GrammarChecker().check(GrammarCheck('start: "a"', False, 4, token_outside_the_vocabulary))
