"""The Triton kernels of the n-gram embedding.

The hash and the convolution both look back a few tokens, and keep those in the sequence's state slot. A step
is cut into segments wherever a state is saved: after each decode, at a snapshot, and at a prefill's end. A
segment whose source is the last one's target continues it, and one program runs such a chain in order.
"""

import math
from typing import NamedTuple

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.kernels import ngrams
from backends.kernels.batch import Batch, upload
from backends.kernels.interface import NgramHash, NgramParams
from backends.kernels.triton.hardware import next_power_of_two, pdl_wait
from backends.kernels.triton.recurrent_kernels import chain_stop, continues_chain
from backends.kernels.triton.residual_lanes import rms_norm

_MIN_SCORE = tl.constexpr(ngrams.MIN_SCORE)
_TILE_TOKENS = tl.constexpr(16)
_TILE_CHANNELS = 64


class _Segments(NamedTuple):
    starts: Tensor  # each one's first token, and then the number of tokens. Their stops serve as `seq_lens`.
    sources: Tensor
    targets: Tensor


@triton.jit
def _look_back(
    inputs, states, tokens, channels, segment, fill, HISTORY: tl.constexpr, CHANNELS: tl.constexpr
):
    """Loads [tokens, channels]. Tokens before the segment come from its source slot, or else are `fill`."""
    start, stop, source = segment
    mask = (tokens < stop) & (channels < CHANNELS)
    own = tl.load(inputs + tokens.to(tl.int64) * CHANNELS + channels, mask & (tokens >= start), 0)
    rows = (source.to(tl.int64) + 1) * HISTORY + tokens - start
    earlier = tl.load(states + rows * CHANNELS + channels, mask & (tokens < start) & (source >= 0), fill)
    return tl.where(tokens >= start, own, earlier)


