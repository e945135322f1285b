"""The cost model, with which the planner compares placements and the bottleneck verdict reads its counters.

A step reads the weights and the caches of every running request once, at the memory bandwidth. Of the
experts, it reads only those that its tokens are routed to. Tensor parallelism adds all-reduces to each
layer, and pipeline parallelism one transfer between stages. An offloaded expert that the device has not
cached first crosses the link from the host.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from loaders.devices.device import NVLINK_LATENCY_S, Device
from loaders.models.ffn import ParallelMoE
from loaders.models.mixers import MLA, Attention, KVCacheSpec, Mixer
from loaders.models.shard import Shard
from loaders.models.spec import MTP, LayerSpec
from loaders.models.weights import Linear, Weights
from loaders.planner.memory import Footprint, layer_cache_cost
from loaders.planner.pools import TYPICAL_REQUEST_TOKENS
from loaders.planner.request import Demand
from loaders.planner.sharding import Candidate, ShardEstimate

_TOKENS_PER_OUTPUT_TOKEN = 4  # three prompt tokens are prefilled for each token that is generated
_DELTA_RULE_FLOPS = 7  # for each element of a state: its decay, and three products that each multiply and add
_MAX_BANDWIDTH_RATIO = 2  # between cards that count as equally fast


class StepLoad(NamedTuple):
    """What an average step computes."""

    tokens: float
    logit_tokens: float
    context_tokens: float  # read from the KV cache
    attention_pairs: float  # of a query and a key


class ShardWork(NamedTuple):
    weight_bytes: float = 0.0
    cache_bytes: float = 0.0  # keys and values that are read
    state_bytes: float = 0.0  # recurrent states that are read and written
    flops: float = 0.0

    @property
    def total_bytes(self) -> float:
        return self.weight_bytes + self.cache_bytes + self.state_bytes

    def times(self, count: float) -> "ShardWork":
        return ShardWork(*(count * amount for amount in self))


class StageTime(NamedTuple):
    read_s: float  # on the slowest shard
    link_s: float  # in all-reduces, and in receiving from the stage before


def step_work(footprint: Footprint, shard: Shard, load: StepLoad) -> ShardWork:
    """Leaves out drafting and LoRA adapters."""
    spec, parts = footprint.spec, []
    unread = (1 - spec.moe.top_k / spec.moe.num_experts) ** load.tokens if spec.moe else 0.0
    for layer, count in footprint.layer_counts(shard.layers).items():
        cost = footprint.layer_costs(shard)[layer]
        weight_bytes = cost.weights_bytes - unread * cost.experts_bytes
        parts.append(ShardWork(weight_bytes, flops=load.tokens * _token_flops(cost.weights)).times(count))
        if layer.mixer:
            parts.append(_mixer_work(footprint, layer.mixer, shard, load).times(count))

    def outer_work(weights: Weights, tokens: float) -> ShardWork:
        weight_bytes = footprint.bytes_of(weights.values(), spec.formats)
        return ShardWork(weight_bytes, flops=tokens * _token_flops(weights))

    # Embedding tables are only looked up. Every step fills the MTP head's KV cache.
    outer = spec.outer_weights(shard)
    in_every_step = (
        "per_layer_model_proj",
        f"{MTP}fc",
        f"{MTP}embedding_fc",
        f"{MTP}qkv_proj",
        f"{MTP}in_proj",
    )
    parts.append(outer_work({role: outer[role] for role in in_every_step if role in outer}, load.tokens))
    if shard.layers.stop == spec.num_layers:
        head = spec.layers[-1].final_norm_weights("", spec.hidden_size)
        head["lm_head"] = outer.get("lm_head") or outer["embed_tokens"]
        parts.append(outer_work(head, load.logit_tokens))
    return ShardWork(*map(sum, zip(*parts, strict=True)))


def stage_times(
    footprint: Footprint, ranks: Sequence[tuple[Device, Shard]], tp_size: int, load: StepLoad
) -> list[StageTime]:
    """The time that one step spends in each pipeline stage of a replica."""
    hidden_bytes = load.tokens * footprint.spec.hidden_size * footprint.itemsize
    residual_bytes = load.tokens * footprint.spec.residual_size * footprint.itemsize
    times = []
    for start in range(0, len(ranks), tp_size):
        devices, shards = zip(*ranks[start : start + tp_size], strict=True)
        layers = footprint.layer_counts(shards[0].layers).items()
        ring_hops = sum(count * _all_reduces(layer) for layer, count in layers) * 2 * (tp_size - 1)
        link_s = ring_hops * _transfer_s(devices, hidden_bytes / tp_size)
        if start:
            link_s += _transfer_s((ranks[start - tp_size][0], devices[0]), residual_bytes)
        read_s = max(
            step_work(footprint, shard, load).total_bytes / device.memory_bytes_per_s
            for device, shard in zip(devices, shards, strict=True)
        )
        times.append(StageTime(read_s, link_s))
    return times


def token_latency_s(demand: Demand, candidate: Candidate) -> float:
    """The inter-token latency of a request that runs alone."""
    return sum(_typical_times_s(demand, candidate, requests=1, tokens=1))


def tokens_per_s(demand: Demand, candidate: Candidate) -> float:
    """The throughput with as many typical requests as fit, in one micro-batch for each pipeline stage."""
    request_tokens = _request_tokens(demand)
    cache_tokens = min(candidate.cache_tokens, demand.max_cache_tokens)
    requests = min(demand.settings.batch_limit, cache_tokens / request_tokens)
    for shard in candidate.estimates if demand.pools.has_pools else ():
        request_bytes = shard.cache.sequence_bytes(request_tokens, demand.spec.sliding_window)
        requests = min(requests, shard.spare_bytes / max(1, request_bytes))
    requests = max(1, requests)
    batches = min(len(candidate.stages), requests)
    batch = requests / batches
    times_s = _typical_times_s(demand, candidate, requests=batch, tokens=batch * _TOKENS_PER_OUTPUT_TOKEN)
    return requests / max(sum(times_s), batches * max(times_s))


def joined_by_nvlink(devices: Sequence[Device]) -> bool:
    groups = {device.nvlink_group for device in devices}
    return len(groups) == 1 and None not in groups


def have_similar_speed(devices: Sequence[Device]) -> bool:
    """Otherwise the slowest paces a split, above all in prefill, which the estimates here do not cover."""
    bandwidths = [device.memory_bytes_per_s for device in devices]
    same_kernels = len({device.runs_triton for device in devices}) == 1
    return same_kernels and max(bandwidths) <= _MAX_BANDWIDTH_RATIO * min(bandwidths)


def _request_tokens(demand: Demand) -> int:
    return min(TYPICAL_REQUEST_TOKENS, demand.max_context_tokens)


def _typical_times_s(demand: Demand, candidate: Candidate, requests: float, tokens: float) -> list[float]:
    context = _request_tokens(demand)
    load = StepLoad(tokens, requests, requests * context, tokens * context)
    ranks = [(estimate.budget.device, estimate.shard) for estimate in candidate.estimates]
    times = stage_times(demand.footprint, ranks, candidate.tp_size, load)
    return [
        sum(time) + max(_fetch_s(demand, estimate, tokens) for estimate in stage)
        for time, stage in zip(times, candidate.stages, strict=True)
    ]


def _fetch_s(demand: Demand, estimate: ShardEstimate, tokens: float) -> float:
    """Assumes that all experts are equally likely. Real routing has favorites, so it misses less often."""
    moe, offload = demand.spec.moe, estimate.offload
    if not (moe and offload.layers):
        return 0.0
    sizer = demand.offload_sizer(estimate.shard)
    uncached_bytes = (1 - sizer.cached_fraction(offload)) * sizer.experts_bytes(offload)
    # A search rates its candidates before their spare memory has gone to the expert cache.
    if offload.expert_slots == sizer.layer_experts:
        uncached_bytes -= max(0, estimate.spare_bytes - estimate.cache_bytes(demand.required_cache_tokens))
    needed: float = 1 - (1 - moe.top_k / moe.num_experts) ** tokens
    return needed * max(0, uncached_bytes) / estimate.budget.device.host_link_bytes_per_s


def _token_flops(weights: Weights) -> float:
    flops = 0.0
    for matrix in weights.values():
        if isinstance(matrix, Linear):
            routing = matrix.routing
            used = routing.top_k * routing.held.size / routing.num_experts if routing else 1
            flops += 2 * used * matrix.num_rows * matrix.columns.size
    return flops


def _mixer_work(footprint: Footprint, mixer: Mixer, shard: Shard, load: StepLoad) -> ShardWork:
    cache_format, itemsize = footprint.spec.cache_format, footprint.itemsize
    if isinstance(mixer, MLA):  # This is a prefill's arithmetic, since decodes wait for memory.
        token_bytes = layer_cache_cost(mixer.cache(shard), cache_format, itemsize).token_bytes
        flops = 2 * mixer.heads(shard).size * (mixer.head_dim + mixer.value_dim) * load.attention_pairs
        return ShardWork(cache_bytes=load.context_tokens * token_bytes, flops=flops)
    if not isinstance(mixer, Attention):
        state = mixer.cache(shard)
        # Each decode token reads and writes a state. So does each chunk of a prefill.
        updates = max(load.logit_tokens, 1)
        slot_bytes = layer_cache_cost(state, cache_format, itemsize).slot_bytes
        flops = _DELTA_RULE_FLOPS * load.tokens * prod(state.state_shape)
        return ShardWork(state_bytes=2 * updates * slot_bytes, flops=flops)
    visible, index_bytes = 1.0, 0.0
    max_keys = mixer.indexer.max_keys if mixer.indexer else mixer.sliding_window
    if max_keys and load.attention_pairs:
        visible = min(1, max_keys * load.tokens / load.attention_pairs)
    if mixer.indexer and visible < 1:  # It reads a pooled key for each group of the context.
        index_bytes = load.context_tokens / mixer.indexer.group_tokens * mixer.indexer.head_dim * itemsize
    # A layer without a cache of its own reads another layer's, of the same shape.
    cache = KVCacheSpec(mixer.kv_heads(shard).size, mixer.head_dim, mixer.sliding_window)
    token_bytes = layer_cache_cost(cache, cache_format, itemsize).token_bytes
    flops_per_pair = 4 * mixer.heads(shard).size * mixer.head_dim
    return ShardWork(
        cache_bytes=visible * load.context_tokens * token_bytes + index_bytes,
        flops=visible * load.attention_pairs * flops_per_pair,
    )


def _all_reduces(layer: LayerSpec) -> int:
    norms_all_heads = isinstance(layer.mixer, Attention) and layer.mixer.qk_norm == "all_heads"
    return len(layer.sublayers) + isinstance(layer.ffn, ParallelMoE) + norms_all_heads


def _transfer_s(devices: Sequence[Device], num_bytes: float) -> float:
    """The time of one hop over the slowest link among these devices."""
    if joined_by_nvlink(devices):
        return NVLINK_LATENCY_S + num_bytes / min(device.nvlink_bytes_per_s for device in devices)
    latency_s = max(device.link_latency_s for device in devices)
    return latency_s + num_bytes / min(device.link_bytes_per_s for device in devices)
