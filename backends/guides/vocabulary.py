"""A model's tokens, in the forms that guides look them up in."""

import re
from itertools import accumulate

import numpy
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from loaders.text.tokenizer import Tokenizer

Mask = NDArray[numpy.bool_]

_MARKER = b"\xff"  # in no UTF-8 text, so llguidance puts it before special tokens


class Vocabulary:
    """Never changed once built, so threads may share it.

    Which tokens end a sequence differs by request. llguidance is therefore given an end token of its own,
    `end_id`, one past the model's ids.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.size = self.end_id = size
        self.special_ids = frozenset(token_id for token_id in tokenizer.special_ids if token_id < size)
        self.pieces = [tokenizer.piece(token_id) for token_id in range(size)]
        self.texts = [b"" if index in self.special_ids else piece for index, piece in enumerate(self.pieces)]
        self.spaced: Mask = numpy.array([text.startswith(b" ") for text in self.texts])
        self.line_breaks: Mask = numpy.array([set(text) == set(b"\n") for text in self.texts])
        self._tokenizer = tokenizer
        self._ids = {text: token_id for token_id, text in enumerate(self.texts) if text}
        self._longest_bytes = max(map(len, self.texts))
        folded = [text.decode(errors="replace").casefold().encode() + _MARKER for text in self.texts]
        self._folded = b"".join(folded)
        self._folded_ends = numpy.array(list(accumulate(map(len, folded))))
        self.for_matchers = LLTokenizer(TokenizerWrapper(_Source(self)))

    def mask(self, token_ids: list[int]) -> Mask:
        mask = numpy.zeros(self.size, numpy.bool_)
        mask[token_ids] = True
        return mask

    def holding(self, folded: str) -> NDArray[numpy.intp]:
        """The ids of the tokens that hold all of a case-folded string."""
        starts = [match.start() for match in re.finditer(re.escape(folded.encode()), self._folded)]
        return numpy.searchsorted(self._folded_ends, starts, side="right")

    def beginning(self, text: bytes) -> list[int]:
        """The ids of the plain tokens that `text` begins with, longest first."""
        lengths = range(min(len(text), self._longest_bytes), 0, -1)
        return [self._ids[text[:length]] for length in lengths if text[:length] in self._ids]

    def spell(self, text: bytes, *, read_special: bool = False) -> list[int]:
        """Tokens that read exactly as `text` in the middle of an output, as far as there are any."""
        # A tokenizer may put a space in front, which a line break then takes, or may normalize the text.
        for lead in ("", "\n"):
            readable = lead + text.decode(errors="replace")
            ids = self._tokenizer.encode(readable, add_bos=False, read_special=read_special)
            first, missing_bytes = len(ids), len(text)
            while first and missing_bytes > 0 and ids[first - 1] < self.size:
                first -= 1
                missing_bytes -= len(self.pieces[ids[first]])
            if b"".join(self.pieces[token_id] for token_id in ids[first:]) == text:
                return ids[first:]
        ids, start = [], 0
        while choices := self.beginning(text[start : start + self._longest_bytes]):
            ids.append(choices[0])
            start += len(self.pieces[choices[0]])
        return ids


class _Source:
    """What llguidance reads a tokenizer from."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = vocabulary.end_id
        self.tokens = [b"" if piece.startswith(_MARKER) else piece for piece in vocabulary.pieces]
        self.tokens.append(b"<|end of grammar|>")
        self.special_token_ids = [*vocabulary.special_ids, vocabulary.end_id]
        self._vocabulary = vocabulary

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.spell(text)
