"""Products with EXL3 matrices, in three launches: rotate the inputs, multiply, and rotate the results.

Up to 8 tokens take `register_dots`, and a batch takes `tile_dots`. In a 16-bit model, both multiply in
float16, because the codebooks' values are. For more than MAX_FUSED_ROWS tokens, the rotated matrix is decoded
a chunk at a time, for a dense product in the model's dtype.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.triton.batched import GemmTiles, gemm_tiles
from backends.kernels.triton.elementwise import gated_activation, relu2
from backends.kernels.triton.exl3_decode import (
    input_positions,
    load_weights,
    register_dots,
    tile_dots,
    trellis_of,
)
from backends.kernels.triton.hardware import next_power_of_two, pdl_wait
from backends.quantization.exl3 import Exl3Matrix
from loaders.models.ffn import Activation
from loaders.models.weight_format import EXL3_BLOCK, EXL3_TILE
from loaders.planner.exl3_packing import Exl3Packing
from loaders.planner.matrix_memory import CUBLAS_DEQUANT_ELEMENTS, MAX_FUSED_ROWS, MAX_SPLITS

_BLOCK = tl.constexpr(EXL3_BLOCK)
_NORMALIZER = tl.constexpr(EXL3_BLOCK**-0.5)
_MAX_STAGES = 3
_DECODED_ROWS = 64
_MMA_TOKENS = tl.constexpr(8)
_WARPS_PER_SM, _MIN_WARPS, _MAX_WARPS = 32, 4, 16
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
def _expert_and_count(tiles, count):
    """A program has `count` tokens of the only matrix, or with `tiles` a tile of one expert's pairs.

    Only the latter waits for the previous kernel, so the former can read its matrix early.
    """
    expert = 0
    if tiles is not None:
        pdl_wait()
        tile = tiles + 2 * tl.program_id(0)
        expert, count = tl.load(tile).to(tl.int64), tl.load(tile + 1)
    return expert, count


@triton.jit
def _rows(sorted_pairs, tile_size, positions):
    """Returns the tokens or pairs at these positions of the program's tile."""
    rows = tl.program_id(0) * tile_size + positions
    if sorted_pairs is not None:
        rows = tl.load(sorted_pairs + rows)
    return rows.to(tl.int64)


