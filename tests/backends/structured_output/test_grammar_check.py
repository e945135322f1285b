"""Grammars are compiled in warm child processes, and a child that fails is replaced."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from backends.structured_output import grammar_check
from backends.structured_output.grammar_check import GrammarCheck, GrammarChecker
from backends.structured_output.grammars import GrammarError
from loaders.errors import GpuloomError
from tests.support.daemon import checkout_environment
from tests.support.serving import wait_for


def literal(text):
    return GrammarCheck(f'start: "{text}"', vocab_size=4)


@pytest.fixture
def children(monkeypatch):
    """Lists every child that a checker has started."""
    started, start_child = [], grammar_check.start_child

    def recording_start(*arguments, **options):
        started.append(start_child(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(grammar_check, "start_child", recording_start)
    return started


def test_one_child_checks_forty_grammars_and_ends_with_its_checker(children):
    checker = GrammarChecker()
    for index in range(20):
        assert checker.for_caller(str(index)).check(literal(index)) == f'start: "{index}"'
        with pytest.raises(GrammarError, match=f'unknown name: "missing{index}"'):
            checker.check(GrammarCheck(f"start: missing{index}"))
    (child,) = children
    assert child.wait(0) is None
    del checker
    assert child.wait(30) == 0


def test_results_are_cached_for_each_caller(monkeypatch):
    sent, frame = [], grammar_check.frame
    monkeypatch.setattr(grammar_check, "frame", lambda check: sent.append(check) or frame(check))
    checker = GrammarChecker()
    for caller, checks in (("ann", 1), ("ann", 1), ("bo", 2), ("ann", 2)):
        checker.for_caller(caller).check(literal("a"))
        assert len(sent) == checks


def test_a_grammar_that_overflows_the_stack_ends_only_the_child(children):
    checker = GrammarChecker()
    chain = "\n".join(f'r{index}: "a" r{index + 1}' for index in range(20_000))
    with pytest.raises(GrammarError, match="nested too deeply"):
        checker.check(GrammarCheck(f'start: r0\n{chain}\nr20000: "a"'))
    assert checker.check(literal("a")) and len(children) == 2


def test_a_child_that_dies_while_idle_fails_no_check(children):
    checker = GrammarChecker()
    checker.check(literal("a"))
    os.kill(children[0].pid, signal.SIGKILL)
    assert children[0].wait(30) == -signal.SIGKILL
    assert checker.check(literal("b")) and len(children) == 2


def test_a_child_that_hangs_is_killed_and_replaced(children, monkeypatch):
    checker = GrammarChecker()
    checker.check(literal("a"))
    os.kill(children[0].pid, signal.SIGSTOP)
    with monkeypatch.context() as patch, pytest.raises(GpuloomError, match="timed out"):
        patch.setattr(grammar_check, "_TIMEOUT_S", 0.1)
        checker.check(literal("b"))
    assert children[0].wait(30) == -signal.SIGKILL
    assert checker.check(literal("b")) and len(children) == 2


def test_a_child_ends_when_its_parent_is_killed():
    program = (
        f"from {grammar_check.__name__} import *; checker = GrammarChecker(); "
        "print(checker.check(GrammarCheck('start: /a/')), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], env=checkout_environment(), **pipes) as parent:
        assert parent.stdout.readline() == b"start: /a/\n"
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended, 30)


def test_a_failure_of_the_checker_is_not_blamed_on_the_grammar():
    token_outside_the_vocabulary = ((10_000, b"<x>"),)
    with pytest.raises(GpuloomError, match="checks grammars failed: IndexError"):
        GrammarChecker().check(GrammarCheck('start: "a"', False, 4, token_outside_the_vocabulary))
