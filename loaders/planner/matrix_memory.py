"""How quantized matrices are packed on a device, and the bytes that they and their matmuls take."""

import math
from itertools import groupby
from typing import NamedTuple

from loaders.models.shard import Span
from loaders.models.weight_format import EXL3_BLOCK, Formats, WeightFormat, WeightKind
from loaders.models.weights import Linear, Weights
from loaders.planner.exl3_packing import Exl3Packing
from loaders.planner.ggml_packing import GgmlPacking, can_pack

TILE_COLUMNS = 128
FP4_BLOCK_COLUMNS = 64
FP4_GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16}

REFERENCE_DEQUANT_ELEMENTS = 2**22  # weights that the reference kernel dequantizes at one time
CUBLAS_DEQUANT_ELEMENTS = 2**25  # weights that are dequantized for cuBLAS at one time
MAX_FUSED_ROWS = 256  # with more inputs, dequantizing once is cheaper than doing so for each tile
SPLIT_K_ELEMENTS = 2**22  # partial sums of a split-K matmul
MAX_SPLITS = 8
MAX_TILE_ROWS = 128  # input rows in a kernel's tile

_REFERENCE_BYTES_PER_WEIGHT = 10  # two integer copies, the float32 value, its scale and its zero point


class Packing(NamedTuple):
    """A row is packed as tiles of 128 quantized values in 32-bit words, with a scale for each group.

    Integers come in chunks of 16 words, which hold 4 stripes of 32 columns in int4, or 2 in int8. The halves
    of word j hold columns 2j and 2j + 1 of each stripe, so one mask extracts a pair for a tensor core.

    A plane is the 16 adjacent columns in int4, or 32 otherwise, that always share a scale. Where the
    checkpoint's groups do not line up with planes, the columns are permuted and padded, and the inputs are
    permuted to match.

    FP8 rows are plain e4m3 bytes in column order, which FP8 tensor cores read as they are.

    FP4 rows are blocks of 8 words, laid out like a chunk of int4 but with planes for stripes. A row has a
    byte for each group's scale, padded to whole words, and then one float32 scale for the whole row.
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
    def is_fp4(self) -> bool:
        return self.kind in FP4_GROUP_SIZES

    @property
    def planes(self) -> int:
        return 4 if self.kind in ("int8", "fp8") else 8

    @property
    def plane_columns(self) -> int:
        return TILE_COLUMNS // self.planes

    @property
    def scales_shape(self) -> tuple[int, int]:
        """The shape of one row's scales, in words."""
        return math.ceil(self.groups.size / 4) + 1 if self.is_fp4 else self.groups.size, self.scale_words

    @property
    def max_splits(self) -> int:
        return max_splits(self.width)


