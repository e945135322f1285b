"""Splits one replica of a model into shards, in proportion to the budgets of its devices."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import lcm

import msgspec

from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.planner import memory
from loaders.planner.budget import DeviceBudget
from loaders.planner.plan import BLOCK_TOKENS, ReplicaPlan, ShardPlan
from loaders.planner.request import Demand

_PREFERRED_ALIGNMENT = 64  # matmul kernels are fastest on whole tiles
_MIN_REBALANCE_GAIN = 1.03  # equal cards keep equal shards unless unequal ones hold this much more KV cache


class ShardEstimate(msgspec.Struct, frozen=True):
    """The memory that a shard would take on a device, before its KV cache is sized."""

    budget: DeviceBudget
    shard: Shard
    weights_bytes: int
    overhead_bytes: int
    token_bytes: int  # KV cache for one token

    @property
    def device_index(self) -> int:
        return self.budget.device.index

    @property
    def spare_bytes(self) -> int:
        return self.budget.bytes - self.weights_bytes - self.overhead_bytes

    def missing_bytes(self, cache_tokens: int) -> int:
        return max(0, cache_tokens * self.token_bytes - self.spare_bytes)

    def with_cache(self, tokens: int) -> ShardPlan:
        cache_bytes = tokens * self.token_bytes
        return ShardPlan(self.budget.device, self.shard, self.weights_bytes, cache_bytes, self.overhead_bytes)


class Candidate(msgspec.Struct, frozen=True):
    """One way to place a replica. Its shard estimates are in rank order, stage by stage."""

    estimates: tuple[ShardEstimate, ...]
    tp_size: int
    cache_tokens: int  # the most that its budgets hold; negative if not even the weights fit

    @classmethod
    def of(cls, estimates: Sequence[ShardEstimate], tp_size: int) -> "Candidate":
        return cls(tuple(estimates), tp_size, _cache_tokens(estimates))

    @property
    def stages(self) -> list[tuple[ShardEstimate, ...]]:
        starts = range(0, len(self.estimates), self.tp_size)
        return [self.estimates[start : start + self.tp_size] for start in starts]

    @property
    def device_indices(self) -> list[int]:
        return [estimate.device_index for estimate in self.estimates]


def shard_replica(demand: Demand, budgets: Sequence[DeviceBudget], tp_size: int) -> Candidate:
    """Each run of `tp_size` budgets becomes one pipeline stage."""
    stages = [budgets[start : start + tp_size] for start in range(0, len(budgets), tp_size)]
    estimates = [
        estimate
        for stage, layers in zip(stages, _split_layers(demand, stages), strict=True)
        for estimate in _shard_stage(demand, stage, layers)
    ]
    return Candidate.of(estimates, tp_size)


def reestimate(demand: Demand, candidate: Candidate) -> Candidate:
    """Estimates the same shards again, since their overhead depends on the demand's max_seq_len."""
    tp_size = candidate.tp_size
    estimates = [_estimate(demand, old.budget, old.shard, tp_size) for old in candidate.estimates]
    return Candidate.of(estimates, tp_size)


def estimate_current(demand: Demand, replica: ReplicaPlan) -> Candidate:
    """Estimates the shards of a running replica, which stay on their devices."""
    budgets, tp_size = {budget.device.index: budget for budget in demand.budgets}, replica.tp_size
    estimates = [_estimate(demand, budgets[old.device.index], old.shard, tp_size) for old in replica.shards]
    return Candidate.of(estimates, tp_size)


def min_overhead_bytes(demand: Demand, budget: DeviceBudget) -> int:
    """The overhead that a device pays for holding any shard at all."""
    return _estimate(demand, budget, Shard.empty(), 1).overhead_bytes


def _estimate(demand: Demand, budget: DeviceBudget, shard: Shard, tp_size: int) -> ShardEstimate:
    spec, dtype, lora_rank = demand.spec, demand.dtype, memory.max_lora_rank(demand.lora_ranks, shard)
    has_draft = shard.is_leader(spec)
    overhead_bytes = memory.overhead_bytes(
        spec, shard, dtype, demand.limits, budget.device, tp_size, demand.links_through_host, lora_rank
    )
    weights_bytes = demand.shard_weights_bytes(shard) + has_draft * demand.draft_weights_bytes
    token_bytes = memory.cache_bytes_per_token(spec, shard, dtype) + has_draft * demand.draft_token_bytes
    return ShardEstimate(budget, shard, weights_bytes, overhead_bytes, token_bytes)


