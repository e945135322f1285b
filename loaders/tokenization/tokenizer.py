"""What every kind of tokenizer offers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

_NEWLINE = ord("\n")


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Encodes through the model's own library, and decodes through a table of each token's bytes.

    It is never changed after loading, so threads may share it.
    """

    encode_exactly: Callable[[str], list[int]]  # adds no BOS; releases the GIL
    encode_literally: Callable[[str], list[int]]  # the same, but spells special tokens out as plain text
    pieces: Sequence[bytes] = field(repr=False)  # by token id, as each reads in the middle of a text
    special_ids: frozenset[int] = field(repr=False)
    bos_id: int | None
    eos_id: int | None
    adds_bos: bool  # whether the model expects BOS in front of a plain text
    adds_prefix_space: bool  # whether a text's first token carries a space that is not part of the text

    @cached_property
    def line_break_ids(self) -> frozenset[int]:
        """Kept, since a pass over a large vocabulary is too slow to repeat for each request."""
        return frozenset(token_id for token_id, piece in enumerate(self.pieces) if _NEWLINE in piece)

    def encode(self, text: str, *, add_bos: bool | None = None, read_special: bool = True) -> list[int]:
        """The ids of `text`. A text that opens with BOS itself gets no second one."""
        ids = self.encode_exactly(text)
        if not read_special and not self.special_ids.isdisjoint(ids):
            ids = self.encode_literally(text)
        wants_bos = self.adds_bos if add_bos is None else add_bos
        if wants_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

    def token_id(self, text: str) -> int | None:
        """The token that spells all of `text`, if the tokenizer has one."""
        last_ids = self.encode_exactly(text)[-1:]  # a prefix space may come first
        return next((token_id for token_id in last_ids if self.piece(token_id) == text.encode()), None)

    def piece(self, token_id: int) -> bytes:
        """A model's vocabulary is often padded beyond its tokenizer's. Those ids read as nothing."""
        return self.pieces[token_id] if token_id < len(self.pieces) else b""
