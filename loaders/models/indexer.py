"""The indexer of Qwen's sparse attention, which chooses the keys that each query attends to.

It pools the keys of each group of consecutive tokens, and scores the groups with a few small query heads. A
query attends to the best complete groups, and to the tokens after the last complete one.
"""

import msgspec

from loaders.models.shard import Span
from loaders.models.weights import Linear, Part, Slice, Vector, Weights

_MODULE = "self_attn.indexer"


class Indexer(msgspec.Struct, frozen=True):
    """Every shard of a stage has all of it, because all heads attend to the same keys."""

    num_heads: int
    head_dim: int
    group_tokens: int
    top_groups: int
    fused_on_disk: bool = True  # the checkpoint has one index_qk_proj

    def __post_init__(self) -> None:
        if self.num_heads > 32 or self.head_dim > 256 or self.head_dim % 8:
            raise ValueError("the indexer may have up to 32 heads of 256 channels, in multiples of 8")

    @property
    def max_keys(self) -> int:
        """The most keys that a query attends to. In a context of up to this length, those are all."""
        return (self.top_groups + 1) * self.group_tokens - 1

    @property
    def group_shape(self) -> tuple[int, int]:
        """What the cache holds of a group of tokens, in the model's dtype. See `IndexedCache`."""
        return self.group_tokens + 1, self.head_dim

    def token_bytes(self, itemsize: int) -> int:
        return (self.group_tokens + 1) * self.head_dim * itemsize // self.group_tokens

    def weights(self, hidden_size: int) -> Weights:
        rows = {"q_proj": self.num_heads * self.head_dim, "k_proj": self.head_dim}
        if self.fused_on_disk:
            rows = {"index_qk_proj": sum(rows.values())}
        parts = (Part.whole(f"{_MODULE}.{name}", size) for name, size in rows.items())
        whole = (self.head_dim,), (Span(0, self.head_dim),)
        norms = tuple(Slice(f"{_MODULE}.{kind}_layernorm.weight", *whole) for kind in "qk")
        return {
            "index_proj": Linear.of(hidden_size, *parts, stays_packed=False),
            "index_norm": Vector(norms, is_norm=True),
        }
