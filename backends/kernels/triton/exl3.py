"""Products with EXL3 matrices, in three launches: rotate the inputs, multiply, and rotate the results.

In a 16-bit model the rotated inputs are float16, because the codebooks' values are.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.triton.elementwise import gated_activation, relu2
from backends.kernels.triton.exl3_decode import input_positions, tile_dots, trellis_of
from backends.kernels.triton.hardware import pdl_wait
from backends.kernels.triton.packed import gemm_tiles
from backends.quantization.exl3 import Exl3Matrix
from loaders.models.ffn import Activation
from loaders.models.weight_format import EXL3_BLOCK
from loaders.planner.matrix_memory import MAX_FUSED_ROWS, MAX_SPLITS

_BLOCK = tl.constexpr(EXL3_BLOCK)
_NORMALIZER = tl.constexpr(EXL3_BLOCK**-0.5)
_BLOCKS = 8  # that a program rotates
_MAX_STAGES = 3
_PAIRS = 8  # of a tile, that a program rotates in turn


@triton.jit
def _hadamard(values):
    """Transforms each row of float32 [blocks, 128], with a butterfly for each bit of a column's index."""
    BLOCKS: tl.constexpr = values.shape[0]
    is_second = tl.arange(0, 2)[None, :, None] == 1
    for bit in tl.static_range(7):
        halves = tl.reshape(values, (BLOCKS * _BLOCK >> bit + 1, 2, 1 << bit))
        total = tl.sum(halves, 1, keep_dims=True)
        values = tl.reshape(tl.where(is_second, total - 2 * halves, total), (BLOCKS, _BLOCK))
    return values * _NORMALIZER


@triton.jit
def _expert_and_count(tiles):
    """Without `tiles` a program has one token of the only matrix. With them it has a tile of pairs."""
    if tiles is None:
        expert, count = 0, 1
    else:
        tile = tiles + 2 * tl.program_id(0)
        expert, count = tl.load(tile).to(tl.int64), tl.load(tile + 1)
    return expert, count


@triton.jit
def _row(sorted_pairs, tile_size, position):
    if sorted_pairs is None:
        row = tl.program_id(0)
    else:
        row = tl.load(sorted_pairs + tl.program_id(0) * tile_size + position)
    return row.to(tl.int64)


