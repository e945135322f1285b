"""Batched LoRA.

All adapters of a matrix are concatenated along the rank, and each token's LoRA id masks the ranks of the
adapters that it does not use. Two thin products then serve any batch, with no sorting, inside a CUDA graph.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from backends.kernels.interface import LinearInput
from backends.quantization.checkpoint import read_tensor
from backends.quantization.loader import MatrixLoader
from backends.quantization.quantize import EqualizedLayer
from loaders.models.lora import LoraPair
from loaders.models.shard import Span
from loaders.models.weights import Linear

_RANK_ALIGNMENT = 8  # tensor cores need rows that are a multiple of 16 bytes

# For each target tensor: the index of each adapter that has it, the adapter's scaling, and its A and B.
PairsByTarget = Mapping[str, list[tuple[int, float, LoraPair]]]


class StackedLora(NamedTuple):
    lora_a: Tensor  # [rank, columns]
    lora_b: Tensor  # [rows, rank], with every scale applied
    adapter_indices: Tensor  # [rank]


@dataclass(frozen=True)
class LayerLora:
    """One layer's adapters, with the mask for one batch. The default applies none."""

    matrices: Mapping[str, StackedLora] = field(default_factory=dict)  # by role
    unused: Tensor | None = None  # [tokens, adapters]

    def add(self, role: str, inputs: LinearInput, output: Tensor) -> Tensor:
        if self.unused is None or not (lora := self.matrices.get(role)):
            return output
        assert isinstance(inputs, Tensor)
        shrunk = linear(inputs, lora.lora_a).masked_fill_(
            self.unused.index_select(1, lora.adapter_indices), 0
        )
        return output.addmm_(shrunk, lora.lora_b.T)


@dataclass(frozen=True)
class LoraStack:
    layers: list[dict[str, StackedLora]]
    unused_by_id: Tensor  # [LoRA ids, adapters]

    def for_tokens(self, lora_ids: Tensor) -> Iterator[LayerLora]:
        unused = self.unused_by_id.index_select(0, lora_ids)
        return (LayerLora(layer, unused) for layer in self.layers)


def stack_loras(
    matrix: Linear, prefix: str, pairs: PairsByTarget, loader: MatrixLoader
) -> StackedLora | None:
    """Reads a shard's slice of every adapter that targets a part of `matrix`."""
    first_rows = accumulate((part.num_rows for part in matrix.parts), initial=0)
    pieces = [
        (first_row, part.rows, *entry)
        for part, first_row in zip(matrix.parts, first_rows, strict=False)
        for entry in pairs.get(f"{prefix}{part.module}.weight", ())
    ]
    rank, columns, reader = sum(pair.lora_a.shape[0] for *_, pair in pieces), matrix.columns, loader.reader
    if not (rank and matrix.num_rows and columns.size):
        return None
    rank += -rank % _RANK_ALIGNMENT
    zeros = torch.zeros(rank, columns.size, dtype=loader.dtype, device=reader.device)
    stacked = StackedLora(
        zeros, zeros.new_zeros(matrix.num_rows, rank), zeros.new_zeros(rank, dtype=torch.int64)
    )
    start = 0
    for first_row, spans, index, scaling, pair in pieces:
        lora_a = read_tensor(pair.lora_a.sliced(1, columns.start, columns.stop), reader.device).float()
        lora_b = read_tensor(pair.lora_b, reader.device).float()
        if isinstance(reader, EqualizedLayer):
            lora_a = reader.scale_columns(pair.target, lora_a, columns)
            lora_b = reader.scale_rows(pair.target, lora_b, Span(0, len(lora_b)))
        lora_b = torch.cat([lora_b[rows.start : rows.stop] for rows in spans])
        lora_b = (lora_b * (scaling * pair.scale)).to(loader.dtype)
        # The mask keeps NaN in A from the tokens of other adapters, but not NaN in B, so move it to A.
        if not lora_b.isfinite().all():
            lora_a, lora_b = lora_a.fill_(torch.nan), lora_b.zero_()
        ranks = slice(start, start := start + len(lora_a))
        stacked.lora_a[ranks], stacked.adapter_indices[ranks] = lora_a, index
        stacked.lora_b[first_row : first_row + len(lora_b), ranks] = lora_b
    return stacked
