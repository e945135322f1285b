"""Derives from a replica's counters what no worker measures: bytes read, FLOPs, and time spent on links."""

from collections.abc import Sequence
from typing import NamedTuple

from backends.protocol.counters import ShardTimes, StepCounters
from loaders.devices.cards import identify_card
from loaders.devices.device import TYPICAL_MEMORY_BYTES_PER_S, Device
from loaders.models.shard import Shard
from loaders.planner.cost import slowest_link
from loaders.planner.memory import cache_bytes_per_token, element_bytes, weights_bytes
from loaders.planner.plan import ModelPlan, ReplicaPlan, ShardPlan


class ShardWork(NamedTuple):
    weight_bytes: float
    cache_bytes: float
    flops: float


class ParallelTimes(NamedTuple):
    """Where the time of a tensor- or pipeline-parallel replica went."""

    link_s: float  # communication, in the stage that spent the most on it
    stages_s: tuple[float, ...]  # computation, by stage


def estimate_work(plan: ModelPlan, shard: Shard, counters: StepCounters) -> ShardWork:
    """Leaves out the draft model and LoRA adapters. `counters` must cover at least one step."""
    spec, layers = plan.spec, shard.layers
    is_last = layers.stop == spec.num_layers
    vocab_params = shard.vocab.size * spec.hidden_size
    attention_params = 2 * (shard.heads.size + shard.kv_heads.size) * spec.head_dim * spec.hidden_size
    expert_params = 3 * shard.intermediate.size * spec.hidden_size
    num_experts, top_k = (spec.experts.num_experts, spec.experts.top_k) if spec.experts else (1, 1)
    # This is the expected number of experts that a step reads, if tokens are routed uniformly.
    experts_read = num_experts * (1 - (1 - top_k / num_experts) ** (counters.tokens / counters.steps))

    vocab_bytes = vocab_params * element_bytes(plan.dtype)
    has_own_embedding = layers.start == 0 and not (is_last and spec.tie_word_embeddings)
    layers_bytes = weights_bytes(spec, shard, plan.dtype) - (has_own_embedding + is_last) * vocab_bytes
    params_read = attention_params + experts_read * expert_params
    step_bytes = layers_bytes * params_read / (attention_params + num_experts * expert_params)

    sliding = sum(layers.start <= layer < layers.stop for layer in spec.sliding_layers) / layers.size
    in_window = min(1, spec.sliding_window * counters.tokens / max(counters.attention_pairs, 1))
    visible = 1 - sliding * (1 - in_window)
    layer_flops = 2.0 * counters.tokens * (attention_params + top_k * expert_params)
    layer_flops += 4 * counters.attention_pairs * visible * shard.heads.size * spec.head_dim
    return ShardWork(
        counters.steps * (step_bytes + is_last * vocab_bytes),
        counters.context_tokens * visible * cache_bytes_per_token(spec, shard, plan.dtype),
        layers.size * layer_flops + is_last * 2 * counters.logit_tokens * vocab_params,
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
        work = estimate_work(plan, shard.shard, counters)
        return (work.weight_bytes + work.cache_bytes) / shard.device.memory_bytes_per_s

    links_s, stages_s, tp_size = [], [], replica.tp_size
    for ranks in replica.tp_groups:
        shards = [replica.shards[rank] for rank in ranks]
        ring_hops = 2 * shards[0].shard.layers.size * 2 * (tp_size - 1)  # a layer has two all-reduces
        link_s = ring_hops * transfer_s(shards, hidden_bytes / tp_size)
        if (sender := ranks[0] - tp_size) >= 0:
            link_s += transfer_s([replica.shards[sender], shards[0]], hidden_bytes)
        links_s.append(link_s)
        stages_s.append(max(map(read_s, shards)))
    return ParallelTimes(max(links_s), tuple(stages_s))
