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
    """The part of a model that one worker holds.

    Its heads are either all those of its KV heads, or some of those of a single KV head, which other
    shards then repeat. Either way each of its KV heads serves the same number of its heads.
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
        return self.layers.stop == spec.num_layers and self.vocab.start == 0
