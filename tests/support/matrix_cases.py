"""Random matrices in each form that a checkpoint reader can return, with the values that they stand for."""

import math

import torch

from backends.quantization.checkpoint import QuantizedWeight
from backends.quantization.loader import MatrixLoader
from loaders.models.shard import Span
from loaders.models.tensors import MatrixSlice
from loaders.models.weight_format import WeightFormat


def stored_format(kind, group_size, **flags):
    return WeightFormat(kind, group_size, stored_as="codes", **flags)


STORED_FORMATS = {
    "int4": stored_format("int4", 128, has_zeros=True),
    "int4 by 32, no zeros": stored_format("int4", 32),
    "int4 by 64, act-order": stored_format("int4", 64, has_zeros=True, act_order=True),
    "int8": stored_format("int8", 0),
    "int8 by 128, act-order": stored_format("int8", 128, has_zeros=True, act_order=True),
    "int8 by 16": stored_format("int8", 16),
    "fp8": stored_format("fp8", 0),
    "fp8 by 128": stored_format("fp8", 128),
}
FLOAT_FORMATS = {
    "int4": WeightFormat("int4", 128, has_zeros=True),
    "int8": WeightFormat("int8", 0),
    "fp8": WeightFormat("fp8", 0),
}


class InMemoryCheckpoint:
    """A `CheckpointReader` over tensors in memory."""

    def __init__(self, tensors, device):
        self.tensors, self.device = tensors, torch.device(device)
        self.checkpoint = {
            name: item.codes if isinstance(item, QuantizedWeight) else item for name, item in tensors.items()
        }

    def read_slice(self, name, rows, columns):
        tensor, rows, columns = (
            self.tensors[name],
            slice(rows.start, rows.stop),
            slice(columns.start, columns.stop),
        )
        if not isinstance(tensor, QuantizedWeight):
            return tensor[rows, columns].clone()
        zeros = None if tensor.zeros is None else tensor.zeros[rows]
        return QuantizedWeight(tensor.codes[rows, columns], tensor.scales[rows], zeros, tensor.g_idx[columns])


def random_tensor(weight_format, rows, columns, device):
    """Its values are of the order of 1 / sqrt(columns)."""
    if weight_format is None or weight_format.stored_as == "floats":
        return torch.randn(rows, columns, device=device) / math.sqrt(columns)
    kind, size = weight_format.kind, weight_format.group_size or columns
    levels, groups = 16 if kind == "int4" else 256, math.ceil(columns / size)
    codes = torch.randint(levels, (rows, columns), dtype=torch.uint8, device=device)
    if kind == "fp8":
        codes[codes & 127 == 127] = 1  # e4m3's NaN
    scales = (0.5 + torch.rand(rows, groups, device=device)).half().float() * 2.0 ** -round(
        math.log2(levels * math.sqrt(columns) / 2)
    )
    zeros = None
    if weight_format.has_zeros:  # the packing also has room for a zero point one past the largest code
        zeros = torch.randint(levels + 1, (rows, groups), dtype=torch.int16, device=device)
    positions = (torch.randperm if weight_format.act_order else torch.arange)(columns, device=device)
    return QuantizedWeight(codes, scales, zeros, (positions // size).int())


def values_of(tensor, kind):
    """Dequantizes by the formula in the docstring of `QuantizedWeight`."""
    if not isinstance(tensor, QuantizedWeight):
        return tensor
    groups = tensor.g_idx.long()
    if kind == "fp8":
        return tensor.codes.view(torch.float8_e4m3fn).float() * tensor.scales[:, groups]
    zeros = {"int4": 8, "int8": 128}[kind] if tensor.zeros is None else tensor.zeros[:, groups]
    return (tensor.codes.float() - zeros) * tensor.scales[:, groups]


class MatrixCase:
    """A stack of matrices, each of several parts. A part is the last rows of a tensor of its own."""

    def __init__(self, weight_format, part_rows, stored_columns, experts=1, device="cpu"):
        self.weight_format, self.stored_columns = weight_format, stored_columns
        self.parts = [
            [(f"{expert}.{part}", Span(3, 3 + rows)) for part, rows in enumerate(part_rows)]
            for expert in range(experts)
        ]
        tensors = {
            name: random_tensor(weight_format, rows.stop, stored_columns, device)
            for parts in self.parts
            for name, rows in parts
        }
        self.reader = InMemoryCheckpoint(tensors, device)
        self.reported_bytes = []

    def read(self, dtype, columns=None):
        slices = [MatrixSlice(parts, columns or Span(0, self.stored_columns)) for parts in self.parts]
        return MatrixLoader(self.reader, dtype, self.reported_bytes.append).experts(
            slices, self.weight_format
        )

    def values(self):
        """Returns [expert, rows, stored columns]."""
        kind = self.weight_format and self.weight_format.kind
        return torch.stack(
            [
                torch.cat([values_of(self.reader.tensors[name], kind)[rows.start :] for name, rows in parts])
                for parts in self.parts
            ]
        )


def random_routing(tokens, experts, top_k, device):
    topk_weights, topk_ids = torch.randn(tokens, experts, device=device).softmax(-1).topk(top_k)
    return topk_ids, topk_weights


def gated(gate_up):
    gate, up = gate_up.float().chunk(2, dim=1)
    return (torch.nn.functional.silu(gate) * up).to(gate_up.dtype)
