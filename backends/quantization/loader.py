"""Streams matrices from the checkpoint into their final place, a block at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from backends.quantization.checkpoint import CheckpointReader, QuantizedWeight
from backends.quantization.packed import Matrix, PackedMatrix, pack_codes, pack_scales
from backends.quantization.quantize import Quantizer
from loaders.errors import ModelFolderError
from loaders.models.shard import Span
from loaders.models.tensors import MatrixSlice
from loaders.models.weight_format import WeightFormat
from loaders.planner.matrix_memory import Packing, choose_packing

__all__ = ["Matrix", "MatrixLoader"]

_BLOCK_ELEMENTS = 2**25  # the most of a file that is mapped in, or converted, at one time
_PACKED_BLOCK_ELEMENTS = 2**23  # unpacking and quantizing hold about 16 bytes for each


@dataclass(frozen=True)
class MatrixLoader:
    stored: CheckpointReader
    dtype: torch.dtype
    on_bytes: Callable[[int], None]  # called as the result fills, with as many bytes in all as it takes

    def matrix(self, wanted: MatrixSlice, weight_format: WeightFormat | None) -> Matrix:
        return self.experts([wanted], weight_format)[0]

    def experts(self, wanted: Sequence[MatrixSlice], weight_format: WeightFormat | None) -> Matrix:
        if weight_format is None or not wanted[0].rows or not wanted[0].columns.size:
            return self.dense(wanted)
        return self._packed(wanted, weight_format)

    def dense(self, wanted: Sequence[MatrixSlice]) -> Tensor:
        """[slice, rows, columns]"""
        columns = wanted[0].columns
        shape = (len(wanted), wanted[0].rows, columns.size)
        matrices = torch.empty(shape, dtype=self.dtype, device=self.stored.device)
        if not matrices.numel():
            return matrices
        filled = 0
        for name, rows in (part for one in wanted for part in one.parts):
            for block_rows in _blocks(rows, _BLOCK_ELEMENTS // columns.size):
                block = self.stored.read_slice(name, block_rows, columns)
                assert isinstance(block, Tensor)
                matrices.flatten(0, 1)[filled : filled + len(block)].copy_(block)
                filled += len(block)
                self.on_bytes(block.numel() * matrices.element_size())
        return matrices

    def _packed(self, wanted: Sequence[MatrixSlice], weight_format: WeightFormat) -> PackedMatrix:
        parts, columns = wanted[0].parts, wanted[0].columns
        stored_columns = self.stored.checkpoint[parts[0][0]].shape[1]
        packing = choose_packing(columns, stored_columns, weight_format, self.dtype.itemsize)
        matrices = PackedMatrix.empty(packing, len(wanted), wanted[0].rows, self.stored.device)
        starts = list(accumulate((rows.size for _, rows in parts), initial=0))
        for expert, one in enumerate(wanted):
            matrix = matrices[expert]
            for number, (name, rows) in enumerate(one.parts):
                read: Callable[[Span], QuantizedWeight] = partial(self._stored_codes, name, columns, packing)
                if weight_format.stored_as == "floats":
                    read = Quantizer(self.stored, name, columns, packing).block
                filled, order = starts[number], min(number, packing.orders - 1)
                for block_rows in _blocks(rows, _PACKED_BLOCK_ELEMENTS // stored_columns):
                    codes = read(block_rows)
                    if packing.orders and filled == starts[number]:
                        # Later tables too, so that those which no part needs equal the last.
                        matrix.orders[order:], matrix.plane_groups[order:] = _arrange(name, codes, packing)
                    self._fill(matrix.part(Span(filled, filled + block_rows.size), order), codes)
                    filled += block_rows.size
        self.on_bytes(matrices.orders.nbytes + matrices.plane_groups.nbytes)
        tables = matrices.orders, matrices.plane_groups
        if all(table.eq(table[:, :1]).all() for table in tables):
            return matrices
        return replace(matrices, sections=tuple(Span(*edges) for edges in pairwise(starts)))

    def _stored_codes(self, name: str, columns: Span, packing: Packing, rows: Span) -> QuantizedWeight:
        """With the packing's groups only, numbered from 0."""
        block = self.stored.read_slice(name, rows, columns)
        assert isinstance(block, QuantizedWeight)
        held = slice(packing.groups.start, packing.groups.stop)
        zeros = None if block.zeros is None else block.zeros[:, held]
        return QuantizedWeight(block.codes, block.scales[:, held], zeros, block.column_groups - held.start)

    def _fill(self, target: PackedMatrix, block: QuantizedWeight) -> None:
        packing = target.packing
        if packing.orders:
            codes = block.codes[:, target.orders[0]]  # padding repeats the last column; its inputs are 0
        else:
            codes = torch.nn.functional.pad(block.codes, (0, packing.width - packing.columns))
        target.words.copy_(pack_codes(packing, codes.contiguous()))
        target.scales.copy_(pack_scales(packing, block.scales, block.zeros))
        self.on_bytes(target.words.nbytes + target.scales.nbytes)


def _blocks(rows: Span, most: int) -> Iterator[Span]:
    for start in range(rows.start, rows.stop, max(1, most)):
        yield Span(start, min(start + max(1, most), rows.stop))


def _arrange(name: str, block: QuantizedWeight, packing: Packing) -> tuple[Tensor, Tensor]:
    """A row of `orders` and of `plane_groups` that put each group's columns side by side."""
    groups, sources = block.column_groups.long().cpu().sort(stable=True)
    counts = groups.bincount(minlength=packing.groups.size)
    if len(counts) > packing.groups.size or counts.max() > packing.group_size:
        raise ModelFolderError(
            f"The columns of {name} do not fall into groups of {packing.group_size}, as config.json says "
            "they do. Download the model again."
        )
    plane_groups = torch.zeros(packing.uneven * packing.width // packing.plane_columns, dtype=torch.int32)
    room = torch.full_like(counts, packing.group_size)
    if packing.uneven:
        planes = -(-counts // packing.plane_columns)
        plane_groups[: int(planes.sum())] = torch.repeat_interleave(planes)
        room = planes * packing.plane_columns
    padding_before = (room - counts).cumsum(0) - (room - counts)
    order = torch.full((packing.width,), -1, dtype=torch.int32)
    order[torch.arange(len(groups)) + padding_before[groups]] = sources.int()
    return order, plane_groups
