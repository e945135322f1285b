"""A matrix of one of GGUF's block types on a device. `GgmlPacking` describes its layout."""

from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from backends.quantization.ggml_blocks import Fields, dequantize_fields, load_grid, split_bytes
from loaders.models.shard import Span
from loaders.planner.ggml_packing import GgmlPacking, Plane


@dataclass(frozen=True)
class GgmlMatrix:
    packing: GgmlPacking
    planes: tuple[Tensor, ...]  # int32 [rows, words], with a leading dimension if experts are stacked
    grid: Tensor | None  # the points of a grid type, which all experts share

    @classmethod
    def empty(cls, packing: GgmlPacking, experts: int, rows: int, device: torch.device) -> "GgmlMatrix":
        planes = tuple(
            torch.empty(experts, rows, plane.words, dtype=torch.int32, device=device)
            for plane in packing.planes
        )
        return cls(packing, planes, load_grid(packing.kind, device))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dequantized matrix."""
        return (*self.planes[0].shape[:-1], self.packing.columns)

    @property
    def nbytes(self) -> int:
        return sum(words.nbytes for words in self.planes) + self.packing.grid_bytes

    def __getitem__(self, index: int | slice | Tensor) -> "GgmlMatrix":
        """Returns a view of experts, or a copy of some rows."""
        return replace(self, planes=tuple(words[index] for words in self.planes))

    def part(self, rows: Span) -> "GgmlMatrix":
        return replace(self, planes=tuple(words[..., rows.start : rows.stop, :] for words in self.planes))

    def fill(self, fields: Fields) -> None:
        """`fields` has the rows of one expert after those of another."""
        for plane, words in zip(self.packing.planes, self.planes, strict=True):
            numbers = getattr(fields, plane.field)
            if plane.field == "factors":
                numbers = numbers[:, :: plane.columns // self.packing.type.group_columns]
            words.copy_(_pack_plane(plane, numbers).view_as(words))


def dequantize_ggml(matrix: GgmlMatrix, dtype: torch.dtype) -> Tensor:
    packing = matrix.packing
    fields: dict[str, Tensor] = {}
    for plane, words in zip(packing.planes, matrix.planes, strict=True):
        numbers = _unpack_plane(plane, words)
        if plane.field == "factors":
            numbers = numbers.repeat_interleave(plane.columns // packing.type.group_columns, 1)
        numbers = numbers[:, : packing.columns // min(plane.columns, packing.type.group_columns)]
        fields[plane.field] = fields[plane.field] | numbers << plane.first_bit if plane.first_bit else numbers
    return dequantize_fields(packing.type, Fields(**fields), matrix.grid).to(dtype)


def _pack_plane(plane: Plane, numbers: Tensor) -> Tensor:
    rows, per_word = len(numbers), 32 // plane.bits
    numbers = pad(numbers, (0, plane.words * per_word - numbers.shape[1]))
    if per_word == 1:
        return numbers
    numbers = numbers >> plane.first_bit & (1 << plane.bits) - 1
    if plane.bits == 16:
        return numbers.to(torch.int16).view(torch.int32)
    if plane.columns > 1:
        return _join_bytes(numbers.to(torch.uint8), plane.bits, 1).view(torch.int32)
    in_order = _join_bytes(numbers, plane.bits, 16)
    return in_order.view(rows, -1, 2, 8).transpose(2, 3).flatten(1).view(torch.int32)


def _join_bytes(numbers: Tensor, bits: int, run: int) -> Tensor:
    """Undoes `split_bytes`."""
    by_shift = numbers.view(len(numbers), -1, 8 // bits, run).unbind(2)
    return reduce(torch.bitwise_or, (own << index * bits for index, own in enumerate(by_shift))).flatten(1)


def _unpack_plane(plane: Plane, words: Tensor) -> Tensor:
    """Returns uint8 for an interleaved plane, and otherwise int32. The result has the padding too."""
    if plane.bits >= 16:
        return words if plane.bits == 32 else words.view(torch.uint16).int()
    data = words.view(torch.uint8)
    if plane.columns > 1:
        return split_bytes(data, plane.bits).int()
    in_order = data.view(len(data), -1, 8, 2).transpose(2, 3).flatten(1)
    return split_bytes(in_order, plane.bits, 16)