@triton.jit
def _save(
    inputs, states, channels, segment, target, fill,
    HISTORY: tl.constexpr, PADDED_HISTORY: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The target may be the source, and the next segment reads it, so barriers surround the store."""
    rows = tl.arange(0, PADDED_HISTORY)[:, None]
    last = _look_back(inputs, states, segment[1] - HISTORY + rows, channels, segment, fill, HISTORY, CHANNELS)
    tl.debug_barrier()
    mask = (rows < HISTORY) & (channels < CHANNELS) & (target >= 0)
    tl.store(states + (target.to(tl.int64) * HISTORY + rows) * CHANNELS + channels, last, mask)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["end_token"])
def hash_ngrams(
    token_ids, history, multipliers, head_rows, head_starts, row_ids, starts, sources, targets, end_token,
    HISTORY: tl.constexpr, PADDED_HISTORY: tl.constexpr, HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
):  # fmt: skip
    """One program per segment."""
    first_segment, heads = tl.program_id(1), tl.arange(0, PADDED_HEADS)[None, :]
    channel = tl.zeros([1, 1], tl.int32)
    num_rows, first_rows = (
        tl.load(head_rows + heads, heads < HEADS, 1),
        tl.load(head_starts + heads, heads < HEADS),
    )
    pdl_wait()
    if continues_chain(first_segment, starts + 1, sources, targets):
        return
    for index in range(first_segment, chain_stop(first_segment, starts + 1, sources, targets)):
        segment = tl.load(starts + index), tl.load(starts + index + 1), tl.load(sources + index)
        for first in range(segment[0], segment[1], _TILE_TOKENS):
            tokens = first + tl.arange(0, _TILE_TOKENS)[:, None]
            hashed = tl.zeros([_TILE_TOKENS, PADDED_HEADS], tl.int64)
            has_ended = tl.zeros([_TILE_TOKENS, 1], tl.int1)
            for back in tl.static_range(HISTORY + 1):
                ids = _look_back(token_ids, history, tokens - back, channel, segment, end_token, HISTORY, 1)
                if back > 0:
                    has_ended |= ids == end_token
                term = tl.where(has_ended, end_token, ids).to(tl.int64) * tl.load(multipliers + back)
                hashed ^= tl.where(back <= heads // (HEADS // HISTORY) + 1, term, 0)
            mask = (tokens < segment[1]) & (heads < HEADS)
            tl.store(row_ids + tokens * HEADS + heads, hashed % num_rows + first_rows, mask)
        _save(
            token_ids,
            history,
            channel,
            segment,
            tl.load(targets + index),
            end_token,
            HISTORY,
            PADDED_HISTORY,
            1,
        )


@triton.jit
def gate_values(
    lanes, projected, key_weight, query_weight, conv_weight, conv_inputs, epsilon,
    LANES: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds the gated value to a lane, and normalizes it for the convolution. One program per lane."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    channels, mask = tl.program_id(1) * HIDDEN + columns, columns < HIDDEN
    offsets = token * (LANES * HIDDEN) + channels
    projected += token * ((LANES + 1) * HIDDEN)
    pdl_wait()
    lane = tl.load(lanes + offsets, mask, 0.0).to(tl.float32)
    key = tl.load(projected + channels, mask, 0.0).to(tl.float32)
    key = rms_norm(key, tl.load(key_weight + channels, mask, 0.0), epsilon, HIDDEN)
    query = rms_norm(lane, tl.load(query_weight + channels, mask, 0.0), epsilon, HIDDEN)
    score = tl.sum(key * query) * HIDDEN**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(score), _MIN_SCORE))
    gate = tl.sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, 0.0)))
    gated = gate * tl.load(projected + LANES * HIDDEN + columns, mask, 0.0).to(tl.float32)
    tl.store(lanes + offsets, lane + gated, mask)
    normed = rms_norm(gated, tl.load(conv_weight + channels, mask, 0.0), epsilon, HIDDEN)
    tl.store(conv_inputs + offsets, normed, mask)


@triton.jit
def add_convolution(
    lanes, inputs, states, weight, starts, sources, targets,
    HISTORY: tl.constexpr, PADDED_HISTORY: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
):  # fmt: skip
    """One program per tile of channels and segment."""
    first_segment = tl.program_id(1)
    channels = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    pdl_wait()
    if continues_chain(first_segment, starts + 1, sources, targets):
        return
    for index in range(first_segment, chain_stop(first_segment, starts + 1, sources, targets)):
        segment = tl.load(starts + index), tl.load(starts + index + 1), tl.load(sources + index)
        for first in range(segment[0], segment[1], _TILE_TOKENS):
            tokens = first + tl.arange(0, _TILE_TOKENS)[:, None]
            convolved = tl.zeros([_TILE_TOKENS, TILE_CHANNELS], tl.float32)
            for tap in tl.static_range(WIDTH):
                earlier = tokens - HISTORY + tap * (HISTORY // (WIDTH - 1))
                values = _look_back(inputs, states, earlier, channels, segment, 0, HISTORY, CHANNELS)
                convolved += values.to(tl.float32) * tl.load(
                    weight + channels * WIDTH + tap, channels < CHANNELS, 0.0
                )
            output = lanes + tokens.to(tl.int64) * CHANNELS + channels
            mask = (tokens < segment[1]) & (channels < CHANNELS)
            tl.store(
                output, tl.load(output, mask, 0.0).to(tl.float32) + convolved * tl.sigmoid(convolved), mask
            )
        _save(
            inputs, states, channels, segment, tl.load(targets + index), 0, HISTORY, PADDED_HISTORY, CHANNELS
        )


class TritonNgrams:
    hopper: bool

    def hash_ngrams(self, params: NgramHash, history: Tensor, batch: Batch) -> Tensor:
        token_ids, segments = batch.device.token_ids, batch.derive(_find_segments)
        length, heads = history.shape[1], len(params.head_rows)
        row_ids = params.head_rows.new_empty(len(token_ids), heads)
        hash_ngrams[(1, len(segments.sources))](
            token_ids, history, params.multipliers, params.head_rows, params.head_starts, row_ids, *segments,
            params.end_token, length, next_power_of_two(length), heads, next_power_of_two(heads),
            num_warps=8, num_stages=1, launch_pdl=self.hopper,
        )  # fmt: skip
        return row_ids

    def add_ngram_values(
        self, lanes: Tensor, projected: Tensor, params: NgramParams, conv_states: Tensor, batch: Batch
    ) -> None:
        (num_tokens, num_lanes, hidden), (_, length, channels) = lanes.shape, conv_states.shape
        inputs, block, segments = (
            torch.empty_like(lanes),
            next_power_of_two(hidden),
            batch.derive(_find_segments),
        )
        gate_values[(num_tokens, num_lanes)](
            lanes, projected, params.key_norm.weight, params.query_norm.weight, params.conv_norm.weight,
            inputs, params.key_norm.epsilon, num_lanes, hidden, block,
            num_warps=min(16, max(1, block // 512)), launch_pdl=self.hopper,
        )  # fmt: skip
        add_convolution[(math.ceil(channels / _TILE_CHANNELS), len(segments.sources))](
            lanes, inputs, conv_states, params.conv_weight, *segments,
            length, next_power_of_two(length), channels, params.conv_weight.shape[1], _TILE_CHANNELS,
            num_stages=1, launch_pdl=self.hopper,
        )  # fmt: skip


def _find_segments(batch: Batch) -> _Segments:
    """A step of decodes has them among its inputs, where a CUDA graph finds them."""
    inputs = batch.device
    if not batch.step.max_prefill_len:
        return _Segments(inputs.query_start_loc, inputs.state_sources, inputs.state_targets)
    _, stops, sources, targets = numpy.array(ngrams.list_segments(batch), numpy.int32).T
    columns = numpy.insert(stops, 0, 0), sources, targets
    return _Segments(*(upload(column, inputs.token_ids.device) for column in columns))
