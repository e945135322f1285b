"""Derives from a replica's counters what no worker measures: bytes read, FLOPs, and time spent on links."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from backends.protocol.counters import ShardTimes, StepCounters
from loaders.devices.cards import identify_card
from loaders.devices.device import TYPICAL_MEMORY_BYTES_PER_S, Device
from loaders.models.mixers import Attention, KVCacheSpec
from loaders.models.shard import Shard
from loaders.models.spec import MTP, LayerSpec, ModelSpec
from loaders.models.weight_format import Formats
from loaders.models.weights import Linear, Weights
from loaders.planner.cost import all_reduces_per_layer, experts_read, slowest_link
from loaders.planner.matrix_memory import linear_bytes
from loaders.planner.memory import element_bytes, layer_cache_cost
from loaders.planner.plan import ModelPlan, ReplicaPlan, ShardPlan

_DELTA_RULE_FLOPS = 7  # for each element of a state: its decay, and three products that each multiply and add


class ShardWork(NamedTuple):
    weight_bytes: float = 0.0
    cache_bytes: float = 0.0  # keys and values that are read
    state_bytes: float = 0.0  # recurrent states that are read and written
    flops: float = 0.0

    @property
    def total_bytes(self) -> float:
        return self.weight_bytes + self.cache_bytes + self.state_bytes


class ParallelTimes(NamedTuple):
    """Where the time of a tensor- or pipeline-parallel replica went."""

    link_s: float  # communication, in the stage that spent the most on it
    stages_s: tuple[float, ...]  # computation, by stage


def estimate_work(plan: ModelPlan, shard: Shard, counters: StepCounters) -> ShardWork:
    """Leaves out drafting and LoRA adapters. `counters` must cover at least one step."""
    spec, itemsize = plan.spec, element_bytes(plan.dtype)
    parts: list[tuple[int, ShardWork]] = []
    for layer, count in spec.layer_counts(shard.layers).items():
        weights = layer.weights(spec.hidden_size, shard)
        parts.append((count, _matmul_work(plan, weights, layer.formats, counters.steps, counters.tokens)))
        parts.append((count, _mixer_work(spec, layer, shard, itemsize, counters)))

    # Embedding tables are only looked up. Every step fills the MTP head's KV cache.
    outer = spec.outer_weights(shard)
    in_every_step = ("per_layer_model_proj", f"{MTP}fc", f"{MTP}qkv_proj")
    weights = {role: outer[role] for role in in_every_step if role in outer}
    parts.append((1, _matmul_work(plan, weights, spec.formats, counters.steps, counters.tokens)))
    if shard.layers.stop == spec.num_layers:
        weights = {"norm": outer["norm"], "lm_head": outer.get("lm_head") or outer["embed_tokens"]}
        parts.append((1, _matmul_work(plan, weights, spec.formats, counters.steps, counters.logit_tokens)))
    return ShardWork(*map(sum, zip(*([count * own for own in work] for count, work in parts), strict=True)))


def _matmul_work(plan: ModelPlan, weights: Weights, formats: Formats, steps: int, tokens: int) -> ShardWork:
    step_bytes = token_flops = 0.0
    for weight in weights.values():
        if not isinstance(weight, Linear):
            step_bytes += 4 * weight.num_elements
            continue
        read = used = 1.0
        if routing := weight.routing:
            read = experts_read(plan.spec, tokens / steps)
            used = routing.top_k * routing.held.size / routing.num_experts
        step_bytes += read * linear_bytes(weight, formats, element_bytes(plan.dtype))
        token_flops += 2 * used * weight.num_rows * weight.columns.size
    return ShardWork(weight_bytes=steps * step_bytes, flops=tokens * token_flops)


def _mixer_work(
    spec: ModelSpec, layer: LayerSpec, shard: Shard, itemsize: int, counters: StepCounters
) -> ShardWork:
    mixer = layer.mixer
    if not isinstance(mixer, Attention):
        state = mixer.cache(shard)
        # Each decode token reads and writes a state. So does each chunk of a prefill.
        updates = max(counters.logit_tokens, counters.steps)
        slot_bytes = layer_cache_cost(state, spec.cache_format, itemsize).slot_bytes
        flops = _DELTA_RULE_FLOPS * counters.tokens * prod(state.state_shape)
        return ShardWork(state_bytes=2 * updates * slot_bytes, flops=flops)
    visible = 1.0
    if mixer.sliding_window:
        visible = min(1, mixer.sliding_window * counters.tokens / max(counters.attention_pairs, 1))
    # A layer without a cache of its own reads another layer's, of the same shape.
    cache = KVCacheSpec(mixer.kv_heads(shard).size, mixer.head_dim, mixer.sliding_window)
    token_bytes = layer_cache_cost(cache, spec.cache_format, itemsize).token_bytes
    flops_per_pair = 4 * mixer.heads(shard).size * mixer.head_dim
    return ShardWork(
        cache_bytes=visible * counters.context_tokens * token_bytes,
        flops=visible * counters.attention_pairs * flops_per_pair,
    )


def peak_bytes_per_s(device: Device) -> float | None:
    is_assumed = device.memory_bytes_per_s == TYPICAL_MEMORY_BYTES_PER_S
    return None if device.kind == "cpu" or device.virtual or is_assumed else device.memory_bytes_per_s


def peak_flops_per_s(device: Device) -> float | None:
    # A slice of a card has the whole card's name, and is recognized by its unknown bandwidth.
    card = identify_card(device.name) if peak_bytes_per_s(device) else None
    return card.tflops * 1e12 if card and card.tflops else None


def measure_parallel_times(
    replica: ReplicaPlan, times: Sequence[ShardTimes], seconds: float
) -> ParallelTimes:
    """A transfer's time includes waiting for the peer, so the rank that took least shows the link's own.

    Workers send their heartbeats at different moments, so each worker's times are scaled to `seconds`.
    """
    links_s, stages_s = [], []
    scales = [seconds / own.clock_s if own.clock_s > 0 else 0.0 for own in times]
    for ranks in replica.tp_groups:
        link_s = min(times[rank].reducing_s * scales[rank] for rank in ranks)
        if (sender := ranks[0] - replica.tp_size) >= 0:
            receiving_s = times[ranks[0]].receiving_s * scales[ranks[0]]
            link_s += min(times[sender].sending_s * scales[sender], receiving_s)
        links_s.append(link_s)
        stages_s.append(max(times[rank].computing_s * scales[rank] for rank in ranks))
    return ParallelTimes(max(links_s), tuple(stages_s))


def estimate_parallel_times(plan: ModelPlan, replica: ReplicaPlan, counters: StepCounters) -> ParallelTimes:
    """No host clock sees NCCL's transfers, so this uses the planner's cost model in their place."""
    hidden_bytes = counters.tokens / counters.steps * plan.spec.hidden_size * element_bytes(plan.dtype)

    def transfer_s(shards: Sequence[ShardPlan], num_bytes: float) -> float:
        return counters.steps * slowest_link([shard.device for shard in shards]).transfer_s(num_bytes)

    def read_s(shard: ShardPlan) -> float:
        return estimate_work(plan, shard.shard, counters).total_bytes / shard.device.memory_bytes_per_s

    links_s, stages_s, tp_size = [], [], replica.tp_size
    for ranks in replica.tp_groups:
        shards = [replica.shards[rank] for rank in ranks]
        ring_hops = all_reduces_per_layer(plan.spec) * shards[0].shard.layers.size * 2 * (tp_size - 1)
        link_s = ring_hops * transfer_s(shards, hidden_bytes / tp_size)
        if (sender := ranks[0] - tp_size) >= 0:
            link_s += transfer_s([replica.shards[sender], shards[0]], hidden_bytes)
        links_s.append(link_s)
        stages_s.append(max(map(read_s, shards)))
    return ParallelTimes(max(links_s), tuple(stages_s))
