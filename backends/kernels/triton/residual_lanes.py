"""The Triton kernels of residual lanes. A sublayer's input takes these two, and one product between them."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.interface import LaneUpdate, Norm
from backends.kernels.triton.hardware import next_power_of_two, pdl_wait, prefetch


class _Tiles(NamedTuple):
    tokens: int
    gates: int  # of all lanes together
    warps: int
    stages: int


# A few tokens are bound by reading the matrix, so narrow tiles spread it over all SMs.
_FEW_TOKENS, _MANY_TOKENS = _Tiles(16, 64, 4, 5), _Tiles(64, 128, 4, 3)
_MAX_FEW_TOKENS = 64
_RANK_TILE_BYTES = 128


@triton.jit
def rms_norm(row, weight, epsilon, SIZE: tl.constexpr):
    """`row` is float32, and zero past its SIZE columns."""
    return row * tl.rsqrt(tl.sum(row * row, -1, keep_dims=True) / SIZE + epsilon) * weight


@triton.jit(do_not_specialize=["logits_stride"], do_not_specialize_on_alignment=["logits"])
def add_and_norm_lanes(
    lanes, update, logits, weight, output, epsilon, logits_stride,
    LANES: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program per token and lane."""
    token, lane = tl.program_id(0).to(tl.int64) // LANES, tl.program_id(0) % LANES
    columns = tl.arange(0, BLOCK)
    offsets, mask = (token * LANES + lane) * HIDDEN + columns, columns < HIDDEN
    norm_weight = tl.load(weight + lane * HIDDEN + columns, mask, 0.0)
    pdl_wait()
    row = tl.load(lanes + offsets, mask, 0.0)
    if update is not None:
        scale = 2 * tl.sigmoid(tl.load(logits + token * logits_stride + lane).to(tl.float32) / LANES)
        values = tl.load(update + token * HIDDEN + columns, mask, 0.0).to(tl.float32)
        row = (row.to(tl.float32) + scale * values).to(row.dtype)
        tl.store(lanes + offsets, row, mask)
    tl.store(output + offsets, rms_norm(row.to(tl.float32), norm_weight, epsilon, HIDDEN), mask)


@triton.jit(do_not_specialize=["num_tokens"])
def mix_lanes(
    normed, low_rank, up, output, num_tokens, STRIDE: tl.constexpr,
    LANES: tl.constexpr, HIDDEN: tl.constexpr, RANK: tl.constexpr, PADDED_LANES: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_GATES: tl.constexpr, TILE_RANK: tl.constexpr,
):  # fmt: skip
    """One program per tile of columns, in all lanes, and tile of tokens. The gates never reach memory."""
    TILE_COLUMNS: tl.constexpr = TILE_GATES // PADDED_LANES
    first_column, indices = tl.program_id(0) * TILE_COLUMNS, tl.arange(0, TILE_GATES)[None, :]
    if tl.program_id(1) == 0:
        size_bytes = (
            tl.minimum(TILE_COLUMNS, HIDDEN - first_column)
            * RANK
            * (up.dtype.element_ty.primitive_bitwidth // 8)
        )
        for own in tl.static_range(LANES):
            prefetch(up + (own * HIDDEN + first_column) * RANK, size_bytes)
    lane, column = indices // TILE_COLUMNS, first_column + indices % TILE_COLUMNS
    gates, is_gate = lane * HIDDEN + column, (lane < LANES) & (column < HIDDEN)
    tokens = (tl.program_id(1) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)).to(tl.int64)[:, None]
    is_token = tokens < num_tokens
    pdl_wait()
    lanes = tl.load(normed + tokens * (LANES * HIDDEN) + gates, is_token & is_gate, 0.0)
    logits = tl.zeros([TILE_TOKENS, TILE_GATES], tl.float32)
    for start in range(0, RANK, TILE_RANK):
        ranks = start + tl.arange(0, TILE_RANK)
        is_rank = (ranks < RANK) | (RANK % TILE_RANK == 0)
        inputs = tl.load(low_rank + tokens * STRIDE + ranks[None, :], is_token & is_rank[None, :], 0.0)
        weights = tl.load(up + gates * RANK + ranks[:, None], is_gate & is_rank[:, None], 0.0)
        scaled = inputs.to(tl.float32) / LANES
        logits = tl.dot(
            (scaled * tl.sigmoid(scaled)).to(inputs.dtype), weights, logits, input_precision="ieee"
        )
    gated = tl.sigmoid(logits) * lanes.to(tl.float32)
    mean = tl.sum(gated.reshape(TILE_TOKENS, PADDED_LANES, TILE_COLUMNS), 1) / LANES
    columns = first_column + tl.arange(0, TILE_COLUMNS)[None, :]
    tl.store(output + tokens * HIDDEN + columns, mean, is_token & (columns < HIDDEN))


class TritonLanes:
    hopper: bool

    def add_and_norm_lanes(self, lanes: Tensor, update: LaneUpdate | None, norm: Norm) -> Tensor:
        (num_tokens, num_lanes, hidden), output = lanes.shape, torch.empty_like(lanes)
        values, logits = update or (None, None)
        block, stride = next_power_of_two(hidden), update.logits.stride(0) if update else 0
        add_and_norm_lanes[(num_tokens * num_lanes,)](
            lanes, values, logits, norm.weight, output, norm.epsilon, stride,
            num_lanes, hidden, block, num_warps=min(16, max(1, block // 512)), launch_pdl=self.hopper,
        )  # fmt: skip
        return output

    def mix_lanes(self, normed: Tensor, low_rank: Tensor, up: Tensor) -> Tensor:
        (num_tokens, num_lanes, hidden), itemsize = normed.shape, normed.element_size()
        output, padded_lanes = normed.new_empty(num_tokens, hidden), next_power_of_two(num_lanes)
        tiles = _FEW_TOKENS if num_tokens <= _MAX_FEW_TOKENS or itemsize == 4 else _MANY_TOKENS
        mix_lanes[(math.ceil(hidden * padded_lanes / tiles.gates), math.ceil(num_tokens / tiles.tokens))](
            normed, low_rank, up, output, num_tokens, low_rank.stride(0), num_lanes, hidden, up.shape[1],
            padded_lanes, tiles.tokens, tiles.gates, _RANK_TILE_BYTES // itemsize,
            num_warps=tiles.warps, num_stages=tiles.stages, launch_pdl=self.hopper,
        )  # fmt: skip
        return output
