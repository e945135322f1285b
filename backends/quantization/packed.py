"""How a device holds a quantized matrix, whichever layout its checkpoint has. See `Packing`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from backends.quantization.exl3 import Exl3Matrix
from backends.quantization.ggml import GgmlMatrix
from loaders.models.shard import Span
from loaders.planner.matrix_memory import Packing

# A zero point is stored in the lowest 9 bits of its float32 scale, which a 16-bit scale does not use.
ZERO_MASK = 0x1FF
MIDPOINTS = {"int4": 8, "int8": 128}
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclass(frozen=True)
class PackedMatrix:
    """All tensors are int32. For stacked experts, each has a leading expert dimension."""

    packing: Packing
    words: Tensor  # [rows, width / planes]
    scales: Tensor  # [rows, *scales_shape]: the bits of the scales, and the zero points
    orders: Tensor  # [orders, width]: the input column of each packed column, or -1 for padding
    plane_groups: Tensor  # [orders, width / plane columns] if groups are uneven, else [orders, 0]
    sections: tuple[Span, ...]  # the rows that use each order; with act-order, fused parts may differ

    @classmethod
    def empty(cls, packing: Packing, experts: int, rows: int, device: torch.device) -> "PackedMatrix":
        def new(*shape: int) -> Tensor:
            return torch.empty(experts, *shape, dtype=torch.int32, device=device)

        return cls(
            packing,
            words=new(rows, packing.width // packing.planes),
            scales=new(rows, *packing.scales_shape),
            orders=new(packing.orders, packing.width),
            plane_groups=new(packing.orders, packing.uneven * packing.width // packing.plane_columns),
            sections=(Span(0, rows),),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dequantized matrix."""
        return (*self.words.shape[:-1], self.packing.columns)

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.scales.nbytes + self.orders.nbytes + self.plane_groups.nbytes

    def __getitem__(self, expert: int | slice) -> "PackedMatrix":
        tensors = self.words, self.scales, self.orders, self.plane_groups
        words, scales, orders, plane_groups = (tensor[expert] for tensor in tensors)
        return replace(self, words=words, scales=scales, orders=orders, plane_groups=plane_groups)

    def part(self, rows: Span, order: int = 0) -> "PackedMatrix":
        """Returns a view of some rows, which must all use the column order with index `order`."""
        if rows.size == self.words.shape[-2] and order == 0:
            return self
        return PackedMatrix(
            self.packing,
            self.words[..., rows.start : rows.stop, :],
            self.scales[..., rows.start : rows.stop, :, :],
            self.orders[..., order : order + 1, :],
            self.plane_groups[..., order : order + 1, :],
            (Span(0, rows.size),),
        )


Section = Tensor | PackedMatrix | GgmlMatrix | Exl3Matrix