@triton.jit(do_not_specialize=["tile_size", "fan_out", "modules"])
def rotate_inputs(
    inputs, scales, scales_stride, output, sorted_pairs, tiles, tile_size, fan_out, modules, first_column,
    columns, width, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Writes [rows, modules, width]. The inputs begin at `first_column` of the first block."""
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    offsets = blocks * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    sources = offsets % width - first_column
    is_held, is_input = offsets < modules * width, (sources >= 0) & (sources < columns)
    pdl_wait()
    expert, count = _expert_and_count(tiles)
    for position in range(tl.program_id(2), count, tl.num_programs(2)):
        row = _row(sorted_pairs, tile_size, position)
        values = tl.load(inputs + row // fan_out * columns + sources, is_input, 0.0).to(tl.float32)
        values *= tl.load(scales + expert * scales_stride + offsets, is_held, 0.0)
        tl.store(output + row * modules * width + input_positions(offsets), _hadamard(values), is_held)


@triton.jit(do_not_specialize=["num_tokens", "modules", "split_blocks"])
def trellis_gemm(
    inputs, words, words_stride, blocks, output, sorted_pairs, tiles, num_tokens, modules, height, width,
    split_blocks, TRELLIS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Writes [tokens, splits, height]. One program per tile of tokens or pairs, tile of rows and split."""
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    first_row, split = tl.program_id(1) * BLOCK_N, tl.program_id(2)
    first, last = split * split_blocks, tl.minimum((split + 1) * split_blocks, width // _BLOCK)
    if tiles is None:
        module, is_valid = tl.load(blocks + first_row // _BLOCK * 4), tokens < num_tokens
        pdl_wait()
    else:
        pdl_wait()
        expert, count = _expert_and_count(tiles)
        if count == 0:
            return
        words += expert * words_stride
        module, is_valid = 0, tl.arange(0, BLOCK_M) < count
        tokens = tl.load(sorted_pairs + tokens, is_valid, 0)
    input_rows = inputs + (tokens.to(tl.int64) * modules + module) * width
    products = tile_dots(input_rows, is_valid, words, first_row, first, last, width, BLOCK_N, TRELLIS)
    targets = output + (tokens.to(tl.int64) * tl.num_programs(2) + split) * height + first_row
    tl.store(targets[None, :] + tl.arange(0, BLOCK_N)[:, None], products, is_valid[None, :])


@triton.jit(
    do_not_specialize=["tile_size", "splits", "output_stride", "bias_stride"],
    do_not_specialize_on_alignment=["bias", "output"],
)
def rotate_outputs(
    products, scales, scales_stride, blocks, blocks_stride, bias, bias_stride, output, output_stride,
    sorted_pairs, tiles, tile_size, splits, height, ACTIVATION: tl.constexpr, SPLITS: tl.constexpr,
    BLOCKS: tl.constexpr,
):  # fmt: skip
    """Sums up to SPLITS splits of K, and stores the rows that the matrix has.

    With an ACTIVATION, this is the up projection, and the output already has the results of any gate.
    """
    block_ids = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    offsets, is_held = block_ids * _BLOCK + tl.arange(0, _BLOCK)[None, :], block_ids * _BLOCK < height
    pdl_wait()
    expert, count = _expert_and_count(tiles)
    for position in range(tl.program_id(2), count, tl.num_programs(2)):
        row, entries = (
            _row(sorted_pairs, tile_size, position),
            blocks + expert * blocks_stride + 4 * block_ids,
        )
        columns = tl.load(entries + 1, is_held, 0) + tl.arange(0, _BLOCK)[None, :]
        is_output = (columns >= tl.load(entries + 2, is_held, 0)) & (
            columns < tl.load(entries + 3, is_held, 0)
        )
        values = tl.zeros((BLOCKS, _BLOCK), tl.float32)
        for split in tl.static_range(SPLITS):
            addresses = products + (row * splits + split) * height + offsets
            values += tl.load(addresses, is_held & (split < splits), 0.0)
        values = _hadamard(values) * tl.load(scales + expert * scales_stride + offsets, is_held, 0.0)
        if bias is not None:
            values += tl.load(bias + expert * bias_stride + columns, is_output, 0.0)
        targets = output + row * output_stride + columns
        if ACTIVATION == "relu2":
            values = relu2(values)
        elif ACTIVATION is not None:
            values = gated_activation(tl.load(targets, is_output, 0.0).to(tl.float32), values, ACTIVATION)
        tl.store(targets, values, is_output)


class PairTiles(NamedTuple):
    """The pairs of a mixture of experts, as `routing.sort_pairs` lists them."""

    sorted_pairs: Tensor
    tiles: Tensor


@dataclass(frozen=True)
class Exl3LinearOps:
    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    def linear_into(
        self, inputs: Tensor, matrix: Exl3Matrix, bias: Tensor | None, output: Tensor,
        pairs: PairTiles | None = None, activation: Activation | None = None,
    ) -> None:  # fmt: skip
        """`output` may be some columns of a wider tensor.

        With `pairs`, the matrix and bias are stacked, and the output has a row for each pair. With an
        `activation`, the matrix is an up projection, and the output already holds the results of any gate.
        """
        packing, rows, modules = matrix.packing, len(output), len(matrix.packing.modules)
        height, width = packing.height, packing.width
        lists, tile_size = pairs or (None, None), pairs.sorted_pairs.shape[1] if pairs else 0

        def with_stride(tensor: Tensor | None) -> tuple[Tensor | None, int]:
            return tensor, tensor.stride(0) if pairs and tensor is not None else 0

        itemsize = inputs.element_size()
        rotated = inputs.new_empty((rows, modules * width), dtype=torch.float16 if itemsize == 2 else None)
        rotate_inputs[_grid(rows, modules * width, pairs)](
            inputs, *with_stride(matrix.input_scales), rotated, *lists, tile_size, rows // len(inputs),
            modules, packing.columns.start % EXL3_BLOCK, inputs.shape[1], width, _BLOCKS,
            launch_pdl=self.hopper,
        )  # fmt: skip

        tiles = gemm_tiles(tile_size or rows, height, width, itemsize, self.num_sms, self.shared_memory_bytes)
        splits = 1 if pairs or rows > MAX_FUSED_ROWS else tiles.splits
        products = inputs.new_empty((rows, splits, height), dtype=torch.float32 if splits > 1 else None)
        token_tiles = len(pairs.tiles) if pairs else math.ceil(rows / tiles.tokens)
        trellis_gemm[(token_tiles, height // tiles.rows, splits)](
            rotated, *with_stride(matrix.words), matrix.blocks, products, *lists, rows, modules, height,
            width, math.ceil(width / (splits * EXL3_BLOCK)), trellis_of(packing), tiles.tokens, tiles.rows,
            num_warps=tiles.warps, num_stages=min(tiles.stages, _MAX_STAGES), launch_pdl=self.hopper,
        )  # fmt: skip

        rotate_outputs[_grid(rows, height, pairs)](
            products, *with_stride(matrix.output_scales), *with_stride(matrix.blocks), *with_stride(bias),
            output, output.stride(0), *lists, tile_size, splits, height, activation,
            MAX_SPLITS if splits > 1 else 1, _BLOCKS, launch_pdl=self.hopper,
        )  # fmt: skip


def _grid(rows: int, columns: int, pairs: PairTiles | None) -> tuple[int, int, int]:
    chunks = math.ceil(columns / (_BLOCKS * EXL3_BLOCK))
    return (len(pairs.tiles), chunks, pairs.sorted_pairs.shape[1] // _PAIRS) if pairs else (rows, chunks, 1)