def max_splits(width: int) -> int:
    """The largest split-K factor. A loop over fewer than four tiles ends before its loads overlap."""
    return min(MAX_SPLITS, width // (4 * TILE_COLUMNS))


def choose_packing(
    columns: Span, stored_columns: int, weight_format: WeightFormat, itemsize: int, num_parts: int = 1
) -> Packing:
    """With act-order, each of a fused matrix's `num_parts` may have its own order of columns."""
    kind, size, has_zeros = weight_format.kind, weight_format.group_size, weight_format.has_zeros
    width, groups, orders, uneven = columns.size, Span(0, 1), 0, False
    if kind in FP4_GROUP_SIZES:
        size = FP4_GROUP_SIZES[kind]
    elif size >= stored_columns or not columns.size:
        size = 0
    if size and weight_format.act_order:
        groups, orders = Span(0, math.ceil(stored_columns / size)), num_parts
        width = groups.size * size
    elif size:
        groups = Span(columns.start // size, math.ceil(columns.stop / size))
        width, orders = columns.stop - groups.start * size, int(columns.start % size > 0)
    if size and kind not in FP4_GROUP_SIZES:
        plane_columns = 16 if kind == "int4" else 32
        uneven_width = round_up(columns.size + groups.size * (plane_columns - 1), TILE_COLUMNS)
        if size % plane_columns or uneven_width < width:
            width, orders, uneven = uneven_width, orders or 1, True
    width = round_up(width, FP4_BLOCK_COLUMNS if kind in FP4_GROUP_SIZES else TILE_COLUMNS)
    scale_words = 2 if has_zeros and itemsize == 4 else 1
    return Packing(kind, columns.size, width, size, groups, has_zeros, scale_words, orders, uneven)


def segments(linear: Linear, formats: Formats) -> list[tuple[Linear, WeightFormat | None]]:
    """Splits a matrix into runs of parts that are held in one format. An empty matrix is never packed."""
    if not (formats and linear.stays_packed and linear.num_matrices * linear.num_rows * linear.columns.size):
        return [(linear, None)]
    by_module = {
        module: own for module, own in formats if own.stored_as != "ggml" or can_pack(linear.columns)
    }
    runs = groupby((part for part in linear.parts if part.num_rows), lambda part: by_module.get(part.module))
    result = []
    for weight_format, parts in runs:
        # The experts' kernels take one input for a matrix, and EXL3 rotates it differently for each module.
        is_apart = linear.routing and weight_format and weight_format.stored_as == "exl3"
        groups = [(part,) for part in parts] if is_apart else [tuple(parts)]
        result += [(linear._replace(parts=group), weight_format) for group in groups]
    return result


def linear_bytes(linear: Linear, formats: Formats, itemsize: int, keeps_16_bits: bool = False) -> int:
    """Returns the exact size on the device of a matrix, or of all the shard's experts, with the bias."""
    size, shared = linear.holds_bias * linear.num_rows * itemsize, 0
    is_narrow = keeps_16_bits and linear.is_held_as_stored(formats)
    float_bytes = 1 if linear.fp8_rows else 2 if is_narrow else itemsize
    for segment, weight_format in segments(linear, formats):
        if weight_format is None:
            size += segment.num_rows * segment.columns.size * float_bytes
            continue
        if weight_format.stored_as == "exl3":
            size += Exl3Packing.of(segment, weight_format).nbytes
            continue
        if weight_format.stored_as == "ggml":
            blocks = GgmlPacking.of(weight_format.kind, segment.columns)
            size, shared = size + segment.num_rows * blocks.row_bytes, shared + blocks.grid_bytes
            continue
        packing = _segment_packing(segment, weight_format, itemsize)
        row_words = packing.width // packing.planes + math.prod(packing.scales_shape)
        table_words = packing.width + packing.uneven * packing.width // packing.plane_columns
        size += 4 * (segment.num_rows * row_words + packing.orders * table_words)
    return linear.num_matrices * size + shared


def matmul_scratch_bytes(
    weights: Weights, formats: Formats, tokens: int, itemsize: int, runs_triton: bool
) -> int:
    """The most that the matmuls of `weights` hold at once, beyond their inputs and outputs.

    For a mixture of experts, this includes all activations between the experts' input and their summed
    output. It does not include the router's logits.
    """

    def scratch(linear: Linear, inputs: int) -> int:
        most = 0
        for segment, weight_format in segments(linear, formats):
            if weight_format is None:
                continue
            if weight_format.stored_as == "exl3":
                most = max(most, _exl3_scratch_bytes(segment, weight_format, inputs, itemsize, runs_triton))
                continue
            size, width = 0, segment.columns.size
            if weight_format.stored_as != "ggml":
                packing = _segment_packing(segment, weight_format, itemsize)
                width = packing.width
                size = inputs * width * itemsize if packing.orders else 0  # the permuted inputs
            if not (linear.routing and runs_triton):
                size += _workspace_bytes(width, segment.num_rows, inputs, itemsize, runs_triton)
            if runs_triton and weight_format.kind == "fp8" and not linear.routing:
                size += inputs * (width + 4)  # the quantized inputs and their scales
            most = max(most, size)
        return most

    linears = [weight for weight in weights.values() if isinstance(weight, Linear)]
    plain_bytes = max((scratch(linear, tokens) for linear in linears if not linear.routing), default=0)
    if not (stacks := [linear for linear in linears if linear.routing]):
        return plain_bytes
    gate_up, down = stacks
    assert down.routing
    # The reference kernel runs one expert at a time, and every token may be routed to it.
    top_k, hidden = down.routing.top_k, down.num_rows
    inputs = tokens * top_k if runs_triton else tokens
    intermediate_bytes, result_bytes = inputs * down.columns.size * itemsize, inputs * hidden * itemsize
    moe_bytes = intermediate_bytes + scratch(down, inputs) + result_bytes
    if runs_triton:  # The gate and up product applies the activation, and stores only its result.
        moe_bytes = max(moe_bytes, intermediate_bytes + scratch(gate_up, inputs))
        moe_bytes += 16 * inputs + 8 * down.num_matrices * MAX_TILE_ROWS  # the choices, and their sorted list
    else:
        moe_bytes = max(moe_bytes, 2 * intermediate_bytes + scratch(gate_up, inputs), 3 * intermediate_bytes)
        # It also holds one expert's inputs and token indices, and in float32 its results and their sum.
        moe_bytes += result_bytes + tokens * (8 * hidden + top_k + 32)
    return max(plain_bytes, moe_bytes)


def _segment_packing(segment: Linear, weight_format: WeightFormat, itemsize: int) -> Packing:
    return choose_packing(
        segment.columns, segment.stored_columns, weight_format, itemsize, len(segment.parts)
    )


def _exl3_scratch_bytes(
    segment: Linear, weight_format: WeightFormat, inputs: int, itemsize: int, runs_triton: bool
) -> int:
    packing = Exl3Packing.of(segment, weight_format)
    if not runs_triton:
        return packing.reference_scratch_bytes(inputs)
    products = inputs * packing.height * itemsize
    if not segment.routing:
        partial_sums = min(inputs, MAX_FUSED_ROWS) * packing.height * max_splits(packing.width)
        decoded = packing.blocks_within(CUBLAS_DEQUANT_ELEMENTS) * EXL3_BLOCK * packing.width * itemsize
        products = max(
            products + decoded * (inputs > MAX_FUSED_ROWS), 4 * min(SPLIT_K_ELEMENTS, partial_sums)
        )
    return inputs * len(packing.modules) * packing.width * itemsize + products


def _workspace_bytes(width: int, rows: int, inputs: int, itemsize: int, runs_triton: bool) -> int:
    def chunk(elements: int) -> int:
        return min(rows * width, max(elements, width))

    if not runs_triton:
        return chunk(REFERENCE_DEQUANT_ELEMENTS) * _REFERENCE_BYTES_PER_WEIGHT
    partial_sums = 4 * min(SPLIT_K_ELEMENTS, inputs * rows * max_splits(width))
    return max(partial_sums, chunk(CUBLAS_DEQUANT_ELEMENTS) * itemsize if inputs > MAX_FUSED_ROWS else 0)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
