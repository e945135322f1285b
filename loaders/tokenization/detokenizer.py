"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Iterable

from loaders.tokenization.tokenizer import Tokenizer


class Detokenizer:
    """Gives whole characters only, at a constant cost per token. Bytes that form no character read as U+FFFD.

    `hidden_ids` read as nothing. With `opens_text`, the space that SentencePiece puts before a text's
    first word is dropped; without it, the tokens continue an earlier text and that space is real.
    """

    __slots__ = ("_drops_space", "_hidden_ids", "_pieces", "_unfinished")

    def __init__(self, tokenizer: Tokenizer, *, hidden_ids: frozenset[int], opens_text: bool) -> None:
        self._pieces = tokenizer.pieces
        self._hidden_ids = hidden_ids
        self._drops_space = opens_text and tokenizer.adds_prefix_space
        self._unfinished = b""  # at most three bytes

    def add(self, token_id: int) -> str:
        if token_id >= len(self._pieces) or token_id in self._hidden_ids:
            return ""
        data = self._unfinished + self._pieces[token_id]
        if self._drops_space and data:
            data = data.removeprefix(b" ")
            self._drops_space = False
        text, used_bytes = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used_bytes:]
        return text

    def finish(self) -> str:
        """What remains of a character that the last token left unfinished."""
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")


class StopStrings:
    """Holds back the longest tail of the text that could still grow into a stop string."""

    __slots__ = ("_by_first_character", "_held", "_stops", "found")

    def __init__(self, stops: Iterable[str]) -> None:
        self.found = False
        self._held = ""
        self._stops = [stop for stop in stops if stop]
        self._by_first_character: dict[str, list[str]] = {}
        for stop in self._stops:
            self._by_first_character.setdefault(stop[0], []).append(stop)

    def add(self, text: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to send. Without `may_stop`, a stop string that ends in `text` passes."""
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
        """Release a near miss, now that no more text will come."""
        held, self._held = self._held, ""
        return held

    def _start_of_possible_stop(self, text: str) -> int:
        for start, character in enumerate(text):
            if stops := self._by_first_character.get(character):
                tail = text[start:]
                if any(len(stop) > len(tail) and stop.startswith(tail) for stop in stops):
                    return start
        return len(text)
