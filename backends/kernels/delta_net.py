"""Gated DeltaNet in plain torch. It tests the Triton kernels, and serves on CPUs and older GPUs.

Each value head has a state S of [key_dim, value_dim]. For a token with query q, key k and value v:

    S *= exp(log_decay);  update = beta * (v - k @ S);  S += outer(k, update);  output = q @ S
"""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from backends.kernels.batch import Batch
from backends.kernels.interface import DeltaNetParams, RecurrentCache
from backends.protocol.packed_step import NO_SLOT

L2_NORM_EPSILON = 1e-6
_CHUNK_TOKENS = 64  # All temporaries are of one chunk, so they do not grow with the step.


class Segment(NamedTuple):
    """A range of a step's tokens, and the slot that gets the state after them."""

    start: int
    stop: int
    slot: int


class Prefill(NamedTuple):
    source: int
    segments: list[Segment]


class _RuleInputs(NamedTuple):
    """All are float32 [value head, token, size]. Queries and keys have unit length."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    beta: Tensor
    log_decay: Tensor


def split_prefills(batch: Batch) -> list[Prefill]:
    """Cuts each prefill at its snapshots. Its last segment ends in its target slot."""
    host, first = batch.host, batch.step.num_decodes
    starts, snapshots = host.query_start_loc[first:].tolist(), deque(sorted(batch.step.snapshots))
    sources, targets = host.state_sources[first:].tolist(), host.state_targets[first:].tolist()
    prefills = []
    for start, stop, source, target in zip(starts[:-1], starts[1:], sources, targets, strict=True):
        segments = []
        while snapshots and snapshots[0][0] < stop:
            segments.append(Segment(start, *snapshots.popleft()))
            start = segments[-1].stop
        prefills.append(Prefill(source, [*segments, Segment(start, stop, target)]))
    return prefills


def gated_delta_net(projected: Tensor, params: DeltaNetParams, cache: RecurrentCache, batch: Batch) -> Tensor:
    (_, num_heads, _, value_dim), host = cache.state.shape, batch.host
    output = projected.new_zeros(len(projected), num_heads * value_dim)
    num_decodes = batch.step.num_decodes
    for start in range(0, num_decodes, _CHUNK_TOKENS):
        rows = slice(start, min(start + _CHUNK_TOKENS, num_decodes))
        columns = (
            column[rows].tolist() for column in (host.seq_lens, host.state_sources, host.state_targets)
        )
        slots = {
            row: (source, target)
            for row, (seq_len, source, target) in enumerate(zip(*columns, strict=True))
            if seq_len
        }
        _decode(projected[rows], params, cache, slots, output[rows])
    if batch.step.max_prefill_len:
        for prefill in split_prefills(batch):
            _prefill(projected, params, cache, prefill, output)
    return output


def _decode(
    projected: Tensor,
    params: DeltaNetParams,
    cache: RecurrentCache,
    slots: dict[int, tuple[int, int]],
    output: Tensor,
) -> None:
    """`slots` has the source and target of each row that is not padding. A chain's rows run in order."""
    _, history, channels = cache.conv.shape
    windows = projected.new_zeros(len(projected), history + 1, channels)
    windows[:, -1] = projected[:, :channels]
    for row, (source, target) in slots.items():
        if source != NO_SLOT:
            windows[row, :-1] = cache.conv[source]
        if target != NO_SLOT:
            cache.conv[target] = windows[row, 1:]

    inputs = _rule_inputs(windows, projected, params, cache)
    results = []
    for row, (source, target) in slots.items():
        query, key, value, beta, log_decay = (tensor[:, row, None] for tensor in inputs)
        state = torch.empty_like(cache.state[0]) if target == NO_SLOT else cache.state[target]
        if source == NO_SLOT:
            state.zero_()
        else:
            torch.mul(cache.state[source], log_decay.exp(), out=state)
        state.addcmul_(key.mT, beta * (value - key @ state))
        results.append(query @ state)
        del state
    if results:
        rows = slice(None) if len(slots) == len(projected) else list(slots)
        output[rows] = _gated_norm(torch.cat(results, 1), projected[rows], params, cache)


