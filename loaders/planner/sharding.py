"""Splits one replica of a model into shards, in proportion to the budgets of its devices."""

from bisect import bisect_right
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from loaders.models.shard import Axis, Shard, Span
from loaders.planner.apportion import apportion, partition, split_aligned, split_span
from loaders.planner.budget import DeviceBudget
from loaders.planner.memory import CacheCost
from loaders.planner.plan import (
    BLOCK_TOKENS,
    HOST_COPY_STAGING_BYTES,
    NO_OFFLOAD,
    EngineLimits,
    Offload,
    ReplicaPlan,
    ShardPlan,
)
from loaders.planner.request import CONTEXT_STEP_TOKENS, Demand

_MIN_REBALANCE_GAIN = 1.03  # equal cards keep equal shards unless unequal ones hold this much more KV cache
_MIN_EXPERTS_BY_INDEX = 16  # With fewer, a token's experts too often lie on one device while the others wait.
_MIN_EXPERT_CHANNELS = 128  # Narrower slices of an expert do not fill a kernel's tiles.
_MAX_PADDING = 1.02  # the bytes of experts that are split by channel, over those of whole experts
_SHARDING_LOSS = 0.1  # about this much of the spare memory is lost to uneven and replicated heads
_NOTHING = Span(0, 0)
_NO_VOCAB = Span(1, 1)  # Such a shard is not the leader, so the draft model is not counted with it.


class ShardEstimate(msgspec.Struct, frozen=True):
    """The memory that a shard would take on a device, before its KV cache is sized."""

    budget: DeviceBudget
    shard: Shard
    limits: EngineLimits
    weights_bytes: int
    overhead_bytes: int
    cache: CacheCost
    offload: Offload = NO_OFFLOAD
    host_weights_bytes: int = 0
    expert_cache_bytes: int = 0

    @property
    def device_index(self) -> int:
        return self.budget.device.index

    @property
    def spare_bytes(self) -> int:
        return self.budget.bytes - self.weights_bytes - self.overhead_bytes

    def cache_bytes(self, cache_tokens: int) -> int:
        return self.cache.bytes_for(self.limits, cache_tokens)

    def missing_bytes(self, cache_tokens: int) -> int:
        return max(0, self.cache_bytes(cache_tokens) - self.spare_bytes)

    def with_cache(self, tokens: int) -> ShardPlan:
        return ShardPlan(
            self.budget.device,
            self.shard,
            self.weights_bytes,
            self.cache_bytes(tokens),
            self.overhead_bytes,
            self.offload,
            self.host_weights_bytes,
            expert_cache_bytes=self.expert_cache_bytes,
        )

    def with_offload(self, demand: Demand, offload: Offload) -> "ShardEstimate":
        if offload == self.offload:
            return self
        sizer = demand.offload_sizer(self.shard)
        weights_bytes = self.weights_bytes + sizer.saved_bytes(self.offload) - sizer.saved_bytes(offload)
        return replace(
            self,
            weights_bytes=weights_bytes,
            offload=offload,
            host_weights_bytes=sizer.host_bytes(offload) + demand.footprint.host_table_bytes(self.shard),
            expert_cache_bytes=sizer.expert_cache_bytes(offload),
        )

    def filled(self, demand: Demand, spare_bytes: int, cached_fraction: float) -> "ShardEstimate":
        """Brings `spare_bytes` of the weights back to the device, for a shard that offloads all it may."""
        assert demand.offload_bounds
        offload = demand.offload_sizer(self.shard).within(demand.offload_bounds, spare_bytes, cached_fraction)
        return self.with_offload(demand, offload)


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

    def cache_tokens_beside(self, limits: EngineLimits) -> int:
        """The most KV cache that its budgets would hold beside the pools of other limits."""
        if limits is self.estimates[0].limits:
            return self.cache_tokens
        return _cache_tokens(self.estimates, limits)


def shard_replica(demand: Demand, budgets: Sequence[DeviceBudget], tp_size: int) -> Candidate:
    """Each run of `tp_size` budgets becomes one pipeline stage."""
    if len(budgets) > 1 and (expected := _with_expected_pools(demand, budgets)) is not demand:
        candidate = reestimate(demand, _shard_stages(expected, budgets, tp_size))
        if candidate.cache_tokens >= demand.required_cache_tokens:
            return candidate
    return _shard_stages(demand, budgets, tp_size)


