"""Quantizes floats with no calibration data. A shard gets the codes that the unsplit matrix would."""

from dataclasses import dataclass

import torch
from torch import Tensor

from backends.matrices.codes import Codes
from backends.matrices.packed import MIDPOINTS, ZERO_MASK
from backends.matrices.stored import StoredTensors
from loaders.planning.matrix_memory import Packing
from loaders.planning.plan import Span

_LARGEST = {"fp8": 448, "int8": 127, "int4": 7}
_SMALLEST = 1e-30


@dataclass(frozen=True)
class Quantizer:
    """Of some columns of one of the checkpoint's tensors."""

    stored: StoredTensors
    name: str
    columns: Span
    packing: Packing

    def block(self, rows: Span) -> Codes:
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
        return Codes(own, scales, zeros.short() if packing.has_zeros else None, (places // size).int())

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


def _floats(stored: StoredTensors, name: str, rows: Span, columns: Span) -> Tensor:
    block = stored.block(name, rows, columns)
    assert isinstance(block, Tensor)
    return block.float()


def _nearest(groups: Tensor, scales: Tensor, zeros: Tensor, largest: int) -> Tensor:
    return torch.addcdiv(zeros, groups, scales).round_().clamp_(0, largest)


def _as_held(scales: Tensor) -> Tensor:
    """Above 0, and with room for a zero in the lowest bits, so that every dtype holds the same values."""
    return (scales.clamp(min=_SMALLEST).view(torch.int32) & ~ZERO_MASK).view(torch.float32)
