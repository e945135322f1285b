"""The cost model. It estimates a replica's speed only well enough to compare placements.

A decode step reads the weights and the caches of every running request once, at the memory bandwidth. A lone
token reads only its own experts. Tensor parallelism adds all-reduces to each layer, and pipeline parallelism
one transfer to each stage.
"""

from collections.abc import Sequence
from typing import NamedTuple

from loaders.devices.device import NVLINK_LATENCY_S, Device
from loaders.models.ffn import ParallelMoE
from loaders.models.spec import ModelSpec
from loaders.planner.memory import element_bytes
from loaders.planner.pools import TYPICAL_REQUEST_TOKENS
from loaders.planner.request import Demand
from loaders.planner.sharding import Candidate, ShardEstimate

_TOKENS_PER_OUTPUT_TOKEN = 4  # three prompt tokens cross the links for each token that is generated


class Link(NamedTuple):
    bytes_per_s: float
    latency_s: float

    def transfer_s(self, num_bytes: float) -> float:
        return self.latency_s + num_bytes / self.bytes_per_s


def joined_by_nvlink(devices: Sequence[Device]) -> bool:
    groups = {device.nvlink_group for device in devices}
    return len(groups) == 1 and None not in groups


def slowest_link(devices: Sequence[Device]) -> Link:
    if joined_by_nvlink(devices):
        return Link(min(device.nvlink_bytes_per_s for device in devices), NVLINK_LATENCY_S)
    return Link(
        min(device.link_bytes_per_s for device in devices), max(device.link_latency_s for device in devices)
    )


def all_reduces_per_layer(spec: ModelSpec) -> int:
    return 3 if isinstance(spec.moe, ParallelMoE) else 2


def experts_read(spec: ModelSpec, tokens: float) -> float:
    """The expected fraction of the experts that a step reads, if its tokens are routed uniformly."""
    return 1 - (1 - spec.moe.top_k / spec.moe.num_experts) ** tokens if spec.moe else 1.0


def token_latency_s(demand: Demand, candidate: Candidate) -> float:
    """The inter-token latency of a request that runs alone."""
    return sum(_stage_times_s(demand, candidate, requests=1, tokens=1))


def tokens_per_s(demand: Demand, candidate: Candidate) -> float:
    """The throughput with as many typical requests as fit, in one micro-batch for each pipeline stage."""
    cache_tokens = min(candidate.cache_tokens, demand.max_cache_tokens)
    requests = min(demand.settings.batch_limit, cache_tokens / _request_tokens(demand))
    for shard in candidate.estimates if demand.pools.has_pools else ():
        requests = min(requests, shard.spare_bytes / max(1, _request_bytes(demand, shard)))
    requests = max(1, requests)
    batches = min(len(candidate.stages), requests)
    batch = requests / batches
    times_s = _stage_times_s(demand, candidate, requests=batch, tokens=batch * _TOKENS_PER_OUTPUT_TOKEN)
    return requests / max(sum(times_s), batches * max(times_s))


def _request_tokens(demand: Demand) -> int:
    return min(TYPICAL_REQUEST_TOKENS, demand.max_context_tokens)


def _request_bytes(demand: Demand, shard: ShardEstimate) -> int:
    return shard.cache.sequence_bytes(_request_tokens(demand), demand.spec.sliding_window)


def _stage_times_s(demand: Demand, candidate: Candidate, requests: float, tokens: float) -> list[float]:
    def link(estimates: Sequence[ShardEstimate]) -> Link:
        return slowest_link([estimate.budget.device for estimate in estimates])

    def read_s(shard: ShardEstimate) -> float:
        # A recurrent state is written as well as read.
        num_bytes = shard.weights_bytes + requests * (_request_bytes(demand, shard) + shard.cache.slot_bytes)
        if demand.spec.moe and tokens == 1:
            experts_bytes = sum(n * layer.experts_bytes for layer, n in demand.footprint.layers(shard.shard))
            num_bytes -= experts_bytes * (1 - experts_read(demand.spec, tokens))
        return num_bytes / shard.budget.device.memory_bytes_per_s

    hidden_bytes = tokens * demand.spec.hidden_size * element_bytes(demand.dtype)
    send_s = link(candidate.estimates).transfer_s(hidden_bytes) if len(candidate.stages) > 1 else 0.0
    times_s = []
    for stage in candidate.stages:
        ring_hops = 2 * (len(stage) - 1)
        all_reduce_s = ring_hops * link(stage).transfer_s(hidden_bytes / len(stage))
        all_reduces = all_reduces_per_layer(demand.spec) * stage[0].shard.layers.size
        times_s.append(max(map(read_s, stage)) + all_reduces * all_reduce_s + send_s)
    return times_s