def reestimate(demand: Demand, candidate: Candidate) -> Candidate:
    """Estimates the same shards again, under the demand's limits."""
    tp_size = candidate.tp_size
    estimates = [
        _estimate(demand, old.budget, old.shard, tp_size, old.offload) for old in candidate.estimates
    ]
    return Candidate.of(estimates, tp_size)


def estimate_current(demand: Demand, replica: ReplicaPlan) -> Candidate:
    """Estimates the shards of a running replica, which stay on their devices."""
    budgets, tp_size = {budget.device.index: budget for budget in demand.budgets}, replica.tp_size
    estimates = [
        _estimate(demand, budgets[old.device.index], old.shard, tp_size, old.offload)
        for old in replica.shards
    ]
    return Candidate.of(estimates, tp_size)


def min_overhead_bytes(demand: Demand, budget: DeviceBudget) -> int:
    """The overhead that a device pays for holding any shard at all."""
    shard = Shard(_NOTHING, _NOTHING, tuple((axis, _NOTHING) for axis in demand.spec.axes))
    return demand.footprint.overhead_bytes(shard, demand.limits, budget.device, 1, demand.link_route)


def _estimate(
    demand: Demand, budget: DeviceBudget, shard: Shard, tp_size: int, offload: Offload | None = None
) -> ShardEstimate:
    """Without a given `offload`, the shard offloads all that the demand allows."""
    footprint, limits = demand.footprint, demand.limits
    leader_bytes = footprint.leader_weights_bytes if demand.spec.is_leader(shard) else 0
    weights_bytes = demand.shard_weights_bytes(shard) + leader_bytes
    overhead = footprint.overhead_bytes(shard, limits, budget.device, tp_size, demand.link_route)
    overhead += HOST_COPY_STAGING_BYTES if demand.has_host_cache else 0
    estimate = ShardEstimate(
        budget,
        shard,
        limits,
        weights_bytes,
        overhead,
        footprint.cache_cost(shard),
        host_weights_bytes=footprint.host_table_bytes(shard),
    )
    if not demand.offload_bounds:
        return estimate
    return estimate.with_offload(
        demand, offload or demand.offload_sizer(shard).largest(demand.offload_bounds)
    )


def _cache_tokens(estimates: Sequence[ShardEstimate], limits: EngineLimits | None = None) -> int:
    tokens = min(own.cache.tokens_within(limits or own.limits, own.spare_bytes) for own in estimates)
    return tokens // BLOCK_TOKENS * BLOCK_TOKENS


def _pooled_tokens(demand: Demand, stage: Sequence[ShardEstimate]) -> int:
    """The KV cache that a stage would hold if its spare memory were spread perfectly."""
    cost = CacheCost.total((estimate.cache, 1) for estimate in stage)
    return cost.tokens_within(demand.limits, sum(estimate.spare_bytes for estimate in stage))


def _expected_cache_tokens(demand: Demand, fitting_tokens: int) -> int:
    return min(max(fitting_tokens, demand.required_cache_tokens), demand.ample_cache_tokens)


def _with_expected_pools(demand: Demand, budgets: Sequence[DeviceBudget]) -> Demand:
    """The pools grow after the model is placed, so shards are balanced for about the size they will reach."""
    if demand.offload_bounds or not demand.pools.has_pools:
        return demand

    def cache_bytes(load_tokens: int) -> int:
        grown = demand.with_load(load_tokens)
        return demand.cache_cost.bytes_for(grown.limits, grown.required_cache_tokens)

    spare_bytes = sum(own.bytes - min_overhead_bytes(demand, own) for own in budgets) - demand.weights_bytes
    loads = range(0, demand.pools.max_load_tokens, CONTEXT_STEP_TOKENS)
    return demand.with_load(
        loads[bisect_right(loads, (1 - _SHARDING_LOSS) * spare_bytes, 1, key=cache_bytes) - 1]
    )


def _shard_stages(demand: Demand, budgets: Sequence[DeviceBudget], tp_size: int) -> Candidate:
    stages = [budgets[start : start + tp_size] for start in range(0, len(budgets), tp_size)]
    estimates = [
        estimate
        for stage, layers in zip(stages, _split_layers(demand, stages), strict=True)
        for estimate in _shard_stage(demand, stage, layers)
    ]
    return Candidate.of(estimates, tp_size)


