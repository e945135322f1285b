"""Says what a model keeps in host memory, and which of the keys for that it is served without."""

from collections.abc import Iterator

from loaders.planner.cost import token_latency_s
from loaders.planner.explain.phrases import format_bytes, format_count, format_list
from loaders.planner.offload import moe_layers
from loaders.planner.placement import Placement
from loaders.planner.plan import BLOCK_TOKENS, ModelPlan
from loaders.planner.request import Demand

_TABLE_NAMES = {"embed_tokens": "the token embedding", "per_layer_table": "the per-layer embeddings"}


def describe_offload(placement: Placement) -> Iterator[str]:
    """Describes the first replica."""
    demand, candidate = placement.demand, placement.replicas[0]
    offloads = [(demand.offload_sizer(own.shard), own.offload) for own in candidate.estimates]
    if layers := {index for _, offload in offloads for index in offload.layers}:
        experts_bytes = sum(sizer.experts_bytes(offload) for sizer, offload in offloads)
        cached = sum(
            sizer.cached_fraction(offload) * sizer.experts_bytes(offload) for sizer, offload in offloads
        )
        cache_bytes = sum(own.expert_cache_bytes for own in candidate.estimates)
        yield (
            f"The experts of {len(layers)} of {format_count(len(moe_layers(demand.spec)), 'layer')} take "
            f"{format_bytes(experts_bytes)} of host memory, and an expert cache of "
            f"{format_bytes(cache_bytes)} holds {cached / experts_bytes:.0%} of them. "
            f"One request gets {describe_speed(placement)}."
        )
    if tables := dict.fromkeys(role for _, offload in offloads for role in offload.tables):
        size = sum(sizer.host_bytes(offload) - sizer.experts_bytes(offload) for sizer, offload in offloads)
        yield f"Host memory holds {format_list(map(_TABLE_NAMES.get, tables))}, in {format_bytes(size)}."
    if size := sum(demand.footprint.host_table_bytes(own.shard) for own in candidate.estimates):
        yield f"Host memory holds the n-gram table, in {format_bytes(size)}."


def describe_speed(placement: Placement) -> str:
    tokens_per_s = 1 / max(token_latency_s(placement.demand, own) for own in placement.replicas)
    return f"an estimated {tokens_per_s:,.{0 if tokens_per_s >= 10 else 1}f} tokens/s"


def describe_host_cache(model: ModelPlan) -> Iterator[str]:
    replica = model.replicas[0]
    cache, size = replica.host_cache, sum(shard.host_cache_bytes for shard in replica.shards)
    held = [f"{cache.blocks * BLOCK_TOKENS:,} evicted tokens of KV cache"] if cache.blocks else []
    held += [format_count(cache.state_slots, "recurrent snapshot")] if cache.state_slots else []
    if held:
        each = " for each replica" if len(model.replicas) > 1 else ""
        yield f"Host memory keeps up to {format_list(held)}{each}, in {format_bytes(size)}."


def unused_key_warnings(model: ModelPlan, demand: Demand) -> Iterator[str]:
    settings, spec, cache = demand.settings, demand.spec, model.replicas[0].host_cache
    offloads = any(shard.offload.layers for replica in model.replicas for shard in replica.shards)
    no_room = "host memory has no room for it"
    no_cache = "it does not fit in memory, or is too small to hold anything"
    causes = {}
    if settings.expert_offload and not demand.may_offload:
        causes["expert_offload"] = "it has no experts or look-up tables to offload"
    if settings.cpu_moe_offload_layers and not offloads:
        causes["cpu_moe_offload_layers"] = no_room if spec.moe else "it has no experts"
    if settings.memory.sysmem_kv_cache and not cache.blocks:
        causes["sysmem_kv_cache"] = no_cache
    if settings.memory.sysmem_recurrent_cache and not cache.state_slots:
        causes["sysmem_recurrent_cache"] = no_cache if spec.has_state else "it has no recurrent layers"
    for key, cause in causes.items():
        reason = cause if demand.has_own_memory else "an integrated GPU uses the host's memory already"
        yield f"Serving {model.id} without {key}, as {reason}."
