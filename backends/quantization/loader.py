"""Streams weights from the checkpoint into their final device memory, a chunk of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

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
_PACKED_CHUNK_ELEMENTS = 2**23  # unpacking and quantizing need about 16 bytes per element
_16_BIT_DTYPES = {frozenset(["BF16"]): torch.bfloat16, frozenset(["F16"]): torch.float16}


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
        for matrix, expert in zip(matrices, _held_experts(linear), strict=True):
            filled = 0
            for part in linear.parts:
                for rows in part.chunks(_CHUNK_ELEMENTS // columns.size):
                    chunk = self.reader.read_slice(_weight_name(prefix, part, expert), rows, columns)
                    assert isinstance(chunk, Tensor)
                    matrix[filled : filled + rows.size].copy_(chunk)
                    filled += rows.size
                    self.on_bytes(chunk.numel() * matrices.element_size())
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
        for position, expert in enumerate(_held_experts(linear)):
            filled = 0
            for part in linear.parts:
                for rows in part.chunks(_PACKED_CHUNK_ELEMENTS // linear.stored_columns):
                    fields = self.reader.read_fields(_weight_name(prefix, part, expert), rows, linear.columns)
                    matrices[position].part(Span(filled, filled + rows.size)).fill(fields)
                    filled += rows.size
                    self.on_bytes(rows.size * packing.row_bytes)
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
        for position, expert in enumerate(_held_experts(linear)):
            matrix = matrices[position]
            for index, part in enumerate(parts):
                name = _weight_name(prefix, part, expert)
                read: Callable[[Span], QuantizedWeight] = partial(
                    self._read_quantized, name, columns, packing
                )
                if weight_format.stored_as == "floats":
                    read = Quantizer(self.reader, name, columns, packing).quantize_rows
                filled, order = starts[index], min(index, packing.orders - 1)
                for rows in part.chunks(_PACKED_CHUNK_ELEMENTS // stored_columns):
                    codes = read(rows)
                    if packing.orders and filled == starts[index]:
                        matrix.orders[order], matrix.plane_groups[order] = _sort_columns_by_group(
                            name, codes, packing
                        )
                    self._fill(matrix.part(Span(filled, filled + rows.size), order), codes)
                    filled += rows.size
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
        return replace(chunk, scales=chunk.scales[:, groups], zeros=zeros, g_idx=chunk.g_idx - groups.start)

    def _fill(self, target: PackedMatrix, chunk: QuantizedWeight) -> None:
        packing = target.packing
        if packing.orders:
            codes = chunk.codes[:, target.orders[0]]  # padding repeats the last column, but its inputs are 0
        else:
            codes = torch.nn.functional.pad(chunk.codes, (0, packing.width - packing.columns))
        target.words.copy_(pack_codes(packing, codes.contiguous()))
        target.scales.copy_(pack_scales(packing, chunk.scales, chunk.zeros, chunk.global_scale))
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
