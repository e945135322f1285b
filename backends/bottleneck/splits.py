"""Where a split replica's time went: to its links, and to each stage."""

from collections.abc import Sequence
from typing import NamedTuple

from backends.bottleneck.arithmetic import effort_of, estimate_link_s
from backends.protocol.counters import ShardTimes, StepCounters
from backends.protocol.transport import tensor_groups
from loaders.planner.plan import ModelPlan, ReplicaPlan


class Split(NamedTuple):
    link_s: float  # of the stage that spent most on its links
    stages_s: tuple[float, ...]


def measured_split(replica: ReplicaPlan, times: Sequence[ShardTimes], seconds: float) -> Split:
    """A transfer's time includes waiting for the other end, so the end that took least tells the link's.

    Heartbeats come at moments of their own, so each worker's times are scaled to `seconds`.
    """
    links_s, stages_s = [], []
    scales = [seconds / each.clock_s if each.clock_s > 0 else 0.0 for each in times]
    for ranks in tensor_groups(replica):
        link_s = min(times[rank].reducing_s * scales[rank] for rank in ranks)
        if (sender := ranks[0] - replica.tp_size) >= 0:
            receiving_s = times[ranks[0]].receiving_s * scales[ranks[0]]
            link_s += min(times[sender].sending_s * scales[sender], receiving_s)
        links_s.append(link_s)
        stages_s.append(max(_computing_s(times[rank]) * scales[rank] for rank in ranks))
    return Split(max(links_s), tuple(stages_s))


def estimated_split(plan: ModelPlan, replica: ReplicaPlan, work: StepCounters) -> Split:
    """For NCCL, whose transfers no host clock sees. A stage takes as long as its bytes take to read."""
    links_s, stages_s, size = [], [], replica.tp_size
    for ranks in tensor_groups(replica):
        shards = [replica.shards[rank] for rank in ranks]
        ring_hops = 2 * shards[0].shard.layers.size * 2 * (size - 1)  # two all-reduces a layer
        link_s = estimate_link_s(plan, [each.device for each in shards], ring_hops, size, work)
        if (sender := ranks[0] - size) >= 0:
            link_s += estimate_link_s(plan, [replica.shards[sender].device, shards[0].device], 1, 1, work)
        links_s.append(link_s)
        efforts = [(effort_of(plan, each.shard, work), each.device) for each in shards]
        stages_s.append(
            max(
                (each.weight_bytes + each.cache_bytes) / device.memory_bytes_per_s for each, device in efforts
            )
        )
    return Split(max(links_s), tuple(stages_s))


def _computing_s(times: ShardTimes) -> float:
    return times.running_s - times.reducing_s - times.receiving_s - times.sending_s
