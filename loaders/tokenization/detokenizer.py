"""Incremental detokenization, and stop string matching on the resulting stream of text."""

import codecs
from collections.abc import Iterable

from loaders.tokenization.tokenizer import Tokenizer


class Detokenizer:
    """Emits only whole characters, in constant time per token. Invalid UTF-8 becomes U+FFFD.

    `hidden_ids` are skipped. `opens_text` drops the space that SentencePiece puts before the first word.
    Without it, the tokens continue an earlier text, so that space is real.
    """

    __slots__ = ("_drops_space", "_hidden_ids", "_incomplete", "_pieces")

    def __init__(self, tokenizer: Tokenizer, *, hidden_ids: frozenset[int], opens_text: bool) -> None:
        self._pieces = tokenizer.pieces
        self._hidden_ids = hidden_ids
        self._drops_space = opens_text and tokenizer.adds_prefix_space
        self._incomplete = b""  # at most three bytes

    def add(self, token_id: int) -> str:
        if token_id >= len(self._pieces) or token_id in self._hidden_ids:
            return ""
        data = self._incomplete + self._pieces[token_id]
        if self._drops_space and data:
            data = data.removeprefix(b" ")
            self._drops_space = False
        text, used_bytes = codecs.utf_8_decode(data, "replace", False)
        self._incomplete = data[used_bytes:]
        return text

    def finish(self) -> str:
        """Flushes the bytes of an incomplete last character."""
        data, self._incomplete = self._incomplete, b""
        return data.decode(errors="replace")


class StopStrings:
    """Withholds the longest suffix that could still become a stop string, so no part of one is streamed."""

    __slots__ = ("_by_first_character", "_held", "_stops", "found")

    def __init__(self, stops: Iterable[str]) -> None:
        self.found = False
        self._held = ""
        self._stops = [stop for stop in stops if stop]
        self._by_first_character: dict[str, list[str]] = {}
        for stop in self._stops:
            self._by_first_character.setdefault(stop[0], []).append(stop)

    def add(self, text: str, *, may_stop: bool = True) -> str:
        """Returns the text that is safe to send. Without `may_stop`, a match that ends here is ignored."""
        earlier = len(self._held)
        text = self._held + text
        if may_stop:
            starts = [text.find(stop, max(0, earlier - len(stop) + 1)) for stop in self._stops]
            if max(starts, default=-1) >= 0:
                self.found = True
                self._held = ""
                return text[: min(start for start in starts if start >= 0)]
        safe = self._start_of_possible_stop(text)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """Releases the withheld text at the end of the stream."""
        held, self._held = self._held, ""
        return held

    def _start_of_possible_stop(self, text: str) -> int:
        for start, character in enumerate(text):
            if stops := self._by_first_character.get(character):
                tail = text[start:]
                if any(len(stop) > len(tail) and stop.startswith(tail) for stop in stops):
                    return start
        return len(text)
