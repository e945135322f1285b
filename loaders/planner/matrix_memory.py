"""How quantized matrices are packed on a device, and the bytes that they and their matmuls take."""

import math
from typing import NamedTuple

from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.models.weight_format import WeightFormat, WeightKind

TILE_COLUMNS = 128
MAX_PARTS = 3  # a fused matrix has at most three parts: queries, keys and values

REFERENCE_DEQUANT_ELEMENTS = 2**22  # weights that the reference kernel dequantizes at one time
CUBLAS_DEQUANT_ELEMENTS = 2**25  # weights that are dequantized for cuBLAS at one time
MAX_FUSED_ROWS = 256  # with more inputs, dequantizing once is cheaper than doing so for each tile
SPLIT_K_ELEMENTS = 2**22  # partial sums of a split-K matmul
MAX_TILE_ROWS = 128  # input rows in a kernel's tile

_REFERENCE_BYTES_PER_WEIGHT = 10  # two integer copies, the float32 value, its scale and its zero point


class Packing(NamedTuple):
    """A row is packed as tiles of 128 quantized values in 32-bit words, with a scale for each group.

    The values at the same bits of a tile's words form a plane of 16 or 32 adjacent columns. A kernel extracts
    a plane with one mask, so a plane must not span two groups. Where the checkpoint's groups do not line up
    with planes, the columns are permuted and padded, and the inputs are permuted to match.
    """

    kind: WeightKind
    columns: int
    width: int  # the columns with their padding
    group_size: int  # 0 if there is one group
    groups: Span  # the checkpoint's groups whose scales this shard holds
    has_zeros: bool
    scale_words: int  # a zero point takes its scale's lowest bits, or a second word in a float32 model
    orders: int  # permutation tables from packed column to input column; 0 if none is permuted
    uneven: bool  # groups take different numbers of planes, so a table gives each plane's group

    @property
    def planes(self) -> int:
        return 8 if self.kind == "int4" else 4

    @property
    def plane_columns(self) -> int:
        return TILE_COLUMNS // self.planes

    @property
    def max_splits(self) -> int:
        """The largest split-K factor. A loop over fewer than four tiles ends before its loads overlap."""
        return min(8, self.width // (4 * TILE_COLUMNS))


def choose_packing(columns: Span, stored_columns: int, weight_format: WeightFormat, itemsize: int) -> Packing:
    kind, size, has_zeros = weight_format.kind, weight_format.group_size, weight_format.has_zeros
    width, groups, orders, uneven = columns.size, Span(0, 1), 0, False
    if size >= stored_columns or not columns.size:
        size = 0
    if size:
        plane_columns = 16 if kind == "int4" else 32
        if weight_format.act_order:
            groups, orders = Span(0, math.ceil(stored_columns / size)), MAX_PARTS
            width = groups.size * size
        else:
            groups = Span(columns.start // size, math.ceil(columns.stop / size))
            width, orders = columns.stop - groups.start * size, int(columns.start % size > 0)
        uneven_width = _round_up_to_tiles(columns.size + groups.size * (plane_columns - 1))
        if size % plane_columns or uneven_width < width:
            width, orders, uneven = uneven_width, orders or 1, True
    scale_words = 2 if has_zeros and itemsize == 4 else 1
    return Packing(
        kind, columns.size, _round_up_to_tiles(width), size, groups, has_zeros, scale_words, orders, uneven
    )


def matrix_bytes(
    rows: int, columns: Span, stored_columns: int, weight_format: WeightFormat | None, itemsize: int
) -> int:
    """Returns the exact size of one matrix, or of one expert's.

    `columns` is the shard's range of the checkpoint's `stored_columns`, and may be empty.
    """
    if weight_format is None or not rows or not columns.size:
        return rows * columns.size * itemsize
    packing = choose_packing(columns, stored_columns, weight_format, itemsize)
    row_words = packing.width // packing.planes + packing.groups.size * packing.scale_words
    table_words = packing.width + packing.uneven * packing.width // packing.plane_columns
    return 4 * (rows * row_words + packing.orders * table_words)


def matmul_scratch_bytes(spec: ModelSpec, shard: Shard, tokens: int, itemsize: int, runs_triton: bool) -> int:
    """The most that a step's matmuls hold at once, beyond the inputs and outputs of a dense layer.

    For a mixture of experts, this includes all activations between the MLP's input and its output.
    """
    if spec.weight_format is None and spec.experts is None:
        return 0
    hidden, intermediate, size = spec.hidden_size, shard.intermediate, spec.head_dim

    def scratch(rows: int, columns: Span, stored_columns: int, inputs: int, grouped: bool = False) -> int:
        if spec.weight_format is None:
            return 0
        packing = choose_packing(columns, stored_columns, spec.weight_format, itemsize)
        permuted = inputs * packing.width * itemsize if packing.orders else 0
        return permuted + (0 if grouped else _workspace_bytes(packing, rows, inputs, itemsize, runs_triton))

    queries, all_columns = Span(shard.heads.start * size, shard.heads.stop * size), Span(0, hidden)
    attention = max(
        scratch(queries.size + 2 * shard.kv_heads.size * size, all_columns, hidden, tokens),
        scratch(hidden, queries, spec.num_heads * size, tokens),
    )
    experts = spec.experts
    grouped = experts is not None and runs_triton
    # The reference kernel runs one expert at a time, and every token may be routed to it.
    inputs = tokens * experts.top_k if experts and grouped else tokens
    gate_up = scratch(2 * intermediate.size, all_columns, hidden, inputs, grouped)
    down = scratch(hidden, intermediate, spec.intermediate_size, inputs, grouped)
    if experts is None:
        return max(attention, gate_up, down)
    intermediate_bytes, result_bytes = inputs * intermediate.size * itemsize, inputs * hidden * itemsize
    moe_bytes = max(
        2 * intermediate_bytes + gate_up, 3 * intermediate_bytes, intermediate_bytes + down + result_bytes
    )
    if grouped:
        moe_bytes += 8 * (inputs + experts.num_experts * MAX_TILE_ROWS)  # the sorted token-expert pairs
    else:  # one expert's inputs and token indices, and its weighted outputs and their sum in float32
        moe_bytes += result_bytes + tokens * (8 * hidden + experts.top_k + 32)
    return max(attention, moe_bytes)


def _workspace_bytes(packing: Packing, rows: int, inputs: int, itemsize: int, runs_triton: bool) -> int:
    def chunk(elements: int) -> int:
        return min(rows * packing.width, max(elements, packing.width))

    if not runs_triton:
        return chunk(REFERENCE_DEQUANT_ELEMENTS) * _REFERENCE_BYTES_PER_WEIGHT
    partial_sums = 4 * min(SPLIT_K_ELEMENTS, inputs * rows * packing.max_splits)
    return max(partial_sums, chunk(CUBLAS_DEQUANT_ELEMENTS) * itemsize if inputs > MAX_FUSED_ROWS else 0)


def _round_up_to_tiles(columns: int) -> int:
    return -(-columns // TILE_COLUMNS) * TILE_COLUMNS
