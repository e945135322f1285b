"""The layout of a quantized matrix on a device, which is the same for all formats. See `Packing`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from loaders.models.shard import Span
from loaders.planner.matrix_memory import TILE_COLUMNS, Packing

# A zero point is stored in the lowest 9 bits of its float32 scale, which a 16-bit scale does not use.
ZERO_MASK = 0x1FF
MIDPOINTS = {"int4": 8, "int8": 128}


@dataclass(frozen=True)
class PackedMatrix:
    """All tensors are int32. For stacked experts, each has a leading expert dimension."""

    packing: Packing
    words: Tensor  # [rows, width / planes]
    scales: Tensor  # [rows, groups, scale words]: the bits of the float32 scales, and the zero points
    orders: Tensor  # [orders, width]: the input column of each packed column, or -1 for padding
    plane_groups: Tensor  # [orders, width / plane columns] if groups are uneven, else [orders, 0]
    sections: tuple[Span, ...]  # the rows that use each order; with act-order, Q, K and V may differ

    @classmethod
    def empty(cls, packing: Packing, experts: int, rows: int, device: torch.device) -> "PackedMatrix":
        def new(*shape: int) -> Tensor:
            return torch.empty(experts, *shape, dtype=torch.int32, device=device)

        return cls(
            packing,
            words=new(rows, packing.width // packing.planes),
            scales=new(rows, packing.groups.size, packing.scale_words),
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

    def __getitem__(self, expert: int) -> "PackedMatrix":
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


Matrix = Tensor | PackedMatrix


def pack_codes(packing: Packing, codes: Tensor) -> Tensor:
    """Packs uint8 [rows, width] into words."""
    by_word = codes.view(len(codes), -1, packing.planes, packing.plane_columns).transpose(2, 3)
    if packing.kind == "int4":
        by_word = by_word[..., 0::2] | by_word[..., 1::2] << 4
    return by_word.contiguous().view(len(codes), -1).view(torch.int32)


def pack_scales(packing: Packing, scales: Tensor, zeros: Tensor | None) -> Tensor:
    words = scales.contiguous().view(torch.int32)
    if not packing.has_zeros:
        assert zeros is None
        return words[..., None]
    if zeros is None:
        zeros = torch.full_like(words, MIDPOINTS[packing.kind])
    if packing.scale_words == 2:
        return torch.stack([words, zeros.int()], dim=-1)
    return (words + ZERO_MASK // 2 & ~ZERO_MASK | zeros.int())[..., None]


def dequantize_packed(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    """Returns one section as [rows, width], in packed column order. The padding has finite values."""
    packing, rows = matrix.packing, len(matrix.words)
    codes = matrix.words.view(torch.uint8).view(rows, packing.width // TILE_COLUMNS, -1, 4).transpose(2, 3)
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


def _plane_groups(matrix: PackedMatrix) -> Tensor:
    packing = matrix.packing
    if packing.uneven:
        return matrix.plane_groups[0]
    starts = torch.arange(0, packing.width, packing.plane_columns, device=matrix.words.device)
    return (starts // packing.group_size).clamp_(max=packing.groups.size - 1)
