"""What Gated DeltaNet and Mamba2 share in plain torch: the convolution, the state and its slots.

A short causal convolution gives each token a query q, a key k and a value v. Each value head has a state S of
[key_dim, value_dim], to which a token adds an update that the layer's own rule makes of v:

    S *= exp(log_decay);  S += outer(k, update);  result = q @ S
"""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from backends.kernels.batch import Batch
from backends.kernels.interface import RecurrentCache
from backends.protocol.packed_step import NO_SLOT
from loaders.planner.recurrent_memory import REFERENCE_CHUNK_TOKENS


class Segment(NamedTuple):
    """A range of a step's tokens, and the slot that gets the state after them."""

    start: int
    stop: int
    slot: int


class Prefill(NamedTuple):
    source: int
    segments: list[Segment]


class RuleInputs(NamedTuple):
    """All are float32 [value head, token, size]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    strength: Tensor  # multiplies the update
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


@dataclass(frozen=True)
class Recurrence(ABC):
    """A row of the projection holds the convolution's channels, the output gates, and the rule's inputs."""

    cache: RecurrentCache
    conv_weight: Tensor
    conv_bias: Tensor | None

    @abstractmethod
    def rule_inputs(self, query_key: Tensor, values: Tensor, rest: Tensor) -> RuleInputs:
        """`query_key` has the query heads and then the key heads. `rest` follows the gates in each row."""

    @abstractmethod
    def token_update(self, inputs: RuleInputs, state: Tensor) -> Tensor:
        """Returns the update of a single token, for a state that has already decayed."""

    @abstractmethod
    def chunk_updates(self, inputs: RuleInputs, state: Tensor, decay: Tensor, from_start: Tensor) -> Tensor:
        """`decay[i, j]` is the decay from token j to token i, and `from_start` that of `state` to each."""

    @abstractmethod
    def gated_norm(self, results: Tensor, values: Tensor, gates: Tensor) -> Tensor:
        """All are float32 [value head, token, value_dim]. `results` and `gates` may be overwritten."""

    def run(self, projected: Tensor, batch: Batch) -> Tensor:
        (_, num_heads, _, value_dim), host = self.cache.state.shape, batch.host
        output = projected.new_zeros(len(projected), num_heads * value_dim)
        num_decodes = batch.step.num_decodes
        for start in range(0, num_decodes, REFERENCE_CHUNK_TOKENS):
            rows = slice(start, min(start + REFERENCE_CHUNK_TOKENS, num_decodes))
            columns = (
                column[rows].tolist() for column in (host.seq_lens, host.state_sources, host.state_targets)
            )
            slots = {
                row: (source, target)
                for row, (seq_len, source, target) in enumerate(zip(*columns, strict=True))
                if seq_len
            }
            self._decode(projected[rows], slots, output[rows])
        if batch.step.max_prefill_len:
            for prefill in split_prefills(batch):
                self._prefill(projected, prefill, output)
        return output

    def _decode(self, projected: Tensor, slots: dict[int, tuple[int, int]], output: Tensor) -> None:
        """`slots` has the source and target of each row that is not padding. A chain's rows run in order."""
        cache, (_, history, channels) = self.cache, self.cache.conv.shape
        windows = projected.new_zeros(len(projected), history + 1, channels)
        windows[:, -1] = projected[:, :channels]
        for row, (source, target) in slots.items():
            if source != NO_SLOT:
                windows[row, :-1] = cache.conv[source]
            if target != NO_SLOT:
                cache.conv[target] = windows[row, 1:]

        inputs, results = self._convolve(windows, projected), []
        for row, (source, target) in slots.items():
            token = RuleInputs(*(tensor[:, row, None] for tensor in inputs))
            state = torch.empty_like(cache.state[0]) if target == NO_SLOT else cache.state[target]
            if source == NO_SLOT:
                state.zero_()
            else:
                torch.mul(cache.state[source], token.log_decay.exp(), out=state)
            state.addcmul_(token.keys.mT, self.token_update(token, state))
            results.append(token.queries @ state)
            del state
        if results:
            rows = slice(None) if len(slots) == len(projected) else list(slots)
            output[rows] = self._finish(torch.cat(results, 1), inputs.values[:, rows], projected[rows])

    def _prefill(self, projected: Tensor, prefill: Prefill, output: Tensor) -> None:
        cache, (_, history, channels) = self.cache, self.cache.conv.shape
        conv, state = (
            pool.new_zeros(pool.shape[1:]) if prefill.source == NO_SLOT else pool[prefill.source].clone()
            for pool in cache
        )
        for segment in prefill.segments:
            for start in range(segment.start, segment.stop, REFERENCE_CHUNK_TOKENS):
                tokens = slice(start, min(start + REFERENCE_CHUNK_TOKENS, segment.stop))
                chunk = projected[tokens]
                conv = torch.cat([conv[-history:], chunk[:, :channels]])
                inputs = self._convolve(conv.unfold(0, history + 1, 1).mT, chunk)
                output[tokens] = self._finish(self._scan_chunk(inputs, state), inputs.values, chunk)
                del inputs
            if segment.slot != NO_SLOT:
                cache.conv[segment.slot], cache.state[segment.slot] = conv[-history:], state

    def _scan_chunk(self, inputs: RuleInputs, state: Tensor) -> Tensor:
        """Returns the chunk's results, and advances `state` in place."""
        queries, keys, _, _, log_decay = inputs
        # Each pair's decay is summed by itself, because a difference of two cumulative sums would lose the
        # weak decays that follow a strong one.
        decay = log_decay.expand(-1, -1, keys.shape[1]).tril(-1).cumsum_(1).exp_().tril_()
        from_start = log_decay.cumsum(1).exp_()
        updates = self.chunk_updates(inputs, state, decay, from_start)
        results = (queries @ state).mul_(from_start).baddbmm_((queries @ keys.mT).mul_(decay), updates)
        state.mul_(from_start[:, -1:]).baddbmm_(keys.mT, updates.mul_(decay[:, -1, :, None]))
        return results

    def _convolve(self, windows: Tensor, projected: Tensor) -> RuleInputs:
        """`windows` is [token, width, channels]: the inputs of each token's convolution."""
        (_, num_heads, key_dim, value_dim), num_tokens = self.cache.state.shape, len(projected)
        taps = zip(windows.unbind(1), self.conv_weight.unbind(1), strict=True)
        qkv = torch.mul(*next(taps))
        for tap, weight in taps:
            qkv.addcmul_(tap, weight)
        if self.conv_bias is not None:
            qkv += self.conv_bias
        silu(qkv, inplace=True)
        query_key = qkv[:, : -num_heads * value_dim].view(num_tokens, -1, key_dim).transpose(0, 1)
        values = qkv[:, -num_heads * value_dim :].view(num_tokens, num_heads, value_dim).transpose(0, 1)
        return self.rule_inputs(query_key, values, projected[:, qkv.shape[1] + num_heads * value_dim :])

    def _finish(self, results: Tensor, values: Tensor, projected: Tensor) -> Tensor:
        (num_heads, _, value_dim), channels = results.shape, self.cache.conv.shape[2]
        gates = projected[:, channels : channels + num_heads * value_dim].to(torch.float32, copy=True)
        by_head = gates.view(-1, num_heads, value_dim).transpose(0, 1)
        by_head.copy_(self.gated_norm(results, values, by_head))
        return gates.to(projected.dtype)


def per_value_head(query_key: Tensor, num_heads: int) -> tuple[Tensor, ...]:
    """Returns the queries and the keys, with each key head repeated for the value heads that share it."""
    return query_key.repeat_interleave(2 * num_heads // len(query_key), 0).chunk(2)
