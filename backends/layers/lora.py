"""LoRA adapters beside a shard's matrices.

All adapters of a matrix are stacked along the rank, and each row's mix blanks the ranks that are not its
own. So two thin products serve a batch of any mixes, with no sorting, and a graph can hold them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from backends.quantization.checkpoint import CheckpointReader, read_tensor
from backends.quantization.quantize import BalancedLayer
from loaders.models.lora import LoraPair
from loaders.models.shard import Span
from loaders.models.tensors import MatrixSlice
from loaders.models.weight_format import Role

_RANK_UNIT = 8  # the matrix units want rows of whole 16 bytes

_Pairs = Mapping[str, list[tuple[int, float, LoraPair]]]  # by target: its adapter's place and scaling


class LowRank(NamedTuple):
    down: Tensor  # [rank, columns]
    up: Tensor  # [rows, rank], with every scale applied
    owners: Tensor  # [rank]: the adapter's place


@dataclass(frozen=True)
class Adaptation:
    """Of one layer, for the rows of one step."""

    matrices: Mapping[Role, LowRank] = field(default_factory=dict)
    unused: Tensor | None = None  # [rows, adapters]

    def add(self, role: Role, inputs: Tensor, output: Tensor) -> Tensor:
        if self.unused is None or not (matrix := self.matrices.get(role)):
            return output
        narrow = linear(inputs, matrix.down).masked_fill_(self.unused.index_select(1, matrix.owners), 0)
        return output.addmm_(narrow, matrix.up.T)


@dataclass(frozen=True)
class Adapters:
    layers: list[dict[Role, LowRank]]
    unused_by_mix: Tensor

    def for_rows(self, mixes: Tensor) -> Iterator[Adaptation]:
        unused = self.unused_by_mix.index_select(0, mixes)
        return (Adaptation(layer, unused) for layer in self.layers)


def _stack(
    wanted: MatrixSlice, pairs: _Pairs, stored: CheckpointReader, dtype: torch.dtype
) -> LowRank | None:
    first_rows = accumulate((rows.size for _, rows in wanted.parts), initial=0)
    pieces = [
        (first_row, rows, *entry)
        for (name, rows), first_row in zip(wanted.parts, first_rows, strict=False)
        for entry in pairs.get(name, ())
    ]
    rank = sum(pair.lora_a.shape[0] for *_, pair in pieces)
    if not (rank and wanted.rows and wanted.columns.size):
        return None
    rank += -rank % _RANK_UNIT
    down = torch.zeros(rank, wanted.columns.size, dtype=dtype, device=stored.device)
    stack, start = (
        LowRank(down, down.new_zeros(wanted.rows, rank), down.new_zeros(rank, dtype=torch.int64)),
        0,
    )
    for first_row, rows, place, scaling, pair in pieces:
        own_down, own_up = _read_pair(pair, rows, wanted.columns, stored)
        own_up = (own_up * (scaling * pair.scale)).to(dtype)
        if not own_up.isfinite().all():  # blanking hides a damaged `down` from other rows, but not an `up`
            own_down, own_up = own_down.fill_(torch.nan), own_up.zero_()
        ranks = slice(start, start := start + len(own_down))
        stack.down[ranks], stack.owners[ranks] = own_down, place
        stack.up[first_row : first_row + rows.size, ranks] = own_up
    return stack


def _read_pair(pair: LoraPair, rows: Span, columns: Span, stored: CheckpointReader) -> tuple[Tensor, Tensor]:
    """In float32, and balanced as its matrix was."""
    down = read_tensor(pair.lora_a.sliced(1, columns.start, columns.stop), stored.device).to(
        torch.float32, copy=True
    )
    up = read_tensor(pair.lora_b.sliced(0, rows.start, rows.stop), stored.device).float()
    if isinstance(stored, BalancedLayer):
        down, up = stored.scale_columns(pair.target, down, columns), stored.scale_rows(pair.target, up, rows)
    return down, up
