"""Quantizes float weights while loading, by rounding to nearest. It needs no calibration data."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from backends.quantization.checkpoint import CheckpointReader, QuantizedWeight
from backends.quantization.packed import MIDPOINTS, ZERO_MASK
from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.models.tensors import matrix_slice, num_matrices
from loaders.planner.matrix_memory import Packing

_MAX_CODE = {"fp8": 448, "int8": 127, "int4": 7}
_MIN_SCALE = 1e-30
_STRENGTH = 0.7  # 1 would make all columns equal, at too high a cost to other matrices with the same input
_MIN_COLUMN_RMS = 0.1
_SAMPLE_ROWS = 1024
_SAMPLE_ELEMENTS = 2**23


@dataclass(frozen=True)
class Quantizer:
    """Quantizes a shard's columns of one tensor, to the codes that the unsplit matrix would get."""

    reader: CheckpointReader
    name: str
    columns: Span
    packing: Packing

    def quantize_rows(self, rows: Span) -> QuantizedWeight:
        """Groups are read whole, even where they extend beyond the shard."""
        packing, stored_columns = self.packing, self.reader.checkpoint[self.name].shape[1]
        size = packing.group_size or stored_columns
        read = Span(packing.groups.start * size, min(packing.groups.stop * size, stored_columns))
        values = self.reader.read_slice(self.name, rows, read)
        assert isinstance(values, Tensor)
        values, whole, pieces = values.float(), read.size // size * size, []
        for start, stop in ((0, whole), (whole, read.size)):  # the last group may be short
            if stop > start:
                groups = values[:, start:stop].view(rows.size, -1, min(size, stop - start))
                pieces.append(self._quantize(groups))
        codes, scales, zeros = (torch.cat(tensors, dim=1) for tensors in zip(*pieces, strict=True))
        offset, count = self.columns.start - read.start, self.columns.size
        g_idx = torch.arange(offset, offset + count, dtype=torch.int32, device=codes.device) // size
        codes = codes.narrow(1, offset, count)
        return QuantizedWeight(codes, scales, zeros.short() if packing.has_zeros else None, g_idx)

    def _quantize(self, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        kind = self.packing.kind
        if self.packing.has_zeros:
            # Min-max, with a code for exactly 0. Clipping or a fitted offset would lower the squared error,
            # but raise the perplexity.
            low, high = groups.amin(-1, True).clamp_(max=0), groups.amax(-1, True).clamp_(min=0)
            scales = _truncate_scales((high - low) / (2 * MIDPOINTS[kind] - 1))
            zeros = (-low / scales).round_().clamp_(0, 2 * MIDPOINTS[kind] - 1)
        else:
            scales = _truncate_scales(groups.abs().amax(-1, keepdim=True) / _MAX_CODE[kind])
            zeros = torch.full_like(scales, MIDPOINTS.get(kind, 0))
        if kind == "fp8":
            codes = (groups / scales).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        else:
            codes = torch.addcdiv(zeros, groups, scales).round_().clamp_(0, 2 * MIDPOINTS[kind] - 1).byte()
        return codes.flatten(1), scales.flatten(1), zeros.flatten(1)


def _truncate_scales(scales: Tensor) -> Tensor:
    """Clears the bits that hold a zero point, so that a model of any dtype gets the same scales."""
    return (scales.clamp(min=_MIN_SCALE).view(torch.int32) & ~ZERO_MASK).view(torch.float32)


@dataclass(frozen=True)
class EqualizedLayer(CheckpointReader):
    """Reads a layer's tensors rescaled for 4-bit rounding, like AWQ but without calibration data.

    Training makes a column of weights small where its input is large. Rounding then loses that column, and
    the input amplifies the error. So small columns are scaled up, and whatever produces their input is scaled
    down to match. The layer computes the same function, and every shard derives the same factors.
    """

    column_factors: dict[str, Tensor] = field(default_factory=dict)
    row_factors: dict[str, Tensor] = field(default_factory=dict)
    norm_divisors: dict[str, Tensor] = field(default_factory=dict)  # by the field of `DecoderLayer`

    def read_slice(self, name: str, rows: Span, columns: Span) -> Tensor:
        weight = super().read_slice(name, rows, columns)
        assert isinstance(weight, Tensor)
        return self.scale_rows(name, self.scale_columns(name, weight, columns), rows)

    def scale_columns(self, name: str, weight: Tensor, columns: Span) -> Tensor:
        factors = self.column_factors.get(name)
        return weight if factors is None else weight * factors[columns.start : columns.stop]

    def scale_rows(self, name: str, weight: Tensor, rows: Span) -> Tensor:
        factors = self.row_factors.get(name)
        return weight if factors is None else weight * factors[rows.start : rows.stop, None]


def equalize_layer(reader: CheckpointReader, spec: ModelSpec, layer: int) -> EqualizedLayer:
    """The factors come from v_proj and up_proj, whose errors matter most among matrices with one input."""
    equalized, full = EqualizedLayer(reader.checkpoint, reader.weight_format, reader.device), Shard.full(spec)
    attention = matrix_slice(spec, full, layer, "qkv_proj").parts
    mlp = matrix_slice(spec, full, layer, "gate_up_proj").parts
    # The norm before a matrix undoes its column factors, so a layer without that norm cannot be equalized.
    consumers = {"pre_attn_norm": (attention[2], attention)}
    if spec.family.layer_layout == "parallel":
        consumers = {"pre_attn_norm": (attention[2], attention + mlp)}
    elif not spec.experts:  # experts share their input, but each has different small columns
        consumers["pre_mlp_norm"] = (mlp[1], mlp)
    for norm, (reference, parts) in consumers.items():
        equalized.norm_divisors[norm] = factors = _column_factors(reader, *reference)
        equalized.column_factors.update((name, factors) for name, _ in parts)

    for expert in range(num_matrices(spec, "down_proj")):
        ((down, down_rows),) = matrix_slice(spec, full, layer, "down_proj", expert).parts
        up, up_rows = matrix_slice(spec, full, layer, "gate_up_proj", expert).parts[1]
        equalized.column_factors[down] = factors = _column_factors(reader, down, down_rows)
        equalized.row_factors[up] = torch.cat([factors.new_ones(up_rows.start), 1 / factors])
    return equalized


def _column_factors(reader: CheckpointReader, name: str, rows: Span) -> Tensor:
    columns = reader.checkpoint[name].shape[1]
    count = min(rows.size, _SAMPLE_ROWS, max(1, _SAMPLE_ELEMENTS // columns))
    sample = reader.read_slice(name, Span(rows.start, rows.start + count), Span(0, columns))
    assert isinstance(sample, Tensor)
    squares = sample.float().square()
    column_rms = (squares / (squares.mean(1, keepdim=True) + 1e-30)).mean(0).sqrt()
    return column_rms.clamp(_MIN_COLUMN_RMS, 1) ** -_STRENGTH
