"""The ranges of a model's layers, heads, MLPs, experts and vocabulary that one worker holds."""

from typing import Literal

import msgspec

AxisName = Literal["heads", "linear_heads", "intermediate", "experts", "expert_intermediate"]


class Span(msgspec.Struct, frozen=True, array_like=True):
    """A half-open range."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def times(self, factor: int) -> "Span":
        return Span(self.start * factor, self.stop * factor)

    def shifted(self, offset: int) -> "Span":
        return Span(self.start + offset, self.stop + offset)

    def in_blocks(self, size: int) -> tuple["Span", "Span"]:
        """Returns the blocks of this size that enclose it, and it relative to the first of them."""
        first = self.start // size
        return Span(first, -(-self.stop // size)), self.shifted(-first * size)


class Axis(msgspec.Struct, frozen=True, array_like=True):
    """A dimension along which tensor parallelism may split a layer.

    Every sublayer ends in an all-reduce, so each axis is split independently of the others.
    """

    name: AxisName
    size: int
    # For `heads`, the query heads of one KV head. A shard has whole groups, or a part of a single group whose
    # KV head other shards replicate. Either way, each of its KV heads serves the same number of query heads.
    group: int = 1


class Shard(msgspec.Struct, frozen=True):
    """Pipeline parallelism splits `layers`. Tensor parallelism splits `vocab` and the axes in `splits`."""

    layers: Span
    vocab: Span
    splits: tuple[tuple[Axis, Span], ...] = ()

    @classmethod
    def empty(cls) -> "Shard":
        return cls(Span(0, 0), Span(0, 0))

    def span(self, axis: Axis) -> Span:
        """An axis that is not split is held whole."""
        for split_axis, span in self.splits:
            if split_axis == axis:
                return span
        return Span(0, axis.size)
