"""What matrices take on a device, and what multiplying by them does. The backends lay them out by this."""

import math
from typing import NamedTuple

from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.models.weight_format import WeightFormat, WeightKind

TILE_COLUMNS = 128
MAX_PARTS = 3  # of a stacked matrix: queries, keys and values

REFERENCE_DEQUANT_ELEMENTS = 2**22  # weights that the torch twin expands at one time
CUBLAS_DEQUANT_ELEMENTS = 2**25  # and that are expanded for cuBLAS
MAX_FUSED_ROWS = 256  # beyond it, expanding a weight once costs less than unpacking it for each tile of rows
SPLIT_K_ELEMENTS = 2**22  # partial sums of a product that is split along its columns
MAX_TILE_ROWS = 128  # of inputs

_TWIN_BYTES_PER_WEIGHT = 10  # codes in two arrangements, float32 values, and their scales and zeros


class Packing(NamedTuple):
    """How a row is packed: as tiles of 128 codes in 32-bit words, and a scale for each group.

    The codes at the same bits of a tile's words are a plane: 16 or 32 neighbouring columns. A kernel takes
    a plane from the words with one mask, so no plane may hold columns of two groups. Where the checkpoint's
    columns do not fall that way, they are moved and padded, and the inputs are moved to match.
    """

    kind: WeightKind
    columns: int
    width: int  # with the padding
    group_size: int  # 0 if there is one group
    groups: Span  # those of the checkpoint's whose scales are held
    has_zeros: bool
    scale_words: int  # a zero takes its scale's lowest bits; in a float32 model, a word of its own
    orders: int  # tables of the input for each packed column; 0 if no column is moved
    uneven: bool  # groups take different numbers of planes, so a table names each plane's

    @property
    def planes(self) -> int:
        return 8 if self.kind == "int4" else 4

    @property
    def plane_columns(self) -> int:
        return TILE_COLUMNS // self.planes

    @property
    def max_splits(self) -> int:
        """Of the columns among programs. A loop over fewer than four tiles ends before its loads overlap."""
        return min(8, self.width // (4 * TILE_COLUMNS))


def choose_packing(
    columns: Span, stored_columns: int, weight_format: WeightFormat, element_bytes: int
) -> Packing:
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
        uneven_width = _whole_tiles(columns.size + groups.size * (plane_columns - 1))
        if size % plane_columns or uneven_width < width:
            width, orders, uneven = uneven_width, orders or 1, True
    scale_words = 2 if has_zeros and element_bytes == 4 else 1
    return Packing(
        kind, columns.size, _whole_tiles(width), size, groups, has_zeros, scale_words, orders, uneven
    )


def matrix_bytes(
    rows: int, columns: Span, stored_columns: int, weight_format: WeightFormat | None, element_bytes: int
) -> int:
    """Exactly, for one matrix or one expert.

    `columns` is the shard's range of the checkpoint's `stored_columns`, and may be empty.
    """
    if weight_format is None or not rows or not columns.size:
        return rows * columns.size * element_bytes
    packing = choose_packing(columns, stored_columns, weight_format, element_bytes)
    row_words = packing.width // packing.planes + packing.groups.size * packing.scale_words
    table_words = packing.width + packing.uneven * packing.width // packing.plane_columns
    return 4 * (rows * row_words + packing.orders * table_words)


def matmul_scratch_bytes(
    spec: ModelSpec, shard: Shard, tokens: int, element_bytes: int, runs_triton: bool
) -> int:
    """The most that a step's products hold at once, beyond the inputs and results of a dense layer.

    With experts, all that lies between the MLP's inputs and its result is counted here.
    """
    if spec.weight_format is None and spec.experts is None:
        return 0
    hidden, channels, size = spec.hidden_size, shard.intermediate, spec.head_dim

    def scratch(rows: int, columns: Span, stored_columns: int, inputs: int, grouped: bool = False) -> int:
        if spec.weight_format is None:
            return 0
        packing = choose_packing(columns, stored_columns, spec.weight_format, element_bytes)
        moved = inputs * packing.width * element_bytes if packing.orders else 0
        return moved + (0 if grouped else _working_bytes(packing, rows, inputs, element_bytes, runs_triton))

    queries, all_columns = Span(shard.heads.start * size, shard.heads.stop * size), Span(0, hidden)
    attention = max(
        scratch(queries.size + 2 * shard.kv_heads.size * size, all_columns, hidden, tokens),
        scratch(hidden, queries, spec.num_heads * size, tokens),
    )
    experts = spec.experts
    grouped = experts is not None and runs_triton
    # The twin takes one expert at a time, and every token may have chosen it.
    inputs = tokens * experts.top_k if experts and grouped else tokens
    gate_up = scratch(2 * channels.size, all_columns, hidden, inputs, grouped)
    down = scratch(hidden, channels, spec.intermediate_size, inputs, grouped)
    if experts is None:
        return max(attention, gate_up, down)
    channel_bytes, result_bytes = inputs * channels.size * element_bytes, inputs * hidden * element_bytes
    held = max(2 * channel_bytes + gate_up, 3 * channel_bytes, channel_bytes + down + result_bytes)
    if grouped:
        held += 8 * (inputs + experts.num_experts * MAX_TILE_ROWS)  # the sorted pairs
    else:  # an expert's inputs, its weighted results and the sum in float32, and which rows are its own
        held += result_bytes + tokens * (8 * hidden + experts.top_k + 32)
    return max(attention, held)


def _working_bytes(packing: Packing, rows: int, inputs: int, element_bytes: int, runs_triton: bool) -> int:
    def block(elements: int) -> int:
        return min(rows * packing.width, max(elements, packing.width))

    if not runs_triton:
        return block(REFERENCE_DEQUANT_ELEMENTS) * _TWIN_BYTES_PER_WEIGHT
    partial_sums = 4 * min(SPLIT_K_ELEMENTS, inputs * rows * packing.max_splits)
    return max(partial_sums, block(CUBLAS_DEQUANT_ELEMENTS) * element_bytes if inputs > MAX_FUSED_ROWS else 0)


def _whole_tiles(columns: int) -> int:
    return -(-columns // TILE_COLUMNS) * TILE_COLUMNS
