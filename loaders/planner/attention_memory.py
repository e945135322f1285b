"""The partial results that the attention kernels hold when they split a context among programs."""

from typing import NamedTuple

from loaders.planner.plan import EngineLimits

MAX_SPLITS = 64  # of one range of keys
MIN_PREFILL_SPLIT_TOKENS = 512  # A program's start and its merge take about as long as this many keys.

_PARTIALS_BYTES = 20 * 2**20  # enough for two programs on each SM


def max_partials(num_heads: int, head_dim: int) -> int:
    """Returns how many partial results the kernels may make by splitting. Each is that of one token."""
    return _PARTIALS_BYTES // _partial_bytes(num_heads, head_dim)


class AttentionLoad(NamedTuple):
    """The most that one step can ask of the attention kernels."""

    decodes: int
    prefill_partials: int

    @classmethod
    def of(cls, limits: EngineLimits, tokens: int) -> "AttentionLoad":
        splits = min(MAX_SPLITS, limits.max_seq_len // MIN_PREFILL_SPLIT_TOKENS)
        return cls(min(tokens, limits.max_decode_tokens), tokens * splits if splits > 1 else 0)

    def scratch_bytes(self, num_heads: int, head_dim: int) -> int:
        """A decode has two ranges of keys, a shared prefix and the rest, even before they are split."""
        each = _partial_bytes(num_heads, head_dim)
        decode_bytes = 2 * self.decodes * each + min(_PARTIALS_BYTES, 2 * MAX_SPLITS * self.decodes * each)
        return max(decode_bytes, min(_PARTIALS_BYTES, self.prefill_partials * each))


def _partial_bytes(num_heads: int, head_dim: int) -> int:
    return 4 * num_heads * (head_dim + 1)  # in float32, with the log-sum-exp
