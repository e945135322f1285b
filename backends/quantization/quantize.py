"""Quantizes floats with no calibration data. A shard gets the codes that the unsplit matrix would."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from backends.quantization.checkpoint import CheckpointReader, QuantizedWeight
from backends.quantization.packed import MIDPOINTS, ZERO_MASK
from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.models.tensors import matrix_slice, num_matrices
from loaders.planner.matrix_memory import Packing

_LARGEST = {"fp8": 448, "int8": 127, "int4": 7}
_SMALLEST = 1e-30


@dataclass(frozen=True)
class Quantizer:
    """Of some columns of one of the checkpoint's tensors."""

    stored: CheckpointReader
    name: str
    columns: Span
    packing: Packing

    def block(self, rows: Span) -> QuantizedWeight:
        """With the packing's groups only. Those are read whole, also where they reach beyond the shard."""
        packing, stored_columns = self.packing, self.stored.checkpoint[self.name].shape[1]
        size = packing.group_size or stored_columns
        read = Span(packing.groups.start * size, min(packing.groups.stop * size, stored_columns))
        values, whole, pieces = _floats(self.stored, self.name, rows, read), read.size // size * size, []
        for start, stop in ((0, whole), (whole, read.size)):  # the last group may be short
            if stop > start:
                groups = values[:, start:stop].view(rows.size, -1, min(size, stop - start))
                pieces.append(self._quantize(groups))
        codes, scales, zeros = (torch.cat(same, dim=1) for same in zip(*pieces, strict=True))
        places = torch.arange(self.columns.size, device=codes.device) + self.columns.start - read.start
        own = codes.narrow(1, self.columns.start - read.start, self.columns.size)
        return QuantizedWeight(
            own, scales, zeros.short() if packing.has_zeros else None, (places // size).int()
        )

    def _quantize(self, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        kind = self.packing.kind
        if self.packing.has_zeros:
            # From least to greatest, with a code for exactly 0. Clipping, or a fitted offset, lowers the
            # squared error and raises the perplexity.
            least, greatest = groups.amin(-1, True).clamp_(max=0), groups.amax(-1, True).clamp_(min=0)
            scales = _as_held((greatest - least) / (2 * MIDPOINTS[kind] - 1))
            zeros = (-least / scales).round_().clamp_(0, 2 * MIDPOINTS[kind] - 1)
        else:
            scales = _as_held(groups.abs().amax(-1, keepdim=True) / _LARGEST[kind])
            zeros = torch.full_like(scales, MIDPOINTS.get(kind, 0))
        if kind == "fp8":
            codes = (groups / scales).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        else:
            codes = _nearest(groups, scales, zeros, 2 * MIDPOINTS[kind] - 1).to(torch.uint8)
        return codes.flatten(1), scales.flatten(1), zeros.flatten(1)


def _floats(stored: CheckpointReader, name: str, rows: Span, columns: Span) -> Tensor:
    block = stored.read_slice(name, rows, columns)
    assert isinstance(block, Tensor)
    return block.float()


def _nearest(groups: Tensor, scales: Tensor, zeros: Tensor, largest: int) -> Tensor:
    return torch.addcdiv(zeros, groups, scales).round_().clamp_(0, largest)


def _as_held(scales: Tensor) -> Tensor:
    """Above 0, and with room for a zero in the lowest bits, so that every dtype holds the same values."""
    return (scales.clamp(min=_SMALLEST).view(torch.int32) & ~ZERO_MASK).view(torch.float32)


# Moves size from activations into weights before 4-bit rounding, leaving the layer's function as it was.
#
# Training makes a column of weights small where its input is huge. Rounding then loses that column, and the
# input multiplies the loss. So small columns are enlarged, and whatever makes their input is shrunk to match.
# It needs no calibration data, and costs nothing while serving.

_STRENGTH = 0.7  # 1 would make the columns equal, at too high a cost to the other matrices with that input
_LEAST_SIZE = 0.1
_SAMPLE_ROWS = 1024
_SAMPLE_ELEMENTS = 2**23


@dataclass(frozen=True)
class BalancedLayer(CheckpointReader):
    """A layer's tensors as if they had been saved balanced. Every shard works out the same factors."""

    column_factors: dict[str, Tensor] = field(default_factory=dict)
    row_factors: dict[str, Tensor] = field(default_factory=dict)
    norm_divisors: dict[str, Tensor] = field(default_factory=dict)  # by the norm's place in the layer

    def read_slice(self, name: str, rows: Span, columns: Span) -> Tensor:
        block = super().read_slice(name, rows, columns)
        assert isinstance(block, Tensor)
        return self.scale_rows(name, self.scale_columns(name, block, columns), rows)

    def scale_columns(self, name: str, block: Tensor, columns: Span) -> Tensor:
        factors = self.column_factors.get(name)
        return block if factors is None else block * factors[columns.start : columns.stop]

    def scale_rows(self, name: str, block: Tensor, rows: Span) -> Tensor:
        factors = self.row_factors.get(name)
        return block if factors is None else block * factors[rows.start : rows.stop, None]


def balance_layer(stored: CheckpointReader, spec: ModelSpec, layer: int) -> BalancedLayer:
    """Values and the MLP's `up` decide for their inputs: errors there matter most."""
    balanced, whole = (
        BalancedLayer(stored.checkpoint, stored.weight_format, stored.device),
        Shard.full(spec),
    )
    attention = matrix_slice(spec, whole, layer, "qkv_proj").parts
    mlp = matrix_slice(spec, whole, layer, "gate_up_proj").parts
    readers = {"attention_input": (attention[2], attention)}
    if spec.family.block == "parallel":
        readers = {"attention_input": (attention[2], attention + mlp)}
    elif not spec.experts:  # which each have small columns of their own
        readers["mlp_input"] = (mlp[1], mlp)
    for place, (decider, parts) in readers.items():
        balanced.norm_divisors[place] = factors = _enlargements(stored, *decider)
        balanced.column_factors.update((name, factors) for name, _ in parts)

    for expert in range(num_matrices(spec, "down_proj")):
        ((down, down_rows),) = matrix_slice(spec, whole, layer, "down_proj", expert).parts
        up, up_rows = matrix_slice(spec, whole, layer, "gate_up_proj", expert).parts[1]
        balanced.column_factors[down] = factors = _enlargements(stored, down, down_rows)
        balanced.row_factors[up] = torch.cat([factors.new_ones(up_rows.start), 1 / factors])
    return balanced


def _enlargements(stored: CheckpointReader, name: str, rows: Span) -> Tensor:
    columns = stored.checkpoint[name].shape[1]
    count = min(rows.size, _SAMPLE_ROWS, max(1, _SAMPLE_ELEMENTS // columns))
    sample = stored.read_slice(name, Span(rows.start, rows.start + count), Span(0, columns))
    assert isinstance(sample, Tensor)
    squares = sample.float().square()
    sizes = (squares / (squares.mean(1, keepdim=True) + 1e-30)).mean(0).sqrt()
    return sizes.clamp(_LEAST_SIZE, 1) ** -_STRENGTH
