"""Dividing a range among shards in proportion to their weights."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import lcm

from loaders.models.shard import Span

PREFERRED_ALIGNMENT = 64  # matrix kernels are fastest on whole tiles


def apportion(count: int, weights: Sequence[float]) -> list[int]:
    """`count` items in parts of at least one each, so that the least weight per item is as large as can be.

    With bytes of room as weights, that is the division whose tightest part has the most room to spare.
    """
    assert count >= len(weights)
    weights = [max(weight, 1) for weight in weights]
    per_weight = (count - len(weights)) / sum(weights)
    parts = [max(1, int(weight * per_weight)) for weight in weights]
    after_one_more = [weight / (part + 1) for weight, part in zip(weights, parts, strict=True)]
    for _ in range(count - sum(parts)):
        taker = after_one_more.index(max(after_one_more))
        parts[taker] += 1
        after_one_more[taker] = weights[taker] / (parts[taker] + 1)
    return parts


def divide(whole: Span, weights: Sequence[float]) -> list[Span]:
    edges = accumulate(apportion(whole.size, weights), initial=whole.start)
    return [Span(start, stop) for start, stop in pairwise(edges)]


def divide_aligned(size: int, weights: Sequence[float], alignment: int) -> list[Span]:
    """Inner edges are multiples of `alignment`, and of the preferred alignment where the size allows."""
    block = lcm(alignment, PREFERRED_ALIGNMENT)
    while size // block < len(weights) and block > alignment:
        block //= 2
    starts = [block * span.start for span in divide(Span(0, max(1, size // block)), weights)]
    return [Span(start, stop) for start, stop in pairwise([*starts, size])]
