"""The interface that tokenizer.json and tokenizer.model are both loaded into."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from loaders.tokenization.tokenizer_config import AddedToken


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Encodes through the model's own library, and decodes through a table of each token's bytes.

    It is immutable, so threads may share it.
    """

    encode_raw: Callable[[str], list[int]]  # adds no BOS; releases the GIL
    encode_literally: Callable[[str], list[int]]  # the same, but encodes special tokens as plain text
    # Makes an `encode_raw` that knows these added tokens, by these ids, instead of the model's.
    encoder_with: Callable[[Mapping[int, AddedToken]], Callable[[str], list[int]]]
    added_tokens: Mapping[int, AddedToken] = field(repr=False)
    pieces: Sequence[bytes] = field(repr=False)  # each token's bytes in the middle of a text, by token id
    special_ids: frozenset[int] = field(repr=False)
    bos_id: int | None
    eos_id: int | None
    adds_bos: bool  # whether the model expects BOS in front of a plain text
    adds_prefix_space: bool  # whether a text's first token carries a space that is not part of the text

    @cached_property
    def line_break_ids(self) -> frozenset[int]:
        """The tokens that contain a newline. Scanning the vocabulary is too slow to do per request."""
        return frozenset(token_id for token_id, piece in enumerate(self.pieces) if b"\n" in piece)

    def encode(self, text: str, *, add_bos: bool | None = None, read_special: bool = True) -> list[int]:
        """Encodes `text`. A text that already starts with BOS does not get a second one."""
        ids = self.encode_raw(text)
        if not read_special and not self.special_ids.isdisjoint(ids):
            ids = self.encode_literally(text)
        return self.with_bos(ids, add_bos)

    def with_bos(self, ids: list[int], add_bos: bool | None) -> list[int]:
        """Puts BOS in front of `ids` if `add_bos` says so, or by default if the model expects it."""
        wants_bos = self.adds_bos if add_bos is None else add_bos
        if wants_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

    def token_id(self, text: str) -> int | None:
        """Returns the id of the single token for `text`, if there is one."""
        last_ids = self.encode_raw(text)[-1:]  # a prefix space may come first
        return next((token_id for token_id in last_ids if self.piece(token_id) == text.encode()), None)

    def piece(self, token_id: int) -> bytes:
        """Returns no bytes for the ids that pad a model's vocabulary beyond its tokenizer's."""
        return self.pieces[token_id] if token_id < len(self.pieces) else b""
