"""Sets of tokens as packed bits, which is how llguidance makes them and how the device reads them."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

from backends.protocol.requests import Request

WORD_BITS = 32


@dataclass(frozen=True, slots=True)
class TokenMask:
    """Has token i if bit i % 8 of byte i // 8 is set. Zeros pad the vocabulary to a whole word."""

    bits: bytes

    @classmethod
    def pack(cls, flags: NDArray[numpy.bool_]) -> "TokenMask":
        bits = numpy.packbits(flags, bitorder="little").tobytes()
        return cls(bits.ljust(mask_bytes(len(flags)), b"\0"))

    @classmethod
    def of(cls, token_ids: Collection[int], vocab_size: int) -> "TokenMask":
        flags = numpy.zeros(vocab_size, numpy.bool_)
        flags[numpy.fromiter(token_ids, numpy.int64, len(token_ids))] = True
        return cls.pack(flags)

    @classmethod
    def full(cls, vocab_size: int) -> "TokenMask":
        return cls.pack(numpy.ones(vocab_size, numpy.bool_))

    @property
    def is_empty(self) -> bool:
        return self.bits == bytes(len(self.bits))

    def ids(self) -> list[int]:
        bits = numpy.unpackbits(self._words.view(numpy.uint8), bitorder="little")
        token_ids: list[int] = numpy.flatnonzero(bits).tolist()
        return token_ids

    def __contains__(self, token_id: int) -> bool:
        return bool(self.bits[token_id // 8] >> token_id % 8 & 1)

    def __and__(self, other: "TokenMask") -> "TokenMask":
        return TokenMask((self._words & other._words).tobytes())

    def __or__(self, other: "TokenMask") -> "TokenMask":
        return TokenMask((self._words | other._words).tobytes())

    def __sub__(self, other: "TokenMask") -> "TokenMask":
        return TokenMask((self._words & ~other._words).tobytes())

    @property
    def _words(self) -> NDArray[numpy.uint32]:
        return numpy.frombuffer(self.bits, numpy.uint32)


class TokenLists:
    """A request's allowed and banned tokens, which are packed once for all its steps."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        params, full = request.sampling, TokenMask.full(vocab_size)
        allowed = [TokenMask.of(params.allowed_tokens, vocab_size)] if params.allowed_tokens else []
        non_stop, non_banned = (
            [full - TokenMask.of(token_ids, vocab_size)] if token_ids else []
            for token_ids in (request.stop_token_ids, params.banned_tokens)
        )
        self._filters = {True: allowed + non_banned, False: allowed + non_stop + non_banned}
        self._unconstrained = {may_stop: self._narrow(full, may_stop) for may_stop in self._filters}

    @staticmethod
    def applies_to(request: Request, may_stop: bool) -> bool:
        params = request.sampling
        return bool(
            params.allowed_tokens or params.banned_tokens or (request.stop_token_ids and not may_stop)
        )

    def narrow(self, mask: TokenMask | None, may_stop: bool) -> TokenMask:
        """Narrows a constraint's mask by each list in turn, and skips a list that would leave nothing."""
        return self._unconstrained[may_stop] if mask is None else self._narrow(mask, may_stop)

    def _narrow(self, mask: TokenMask, may_stop: bool) -> TokenMask:
        for passing in self._filters[may_stop]:
            if not (narrowed := mask & passing).is_empty:
                mask = narrowed
        return mask


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // WORD_BITS) * WORD_BITS // 8
