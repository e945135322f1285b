"""Divides whole things, such as heads, channels and layers, in given proportions."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import lcm

from loaders.models.shard import Span

_PREFERRED_ALIGNMENT = 64  # matmul kernels are fastest on whole tiles


def split_aligned(size: int, proportions: Sequence[float], alignment: int) -> list[Span]:
    """Inner edges are multiples of `alignment`, and of the preferred alignment where the size allows."""
    unit = lcm(alignment, _PREFERRED_ALIGNMENT)
    while size // unit < len(proportions) and unit > alignment:
        unit //= 2
    starts = [unit * span.start for span in split_span(Span(0, max(1, size // unit)), proportions)]
    return [Span(start, stop) for start, stop in pairwise([*starts, size])]


def split_span(span: Span, proportions: Sequence[float]) -> list[Span]:
    edges = accumulate(apportion(span.size, proportions), initial=span.start)
    return [Span(start, stop) for start, stop in pairwise(edges)]


def apportion(count: int, proportions: Sequence[float]) -> list[int]:
    """Divides `count` items into non-empty parts, maximizing the smallest proportion per item.

    If the proportions are free bytes, this leaves the most memory on the fullest device.
    """
    assert count >= len(proportions)
    proportions = [max(proportion, 1) for proportion in proportions]
    scale = (count - len(proportions)) / sum(proportions)
    parts = [max(1, int(proportion * scale)) for proportion in proportions]
    after_one_more = [proportion / (part + 1) for proportion, part in zip(proportions, parts, strict=True)]
    for _ in range(count - sum(parts)):
        index = after_one_more.index(max(after_one_more))
        parts[index] += 1
        after_one_more[index] = proportions[index] / (parts[index] + 1)
    return parts


def partition(sizes: Sequence[int], proportions: Sequence[int], last_start: int) -> list[Span]:
    """Divides items of unequal sizes into non-empty runs, minimizing the largest size per proportion.

    No run begins after the item `last_start`. The result is optimal unless some run is too small for the
    largest item.
    """
    assert last_start >= len(proportions) - 1
    proportions = [max(proportion, 1) for proportion in proportions]
    totals, largest = list(accumulate(sizes, initial=0)), max(proportions)

    def starts_within(level: int) -> list[int] | None:
        """`level` is what the run with the largest proportion may hold. The runs are filled from the end."""
        starts, stop = [], len(sizes)
        for index in reversed(range(len(proportions))):
            lowest = bisect_left(totals, totals[stop] - level * proportions[index] // largest)
            start = max(lowest, index)
            if start > min(stop - 1, last_start if index else 0):
                return None
            starts.append(stop := start)
        return starts[::-1]

    low, high = 0, totals[-1]
    while not (best := starts_within(high)):
        low, high = high, 2 * high
    while high - low > 1 + high // 10_000:
        middle = (low + high) // 2
        if starts := starts_within(middle):
            best, high = starts, middle
        else:
            low = middle
    return [Span(start, stop) for start, stop in pairwise([*best, len(sizes)])]