def _split_layers(demand: Demand, stages: Sequence[Sequence[DeviceBudget]]) -> list[Span]:
    """Each stage gets layers in proportion to what its overhead, embedding and LM head leave free."""
    spec = demand.spec
    if len(stages) == 1:
        return [Span(0, spec.num_layers)]
    # An empty span of layers costs just those fixed bytes, which depend on where in the model it lies.
    offsets, by_index = [0, *[1] * (len(stages) - 2), spec.num_layers], _expert_splits(demand, len(stages[0]))
    bare = [
        _shard_by_budget(demand, stage, Span(offset, offset), by_index[0])
        for stage, offset in zip(stages, offsets, strict=True)
    ]
    cache_bytes = sum(own.spare_bytes for stage in bare for own in stage)
    cache_bytes -= demand.weights_bytes - demand.footprint.leader_weights_bytes
    tokens = _expected_cache_tokens(demand, demand.cache_cost.tokens_within(demand.limits, cache_bytes))
    # The last stage holds the KV cache for drafting, however few layers it has.
    spare_bytes = [sum(own.spare_bytes - own.cache_bytes(tokens) for own in stage) for stage in bare]
    bytes_by_kind = {
        layer: cost.weights_bytes + cost.cache.bytes_for(demand.limits, tokens)
        for layer, cost in demand.footprint.layer_costs(spec.full_shard).items()
    }
    if len(set(bytes_by_kind.values())) == 1 and spec.max_pipeline_stages == spec.num_layers:
        return split_span(Span(0, spec.num_layers), spare_bytes)
    layer_bytes = [bytes_by_kind[layer] for layer in spec.layers]
    return partition(layer_bytes, spare_bytes, spec.max_pipeline_stages - 1)


def _shard_stage(demand: Demand, budgets: Sequence[DeviceBudget], layers: Span) -> list[ShardEstimate]:
    def balanced(by_index: bool) -> list[ShardEstimate]:
        proportional = _shard_by_budget(demand, budgets, layers, by_index)
        if len(budgets) == 1 or _cache_tokens(proportional) >= demand.ample_cache_tokens:
            return proportional
        rebalanced = _rebalance(demand, proportional, by_index)
        if _cache_tokens(rebalanced) < demand.required_cache_tokens <= _pooled_tokens(demand, rebalanced):
            rebalanced = max(rebalanced, _rebalance_vocab(demand, rebalanced), key=_cache_tokens)
        return _first_unless_smaller(demand, proportional, rebalanced)

    first, *others = map(balanced, _expert_splits(demand, len(budgets)))
    if not others:
        return first
    (second,) = others
    if sum(own.weights_bytes for own in first) > _MAX_PADDING * sum(own.weights_bytes for own in second):
        first, second = second, first
    return _first_unless_smaller(demand, first, second)


def _first_unless_smaller(
    demand: Demand, first: list[ShardEstimate], second: list[ShardEstimate]
) -> list[ShardEstimate]:
    if (tokens := _cache_tokens(first)) >= demand.ample_cache_tokens:
        return first
    threshold = tokens * _MIN_REBALANCE_GAIN if tokens >= demand.required_cache_tokens else tokens
    return second if _cache_tokens(second) > threshold else first


def _expert_splits(demand: Demand, tp_size: int) -> tuple[bool, ...]:
    """Lists the ways to split the experts, best first: by index as True, and by channel as False."""
    if tp_size == 1 or (moe := demand.spec.moe) is None:
        return (False,)
    if moe.intermediate_size // demand.alignment(moe.axes[1]) < tp_size:
        return (True,)
    if moe.num_experts < max(tp_size, _MIN_EXPERTS_BY_INDEX):
        return (False,)
    return (True, False) if moe.intermediate_size < tp_size * _MIN_EXPERT_CHANNELS else (False, True)


def _shard_by_budget(
    demand: Demand, budgets: Sequence[DeviceBudget], layers: Span, by_index: bool
) -> list[ShardEstimate]:
    proportions = [budget.bytes for budget in budgets]
    return _estimate_stage(demand, budgets, _split_stage(demand, layers, proportions, proportions, by_index))


