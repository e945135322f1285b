"""The cost model: estimates of a replica's speed, good for comparing placements and for nothing else.

A decoding step reads every weight and every running request's cache once, at the speed of memory. A tensor
split adds two all-reduces to each layer, and a pipeline one transfer to each stage.
"""

from collections.abc import Sequence
from typing import NamedTuple

from loaders.devices.device import NVLINK_LATENCY_S, Device
from loaders.planner.demand import TYPICAL_REQUEST_TOKENS, Demand
from loaders.planner.memory import element_bytes
from loaders.planner.sharding import Cut, Piece

_ROWS_PER_OUTPUT_TOKEN = 4  # three prompt tokens cross the links for each token that is generated


class Link(NamedTuple):
    bytes_per_s: float
    latency_s: float

    def transfer_s(self, byte_count: float) -> float:
        return self.latency_s + byte_count / self.bytes_per_s


def joined_by_nvlink(devices: Sequence[Device]) -> bool:
    groups = {device.nvlink_group for device in devices}
    return len(groups) == 1 and None not in groups


def token_latency_s(demand: Demand, cut: Cut) -> float:
    """From one token to the next, for a request that runs alone."""
    return sum(_stage_times_s(demand, cut, requests=1, rows=1))


def tokens_per_s(demand: Demand, cut: Cut) -> float:
    """With as many typical requests as cache and max_batch_size admit, spread over the pipeline's stages."""
    cache_tokens = min(cut.cache_tokens, demand.largest_cache_tokens)
    requests = max(1, min(demand.settings.max_batch_size, cache_tokens / _request_tokens(demand)))
    batches = min(len(cut.stages), requests)
    batch = requests / batches
    times_s = _stage_times_s(demand, cut, requests=batch, rows=batch * _ROWS_PER_OUTPUT_TOKEN)
    return requests / max(sum(times_s), batches * max(times_s))


def _request_tokens(demand: Demand) -> int:
    return min(TYPICAL_REQUEST_TOKENS, demand.longest_context_tokens)


def _stage_times_s(demand: Demand, cut: Cut, requests: float, rows: float) -> list[float]:
    hidden_bytes = rows * demand.spec.hidden_size * element_bytes(demand.dtype)
    cached_tokens = requests * _request_tokens(demand)
    handover_s = _slowest_link(cut.pieces).transfer_s(hidden_bytes) if len(cut.stages) > 1 else 0.0
    times_s = []
    for stage in cut.stages:
        reading_s = max(
            (piece.weights_bytes + cached_tokens * piece.token_bytes) / piece.room.device.memory_bytes_per_s
            for piece in stage
        )
        ring_hops = 2 * (len(stage) - 1)
        all_reduce_s = ring_hops * _slowest_link(stage).transfer_s(hidden_bytes / len(stage))
        times_s.append(reading_s + 2 * stage[0].shard.layers.size * all_reduce_s + handover_s)
    return times_s


def _slowest_link(pieces: Sequence[Piece]) -> Link:
    return slowest_link([piece.room.device for piece in pieces])


def slowest_link(devices: Sequence[Device]) -> Link:
    if joined_by_nvlink(devices):
        return Link(min(device.nvlink_bytes_per_s for device in devices), NVLINK_LATENCY_S)
    return Link(
        min(device.link_bytes_per_s for device in devices), max(device.link_latency_s for device in devices)
    )
