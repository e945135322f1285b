"""The Triton kernels of residual lanes.

The gates of a few tokens are bound by reading their matrix, so one kernel computes and applies them. For more
tokens, cuBLAS computes them, and an elementwise kernel applies them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.kernels.interface import LaneUpdate, Norm
from backends.kernels.triton.hardware import next_power_of_two, pdl_wait

_MAX_FEW_TOKENS = 32
_TILE_TOKENS, _TILE_GATES, _TILE_RANK = 16, 64, 64
_MAX_ROW_BYTES = 768  # of the gates' matrix, so that a tile of its rows fits in registers
_TILE_COLUMNS = 512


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


@triton.jit
def activate_low_rank(
    low_rank, output, STRIDE: tl.constexpr, LANES: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr
):
    """One program per token. Inside `mix_lanes`, every warp would repeat all of this for its product."""
    token, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pdl_wait()
    scaled = tl.load(low_rank + token * STRIDE + ranks, ranks < RANK, 0.0).to(tl.float32) / LANES
    tl.store(output + token * RANK + ranks, scaled * tl.sigmoid(scaled), ranks < RANK)


@triton.jit(do_not_specialize=["num_tokens"])
def mix_lanes(
    normed, activated, up, output, num_tokens,
    LANES: tl.constexpr, HIDDEN: tl.constexpr, RANK: tl.constexpr, PADDED_LANES: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_GATES: tl.constexpr, TILE_RANK: tl.constexpr,
):  # fmt: skip
    """One program per tile of columns, in all lanes, and tile of tokens. It loads its weights ahead."""
    TILE_COLUMNS: tl.constexpr = TILE_GATES // PADDED_LANES
    first_column, indices = tl.program_id(0) * TILE_COLUMNS, tl.arange(0, TILE_GATES)[None, :]
    lane, column = indices // TILE_COLUMNS, first_column + indices % TILE_COLUMNS
    gates, is_gate = lane * HIDDEN + column, (lane < LANES) & (column < HIDDEN)
    tokens = (tl.program_id(1) * TILE_TOKENS + tl.arange(0, TILE_TOKENS))[:, None]
    is_token = tokens < num_tokens
    weights = ()  # type: tuple[tl.tensor, ...]
    for start in tl.static_range(0, RANK, TILE_RANK):
        ranks = start + tl.arange(0, TILE_RANK)[:, None]
        weights += (tl.load(up + gates * RANK + ranks, is_gate & (ranks < RANK), 0.0),)
    pdl_wait()
    lanes = tl.load(normed + tokens * (LANES * HIDDEN) + gates, is_token & is_gate, 0.0)
    inputs = ()  # type: tuple[tl.tensor, ...]
    for start in tl.static_range(0, RANK, TILE_RANK):  # The products' barriers would delay each later load.
        ranks = start + tl.arange(0, TILE_RANK)[None, :]
        inputs += (tl.load(activated + tokens * RANK + ranks, is_token & (ranks < RANK), 0.0),)
    logits = tl.zeros([TILE_TOKENS, TILE_GATES], tl.float32)
    for tile in tl.static_range(len(inputs)):
        logits = tl.dot(inputs[tile], weights[tile], logits, input_precision="ieee")
    gated = tl.sigmoid(logits) * lanes.to(tl.float32)
    mean = tl.sum(gated.reshape(TILE_TOKENS, PADDED_LANES, TILE_COLUMNS), 1) / LANES
    columns = first_column + tl.arange(0, TILE_COLUMNS)[None, :]
    tl.store(output + tokens * HIDDEN + columns, mean, is_token & (columns < HIDDEN))


@triton.jit
def gate_lanes(normed, logits, output, LANES: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    """One program per token and tile of columns."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    pdl_wait()
    for lane in tl.static_range(LANES):
        offsets = (token * LANES + lane) * HIDDEN + columns
        gate = tl.sigmoid(tl.load(logits + offsets, columns < HIDDEN, 0.0).to(tl.float32))
        total += gate * tl.load(normed + offsets, columns < HIDDEN, 0.0).to(tl.float32)
    tl.store(output + token * HIDDEN + columns, total / LANES, columns < HIDDEN)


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
        (num_tokens, num_lanes, hidden), rank = normed.shape, up.shape[1]
        activated, output = normed.new_empty(num_tokens, rank), normed.new_empty(num_tokens, hidden)
        activate_low_rank[(num_tokens,)](
            low_rank, activated, low_rank.stride(0), num_lanes, rank, next_power_of_two(rank),
            num_warps=2, launch_pdl=self.hopper,
        )  # fmt: skip
        if num_tokens <= _MAX_FEW_TOKENS and up[0].nbytes <= _MAX_ROW_BYTES:
            padded_lanes = next_power_of_two(num_lanes)
            mix_lanes[(math.ceil(hidden * padded_lanes / _TILE_GATES), math.ceil(num_tokens / _TILE_TOKENS))](
                normed, activated, up, output, num_tokens, num_lanes, hidden, rank, padded_lanes,
                _TILE_TOKENS, _TILE_GATES, _TILE_RANK, num_stages=1, launch_pdl=self.hopper,
            )  # fmt: skip
        else:
            gate_lanes[(num_tokens, math.ceil(hidden / _TILE_COLUMNS))](
                normed, activated @ up.T, output, num_lanes, hidden, _TILE_COLUMNS,
                num_warps=2, launch_pdl=self.hopper,
            )  # fmt: skip
        return output
