"""Says in one sentence why a model is placed as it is."""

from collections import Counter, defaultdict
from collections.abc import Set

from loaders.planner.budget import DeviceBudget
from loaders.planner.cost import have_similar_speed, joined_by_nvlink
from loaders.planner.explain.phrases import format_bytes, format_count, format_devices, format_list
from loaders.planner.placement import Placement
from loaders.planner.plan import Strategy
from loaders.planner.request import LONG_CONTEXT_TOKENS, USEFUL_TOKENS
from loaders.planner.search import Replicas, devices_of
from loaders.planner.sharding import Candidate, min_overhead_bytes
from loaders.settings.model import ModelSettings

DEGREE_KEYS = ("replicas", "tensor_parallel_size", "pipeline_parallel_size")


def name_strategy(placement: Placement) -> Strategy:
    """Returns the configured strategy or, for `auto`, the first of replicas, tensor and layers in use."""
    demand, replicas = placement
    configured = demand.settings.gpu_strategy
    if configured == "compact" and len(demand.budgets) > 1:
        return "compact"
    if len(devices_of(replicas)) == 1:
        return "single"
    if configured != "auto":
        return configured
    if len(replicas) > 1:
        return "replicas"
    return "tensor" if replicas[0].tp_size > 1 else "layers"


def explain_placement(placement: Placement, used_by_others: Set[int]) -> str:
    """The sentence accounts for every device that the model was allowed to use."""
    demand, replicas = placement
    unused: defaultdict[str, list[int]] = defaultdict(list)
    for budget in demand.budgets:
        if (index := budget.device.index) not in devices_of(replicas):
            idle = f"idle, as {_why_idle(placement, budget)}"
            unused["left to other models" if index in used_by_others else idle].append(index)

    is_shared = any(budget.device.index in used_by_others for budget in demand.budgets)
    clauses = [f"{describe_replicas(replicas)}, {_why_chosen(placement, is_shared)}"]
    for cause, indices in unused.items():
        clauses.append(f"{format_devices(indices)} {'is' if len(indices) == 1 else 'are'} {cause}")
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def describe_replicas(replicas: Replicas) -> str:
    if len(replicas) == 1:
        return f"{_describe_candidate(replicas[0])} on {format_devices(replicas[0].device_indices)}"
    if len(devices_of(replicas)) == len(replicas):
        return f"a replica on each of {format_devices(devices_of(replicas))}"
    kinds = Counter(map(_describe_candidate, replicas))
    if len(kinds) == 1:
        return f"{len(replicas)} replicas, each {_describe_candidate(replicas[0])}"
    return f"{len(replicas)} replicas ({format_list(f'{count} as {kind}' for kind, count in kinds.items())})"


def fixed_degrees(settings: ModelSettings) -> list[str]:
    return [f"{key}: {getattr(settings, key)}" for key in DEGREE_KEYS if getattr(settings, key)]


def _describe_candidate(candidate: Candidate) -> str:
    tp_size, pp_size = candidate.tp_size, len(candidate.stages)
    if pp_size == 1:
        return "the whole model" if tp_size == 1 else f"a tensor split into {tp_size} shards"
    pipeline = f"a pipeline of {pp_size} stages"
    return pipeline if tp_size == 1 else f"{pipeline} of {tp_size} tensor shards"


def _why_chosen(placement: Placement, is_shared: bool) -> str:
    demand, replicas = placement
    settings = demand.settings
    if len(demand.budgets) == 1:
        return "the only one that it may use"
    if degrees := fixed_degrees(settings):
        return f"to suit {format_list(degrees)}"
    if settings.gpu_strategy == "compact":
        return "since compact asks for the fewest devices that fit"
    if settings.gpu_strategy != "auto":
        is_followed = name_strategy(placement) == settings.gpu_strategy
        return "as the config asks" if is_followed else f"although gpu_strategy is {settings.gpu_strategy}"

    if demand.offload_bounds:
        return "since each device that it uses adds memory for weights, and a link to the host"

    beside, over_links = " beside the other models" if is_shared else "", _name_links(placement)
    context = min(settings.max_seq_len or LONG_CONTEXT_TOKENS, demand.max_context_beside_deferred)
    is_split = len(devices_of(replicas)) > len(replicas)
    needed_tokens = max(demand.useful_cache_tokens, context if is_split else 0)
    if min(candidate.cache_tokens for candidate in replicas) < needed_tokens:
        return f"since memory is tight{beside} and this leaves the most cache"
    if settings.optimize_for == "latency":
        return f"since by the cost model nothing{beside} is much faster for one request{over_links}"
    if len(devices_of(replicas)) == 1:
        return "which holds it with a useful cache"
    if not is_split:
        return "since whole copies need no links and each keeps a useful cache"
    need = f"a context of {context:,} tokens" if context > USEFUL_TOKENS else "a useful cache"
    return (
        f"since there is no room{beside} for one more copy with {need}, "
        f"and the cost model rates this split best{over_links}"
    )


def _name_links(placement: Placement) -> str:
    devices = [budget.device for budget in placement.demand.budgets]
    if joined_by_nvlink(devices):
        return " over NVLink"
    on_pcie = all(device.kind == "cuda" and device.nvlink_group is None for device in devices)
    return " over PCIe" if on_pcie else ""


def _why_idle(placement: Placement, budget: DeviceBudget) -> str:
    demand, replicas = placement
    strategy, num_layers = demand.settings.gpu_strategy, demand.spec.num_layers
    if strategy == "compact":
        return "the model fits on fewer"
    if demand.current:
        return "a model that runs is not moved"
    if budget.bytes <= min_overhead_bytes(demand, budget):
        return f"a budget of {format_bytes(budget.bytes)} does not cover the overhead"
    if fixed_degrees(demand.settings):
        return "these degrees leave no place that is worth filling"
    if strategy == "tensor" and replicas[0].tp_size == demand.max_tp_size:
        return f"a layer of this model divides into at most {format_count(demand.max_tp_size, 'shard')}"
    if strategy == "layers" and len(replicas[0].stages) == num_layers:
        return f"the model has only {format_count(num_layers, 'layer')}"
    if strategy == "layers" and len(replicas[0].stages) == demand.spec.max_pipeline_stages:
        return "layers that share a KV cache must be on one device"
    if strategy == "replicas":
        return "a whole copy and its cache do not fit there"
    if strategy != "auto":
        return "a shard there would leave too little room for the cache"
    devices = [budget.device, *(estimate.budget.device for estimate in placement.estimates)]
    if demand.settings.optimize_for == "throughput" and not have_similar_speed(devices):
        return "it holds no copy with this context, and a split would run at the pace of its slowest card"
    return "by the cost model a shard there would cost more speed or cache than it adds"
