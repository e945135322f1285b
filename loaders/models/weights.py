"""The terms in which a layer states its weights: which slices of the checkpoint's tensors a shard holds.

The checkpoint check, the loader, LoRA, the planner and the bottleneck verdict all read these statements.
Names are relative to the layer.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from loaders.models.shard import Span
from loaders.models.weight_format import Formats

ANY_EXPERT = "*"  # stands for an expert's index in a module's name


class Part(NamedTuple):
    """Ranges of rows of one module's matrix."""

    module: str
    stored_rows: int
    rows: tuple[Span, ...]
    sensitive: bool = False  # too small to be worth the error of quantizing it while loading

    @classmethod
    def whole(cls, module: str, rows: int) -> "Part":
        return cls(module, rows, (Span(0, rows),))

    @property
    def num_rows(self) -> int:
        return sum(span.size for span in self.rows)

    def chunks(self, max_rows: int) -> Iterator[Span]:
        for rows in self.rows:
            for start in range(rows.start, rows.stop, max(1, max_rows)):
                yield Span(start, min(start + max(1, max_rows), rows.stop))


class Routing(NamedTuple):
    held: Span  # the shard's experts
    num_experts: int
    top_k: int


class Linear(NamedTuple):
    """A matrix that a step multiplies by: its parts stacked, with one range of columns."""

    parts: tuple[Part, ...]
    columns: Span
    stored_columns: int
    bias: bool = False
    routing: Routing | None = None  # set if there is one such matrix for each expert
    stays_packed: bool = True  # If not, a matrix that is stored quantized is converted to floats at load.
    is_table: bool = False  # Tokens look up its rows, which only GGUF's formats allow while it is packed.
    on_host: bool = False  # a table that is too large for any device, and so is always in host memory
    fp8_rows: bool = False  # such a table is stored and held as FP8, with one scale

    @classmethod
    def of(cls, columns: int, *parts: Part, bias: bool = False, stays_packed: bool = True) -> "Linear":
        """Builds a matrix that has all of its columns."""
        return cls(parts, Span(0, columns), columns, bias, stays_packed=stays_packed)

    @property
    def num_rows(self) -> int:
        return sum(part.num_rows for part in self.parts)

    @property
    def num_matrices(self) -> int:
        return self.routing.held.size if self.routing else 1

    def is_held_as_stored(self, formats: Formats) -> bool:
        """Whether `ModelSpec.keeps_16_bits` applies. Routers are left out, since they are often float32."""
        quantized = dict(formats)
        return self.stays_packed and not any(part.module in quantized for part in self.parts)

    @property
    def holds_bias(self) -> bool:
        """The outputs of shards that split the columns are summed, so only the first adds the bias."""
        return self.bias and self.columns.start == 0 and self.columns.size > 0


class Slice(NamedTuple):
    """Ranges along the first dimension of a small tensor. A range may repeat."""

    name: str
    shape: tuple[int, ...]
    rows: tuple[Span, ...]


class Vector(NamedTuple):
    """Slices of small tensors, flattened and concatenated. It is held in float32."""

    slices: tuple[Slice, ...]
    is_norm: bool = False  # follows the family's convention for norm weights

    @classmethod
    def whole(cls, name: str, size: int, is_norm: bool = False) -> "Vector":
        return cls((Slice(name, (size,), (Span(0, size),)),), is_norm)

    @classmethod
    def norm(cls, module: str, size: int) -> "Vector":
        return cls.whole(f"{module}.weight", size, is_norm=True)

    @property
    def num_elements(self) -> int:
        return sum(span.size * prod(part.shape[1:]) for part in self.slices for span in part.rows)


# A weight's key is its role, which is the name that the forward pass and LoRA know it by.
Weights = dict[str, Linear | Vector]


def host_tables(weights: Weights) -> dict[str, Linear]:
    return {role: own for role, own in weights.items() if isinstance(own, Linear) and own.on_host}


def with_prefix(weights: Weights, role_prefix: str, name_prefix: str) -> Weights:
    def renamed(weight: Linear | Vector) -> Linear | Vector:
        if isinstance(weight, Vector):
            return weight._replace(
                slices=tuple(each._replace(name=name_prefix + each.name) for each in weight.slices)
            )
        return weight._replace(
            parts=tuple(each._replace(module=name_prefix + each.module) for each in weight.parts)
        )

    return {role_prefix + role: renamed(weight) for role, weight in weights.items()}
