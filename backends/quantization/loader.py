"""Streams matrices from the checkpoint into their final device memory, a chunk of rows at a time."""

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

_CHUNK_ELEMENTS = 2**25  # bounds how much of a file is mapped or converted at once
_PACKED_CHUNK_ELEMENTS = 2**23  # unpacking and quantizing need about 16 bytes per element


@dataclass(frozen=True)
class MatrixLoader:
    reader: CheckpointReader
    dtype: torch.dtype
    on_bytes: Callable[[int], None]  # reports progress; the calls add up to the result's size

    def matrix(self, matrix_slice: MatrixSlice, weight_format: WeightFormat | None) -> Matrix:
        return self.experts([matrix_slice], weight_format)[0]

    def experts(self, slices: Sequence[MatrixSlice], weight_format: WeightFormat | None) -> Matrix:
        if weight_format is None or not slices[0].rows or not slices[0].columns.size:
            return self.dense(slices)
        return self._packed(slices, weight_format)

    def dense(self, slices: Sequence[MatrixSlice]) -> Tensor:
        """Returns [slices, rows, columns], unquantized."""
        columns = slices[0].columns
        shape = (len(slices), slices[0].rows, columns.size)
        matrices = torch.empty(shape, dtype=self.dtype, device=self.reader.device)
        if not matrices.numel():
            return matrices
        filled = 0
        for name, rows in (part for matrix_slice in slices for part in matrix_slice.parts):
            for chunk_rows in _chunks(rows, _CHUNK_ELEMENTS // columns.size):
                chunk = self.reader.read_slice(name, chunk_rows, columns)
                assert isinstance(chunk, Tensor)
                matrices.flatten(0, 1)[filled : filled + len(chunk)].copy_(chunk)
                filled += len(chunk)
                self.on_bytes(chunk.numel() * matrices.element_size())
        return matrices

    def _packed(self, slices: Sequence[MatrixSlice], weight_format: WeightFormat) -> PackedMatrix:
        parts, columns = slices[0].parts, slices[0].columns
        stored_columns = self.reader.checkpoint[parts[0][0]].shape[1]
        packing = choose_packing(columns, stored_columns, weight_format, self.dtype.itemsize)
        matrices = PackedMatrix.empty(packing, len(slices), slices[0].rows, self.reader.device)
        starts = list(accumulate((rows.size for _, rows in parts), initial=0))
        for expert, matrix_slice in enumerate(slices):
            matrix = matrices[expert]
            for index, (name, rows) in enumerate(matrix_slice.parts):
                read: Callable[[Span], QuantizedWeight] = partial(
                    self._read_quantized, name, columns, packing
                )
                if weight_format.stored_as == "floats":
                    read = Quantizer(self.reader, name, columns, packing).quantize_rows
                filled, order = starts[index], min(index, packing.orders - 1)
                for chunk_rows in _chunks(rows, _PACKED_CHUNK_ELEMENTS // stored_columns):
                    codes = read(chunk_rows)
                    if packing.orders and filled == starts[index]:
                        # The later tables get it too, so that unused ones equal the last used one.
                        matrix.orders[order:], matrix.plane_groups[order:] = _sort_columns_by_group(
                            name, codes, packing
                        )
                    self._fill(matrix.part(Span(filled, filled + chunk_rows.size), order), codes)
                    filled += chunk_rows.size
        self.on_bytes(matrices.orders.nbytes + matrices.plane_groups.nbytes)
        tables = matrices.orders, matrices.plane_groups
        if all(table.eq(table[:, :1]).all() for table in tables):
            return matrices
        return replace(matrices, sections=tuple(Span(*edges) for edges in pairwise(starts)))

    def _read_quantized(self, name: str, columns: Span, packing: Packing, rows: Span) -> QuantizedWeight:
        """Keeps only the shard's groups, and numbers them from 0."""
        chunk = self.reader.read_slice(name, rows, columns)
        assert isinstance(chunk, QuantizedWeight)
        groups = slice(packing.groups.start, packing.groups.stop)
        zeros = None if chunk.zeros is None else chunk.zeros[:, groups]
        return QuantizedWeight(chunk.codes, chunk.scales[:, groups], zeros, chunk.g_idx - groups.start)

    def _fill(self, target: PackedMatrix, chunk: QuantizedWeight) -> None:
        packing = target.packing
        if packing.orders:
            codes = chunk.codes[:, target.orders[0]]  # padding repeats the last column, but its inputs are 0
        else:
            codes = torch.nn.functional.pad(chunk.codes, (0, packing.width - packing.columns))
        target.words.copy_(pack_codes(packing, codes.contiguous()))
        target.scales.copy_(pack_scales(packing, chunk.scales, chunk.zeros))
        self.on_bytes(target.words.nbytes + target.scales.nbytes)


def _chunks(rows: Span, max_rows: int) -> Iterator[Span]:
    for start in range(rows.start, rows.stop, max(1, max_rows)):
        yield Span(start, min(start + max(1, max_rows), rows.stop))


def _sort_columns_by_group(name: str, chunk: QuantizedWeight, packing: Packing) -> tuple[Tensor, Tensor]:
    """Returns the rows of `orders` and `plane_groups` that make each group's columns adjacent."""
    groups, sources = chunk.g_idx.long().cpu().sort(stable=True)
    counts = groups.bincount(minlength=packing.groups.size)
    if len(counts) > packing.groups.size or counts.max() > packing.group_size:
        raise ModelFolderError(
            f"The columns of {name} do not fall into groups of {packing.group_size}, as config.json says "
            "they do. Download the model again."
        )
    plane_groups = torch.zeros(packing.uneven * packing.width // packing.plane_columns, dtype=torch.int32)
    padded = torch.full_like(counts, packing.group_size)
    if packing.uneven:
        planes = -(-counts // packing.plane_columns)
        plane_groups[: int(planes.sum())] = torch.repeat_interleave(planes)
        padded = planes * packing.plane_columns
    padding_before = (padded - counts).cumsum(0) - (padded - counts)
    order = torch.full((packing.width,), -1, dtype=torch.int32)
    order[torch.arange(len(groups)) + padding_before[groups]] = sources.int()
    return order, plane_groups
