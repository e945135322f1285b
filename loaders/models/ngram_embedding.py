"""Qwen4's n-gram embedding: a huge table whose rows are found by hashing the last few tokens.

Each hash head owns a range of rows, and a head's n-gram is the token and the 1, 2 or more tokens before it.
The rows are projected, gated by the residual lanes, convolved over time, and added to the lanes.
"""

from collections.abc import Iterator
from itertools import accumulate, count
from math import isqrt

import msgspec

from loaders.models.mixers import StateSpec
from loaders.models.shard import Span
from loaders.models.weights import Linear, Part, Slice, Vector, Weights

NGRAM_MODULE = "ple.ple_embedding"
NGRAM_TABLE = f"{NGRAM_MODULE}.ngram_embedding"

_UINT64 = 2**64
_SPLITMIX_STEP = 0x9E3779B97F4A7C15
_SEED_STEP = 10007  # from one table to the next


class NgramEmbedding(msgspec.Struct, frozen=True):
    """Tensor parallelism splits the table by rows. Every shard holds the other weights whole."""

    multipliers: tuple[int, ...]  # of the token, the one before it, and so on
    head_rows: tuple[int, ...]  # The heads of bigrams come first, and each length has as many heads.
    table_rows: int  # with padding
    head_dim: int
    conv_width: int
    end_token: int  # It stands for all tokens before it, and for those before the sequence.
    lanes: int
    fp8_table: bool = False  # as the checkpoint has it

    @property
    def head_starts(self) -> tuple[int, ...]:
        return tuple(accumulate(self.head_rows[:-1], initial=0))

    @property
    def stored_constants(self) -> dict[str, tuple[int, ...]]:
        """The integer tensors in which a checkpoint may repeat what its config implies."""
        return {
            f"{NGRAM_MODULE}.layer_multipliers": self.multipliers,
            f"{NGRAM_MODULE}.ngram_heads_vocab_sizes": self.head_rows,
            f"{NGRAM_MODULE}.ngram_heads_offsets": self.head_starts,
        }

    def cache(self, hidden_size: int) -> StateSpec:
        """The convolution's taps are an n-gram's length apart. The state is the last token ids, as int32."""
        length = len(self.multipliers)
        return StateSpec(((self.conv_width - 1) * length, self.lanes * hidden_size), (1, 1, length - 1))

    def weights(self, hidden_size: int) -> Weights:
        width = self.lanes * hidden_size
        parts = Part.whole("ple.key_proj", width), Part.whole("ple.value_proj", hidden_size)
        conv = Slice("ple.conv1d.weight", (width, 1, self.conv_width), (Span(0, width),))
        return {
            "ngram_proj": Linear.of(len(self.head_rows) * self.head_dim, *parts, stays_packed=False),
            "ngram_key_norm": Vector.norm("ple.norm_key", width),
            "ngram_query_norm": Vector.norm("ple.norm_query", width),
            "ngram_conv_norm": Vector.norm("ple.norm_conv", width),
            "ngram_conv_weight": Vector((conv,)),
        }

    def scratch_width(self, hidden_size: int) -> int:
        """The activations of a token beside its lanes: its rows and their ids, keys, value and inputs."""
        return len(self.head_rows) * (2 * self.head_dim + 16) + (2 * self.lanes + 1) * hidden_size

    def table(self, layer: int, vocab: Span, vocab_size: int) -> Linear:
        """A shard has the same share of the rows as of the vocabulary."""
        rows = Span(*(edge * self.table_rows // vocab_size for edge in (vocab.start, vocab.stop)))
        part = Part(f"model.layers.{layer}.{NGRAM_TABLE}", self.table_rows, (rows,))
        return Linear.of(self.head_dim, part)._replace(is_table=True, on_host=True, fp8_rows=self.fp8_table)


def ngram_table_role(layer: int) -> str:
    return f"ngram_table.{layer}"


def hash_multipliers(length: int, vocab_size: int, seed: int, table: int) -> tuple[int, ...]:
    """Returns odd numbers from SplitMix64, whose products with any token id fit in an int64."""
    bound, multipliers = max(1, (2**63 - 1) // vocab_size // 2), []
    for index in range(length):
        bits = (seed + _SEED_STEP * table + _SPLITMIX_STEP * (index + 2)) % _UINT64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % _UINT64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % _UINT64
        multipliers.append((bits ^ bits >> 31) % bound * 2 + 1)
    return tuple(multipliers)


def primes_from(least: int) -> Iterator[int]:
    return (number for number in count(max(2, least)) if all(number % d for d in range(2, isqrt(number) + 1)))