def _cache_tokens(estimates: Sequence[ShardEstimate]) -> int:
    tokens = min(estimate.spare_bytes // estimate.token_bytes for estimate in estimates)
    return tokens // BLOCK_TOKENS * BLOCK_TOKENS


def _expected_cache_tokens(demand: Demand, fitting_tokens: int) -> int:
    return min(max(fitting_tokens, demand.required_cache_tokens), demand.ample_cache_tokens)


def _split_layers(demand: Demand, stages: Sequence[Sequence[DeviceBudget]]) -> list[Span]:
    """Each stage gets layers in proportion to what its overhead, embedding and LM head leave free."""
    num_layers = demand.spec.num_layers
    if len(stages) == 1:
        return [Span(0, num_layers)]
    # An empty span of layers costs just those fixed bytes, which depend on where in the model it lies.
    offsets = [0, *[1] * (len(stages) - 2), num_layers]
    spare_bytes = [
        sum(estimate.spare_bytes for estimate in _shard_by_budget(demand, stage, Span(offset, offset)))
        for stage, offset in zip(stages, offsets, strict=True)
    ]
    if demand.draft_token_bytes:  # the last stage holds the draft model's KV cache, however few layers it has
        layers_bytes = demand.shard_weights_bytes(Shard.full(demand.spec))
        tokens = _expected_cache_tokens(demand, (sum(spare_bytes) - layers_bytes) // demand.token_bytes)
        spare_bytes[-1] -= tokens * demand.draft_token_bytes
    return _split(Span(0, num_layers), spare_bytes)


def _shard_stage(demand: Demand, budgets: Sequence[DeviceBudget], layers: Span) -> list[ShardEstimate]:
    proportional = _shard_by_budget(demand, budgets, layers)
    tokens = _cache_tokens(proportional)
    if len(budgets) == 1 or tokens >= demand.ample_cache_tokens:
        return proportional
    rebalanced = _rebalance(demand, proportional)
    threshold = tokens * _MIN_REBALANCE_GAIN if tokens >= demand.required_cache_tokens else tokens
    return rebalanced if _cache_tokens(rebalanced) > threshold else proportional


def _shard_by_budget(demand: Demand, budgets: Sequence[DeviceBudget], layers: Span) -> list[ShardEstimate]:
    proportions = [budget.bytes for budget in budgets]
    return _estimate_stage(demand, budgets, layers, _split_heads(demand.spec, proportions), proportions)


def _rebalance(demand: Demand, stage: Sequence[ShardEstimate]) -> list[ShardEstimate]:
    """Heads split coarsely and bring their KV cache along, so the MLP and the vocabulary fill the gaps."""
    spec, layers = demand.spec, stage[0].shard.layers
    net_bytes = [estimate.budget.bytes - estimate.overhead_bytes for estimate in stage]
    cache_bytes = sum(estimate.spare_bytes for estimate in stage)
    if spec.draft and stage[0].shard.is_leader(spec):
        stage_token_bytes = sum(estimate.token_bytes for estimate in stage)
        tokens = _expected_cache_tokens(demand, cache_bytes // stage_token_bytes)
        net_bytes[0] -= demand.draft_weights_bytes + tokens * demand.draft_token_bytes
        cache_bytes -= tokens * demand.draft_token_bytes
    heads = _split_heads(spec, net_bytes)
    attention = [Shard(layers, *spans, Span(0, 0), Span(0, 0)) for spans in heads]
    token_bytes = [memory.cache_bytes_per_token(spec, shard, demand.dtype) for shard in attention]

    tokens = _expected_cache_tokens(demand, cache_bytes // sum(token_bytes))
    gaps = [
        net - demand.shard_weights_bytes(shard) - tokens * per_token
        for net, shard, per_token in zip(net_bytes, attention, token_bytes, strict=True)
    ]
    return _estimate_stage(demand, [estimate.budget for estimate in stage], layers, heads, gaps)


def _estimate_stage(
    demand: Demand,
    budgets: Sequence[DeviceBudget],
    layers: Span,
    heads: Sequence[tuple[Span, Span]],
    proportions: Sequence[int],
) -> list[ShardEstimate]:
    intermediate = split_aligned(demand.spec.intermediate_size, proportions, demand.alignment)
    vocab = split_aligned(demand.spec.vocab_size, proportions, demand.alignment)
    return [
        _estimate(demand, budget, Shard(layers, *heads[rank], intermediate[rank], vocab[rank]), len(budgets))
        for rank, budget in enumerate(budgets)
    ]


def _split_heads(spec: ModelSpec, proportions: Sequence[int]) -> list[tuple[Span, Span]]:
    """Returns each shard's query heads and KV heads. KV heads are replicated if there are too few."""
    group = spec.num_queries_per_kv
    if len(proportions) <= spec.num_kv_heads:
        return [(span.times(group), span) for span in _split(Span(0, spec.num_kv_heads), proportions)]

    heads: list[tuple[Span, Span]] = []
    for index, num_shards in enumerate(apportion(len(proportions), [1] * spec.num_kv_heads)):
        kv_head = Span(index, index + 1)
        queries = _split(kv_head.times(group), proportions[len(heads) :][:num_shards])
        heads += [(span, kv_head) for span in queries]
    return heads


def split_aligned(size: int, proportions: Sequence[float], alignment: int) -> list[Span]:
    """Inner edges are multiples of `alignment`, and of the preferred alignment where the size allows."""
    unit = lcm(alignment, _PREFERRED_ALIGNMENT)
    while size // unit < len(proportions) and unit > alignment:
        unit //= 2
    starts = [unit * span.start for span in _split(Span(0, max(1, size // unit)), proportions)]
    return [Span(start, stop) for start, stop in pairwise([*starts, size])]


def _split(span: Span, proportions: Sequence[float]) -> list[Span]:
    edges = accumulate(apportion(span.size, proportions), initial=span.start)
    return [Span(start, stop) for start, stop in pairwise(edges)]


def apportion(count: int, proportions: Sequence[float]) -> list[int]:
    """Divides `count` items into non-empty parts, maximizing the smallest proportion per item.

    If the proportions are free bytes, this leaves the most memory on the fullest device.
    """
    assert count >= len(proportions)
    proportions = [max(proportion, 1) for proportion in proportions]
    scale = (count - len(proportions)) / sum(proportions)
    parts = [max(1, int(proportion * scale)) for proportion in proportions]
    after_one_more = [proportion / (part + 1) for proportion, part in zip(proportions, parts, strict=True)]
    for _ in range(count - sum(parts)):
        index = after_one_more.index(max(after_one_more))
        parts[index] += 1
        after_one_more[index] = proportions[index] / (parts[index] + 1)
    return parts
