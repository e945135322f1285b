"""Guessing goes on while it saves time, and otherwise costs next to nothing."""

import random

import pytest

from backends.speculation.payoff import Payoff


def simulate(payoff, steps, cost, acceptance, seed=0):
    """Tokens per plain step's time, and the share of steps that guessed."""
    generator, tokens, elapsed, guessing = random.Random(seed), 0, 0.0, 0
    for _ in range(steps):
        if payoff.wants_guesses:
            gained = 1 + next((n for n in range(4) if generator.random() >= acceptance), 4)
            payoff.record_guessing(cost, gained)
            tokens, elapsed, guessing = tokens + gained, elapsed + cost, guessing + 1
        else:
            payoff.record_plain(1.0)
            tokens, elapsed = tokens + 1, elapsed + 1
    return tokens / elapsed, guessing / steps


def test_it_keeps_guessing_where_that_pays():
    speed, share = simulate(Payoff(), 5000, cost=1.8, acceptance=0.7)
    assert share > 0.95 and speed > 1.45


@pytest.mark.parametrize(("cost", "acceptance"), [(1.8, 0.0), (1.8, 0.2), (6.0, 0.9)])
def test_it_backs_off_where_that_does_not(cost, acceptance):
    speed, share = simulate(Payoff(), 20_000, cost, acceptance)
    assert share < 0.03 and speed > 0.985


def test_it_starts_again_when_the_text_becomes_easier():
    payoff = Payoff()
    simulate(payoff, 10_000, cost=1.8, acceptance=0.0)
    assert simulate(payoff, 5000, cost=1.8, acceptance=0.9)[1] > 0.75
