"""Sizes the host caches, which keep the KV cache blocks and recurrent snapshots that the devices evict."""

from collections.abc import Sequence

from msgspec.structs import replace

from loaders.planner.memory import CacheCost
from loaders.planner.plan import (
    BLOCK_TOKENS,
    HOST_COPY_STAGING_BYTES,
    NO_HOST_CACHE,
    HostCache,
    ModelPlan,
    ReplicaPlan,
    ShardPlan,
)
from loaders.planner.request import USEFUL_TOKENS, Demand, host_cache_bytes

_WINDOWS_PER_CONVERSATION = 2  # one at the end of its prompt, and one at the end of its reply


def add_host_caches(models: Sequence[ModelPlan], demands: Sequence[Demand]) -> list[ModelPlan]:
    """A running model keeps its host cache. A new one gets each key's memory in full, or else none of it."""
    shards = [shard for model in models for replica in model.replicas for shard in replica.shards]
    running = [replica for demand in demands if demand.current for replica in demand.current.replicas]
    free_bytes = min((demand.host_budget_bytes for demand in demands), default=0)
    free_bytes -= sum(own.host_weights_bytes + own.device.is_host * own.planned_bytes for own in shards)
    free_bytes -= sum(shard.host_cache_bytes for replica in running for shard in replica.shards)
    result = []
    for model, demand in zip(models, demands, strict=True):
        if not demand.has_host_cache:
            result.append(model)
            continue
        if demand.current:
            caches = [replica.host_cache for replica in demand.current.replicas]
        else:
            granted = []
            for wanted_bytes in host_cache_bytes(demand.settings, model.spec):
                granted.append(wanted_bytes if demand.has_own_memory and wanted_bytes <= free_bytes else 0)
                free_bytes -= granted[-1]
            kv_bytes, state_bytes = (size // len(model.replicas) for size in granted)
            caches = [_fit(model, demand, replica, kv_bytes, state_bytes) for replica in model.replicas]
        replicas = (
            replace(
                replica,
                host_cache=cache,
                shards=tuple(_with_cache(model, demand, own, cache) for own in replica.shards),
            )
            for replica, cache in zip(model.replicas, caches, strict=True)
        )
        result.append(replace(model, replicas=tuple(replicas)))
    return result


def _fit(
    model: ModelPlan, demand: Demand, replica: ReplicaPlan, kv_bytes: int, state_bytes: int
) -> HostCache:
    """A window pool gets the blocks that conversations of a useful length would resume from."""
    cost = CacheCost.total((_host_cost(model, demand, shard), 1) for shard in replica.shards)
    windows_tokens = _WINDOWS_PER_CONVERSATION * (model.spec.sliding_window + BLOCK_TOKENS)
    ratio = (
        min(1, windows_tokens / min(USEFUL_TOKENS, model.limits.max_seq_len))
        if cost.window_token_bytes
        else 0
    )
    blocks = int(kv_bytes / (cost.full_token_bytes + ratio * cost.window_token_bytes)) // BLOCK_TOKENS
    return HostCache(blocks, int(ratio * blocks), state_bytes // cost.slot_bytes if state_bytes else 0)


def _with_cache(model: ModelPlan, demand: Demand, shard: ShardPlan, cache: HostCache) -> ShardPlan:
    if cache == NO_HOST_CACHE:
        return replace(shard, overhead_bytes=shard.overhead_bytes - HOST_COPY_STAGING_BYTES)
    cost = _host_cost(model, demand, shard)
    kv_bytes = cache.blocks * cost.full_token_bytes + cache.window_blocks * cost.window_token_bytes
    return replace(shard, host_cache_bytes=BLOCK_TOKENS * kv_bytes + cache.state_slots * cost.slot_bytes)


def _host_cost(model: ModelPlan, demand: Demand, shard: ShardPlan) -> CacheCost:
    """A block takes its token ids along. It leaves out a draft model's KV cache, which refills itself."""
    cost = demand.footprint.cache_cost(shard.shard)
    draft_bytes = demand.footprint.draft_token_bytes if model.spec.is_leader(shard.shard) else 0
    window_bytes = cost.window_token_bytes if model.limits.window_tokens else 0
    return CacheCost(
        cost.token_bytes + cost.token_id_bytes - draft_bytes - window_bytes, window_bytes, cost.slot_bytes
    )
