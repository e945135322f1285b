"""Finds a sequence's last tokens earlier in the sequence, in a time that does not depend on its length."""

from array import array

import numpy
from numpy.typing import NDArray

_HASHED_TOKENS = 32  # of a longer n-gram, the last ones
_MIN_SLOTS = 4096
_SLOTS_PER_TOKEN = 8  # A table that falls below this is built anew with twice as many.
_MULTIPLIERS = numpy.random.default_rng(0).integers(2**32, size=(_HASHED_TOKENS, 1), dtype=numpy.uint32) | 1


class NgramIndex:
    """A hash table with the end of the latest occurrence of each n-gram, for n-grams of a few sizes.

    A slot keeps only its newest entry, and a match is checked against the tokens. So a collision can hide a
    match, but it never makes a false one.
    """

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self._sizes = sizes
        distances = numpy.arange(min(max(sizes), _HASHED_TOKENS), 0, -1)
        self._multipliers = _MULTIPLIERS[: len(distances)] * (distances[:, None] <= sizes)
        self._ends = numpy.zeros(0, numpy.int32)
        self._indexed = 1  # The n-grams that end before this are in the table.

    def end_of_match(self, tokens: "array[int]") -> int | None:
        """Tries the sizes in order. `tokens` may only grow between calls."""
        length = len(tokens)
        if len(self._ends) < _SLOTS_PER_TOKEN * length:
            self._ends = numpy.zeros(max(_MIN_SLOTS, 2 * _SLOTS_PER_TOKEN * length), numpy.int32)
            self._indexed = 1
        slots = self._slots(tokens, self._indexed)
        self._ends[slots[:-1]] = numpy.arange(self._indexed, length)[:, None]
        self._indexed = length
        for size, end in zip(self._sizes, self._ends[slots[-1]].tolist(), strict=True):
            if end >= size and tokens[end - size : end] == tokens[-size:]:
                return int(end)
        return None

    def _slots(self, tokens: "array[int]", first_end: int) -> NDArray[numpy.uint64]:
        """Returns [ends, sizes], for the n-grams that end at `first_end` or later."""
        width = len(self._multipliers)
        padded = array("i", [0]) * (width - first_end) + tokens[max(0, first_end - width) :]
        shape, strides = (len(padded) - width + 1, width), (padded.itemsize,) * 2
        hashes = numpy.ndarray(shape, numpy.uint32, padded, strides=strides) @ self._multipliers
        slots: NDArray[numpy.uint64] = hashes * numpy.uint64(len(self._ends)) >> 32  # by the high bits
        return slots
