"""A model's tokens, indexed for the lookups that constraints need."""

import re
from collections.abc import Collection
from functools import lru_cache
from itertools import accumulate

import numpy
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from backends.structured_output.token_mask import TokenMask
from loaders.tokenization.tokenizer import Tokenizer

_MARKER = b"\xff"  # never occurs in UTF-8, so llguidance marks special tokens with it
_CACHED_TEXTS = 256


class Vocabulary:
    """It never changes once built, so threads may share it.

    Stop tokens differ by request, so llguidance gets its own end token, `end_id`, one past the model's ids.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.size = self.end_id = size
        self.adds_prefix_space = tokenizer.adds_prefix_space
        self.special_ids = frozenset(token_id for token_id in tokenizer.special_ids if token_id < size)
        self.pieces = [tokenizer.piece(token_id) for token_id in range(size)]
        self.texts = [b"" if index in self.special_ids else piece for index, piece in enumerate(self.pieces)]
        self.all_tokens = TokenMask.full(size)
        self.space_led = TokenMask.pack(numpy.array([text.startswith(b" ") for text in self.texts]))
        self.line_breaks = TokenMask.pack(numpy.array([set(text) == set(b"\n") for text in self.texts]))
        self._tokenizer = tokenizer
        self._ids = {text: token_id for token_id, text in enumerate(self.texts) if text}
        self._max_token_bytes = max(map(len, self.texts))
        folded = [text.decode(errors="replace").casefold().encode() + _MARKER for text in self.texts]
        self._folded = b"".join(folded)
        self._folded_ends = numpy.array(list(accumulate(map(len, folded))))
        self.llg_tokenizer = LLTokenizer(TokenizerWrapper(_TokenizerAdapter(self)))

    def mask(self, token_ids: Collection[int]) -> TokenMask:
        return TokenMask.of(token_ids, self.size)

    def ids_containing(self, folded: str) -> NDArray[numpy.intp]:
        """Returns the tokens whose text contains a case-folded string."""
        starts = [match.start() for match in re.finditer(re.escape(folded.encode()), self._folded)]
        return numpy.searchsorted(self._folded_ends, starts, side="right")

    def prefix_ids(self, text: bytes) -> list[int]:
        """Returns the non-special tokens that `text` starts with, longest first."""
        lengths = range(min(len(text), self._max_token_bytes), 0, -1)
        return [self._ids[text[:length]] for length in lengths if text[:length] in self._ids]

    def encode_exact(self, text: bytes, *, read_special: bool = False) -> list[int]:
        """Returns tokens that decode to exactly `text` in mid-output, or to as much of it as possible."""
        # A tokenizer may add a prefix space, which a leading line break absorbs, or may normalize the text.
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
        while choices := self.prefix_ids(text[start : start + self._max_token_bytes]):
            ids.append(choices[0])
            start += len(self.pieces[choices[0]])
        return ids


class _TokenizerAdapter:
    """Presents the vocabulary in the form that llguidance's TokenizerWrapper expects."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = vocabulary.end_id
        self.tokens = [b"" if piece.startswith(_MARKER) else piece for piece in vocabulary.pieces]
        self.tokens.append(b"<|end of grammar|>")
        self.special_token_ids = [*vocabulary.special_ids, vocabulary.end_id]
        # llguidance encodes forced text, such as an object's keys, again for each mask, and with the GIL.
        self._encode = lru_cache(_CACHED_TEXTS)(vocabulary.encode_exact)

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text)
