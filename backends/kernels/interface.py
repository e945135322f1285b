"""What a set of kernels does. `heads` is always [rows, queries then keys then values, head_size]."""

from typing import NamedTuple, Protocol

from torch import Tensor

from backends.kernels.batch import Batch
from loaders.models.spec import Activation, CacheFormat

Q4_STEP_PER_RMS = 0.36  # near the best width of 16 equal steps for normally distributed values
FP8_MAX = 448.0


class Norm(NamedTuple):
    weight: Tensor  # float32; for a norm of heads, [query and key heads, head_size]
    epsilon: float
    centered: bool = False  # the mean is subtracted first


class RopeTable(NamedTuple):
    """Pair i is channels (2i, 2i + 1) if interleaved, else (i, i + channels / 2). Further channels rest."""

    cos_sin: Tensor  # float32 [rows, cosines then sines], of head_size / 2 pairs each
    rotary_dim: int
    interleaved: bool = False


class AttentionParams(NamedTuple):
    scale: float
    sliding_window: int = 0  # 0 sees the whole context
    soft_cap: float = 0.0


class KVCache(NamedTuple):
    """Keys and values are [page, KV head, token, channel], and their scales [page, KV head, token].

    A code's value, before its scale, is its bits as an e4m3 number (FP8), `code - 128` (Q8) or `code - 7.5`
    (Q4). In Q4, a byte holds a channel of the head's first half, and above it that of the second.
    """

    format: CacheFormat
    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None


class Kernels(Protocol):
    def add_and_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Adds `update` to `hidden` in place, and returns the norm of the sum."""

    def rope_and_cache(
        self, heads: Tensor, norm: Norm | None, rotation: RopeTable, slots: Tensor, cache: KVCache
    ) -> None:
        """Norms and turns queries and keys in place. A 16-bit cache gets its keys and values in that pass."""

    def quantize_and_cache(self, heads: Tensor, slots: Tensor, cache: KVCache) -> None:
        """Quantizes keys and values into their slots."""

    def paged_attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, attention: AttentionParams
    ) -> Tensor:
        """Causal attention of the queries of `heads` over each sequence's pages. Padding rows get zeros."""

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """activation(first half of each row) * second half."""

    def sample(self, logits: Tensor, best: Tensor, settings: Tensor) -> Tensor:
        """A token for each row, by inverse transform in vocabulary order. `best` has the likeliest.

        A row of `settings`, in float32, is temperature (0 takes the best), top-k, top-p, min-p, and a
        uniform number below 1. Tokens that tie with the last one to pass a filter pass too.
        """
