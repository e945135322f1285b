"""Moves size from activations into weights before 4-bit rounding, leaving the layer's function as it was.

Training makes a column of weights small where its input is huge. Rounding then loses that column, and the
input multiplies the loss. So small columns are enlarged, and whatever makes their input is shrunk to match.
It needs no calibration data, and costs nothing while serving.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from backends.matrices.stored import StoredTensors
from loaders.model.architecture import Architecture
from loaders.model.tensors import copies_of, matrix_slice
from loaders.planning.plan import Shard, Span

_STRENGTH = 0.7  # 1 would make the columns equal, at too high a cost to the other matrices with that input
_LEAST_SIZE = 0.1
_SAMPLE_ROWS = 1024
_SAMPLE_ELEMENTS = 2**23


@dataclass(frozen=True)
class BalancedLayer(StoredTensors):
    """A layer's tensors as if they had been saved balanced. Every shard works out the same factors."""

    column_factors: dict[str, Tensor] = field(default_factory=dict)
    row_factors: dict[str, Tensor] = field(default_factory=dict)
    norm_divisors: dict[str, Tensor] = field(default_factory=dict)  # by the norm's place in the layer

    def block(self, name: str, rows: Span, columns: Span) -> Tensor:
        block = super().block(name, rows, columns)
        assert isinstance(block, Tensor)
        return self.scale_rows(name, self.scale_columns(name, block, columns), rows)

    def scale_columns(self, name: str, block: Tensor, columns: Span) -> Tensor:
        factors = self.column_factors.get(name)
        return block if factors is None else block * factors[columns.start : columns.stop]

    def scale_rows(self, name: str, block: Tensor, rows: Span) -> Tensor:
        factors = self.row_factors.get(name)
        return block if factors is None else block * factors[rows.start : rows.stop, None]


def balance_layer(stored: StoredTensors, architecture: Architecture, layer: int) -> BalancedLayer:
    """Values and the MLP's `up` decide for their inputs: errors there matter most."""
    balanced, whole = (
        BalancedLayer(stored.checkpoint, stored.weight_format, stored.device),
        Shard.whole(architecture),
    )
    attention = matrix_slice(architecture, whole, layer, "query_key_value").parts
    mlp = matrix_slice(architecture, whole, layer, "gate_up").parts
    readers = {"attention_input": (attention[2], attention)}
    if architecture.family.block == "parallel":
        readers = {"attention_input": (attention[2], attention + mlp)}
    elif not architecture.experts:  # which each have small columns of their own
        readers["mlp_input"] = (mlp[1], mlp)
    for place, (decider, parts) in readers.items():
        balanced.norm_divisors[place] = factors = _enlargements(stored, *decider)
        balanced.column_factors.update((name, factors) for name, _ in parts)

    for expert in range(copies_of(architecture, "down")):
        ((down, down_rows),) = matrix_slice(architecture, whole, layer, "down", expert).parts
        up, up_rows = matrix_slice(architecture, whole, layer, "gate_up", expert).parts[1]
        balanced.column_factors[down] = factors = _enlargements(stored, down, down_rows)
        balanced.row_factors[up] = torch.cat([factors.new_ones(up_rows.start), 1 / factors])
    return balanced


def _enlargements(stored: StoredTensors, name: str, rows: Span) -> Tensor:
    columns = stored.checkpoint[name].shape[1]
    count = min(rows.size, _SAMPLE_ROWS, max(1, _SAMPLE_ELEMENTS // columns))
    sample = stored.block(name, Span(rows.start, rows.start + count), Span(0, columns))
    assert isinstance(sample, Tensor)
    squares = sample.float().square()
    sizes = (squares / (squares.mean(1, keepdim=True) + 1e-30)).mean(0).sqrt()
    return sizes.clamp(_LEAST_SIZE, 1) ** -_STRENGTH
