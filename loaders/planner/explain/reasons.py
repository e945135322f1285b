"""Why a model lies where it does, in one sentence."""

from collections import Counter, defaultdict
from collections.abc import Set

from loaders.planner.budget import Room
from loaders.planner.cost import joined_by_nvlink
from loaders.planner.explain.phrases import format_bytes, format_count, format_devices, format_list
from loaders.planner.placement import Placement
from loaders.planner.plan import Strategy
from loaders.planner.search import Layout, devices_of
from loaders.planner.sharding import Cut, least_overhead_bytes
from loaders.settings.model import ModelSettings

DEGREE_KEYS = ("replicas", "tensor_parallel_size", "pipeline_parallel_size")


def name_strategy(placement: Placement) -> Strategy:
    """The one that was asked for. Under `auto`, the first of replicas, tensor and layers that is in use."""
    demand, layout = placement
    asked = demand.settings.gpu_strategy
    if asked == "compact" and len(demand.rooms) > 1:
        return "compact"
    if len(devices_of(layout)) == 1:
        return "single"
    if asked != "auto":
        return asked
    if len(layout) > 1:
        return "replicas"
    return "tensor" if layout[0].tp_size > 1 else "layers"


def give_reason(placement: Placement, used_by_others: Set[int]) -> str:
    """It accounts for every device that the model was allowed."""
    demand, layout = placement
    unused: defaultdict[str, list[int]] = defaultdict(list)
    for room in demand.rooms:
        index = room.device.index
        if index not in devices_of(layout):
            idle = f"idle, as {_why_idle(placement, room)}"
            unused["left to other models" if index in used_by_others else idle].append(index)

    crowded = any(room.device.index in used_by_others for room in demand.rooms)
    clauses = [f"{describe_layout(layout)}, {_why_this_layout(placement, crowded)}"]
    for cause, indices in unused.items():
        clauses.append(f"{format_devices(indices)} {'is' if len(indices) == 1 else 'are'} {cause}")
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def describe_layout(layout: Layout) -> str:
    if len(layout) == 1:
        return f"{_describe_cut(layout[0])} on {format_devices(layout[0].device_indices)}"
    if len(devices_of(layout)) == len(layout):
        return f"a replica on each of {format_devices(devices_of(layout))}"
    kinds = Counter(map(_describe_cut, layout))
    if len(kinds) == 1:
        return f"{len(layout)} replicas, each {_describe_cut(layout[0])}"
    return f"{len(layout)} replicas ({format_list(f'{count} as {kind}' for kind, count in kinds.items())})"


def fixed_degrees(settings: ModelSettings) -> list[str]:
    return [f"{key}: {getattr(settings, key)}" for key in DEGREE_KEYS if getattr(settings, key)]


def _describe_cut(cut: Cut) -> str:
    stages = len(cut.stages)
    if stages == 1:
        return "the whole model" if cut.tp_size == 1 else f"a tensor split into {cut.tp_size} shards"
    pipeline = f"a pipeline of {stages} stages"
    return pipeline if cut.tp_size == 1 else f"{pipeline} of {cut.tp_size} tensor shards"


def _why_this_layout(placement: Placement, crowded: bool) -> str:
    demand, layout = placement
    settings = demand.settings
    if len(demand.rooms) == 1:
        return "the only one that it may use"
    if degrees := fixed_degrees(settings):
        return f"to suit {format_list(degrees)}"
    if settings.gpu_strategy == "compact":
        return "since compact asks for the fewest devices that fit"
    if settings.gpu_strategy != "auto":
        followed = name_strategy(placement) == settings.gpu_strategy
        return "as the config asks" if followed else f"although gpu_strategy is {settings.gpu_strategy}"

    beside = " beside the other models" if crowded else ""
    if min(cut.cache_tokens for cut in layout) < demand.useful_cache_tokens:
        return f"since memory is tight{beside} and this leaves the most cache"
    if settings.optimize_for == "latency":
        return f"since by the cost model nothing{beside} is much faster for one request{_over(placement)}"
    if len(devices_of(layout)) == 1:
        return "which holds it with a useful cache"
    if len(devices_of(layout)) == len(layout):
        return "since whole copies need no links and each keeps a useful cache"
    return (
        f"since there is no room{beside} for one more copy with a useful cache, "
        f"and the cost model rates this split best{_over(placement)}"
    )


def _over(placement: Placement) -> str:
    devices = [room.device for room in placement.demand.rooms]
    if joined_by_nvlink(devices):
        return " over NVLink"
    on_pcie = all(device.kind == "cuda" and device.nvlink_group is None for device in devices)
    return " over PCIe" if on_pcie else ""


def _why_idle(placement: Placement, room: Room) -> str:
    demand, layout = placement
    strategy, layers = demand.settings.gpu_strategy, demand.spec.num_layers
    if strategy == "compact":
        return "the model fits on fewer"
    if demand.standing:
        return "a model that runs is not moved"
    if room.bytes <= least_overhead_bytes(demand, room):
        return f"a budget of {format_bytes(room.bytes)} does not cover the overhead"
    if fixed_degrees(demand.settings):
        return "these degrees leave no place that is worth filling"
    if strategy == "tensor" and layout[0].tp_size == demand.most_tensor_shards:
        return (
            f"a layer of this model divides into at most {format_count(demand.most_tensor_shards, 'shard')}"
        )
    if strategy == "layers" and len(layout[0].stages) == layers:
        return f"the model has only {format_count(layers, 'layer')}"
    if strategy == "replicas":
        return "a whole copy and its cache do not fit there"
    if strategy != "auto":
        return "a share there would leave too little room for the cache"
    return "by the cost model a share there would cost more speed or cache than it adds"
