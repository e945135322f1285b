"""Derives from a replica's counters what no worker measures: bytes read, FLOPs, and time spent on links."""

from collections.abc import Sequence
from typing import NamedTuple

from backends.bottleneck.window import HostLink
from backends.protocol.counters import ShardTimes, StepCounters
from loaders.devices.cards import identify_card
from loaders.devices.device import TYPICAL_MEMORY_BYTES_PER_S, Device
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec
from loaders.planner.cost import ShardWork, StepLoad, stage_times, step_work
from loaders.planner.memory import Footprint
from loaders.planner.plan import ModelPlan, ReplicaPlan


class ParallelTimes(NamedTuple):
    """Where the time of a tensor- or pipeline-parallel replica went."""

    link_s: float  # communication, in the stage that spent the most on it
    stages_s: tuple[float, ...]  # computation, by stage


def estimate_work(plan: ModelPlan, shard: Shard, counters: StepCounters) -> ShardWork:
    """Leaves out drafting and LoRA adapters. `counters` must cover at least one step."""
    return step_work(Footprint(plan.spec, plan.dtype), shard, _average_step(counters)).times(counters.steps)


def peak_bytes_per_s(device: Device) -> float | None:
    is_assumed = device.memory_bytes_per_s == TYPICAL_MEMORY_BYTES_PER_S
    return None if device.kind == "cpu" or device.virtual or is_assumed else device.memory_bytes_per_s


def peak_flops_per_s(device: Device, spec: ModelSpec) -> float | None:
    # A slice of a card has the whole card's name, and is recognized by its unknown bandwidth.
    card = identify_card(device.name) if peak_bytes_per_s(device) else None
    if not (card and card.tflops):
        return None
    return card.tflops * (2e12 if spec.fp8_activations and device.generation.has_fp8 else 1e12)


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


def busiest_host_link(
    replica: ReplicaPlan, times: Sequence[ShardTimes], busy_fraction: float
) -> HostLink | None:
    """`busy_fraction` is the part of the workers' time in which the engine ran steps."""
    links = [
        HostLink(
            shard.device.index,
            own.fetched_bytes / (own.clock_s * busy_fraction),
            shard.device.host_link_bytes_per_s,
            own.expert_hits / (own.expert_hits + own.expert_misses),
        )
        for shard, own in zip(replica.shards, times, strict=False)
        if own.expert_misses > 0 and own.clock_s > 0
    ]
    return max(links, key=lambda link: link.fraction, default=None)


def estimate_parallel_times(plan: ModelPlan, replica: ReplicaPlan, counters: StepCounters) -> ParallelTimes:
    """No host clock sees NCCL's transfers, so this uses the planner's cost model in their place."""
    ranks = [(shard.device, shard.shard) for shard in replica.shards]
    stages = stage_times(Footprint(plan.spec, plan.dtype), ranks, replica.tp_size, _average_step(counters))
    link_s = counters.steps * max(stage.link_s for stage in stages)
    return ParallelTimes(link_s, tuple(counters.steps * stage.read_s for stage in stages))


def _average_step(counters: StepCounters) -> StepLoad:
    totals = counters.tokens, counters.logit_tokens, counters.context_tokens, counters.attention_pairs
    return StepLoad(*(total / counters.steps for total in totals))