@dataclass(frozen=True)
class MixedMatrix:
    """A fused matrix whose parts have different formats. Each segment holds the next range of its rows."""

    segments: tuple[Section, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        *experts, _, columns = self.segments[0].shape
        return (*experts, sum(segment.shape[-2] for segment in self.segments), columns)

    @property
    def nbytes(self) -> int:
        return sum(segment.nbytes for segment in self.segments)

    def __getitem__(self, expert: int) -> "MixedMatrix":
        return MixedMatrix(tuple(segment[expert] for segment in self.segments))


Matrix = Section | MixedMatrix


def sections(matrix: Matrix) -> Iterator[tuple[slice, Section]]:
    """Yields the ranges of rows that have one format and one order of columns, each with a view of them."""
    start = 0
    for segment in matrix.segments if isinstance(matrix, MixedMatrix) else (matrix,):
        if not isinstance(segment, PackedMatrix):
            yield slice(start, start + segment.shape[-2]), segment
        else:
            for order, rows in enumerate(segment.sections):
                yield slice(start + rows.start, start + rows.stop), segment.part(rows, order)
        start += segment.shape[-2]


def pack_codes(packing: Packing, codes: Tensor) -> Tensor:
    """Packs uint8 [rows, width] into words."""
    if packing.is_fp4:
        by_word = codes.view(len(codes), -1, 4, 16).transpose(2, 3)
    elif packing.kind == "fp8":
        by_word = codes
    else:
        by_word = codes.view(len(codes), -1, packing.planes // 2, 32).transpose(2, 3)
    if packing.planes == 8:
        by_word = by_word[..., 0::2] | by_word[..., 1::2] << 4
    return by_word.contiguous().view(len(codes), -1).view(torch.int32)


def pack_scales(
    packing: Packing, scales: Tensor, zeros: Tensor | None, global_scales: Tensor | None = None
) -> Tensor:
    """`scales` is [rows, groups], in float32, or for FP4 the stored bytes in uint8.

    NVFP4 also has `global_scales`: the scale of the tensor that each row comes from.
    """
    if packing.is_fp4:
        return _pack_fp4_scales(packing, scales, global_scales)
    words = scales.contiguous().view(torch.int32)
    if not packing.has_zeros:
        assert zeros is None
        return words[..., None]
    if zeros is None:
        zeros = torch.full_like(words, MIDPOINTS[packing.kind])
    if packing.scale_words == 2:
        return torch.stack([words, zeros.int()], dim=-1)
    return (words + ZERO_MASK // 2 & ~ZERO_MASK | zeros.int())[..., None]


def _pack_fp4_scales(packing: Packing, scales: Tensor, global_scales: Tensor | None) -> Tensor:
    """Moves a power of two from the groups' scales to the row's, so that each group's scale is below 2.

    A code times its group's scale then fits float16, and takes the kernels one multiplication.
    """
    words = scales.new_zeros((len(scales), packing.scales_shape[0]), dtype=torch.int32)
    if packing.kind == "mxfp4":  # A byte b stands for 2 ** (b - 253).
        largest = scales.amax(1).clamp_(min=1).int()
        scales = (scales + (253 - largest[:, None])).clamp_(min=0)
        words[:, -1] = largest << 23
    else:  # A byte stands for its e4m3 value times 2 ** -8.
        assert global_scales is not None
        words.view(torch.float32)[:, -1] = global_scales * 2.0**8
    words.view(torch.uint8)[:, : scales.shape[1]] = scales
    return words[..., None]


def dequantize_packed(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    """Returns one section as [rows, width], in packed column order. The padding has finite values."""
    packing, rows = matrix.packing, len(matrix.words)
    if packing.is_fp4:
        return _dequantize_fp4(matrix).to(dtype)
    codes = matrix.words.view(torch.uint8)
    if packing.kind != "fp8":
        codes = codes.view(rows, -1, 32, 2).transpose(2, 3)
    if packing.kind == "int4":
        codes = torch.stack([codes & 15, codes >> 4], dim=3)
    codes = codes.contiguous().view(rows, -1, packing.plane_columns)
    values = (codes.view(torch.float8_e4m3fn) if packing.kind == "fp8" else codes).float()
    del codes

    words = matrix.scales[:, _plane_groups(matrix)] if packing.group_size else matrix.scales
    scales = words[..., :1]
    if packing.has_zeros:
        values -= words[..., -1:] & ZERO_MASK
        if packing.scale_words == 1:
            scales = scales & ~ZERO_MASK
    elif packing.kind != "fp8":
        values -= MIDPOINTS[packing.kind]
    return values.mul_(scales.view(torch.float32)).view(rows, -1).to(dtype)


def _dequantize_fp4(matrix: PackedMatrix) -> Tensor:
    packing, rows, words = matrix.packing, len(matrix.words), matrix.scales[..., 0]
    e2m1 = torch.tensor(E2M1_VALUES, device=words.device)
    codes = matrix.words.view(torch.uint8).view(rows, -1, 16, 2).transpose(2, 3)
    codes = torch.stack([codes & 15, codes >> 4], dim=3).flatten().int()
    values = e2m1.index_select(0, codes).view(rows, -1, packing.group_size)
    group_bytes = words.view(torch.uint8)[:, : values.shape[1]]
    if packing.kind == "mxfp4":
        scales = (group_bytes.int() << 23).view(torch.float32).mul_(2.0**-126)
    else:
        scales = group_bytes.view(torch.float8_e4m3fn).float().mul_(2.0**-8)
    return values.mul_(scales.mul_(words[:, -1:].view(torch.float32))[..., None]).view(rows, -1)


def _plane_groups(matrix: PackedMatrix) -> Tensor:
    packing = matrix.packing
    if packing.uneven:
        return matrix.plane_groups[0]
    starts = torch.arange(0, packing.width, packing.plane_columns, device=matrix.words.device)
    return (starts // packing.group_size).clamp_(max=packing.groups.size - 1)