def _prefill(
    projected: Tensor, params: DeltaNetParams, cache: RecurrentCache, prefill: Prefill, output: Tensor
) -> None:
    _, history, channels = cache.conv.shape
    conv, state = (
        pool.new_zeros(pool.shape[1:]) if prefill.source == NO_SLOT else pool[prefill.source].clone()
        for pool in cache
    )
    for segment in prefill.segments:
        for start in range(segment.start, segment.stop, _CHUNK_TOKENS):
            tokens = slice(start, min(start + _CHUNK_TOKENS, segment.stop))
            chunk = projected[tokens]
            conv = torch.cat([conv[-history:], chunk[:, :channels]])
            inputs = _rule_inputs(conv.unfold(0, history + 1, 1).mT, chunk, params, cache)
            output[tokens] = _gated_norm(_chunked_delta_rule(inputs, state), chunk, params, cache)
            del inputs
        if segment.slot != NO_SLOT:
            cache.conv[segment.slot], cache.state[segment.slot] = conv[-history:], state


def _chunked_delta_rule(inputs: _RuleInputs, state: Tensor) -> Tensor:
    """Advances `state` in place. An update depends on the earlier ones, so they form a triangular system."""
    queries, keys, values, beta, log_decay = inputs
    # decay[i, j] is the decay from token j to token i. Each is summed by itself, because a difference of two
    # cumulative sums would lose the weak decays that follow a strong one.
    decay = log_decay.expand(-1, -1, keys.shape[1]).tril(-1).cumsum_(1).exp_().tril_()
    from_start = log_decay.cumsum(1).exp_()
    residuals = values.addcmul(from_start, keys @ state, value=-1).mul_(beta)
    system = (keys @ keys.mT).mul_(decay).mul_(beta)
    updates = torch.linalg.solve_triangular(system, residuals, upper=False, unitriangular=True)
    del system, residuals
    results = (queries @ state).mul_(from_start).baddbmm_((queries @ keys.mT).mul_(decay), updates)
    state.mul_(from_start[:, -1:]).baddbmm_(keys.mT, updates.mul_(decay[:, -1, :, None]))
    return results


def _rule_inputs(
    windows: Tensor, projected: Tensor, params: DeltaNetParams, cache: RecurrentCache
) -> _RuleInputs:
    """`windows` is [token, width, channels]: the inputs of each token's convolution."""
    (_, num_heads, key_dim, value_dim), num_tokens = cache.state.shape, len(projected)
    taps = zip(windows.unbind(1), params.conv_weight.unbind(1), strict=True)
    qkv = torch.mul(*next(taps))
    for tap, weight in taps:
        qkv.addcmul_(tap, weight)
    silu(qkv, inplace=True)
    query_key = qkv[:, : -num_heads * value_dim].view(num_tokens, -1, key_dim).transpose(0, 1)
    query_key *= query_key.square().sum(2, keepdim=True).add_(L2_NORM_EPSILON).rsqrt_()
    queries, keys = query_key.repeat_interleave(2 * num_heads // len(query_key), 0).chunk(2)
    values = qkv[:, -num_heads * value_dim :].view(num_tokens, num_heads, value_dim).transpose(0, 1)
    first = qkv.shape[1] + num_heads * value_dim
    b, a = projected[:, first : first + 2 * num_heads].float().chunk(2, 1)
    log_decay = -params.a_log.exp() * softplus(a + params.dt_bias)
    return _RuleInputs(queries, keys, values, b.sigmoid().T[..., None], log_decay.T[..., None])


def _gated_norm(results: Tensor, projected: Tensor, params: DeltaNetParams, cache: RecurrentCache) -> Tensor:
    """Takes [value head, token, value_dim], and returns [token, value heads * value_dim]."""
    (_, num_heads, key_dim, value_dim), channels = cache.state.shape, cache.conv.shape[2]
    gate = silu(projected[:, channels : channels + num_heads * value_dim].float())
    results *= key_dim**-0.5
    results *= results.square().mean(2, keepdim=True).add_(params.norm.epsilon).rsqrt_()
    gate.view(-1, num_heads, value_dim).mul_(results.mul_(params.norm.weight).transpose(0, 1))
    return gate.to(projected.dtype)
