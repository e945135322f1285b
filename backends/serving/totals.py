"""What a model has done since the daemon started. Only the event loop touches it, so it needs no lock."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

LoadOutcome = Literal["succeeded", "failed", "cancelled"]

_FIRST_TOKEN_BOUNDS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0)
_TOKEN_GAP_BOUNDS_S = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)


class Histogram:
    """A histogram."""

    def __init__(self, bounds_s: tuple[float, ...]) -> None:
        self.bounds_s = bounds_s
        self.counts = [0] * (len(bounds_s) + 1)  # up to and including each bound, and then past the last
        self.sum_s = 0.0

    def add(self, elapsed_s: float, count: int = 1) -> None:
        """Adds `count` equal durations that took `elapsed_s` in all."""
        self.counts[bisect_left(self.bounds_s, elapsed_s / count)] += count
        self.sum_s += elapsed_s


@dataclass(eq=False, slots=True)
class ModelTotals:
    """Counters that only rise. They belong to a model's id, so they outlive workers, swaps and reloads."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    restarts: int = 0
    loads: Counter[LoadOutcome] = field(default_factory=Counter)
    time_to_first_token: Histogram = field(default_factory=partial(Histogram, _FIRST_TOKEN_BOUNDS_S))
    inter_token_latency: Histogram = field(default_factory=partial(Histogram, _TOKEN_GAP_BOUNDS_S))

    @contextmanager
    def counting_load(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.loads["cancelled" if isinstance(error, asyncio.CancelledError) else "failed"] += 1
            raise
        self.loads["succeeded"] += 1
