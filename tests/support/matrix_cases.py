"""Random matrices in each form that a checkpoint reader can return, with the values that they stand for."""

import math

import torch

from backends.quantization.checkpoint import QuantizedWeight
from backends.quantization.loader import MatrixLoader
from loaders.models.shard import Span
from loaders.models.weight_format import WeightFormat
from loaders.models.weights import ANY_EXPERT, Linear, Part, Routing


def stored_format(kind, group_size, **flags):
    return WeightFormat(kind, group_size, stored_as="unpacked", **flags)


STORED_FORMATS = {
    "int4": stored_format("int4", 128, has_zeros=True),
    "int4 by 32, no zeros": stored_format("int4", 32),
    "int4 by 64, act-order": stored_format("int4", 64, has_zeros=True, act_order=True),
    "int8": stored_format("int8", 0),
    "int8 by 128, act-order": stored_format("int8", 128, has_zeros=True, act_order=True),
    "int8 by 16": stored_format("int8", 16),
    "fp8": stored_format("fp8", 0),
    "fp8 by 128": stored_format("fp8", 128),
    "mxfp4": stored_format("mxfp4", 32),
    "nvfp4": stored_format("nvfp4", 16),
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

    def stored_form(self, name):
        g_idx = getattr(self.tensors[name], "g_idx", None)
        return None if g_idx is None else tuple(g_idx.tolist())

    def read_slice(self, name, rows, columns):
        return self.tensors[name][rows.start : rows.stop, columns.start : columns.stop].clone()

    def read_codes(self, names, rows, columns):
        def join(field):
            parts = [getattr(self.tensors[name], field) for name in names]
            return None if parts[0] is None else torch.cat([part[rows.start : rows.stop] for part in parts])

        own = slice(columns.start, columns.stop)
        g_idx = self.tensors[names[0]].g_idx[own]
        return QuantizedWeight(
            join("codes")[:, own], join("scales"), join("zeros"), g_idx, join("global_scale")
        )


def random_tensor(weight_format, rows, columns, device):
    """Its values are of the order of 1 / sqrt(columns)."""
    if weight_format is None or weight_format.stored_as == "floats":
        return torch.randn(rows, columns, device=device) / math.sqrt(columns)
    kind, size = weight_format.kind, weight_format.group_size or columns
    levels, groups = 2**weight_format.bits, math.ceil(columns / size)
    codes = torch.randint(levels, (rows, columns), dtype=torch.uint8, device=device)
    g_idx = (
        (torch.randperm if weight_format.act_order else torch.arange)(columns, device=device) // size
    ).int()
    if kind == "mxfp4":
        largest = 126 - round(math.log2(columns) / 2)
        scales = torch.randint(largest - 3, largest + 1, (rows, groups), dtype=torch.uint8, device=device)
        return QuantizedWeight(codes, scales, None, g_idx)
    if kind == "nvfp4":
        scales = torch.randint(96, 127, (rows, groups), dtype=torch.uint8, device=device)
        global_scale = (0.5 + torch.rand(1, device=device)) / (600 * math.sqrt(columns))
        return QuantizedWeight(codes, scales, None, g_idx, global_scale.repeat(rows))
    if kind == "fp8":
        codes[codes & 127 == 127] = 1  # e4m3's NaN
    scales = (0.5 + torch.rand(rows, groups, device=device)).half().float() * 2.0 ** -round(
        math.log2(levels * math.sqrt(columns) / 2)
    )
    zeros = None
    if weight_format.has_zeros:  # the packing also has room for a zero point one past the largest code
        zeros = torch.randint(levels + 1, (rows, groups), dtype=torch.int16, device=device)
    return QuantizedWeight(codes, scales, zeros, g_idx)


def values_of(tensor, kind):
    """Dequantizes by the formula in the docstring of `QuantizedWeight`."""
    if not isinstance(tensor, QuantizedWeight):
        return tensor
    groups = tensor.g_idx.long()
    if kind == "fp8":
        return tensor.codes.view(torch.float8_e4m3fn).float() * tensor.scales[:, groups]
    if kind in ("mxfp4", "nvfp4"):
        sign, exponent, mantissa = tensor.codes >> 3, tensor.codes >> 1 & 3, tensor.codes & 1
        values = torch.where(exponent > 0, (2 + mantissa) << exponent, 2 * mantissa) * (0.25 - sign / 2)
        if kind == "mxfp4":
            return (values * 2 ** (tensor.scales.double() - 127)[:, groups]).float()
        return (
            values
            * (tensor.scales.view(torch.float8_e4m3fn).float() * tensor.global_scale[:, None])[:, groups]
        )
    zeros = {"int4": 8, "int8": 128}[kind] if tensor.zeros is None else tensor.zeros[:, groups]
    return (tensor.codes.float() - zeros) * tensor.scales[:, groups]


class MatrixCase:
    """A stack of matrices, each of several parts. A part is the last rows of a tensor of its own.

    `weight_format` may be a list, with a format for each part.
    """

    def __init__(self, weight_format, part_rows, stored_columns, experts=1, device="cpu"):
        self.stored_columns, self.experts = stored_columns, experts
        formats = weight_format if isinstance(weight_format, list) else [weight_format] * len(part_rows)
        self.parts = tuple(
            Part(f"{ANY_EXPERT}.{index}", 3 + rows, (Span(3, 3 + rows),))
            for index, rows in enumerate(part_rows)
        )
        self.formats = tuple(
            (part.module, item) for part, item in zip(self.parts, formats, strict=True) if item
        )
        self.kinds = [item and item.kind for item in formats]
        tensors = {
            f"{expert}.{index}.weight": random_tensor(item, 3 + part_rows[index], stored_columns, device)
            for expert in range(experts)
            for index, item in enumerate(formats)
        }
        self.reader = InMemoryCheckpoint(tensors, device)
        self.reported_bytes = []

    def linear(self, columns=None, held=None):
        routing = Routing(held or Span(0, self.experts), self.experts, 1)
        return Linear(
            self.parts, columns or Span(0, self.stored_columns), self.stored_columns, routing=routing
        )

    def read(self, dtype, columns=None, held=None):
        loader = MatrixLoader(self.reader, dtype, self.reported_bytes.append)
        return loader.linear(self.linear(columns, held), self.formats, "")

    def values(self):
        """Returns [expert, rows, stored columns]."""
        parts = [
            values_of(self.reader.tensors[f"{expert}.{index}.weight"], kind)[3:]
            for expert in range(self.experts)
            for index, kind in enumerate(self.kinds)
        ]
        return torch.cat(parts).view(self.experts, -1, self.stored_columns)
