"""Guesses that a sequence goes on as it did when its last tokens came before."""

from array import array

from backends.engine.sequence import Sequence


class NgramGuesser:
    def __init__(self, least_match: int) -> None:
        self._match_sizes = (4 * least_match, 2 * least_match, least_match)

    def is_promising(self, sequence: Sequence) -> bool:
        return _after_last_match(sequence.tokens, self._match_sizes[-1]) is not None

    def guess(self, wanted: list[tuple[Sequence, int]]) -> tuple[dict[int, list[int]], bool]:
        guesses = {}
        for sequence, count in wanted:
            matches = (_after_last_match(sequence.tokens, size) for size in self._match_sizes)
            if start := next(filter(None, matches), None):
                following = sequence.tokens[start : start + count].tolist()
                guesses[sequence.id] = (following * count)[:count]  # a match near the end is a loop
        return guesses, bool(guesses)


def _after_last_match(tokens: "array[int]", size: int) -> int | None:
    data, width = tokens.tobytes(), tokens.itemsize
    ending, stop = data[-size * width :], len(data) - width
    while (found := data.rfind(ending, 0, stop)) >= 0:
        if found % width == 0:
            return found // width + size
        stop = found + len(ending) - 1
    return None