@triton.jit(do_not_specialize=["tile_size", "fan_out", "modules"])
def rotate_inputs(
    inputs, scales, scales_stride, output, sorted_pairs, tiles, tile_size, fan_out, modules, first_column,
    columns, width, FOR_REGISTERS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Writes [rows, modules, width]. The inputs begin at `first_column` of the first block."""
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    offsets = blocks * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    sources = offsets % width - first_column
    is_held, is_input = offsets < modules * width, (sources >= 0) & (sources < columns)
    expert, count = _expert_and_count(tiles, 1)
    own_scales = tl.load(scales + expert * scales_stride + offsets, is_held & (count > 0), 0.0)
    pdl_wait()
    for position in range(tl.program_id(2), count, tl.num_programs(2)):
        row = _rows(sorted_pairs, tile_size, position)
        values = tl.load(inputs + row // fan_out * columns + sources, is_input, 0.0).to(tl.float32)
        targets = output + row * modules * width + input_positions(offsets, FOR_REGISTERS)
        tl.store(targets, _hadamard(values * own_scales), is_held)


@triton.jit(do_not_specialize=["tile_size", "num_tokens", "modules", "split_blocks"])
def trellis_gemm(
    inputs, words, words_stride, blocks, output, sorted_pairs, tiles, tile_size, num_tokens, modules, height,
    width, split_blocks, TRELLIS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    WARPS: tl.constexpr,
):  # fmt: skip
    """Writes [tokens, splits, height]. One program per tile of tokens or pairs, tile of rows and split."""
    first_row, split = tl.program_id(1) * BLOCK_N, tl.program_id(2)
    expert, count = _expert_and_count(tiles, num_tokens - tl.program_id(0) * BLOCK_M)
    if count == 0:
        return
    words += expert * words_stride
    inputs += tl.load(blocks + first_row // _BLOCK * 4) * width
    is_valid = tl.arange(0, BLOCK_M) < count
    tokens = _rows(sorted_pairs, tile_size, tl.minimum(tl.arange(0, BLOCK_M), count - 1))
    if BLOCK_M == _MMA_TOKENS:
        own_tokens = _rows(sorted_pairs, tile_size, tl.minimum(tl.arange(0, 32 * WARPS) // 4 % 8, count - 1))
        words += tl.program_id(1) * (width // 2 * TRELLIS.bits)
        products = register_dots(inputs + own_tokens * modules * width, count, words, width, TRELLIS)
    else:
        first, last = split * split_blocks, tl.minimum((split + 1) * split_blocks, width // _BLOCK)
        pdl_wait()
        input_rows = inputs + tokens * modules * width
        products = tile_dots(input_rows, is_valid, words, first_row, first, last, width, BLOCK_N, TRELLIS)
    targets = output + (tokens * tl.num_programs(2) + split) * height + first_row
    tl.store(targets[None, :] + tl.arange(0, BLOCK_N)[:, None], products, is_valid[None, :])


@triton.jit
def trellis_decode(words, output, width, TRELLIS: tl.constexpr, BLOCK_N: tl.constexpr):
    """Writes the rotated matrix, with its columns in the order of `input_positions`."""
    block, first_row = tl.program_id(0), tl.program_id(1) * BLOCK_N
    rows, columns = first_row + tl.arange(0, BLOCK_N)[:, None], block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    tl.store(output + rows * width + columns, load_weights(words, first_row, block, width, BLOCK_N, TRELLIS))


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
    offsets = block_ids * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    expert, count = _expert_and_count(tiles, 1)
    is_held = (block_ids * _BLOCK < height) & (count > 0)
    entries = blocks + expert * blocks_stride + 4 * block_ids
    columns = tl.load(entries + 1, is_held, 0) + tl.arange(0, _BLOCK)[None, :]
    is_output = (columns >= tl.load(entries + 2, is_held, 0)) & (columns < tl.load(entries + 3, is_held, 0))
    own_scales = tl.load(scales + expert * scales_stride + offsets, is_held, 0.0)
    if bias is not None:
        biases = tl.load(bias + expert * bias_stride + columns, is_output, 0.0)
    pdl_wait()
    for position in range(tl.program_id(2), count, tl.num_programs(2)):
        row = _rows(sorted_pairs, tile_size, position)
        values = tl.zeros((BLOCKS, _BLOCK), tl.float32)
        for split in tl.static_range(SPLITS):
            addresses = products + (row * splits + split) * height + offsets
            values += tl.load(addresses, is_held & (split < splits), 0.0)
        values = _hadamard(values) * own_scales
        if bias is not None:
            values += biases
        targets = output + row * output_stride + columns
        if ACTIVATION == "relu2":
            values = relu2(values)
        elif ACTIVATION is not None:
            values = gated_activation(tl.load(targets, is_output, 0.0).to(tl.float32), values, ACTIVATION)
        tl.store(targets, values, is_output)


class PairTiles(NamedTuple):
    """The pairs of a mixture of experts, as `routing.sort_pairs` or `list_pairs` lists them."""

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
        lists, tile_size = pairs or (None, None), pairs.sorted_pairs.shape[1] if pairs else 1
        tiles = self._tiles(rows, packing, pairs, inputs.element_size())
        is_few, decodes_first = tiles.tokens == _MMA_TOKENS.value, rows > MAX_FUSED_ROWS and not pairs
        blocks, warps = (1, 1) if is_few else (8, 4)  # of a program that rotates

        def with_stride(tensor: Tensor | None) -> tuple[Tensor | None, int]:
            return tensor, tensor.stride(0) if pairs and tensor is not None else 0

        def grid(columns: int) -> tuple[int, int, int]:
            chunks = math.ceil(columns / (blocks * EXL3_BLOCK))
            return len(pairs.tiles) if pairs else rows, chunks, math.ceil(tile_size / _PAIRS)

        dtype = torch.float16 if inputs.element_size() == 2 and not decodes_first else inputs.dtype
        rotated = inputs.new_empty((rows, modules, width), dtype=dtype)
        rotate_inputs[grid(modules * width)](
            inputs, *with_stride(matrix.input_scales), rotated, *lists, tile_size, rows // len(inputs),
            modules, packing.columns.start % EXL3_BLOCK, inputs.shape[1], width, is_few, blocks,
            num_warps=warps, launch_pdl=self.hopper,
        )  # fmt: skip

        splits = 1 if pairs or decodes_first else tiles.splits
        products = inputs.new_empty((rows, splits, height), dtype=torch.float32 if splits > 1 else None)
        if decodes_first:
            _decode_and_matmul(rotated, matrix, products[:, 0])
        else:
            token_tiles = len(pairs.tiles) if pairs else math.ceil(rows / tiles.tokens)
            trellis_gemm[(token_tiles, height // tiles.rows, splits)](
                rotated, *with_stride(matrix.words), matrix.blocks, products, *lists,
                tile_size if pairs else tiles.tokens, rows, modules, height, width,
                math.ceil(width / (splits * EXL3_BLOCK)), trellis_of(packing), *tiles[:3],
                num_warps=tiles.warps, num_stages=min(tiles.stages, _MAX_STAGES), launch_pdl=self.hopper,
            )  # fmt: skip

        rotate_outputs[grid(height)](
            products, *with_stride(matrix.output_scales), *with_stride(matrix.blocks), *with_stride(bias),
            output, output.stride(0), *lists, tile_size, splits, height, activation,
            MAX_SPLITS if splits > 1 else 1, blocks, num_warps=warps, launch_pdl=self.hopper,
        )  # fmt: skip

    def _tiles(self, rows: int, packing: Exl3Packing, pairs: PairTiles | None, itemsize: int) -> GemmTiles:
        num_tokens = pairs.sorted_pairs.shape[1] if pairs else rows
        if num_tokens > _MMA_TOKENS.value or itemsize == 4:
            sizes = num_tokens, packing.height, packing.width, itemsize
            return gemm_tiles(*sizes, self.num_sms, self.shared_memory_bytes)
        # Warps divide K until they fill the GPU, as long as each keeps two blocks of columns.
        programs = packing.height // EXL3_TILE * (_PAIRS if pairs else 1)
        to_fill = max(_MIN_WARPS, _WARPS_PER_SM * self.num_sms // programs)
        warps = min(to_fill, _MAX_WARPS, packing.width // (2 * EXL3_BLOCK))
        return GemmTiles(_MMA_TOKENS.value, EXL3_TILE, next_power_of_two(warps // 2 + 1), 1, 1)


def _decode_and_matmul(rotated: Tensor, matrix: Exl3Matrix, products: Tensor) -> None:
    """Decodes a bounded chunk of rows at a time for a dense product."""
    packing, width = matrix.packing, matrix.packing.width
    for run, _, blocks in packing.chunks(packing.blocks_within(CUBLAS_DEQUANT_ELEMENTS)):
        rows = blocks.times(EXL3_BLOCK)
        weights = rotated.new_empty(rows.size, width)
        trellis_decode[(width // EXL3_BLOCK, rows.size // _DECODED_ROWS)](
            matrix.part(blocks)[0], weights, width, trellis_of(packing), _DECODED_ROWS
        )
        torch.mm(rotated[:, run.module], weights.T, out=products[:, rows.start : rows.stop])
        del weights
