"""The cost model. It estimates a replica's speed only well enough to compare placements.

A decode step reads all weights and the KV cache of every running request once, at the memory bandwidth.
Tensor parallelism adds two all-reduces to each layer, and pipeline parallelism one transfer to each stage.
"""

from collections.abc import Sequence
from typing import NamedTuple

from loaders.devices.device import NVLINK_LATENCY_S, Device
from loaders.planner.memory import element_bytes
from loaders.planner.request import TYPICAL_REQUEST_TOKENS, Demand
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


def token_latency_s(demand: Demand, candidate: Candidate) -> float:
    """The inter-token latency of a request that runs alone."""
    return sum(_stage_times_s(demand, candidate, requests=1, tokens=1))


def tokens_per_s(demand: Demand, candidate: Candidate) -> float:
    """The throughput with as many typical requests as fit, in one micro-batch for each pipeline stage."""
    cache_tokens = min(candidate.cache_tokens, demand.max_cache_tokens)
    requests = max(1, min(demand.settings.max_batch_size, cache_tokens / _request_tokens(demand)))
    batches = min(len(candidate.stages), requests)
    batch = requests / batches
    times_s = _stage_times_s(demand, candidate, requests=batch, tokens=batch * _TOKENS_PER_OUTPUT_TOKEN)
    return requests / max(sum(times_s), batches * max(times_s))


def _request_tokens(demand: Demand) -> int:
    return min(TYPICAL_REQUEST_TOKENS, demand.max_context_tokens)


def _stage_times_s(demand: Demand, candidate: Candidate, requests: float, tokens: float) -> list[float]:
    def link(estimates: Sequence[ShardEstimate]) -> Link:
        return slowest_link([estimate.budget.device for estimate in estimates])

    hidden_bytes = tokens * demand.spec.hidden_size * element_bytes(demand.dtype)
    cached_tokens = requests * _request_tokens(demand)
    send_s = link(candidate.estimates).transfer_s(hidden_bytes) if len(candidate.stages) > 1 else 0.0
    times_s = []
    for stage in candidate.stages:
        read_s = max(
            (shard.weights_bytes + cached_tokens * shard.token_bytes) / shard.budget.device.memory_bytes_per_s
            for shard in stage
        )
        ring_hops = 2 * (len(stage) - 1)
        all_reduce_s = ring_hops * link(stage).transfer_s(hidden_bytes / len(stage))
        times_s.append(read_s + 2 * stage[0].shard.layers.size * all_reduce_s + send_s)
    return times_s
