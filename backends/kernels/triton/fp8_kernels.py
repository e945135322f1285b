"""Products with FP8 weights, for GPUs from Ada on.

A row of weights has one scale, or if GROUPED one for every 128 columns.
"""

import triton
import triton.language as tl

from backends.kernels.triton.elementwise import gated_activation
from backends.kernels.triton.hardware import pdl_wait, prefetch_lines
from backends.kernels.triton.tile_order import banded_tile
from loaders.planner.matrix_memory import TILE_COLUMNS

_TILE = tl.constexpr(TILE_COLUMNS)
_PREFETCHED_TILES = tl.constexpr(4)


@triton.jit
def _matrix_rows(in_tile, rows, OUTPUTS: tl.constexpr):
    """The first OUTPUTS rows of a tile are gate rows if it has more. Outputs past the last one repeat it."""
    outputs = tl.minimum(tl.program_id(0) * OUTPUTS + in_tile % OUTPUTS, rows - 1)
    return (outputs + in_tile // OUTPUTS * rows).to(tl.int64)


@triton.jit
def fp8_gemv(
    inputs, weights, weight_scales, bias, output, rows, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
    GROUPED: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Multiplies one unquantized token. One program per tile of rows.

    With an ACTIVATION, the matrix has `rows` gate rows and then as many up rows.
    """
    OUTPUTS: tl.constexpr = BLOCK_N if ACTIVATION is None else BLOCK_N // 2
    # A thread loads runs of 8 weights, as it does inputs, so the two meet without shared memory.
    RUNS: tl.constexpr = BLOCK_K // 8
    offsets = tl.max_contiguous(tl.arange(0, BLOCK_K), 8)[None, :]
    row_ids = _matrix_rows(tl.arange(0, BLOCK_N), rows, OUTPUTS)
    if not GROUPED:
        row_scales = tl.load(weight_scales + row_ids)
    acc = tl.zeros((BLOCK_N, RUNS), tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK_K):
        columns = start + offsets
        mask = (columns < WIDTH) | (start + BLOCK_K <= WIDTH)
        codes = tl.load(
            weights + row_ids[:, None] * WIDTH + columns, mask, 0.0, eviction_policy="evict_first"
        )
        if GROUPED:  # Scales are loaded as a flat list, which hands each to the thread that has its weights.
            runs = tl.arange(0, BLOCK_N * RUNS)
            groups = tl.minimum(start + runs % RUNS * 8, WIDTH - 1) // _TILE
            scales = tl.load(
                weight_scales + _matrix_rows(runs // RUNS, rows, OUTPUTS) * (WIDTH // _TILE) + groups
            )
        if start == 0:
            pdl_wait()
        values = tl.load(inputs + columns, (columns < COLUMNS) | (start + BLOCK_K <= COLUMNS), 0.0)
        dots = tl.sum(tl.reshape(codes.to(tl.float32) * values.to(tl.float32), (BLOCK_N, RUNS, 8)), 2)
        acc += dots * tl.reshape(scales, (BLOCK_N, RUNS)) if GROUPED else dots
    total = tl.sum(acc, 1)
    if not GROUPED:
        total *= row_scales
    if bias is not None:
        total += tl.load(bias + row_ids).to(tl.float32)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(total, (2, OUTPUTS)).T)
        total = gated_activation(gate, up, ACTIVATION)
    output_ids = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    tl.store(output + output_ids, total, output_ids < rows)


@triton.jit(do_not_specialize=["num_tokens", "k_tiles"])
def fp8_gemm(
    inputs, input_scales, weights, weight_scales, bias, output, output_stride, num_tokens, rows, k_tiles,
    GROUPED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """One program per tile of tokens, tile of rows and split of K.

    The weights are the left operand, because that of Hopper's tensor cores has at least 64 rows.
    """
    token_tile, row_tile = banded_tile(tl.cdiv(num_tokens, BLOCK_M), tl.cdiv(rows, BLOCK_N))
    tokens = (token_tile * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
    row_ids = (row_tile * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[:, None]
    clamped_rows, is_token = tl.minimum(row_ids, rows - 1), tokens < num_tokens
    split, splits = tl.program_id(1), tl.num_programs(1)
    first, end = k_tiles * split // splits, k_tiles * (split + 1) // splits

    early_tiles = tl.minimum(first + tl.arange(0, _PREFETCHED_TILES), end - 1)[None, :]
    prefetch_lines(weights + (clamped_rows * k_tiles + early_tiles) * _TILE)
    if not GROUPED:
        row_scales = tl.load(weight_scales + clamped_rows)
    pdl_wait()
    token_scales = tl.load(input_scales + tokens, is_token, 0.0)
    weights += clamped_rows * k_tiles * _TILE + tl.arange(0, _TILE)[None, :]
    inputs += tokens * k_tiles * _TILE + tl.arange(0, _TILE)[:, None]
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for tile in range(first, end):
        weight_tile = tl.load(weights + tile * _TILE)
        input_tile = tl.load(inputs + tile * _TILE, is_token, 0.0)
        if GROUPED:
            acc += tl.dot(weight_tile, input_tile) * tl.load(weight_scales + clamped_rows * k_tiles + tile)
        else:
            acc = tl.dot(weight_tile, input_tile, acc)
    if not GROUPED:
        acc *= row_scales
    acc *= token_scales
    if bias is not None:
        acc += tl.load(bias + clamped_rows).to(tl.float32)
    tl.store(output + (tokens * splits + split) * output_stride + row_ids, acc, is_token & (row_ids < rows))