def _rebalance(demand: Demand, stage: Sequence[ShardEstimate], by_index: bool) -> list[ShardEstimate]:
    """Heads split coarsely and bring their caches along, so the FFN and the vocabulary fill the gaps."""
    footprint, layers = demand.footprint, stage[0].shard.layers
    net_bytes = [estimate.budget.bytes - estimate.overhead_bytes for estimate in stage]
    tokens = _expected_cache_tokens(demand, _pooled_tokens(demand, stage))
    if demand.spec.is_leader(stage[0].shard):
        net_bytes[0] -= footprint.leader_weights_bytes + tokens * footprint.draft_token_bytes

    mixers = [
        Shard(
            layers, _NO_VOCAB, tuple((axis, span if _is_mixer(axis) else _NOTHING) for axis, span in splits)
        )
        for splits in (shard.splits for shard in _split_stage(demand, layers, net_bytes, net_bytes, by_index))
    ]
    gaps = [
        net - demand.shard_weights_bytes(shard) - footprint.cache_cost(shard).bytes_for(demand.limits, tokens)
        for net, shard in zip(net_bytes, mixers, strict=True)
    ]
    budgets = [estimate.budget for estimate in stage]
    return _estimate_stage(demand, budgets, _split_stage(demand, layers, net_bytes, gaps, by_index))


def _rebalance_vocab(demand: Demand, stage: Sequence[ShardEstimate]) -> list[ShardEstimate]:
    """A block of channels or an expert can take hundreds of MiB, so the vocabulary evens out the rest."""
    weights_bytes, tokens = demand.footprint.weights_bytes, demand.required_cache_tokens
    gaps = [
        own.spare_bytes
        - own.cache_bytes(tokens)
        + weights_bytes(own.shard)
        - weights_bytes(replace(own.shard, vocab=_NO_VOCAB))
        for own in stage
    ]
    spans = split_aligned(demand.spec.vocab_size, gaps, demand.vocab_alignment)
    shards = [replace(own.shard, vocab=vocab) for own, vocab in zip(stage, spans, strict=True)]
    return _estimate_stage(demand, [own.budget for own in stage], shards)


def _estimate_stage(
    demand: Demand, budgets: Sequence[DeviceBudget], shards: Sequence[Shard]
) -> list[ShardEstimate]:
    return [_estimate(demand, *pair, len(budgets)) for pair in zip(budgets, shards, strict=True)]


def _split_stage(
    demand: Demand, layers: Span, for_mixers: Sequence[int], for_ffn: Sequence[int], by_index: bool
) -> list[Shard]:
    """Splits the mixers' heads in one set of proportions, and the FFN and the vocabulary in another."""
    spec = demand.spec
    if len(for_mixers) == 1:
        return [Shard(layers, Span(0, spec.vocab_size))]
    spans: dict[Axis, list[Span]] = {}
    for axis in spec.axes:
        if _is_mixer(axis):
            spans[axis] = _split_heads(axis, for_mixers)
        elif axis.name == "experts" and by_index:
            spans[axis] = split_span(Span(0, axis.size), for_ffn)
        elif axis.name == "intermediate" or (axis.name == "expert_intermediate" and not by_index):
            spans[axis] = split_aligned(axis.size, for_ffn, demand.alignment(axis))
    return [
        Shard(layers, vocab, tuple((axis, by_rank[rank]) for axis, by_rank in spans.items()))
        for rank, vocab in enumerate(split_aligned(spec.vocab_size, for_ffn, demand.vocab_alignment))
    ]


def _is_mixer(axis: Axis) -> bool:
    return axis.name in ("heads", "linear_heads")


def _split_heads(axis: Axis, proportions: Sequence[int]) -> list[Span]:
    """A shard gets whole groups of heads. If there are too few, shards share a group and its KV head."""
    num_groups = axis.size // axis.group
    if len(proportions) <= num_groups:
        return [span.times(axis.group) for span in split_span(Span(0, num_groups), proportions)]

    heads: list[Span] = []
    for index, num_shards in enumerate(apportion(len(proportions), [1] * num_groups)):
        heads += split_span(Span(index, index + 1).times(axis.group), proportions[len(heads) :][:num_shards])
    return heads
