"""The ranges of a model's layers, heads, MLP and vocabulary that one worker holds."""

import msgspec

from loaders.models.spec import ModelSpec


class Span(msgspec.Struct, frozen=True, array_like=True):
    """A half-open range."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def times(self, factor: int) -> "Span":
        return Span(self.start * factor, self.stop * factor)


class Shard(msgspec.Struct, frozen=True):
    """Pipeline parallelism splits `layers`, and tensor parallelism splits the other spans.

    A shard has either all query heads of its KV heads, or some query heads of a single KV head that other
    shards replicate. Either way, each of its KV heads serves the same number of query heads.
    """

    layers: Span
    heads: Span
    kv_heads: Span
    intermediate: Span
    vocab: Span

    @classmethod
    def full(cls, spec: ModelSpec) -> "Shard":
        return cls(
            layers=Span(0, spec.num_layers),
            heads=Span(0, spec.num_heads),
            kv_heads=Span(0, spec.num_kv_heads),
            intermediate=Span(0, spec.intermediate_size),
            vocab=Span(0, spec.vocab_size),
        )

    @classmethod
    def empty(cls) -> "Shard":
        nothing = Span(0, 0)
        return cls(nothing, nothing, nothing, nothing, nothing)

    def is_leader(self, spec: ModelSpec) -> bool:
        """The leader is the first shard of the last pipeline stage."""
        return self.layers.stop == spec.num_layers and self.vocab.start == 0
