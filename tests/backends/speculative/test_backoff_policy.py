"""Drafting continues while it saves time, and otherwise costs next to nothing."""

import random

import pytest

from backends.speculative.speculator import BackoffPolicy


def simulate(policy, steps, cost, acceptance, seed=0):
    """Returns the tokens per plain step's duration, and the fraction of steps with drafts."""
    generator, tokens, elapsed, drafting = random.Random(seed), 0, 0.0, 0
    for _ in range(steps):
        if policy.wants_drafts:
            gained = 1 + next((n for n in range(4) if generator.random() >= acceptance), 4)
            policy.record_drafted(cost, gained)
            tokens, elapsed, drafting = tokens + gained, elapsed + cost, drafting + 1
        else:
            policy.record_plain(1.0)
            tokens, elapsed = tokens + 1, elapsed + 1
    return tokens / elapsed, drafting / steps


def test_it_keeps_drafting_where_that_pays():
    speed, fraction = simulate(BackoffPolicy(), 5000, cost=1.8, acceptance=0.7)
    assert fraction > 0.95 and speed > 1.45


@pytest.mark.parametrize(("cost", "acceptance"), [(1.8, 0.0), (1.8, 0.2), (6.0, 0.9)])
def test_it_backs_off_where_that_does_not(cost, acceptance):
    speed, fraction = simulate(BackoffPolicy(), 20_000, cost, acceptance)
    assert fraction < 0.03 and speed > 0.985


def test_it_starts_again_when_the_text_becomes_easier():
    policy = BackoffPolicy()
    simulate(policy, 10_000, cost=1.8, acceptance=0.0)
    assert simulate(policy, 5000, cost=1.8, acceptance=0.9)[1] > 0.75
