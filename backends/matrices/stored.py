"""Reads blocks of a checkpoint's tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from backends.matrices.codes import Codes
from backends.matrices.mapped import read_tensor
from backends.matrices.unpacking import expand, read_codes
from loaders.checkpoint import Checkpoint
from loaders.model.weight_format import WeightFormat
from loaders.planning.plan import Span


@dataclass(frozen=True)
class StoredTensors:
    """Names are those of `model_tensors`. What has been read does not stay resident on the host."""

    checkpoint: Checkpoint
    weight_format: WeightFormat | None
    device: torch.device

    def whole(self, name: str) -> Tensor:
        """A small tensor of floats, on the device, in its stored dtype (float32 if it was quantized)."""
        tensor = self.checkpoint[name]
        if tensor.scales is None:
            return read_tensor(tensor.values, self.device)
        values = self.block(name, Span(0, tensor.shape[0]), Span(0, tensor.shape[1]))
        assert isinstance(values, Tensor)
        return values

    def block(self, name: str, rows: Span, columns: Span) -> Tensor | Codes:
        """Any range of a matrix, on the device: codes if it stays quantized, and else floats."""
        tensor = self.checkpoint[name]
        if tensor.scales is None:
            place = tensor.values.cut(0, rows.start, rows.stop).cut(1, columns.start, columns.stop)
            return read_tensor(place, self.device)
        assert self.weight_format
        weight_format = self.weight_format.for_module(tensor.values.name.rpartition(".")[0])
        codes = read_codes(tensor, weight_format, rows, columns, self.device)
        return expand(codes, weight_format) if tensor.expanded else codes
