"""Streams weights from the checkpoint into their final device memory, a chunk of rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from backends.quantization.checkpoint import CheckpointReader, QuantizedWeight
from backends.quantization.exl3 import Exl3Matrix
from backends.quantization.ggml import GgmlMatrix
from backends.quantization.packed import Matrix, MixedMatrix, PackedMatrix, Section, pack_codes, pack_scales
from backends.quantization.quantize import Quantizer
from loaders.errors import ModelFolderError
from loaders.models.shard import Span
from loaders.models.tensors import module_name
from loaders.models.weight_format import EXL3_BLOCK, Formats, WeightFormat
from loaders.models.weights import Linear, Part, Vector
from loaders.planner.exl3_packing import Exl3Packing
from loaders.planner.ggml_packing import GgmlPacking
from loaders.planner.matrix_memory import Packing, choose_packing, segments

_CHUNK_ELEMENTS = 2**25  # bounds how much of a file is mapped or converted at once
_PACKED_CHUNK_ELEMENTS = 2**23  # Quantizing, or unpacking GGUF's blocks, needs about 16 bytes per element.
_16_BIT_DTYPES = {frozenset(["BF16"]): torch.bfloat16, frozenset(["F16"]): torch.float16}


class _Chunk(NamedTuple):
    """The same rows of one part of some adjacent experts."""

    names: list[str]
    stored_rows: Span
    part: int
    experts: slice  # among those that the shard holds
    rows: Span  # of the fused matrix


@dataclass(frozen=True)
class MatrixLoader:
    """Loads what a layer states. `prefix` makes the names in that statement those of `model_tensors`."""

    reader: CheckpointReader
    dtype: torch.dtype
    on_bytes: Callable[[int], None]  # reports progress; the calls add up to the planned size
    keeps_16_bits: bool = False  # as in `ModelSpec`

    def linear(self, linear: Linear, formats: Formats, prefix: str) -> Matrix:
        """The result has a leading dimension for the held experts if the matrix has `routing`."""
        runs = segments(linear, formats)
        loader = self if linear.is_held_as_stored(formats) else replace(self, keeps_16_bits=False)
        stacks = tuple(loader._segment(*segment, prefix) for segment in runs)
        stack = stacks[0] if len(stacks) == 1 else MixedMatrix(stacks)
        return stack if linear.routing else stack[0]

    def bias(self, linear: Linear, prefix: str) -> Tensor | None:
        """Returns [rows], or [held experts, rows]."""
        if not linear.holds_bias:
            return None
        biases = self._empty(linear.num_matrices, linear.num_rows)
        for bias, expert in zip(biases, _held_experts(linear), strict=True):
            names = (f"{module_name(prefix, part.module, expert)}.bias" for part in linear.parts)
            bias.copy_(
                torch.cat(
                    [self._rows(name, part.rows) for name, part in zip(names, linear.parts, strict=True)]
                )
            )
        self.on_bytes(biases.nbytes)
        return biases if linear.routing else biases[0]

    def vector(self, vector: Vector, prefix: str) -> Tensor:
        values = torch.cat([self._rows(prefix + part.name, part.rows).flatten() for part in vector.slices])
        self.on_bytes(values.nbytes)
        return values

    def _rows(self, name: str, spans: tuple[Span, ...]) -> Tensor:
        """Reads ranges of a small tensor as float32. A shard without heads may have no range at all."""
        whole = self.reader.read(name).float()
        return torch.cat([whole[:0], *(whole[rows.start : rows.stop] for rows in spans)])

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.reader.device)

    def _segment(self, linear: Linear, weight_format: WeightFormat | None, prefix: str) -> Section:
        if weight_format is None:
            return self._dense(linear, prefix)
        if weight_format.stored_as == "exl3":
            return self._exl3(linear, weight_format, prefix)
        load = self._ggml if weight_format.stored_as == "ggml" else self._packed
        return load(linear, weight_format, prefix)

    def _dense(self, linear: Linear, prefix: str) -> Tensor:
        columns = linear.columns
        shape = linear.num_matrices, linear.num_rows, columns.size
        matrices = torch.empty(shape, dtype=self._dense_dtype(linear, prefix), device=self.reader.device)
        if not matrices.numel():
            return matrices
        for chunk in self._chunks(linear, prefix, _CHUNK_ELEMENTS // columns.size):
            targets = matrices[chunk.experts, chunk.rows.start : chunk.rows.stop]
            for target, name in zip(targets, chunk.names, strict=True):
                target.copy_(self.reader.read_slice(name, chunk.stored_rows, columns))
            self.on_bytes(targets.nbytes)
        return matrices

    def _dense_dtype(self, linear: Linear, prefix: str) -> torch.dtype:
        if not self.keeps_16_bits:
            return self.dtype
        names = (
            _weight_name(prefix, part, expert) for part in linear.parts for expert in _held_experts(linear)
        )
        stored = frozenset(self.reader.checkpoint[name].values.dtype for name in names)
        return _16_BIT_DTYPES.get(stored, self.dtype)

    def _ggml(self, linear: Linear, weight_format: WeightFormat, prefix: str) -> GgmlMatrix:
        packing = GgmlPacking.of(weight_format.kind, linear.columns)
        matrices = GgmlMatrix.empty(packing, linear.num_matrices, linear.num_rows, self.reader.device)
        for chunk in self._chunks(linear, prefix, _PACKED_CHUNK_ELEMENTS // linear.stored_columns):
            fields = self.reader.read_fields(chunk.names, chunk.stored_rows, linear.columns)
            matrices[chunk.experts].part(chunk.rows).fill(fields)
            self.on_bytes(len(chunk.names) * chunk.rows.size * packing.row_bytes)
        self.on_bytes(packing.grid_bytes)
        return matrices

    def _exl3(self, linear: Linear, weight_format: WeightFormat, prefix: str) -> Exl3Matrix:
        packing, (columns, _) = Exl3Packing.of(linear, weight_format), linear.columns.in_blocks(EXL3_BLOCK)
        matrices = Exl3Matrix.empty(packing, linear.num_matrices, self.reader.device)
        max_blocks = max(1, _CHUNK_ELEMENTS // (EXL3_BLOCK * packing.width))
        for position, expert in enumerate(_held_experts(linear)):
            for run, stored, held in packing.chunks(max_blocks):
                name = f"{module_name(prefix, packing.modules[run.module], expert)}.weight"
                words, input_scales, output_scales = self.reader.read_trellis(name, stored, columns)
                matrices[position].input_scales[run.module] = input_scales
                for target, source in zip(matrices[position].part(held), (words, output_scales), strict=True):
                    target.copy_(source)
            self.on_bytes(packing.nbytes)
        return matrices

    def _packed(self, linear: Linear, weight_format: WeightFormat, prefix: str) -> PackedMatrix:
        parts, columns, stored_columns = linear.parts, linear.columns, linear.stored_columns
        packing = choose_packing(columns, stored_columns, weight_format, self.dtype.itemsize, len(parts))
        matrices = PackedMatrix.empty(packing, linear.num_matrices, linear.num_rows, self.reader.device)
        starts = list(accumulate((part.num_rows for part in parts), initial=0))
        is_stored = weight_format.stored_as != "floats"
        max_rows = (_CHUNK_ELEMENTS if is_stored else _PACKED_CHUNK_ELEMENTS) // stored_columns
        read = self._read_codes if is_stored else self._quantize
        for chunk in self._chunks(linear, prefix, max_rows):
            codes, held = read(chunk, columns, packing), matrices[chunk.experts]
            order = min(chunk.part, packing.orders - 1)
            if packing.orders and chunk.rows.start == starts[chunk.part]:
                sorted_by_group = _sort_columns_by_group(chunk.names[0], codes, packing)
                for table, row in zip((held.orders, held.plane_groups), sorted_by_group, strict=True):
                    table[:, order].copy_(row)
            self._fill(held.part(chunk.rows, order), codes)
        self.on_bytes(matrices.orders.nbytes + matrices.plane_groups.nbytes)
        tables = matrices.orders, matrices.plane_groups
        if all(table.eq(table[:, :1]).all() for table in tables):
            return matrices
        return replace(matrices, sections=tuple(Span(*edges) for edges in pairwise(starts)))

    def _chunks(self, linear: Linear, prefix: str, max_rows: int) -> Iterator[_Chunk]:
        """Cuts large matrices, and batches small experts, for which kernel launches would dominate."""
        experts = _held_experts(linear)
        size = max(1, max_rows // max(1, *(part.num_rows for part in linear.parts)))
        for start in range(0, len(experts), size):
            filled = 0
            for index, part in enumerate(linear.parts):
                batch = [_weight_name(prefix, part, expert) for expert in experts[start : start + size]]
                for rows in part.chunks(max_rows):
                    first, held = start, Span(filled, filled + rows.size)
                    for _, alike in groupby(batch, self.reader.stored_form):
                        names = list(alike)
                        yield _Chunk(names, rows, index, slice(first, first + len(names)), held)
                        first += len(names)
                    filled = held.stop

    def _read_codes(self, chunk: _Chunk, columns: Span, packing: Packing) -> QuantizedWeight:
        """Keeps only the shard's groups, and numbers them from 0."""
        codes = self.reader.read_codes(chunk.names, chunk.stored_rows, columns)
        groups = slice(packing.groups.start, packing.groups.stop)
        zeros = None if codes.zeros is None else codes.zeros[:, groups]
        return replace(codes, scales=codes.scales[:, groups], zeros=zeros, g_idx=codes.g_idx - groups.start)

    def _quantize(self, chunk: _Chunk, columns: Span, packing: Packing) -> QuantizedWeight:
        return Quantizer(self.reader, columns, packing).quantize_rows(chunk.names, chunk.stored_rows)

    def _fill(self, target: PackedMatrix, chunk: QuantizedWeight) -> None:
        """All experts of `target` have one order of columns."""
        packing = target.packing
        if packing.orders:  # Padding repeats the last column, but its inputs are 0.
            codes = chunk.codes[:, target.orders[0, 0]]
        else:
            codes = torch.nn.functional.pad(chunk.codes, (0, packing.width - packing.columns))
        scales = pack_scales(packing, chunk.scales, chunk.zeros, chunk.global_scale)
        target.words.copy_(pack_codes(packing, codes.contiguous()).view_as(target.words))
        target.scales.copy_(scales.view_as(target.scales))
        self.on_bytes(target.words.nbytes + target.scales.nbytes)


def _held_experts(linear: Linear) -> range:
    return range(linear.routing.held.start, linear.routing.held.stop) if linear.routing else range(1)


def _weight_name(prefix: str, part: Part, expert: int) -> str:
    return f"{module_name(prefix, part.module, expert)}.weight"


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
