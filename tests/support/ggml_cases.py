"""Random matrices of GGUF's block types, with the `gguf` package as the oracle for their values."""

import gguf
import torch

from backends.quantization.ggml import GgmlMatrix
from backends.quantization.ggml_blocks import unpack_blocks
from loaders.models.shard import Span
from loaders.planner.ggml_packing import GgmlPacking
from scripts.random_gguf import random_blocks


def oracle(kind, blocks):
    return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[kind]))


def random_matrix(kind, rows, stored_columns, columns=None, device="cpu", experts=1):
    """Returns a stack of packed matrices, and their values."""
    columns, generator = columns or Span(0, stored_columns), torch.Generator().manual_seed(rows)
    stack = GgmlMatrix.empty(GgmlPacking.of(kind, columns), experts, rows, torch.device(device))
    values = []
    for expert in range(experts):
        blocks = random_blocks(kind, rows, stored_columns, stored_columns**-0.5, generator)
        stack[expert].fill(unpack_blocks(kind, blocks.to(device), columns))
        values.append(oracle(kind, blocks)[:, columns.start : columns.stop])
    return stack, torch.stack(values).to(device)
