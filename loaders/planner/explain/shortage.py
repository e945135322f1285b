"""Says what a model that does not fit is short of."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from loaders.devices.device import GIB, Device
from loaders.planner.budget import EncoderShortage, gpus_as_count, required_host_bytes
from loaders.planner.encoder_memory import encoder_bytes
from loaders.planner.explain.notes import budget_notes
from loaders.planner.explain.phrases import format_bytes, format_count, format_devices, format_list
from loaders.planner.explain.reasons import describe_replicas, fixed_degrees
from loaders.planner.placement import Placement, PlacementFailure
from loaders.planner.request import Demand, PlanRequest
from loaders.planner.search import Search, first_search_space, search_space
from loaders.planner.sharding import estimate_current
from loaders.settings.model import EMBEDDING_KEY
from loaders.sources.encoder import EncoderSpec


def describe_shortage(failure: PlacementFailure, request: PlanRequest) -> str:
    demand, settings, devices = failure.demand, failure.demand.settings, request.devices
    search = Search(demand, failure.budgets, first_search_space(demand))
    if failure.host_bytes:
        sentences = [_describe_host_shortage(failure, request)]
    elif demand.current:
        sentences = [_describe_running_shortage(failure), *_describe_other_users(failure)]
    elif replicas := search.nearest_miss():
        sentences = [
            f"{demand.model.id} is {format_bytes(sum(map(search.missing_bytes, replicas)))} short.",
            _describe_nearest_miss(Placement(demand, replicas)),
            *_describe_other_users(failure),
        ]
    else:
        sentences = [f"{demand.model.id} cannot be placed: {_describe_obstacle(demand)}."]
    if running := [
        f"{plan.limits.max_seq_len:,} tokens for {name}" for name, plan in request.movable.items()
    ]:
        sentences.append(f"A running model keeps its context, which is {format_list(running)}.")
    sentences += budget_notes(settings, devices)
    if advice := gpus_as_count(settings, devices):
        sentences.append(advice)
    if gpus := gpu_split_as_indices(settings.gpu_split, len(devices)):
        sentences.append(f"gpu_split is in GiB, not device numbers: to choose devices, write gpus: {gpus}.")
    return " ".join(sentences)


def describe_encoder_shortage(shortage: EncoderShortage, devices: Sequence[Device]) -> str:
    spec, budget = shortage
    if budget is None:
        obstacle = f"{device_key(spec)} is cuda, and no GPU is visible"
        if any(device.kind == "cuda" or device.virtual for device in devices):
            obstacle = "its settings leave it no device"
        return f"{spec.id} cannot be placed: {obstacle}."
    needed, usable = encoder_bytes(spec, budget.device), max(0, budget.bytes)
    return (
        f"{spec.id} is {format_bytes(needed - usable)} short. It takes {format_bytes(needed)}, "
        f"and {budget.device.label} has {format_bytes(usable)} to give."
    )


def device_key(spec: EncoderSpec) -> str:
    """The config key that moves this encoder to the CPU."""
    return "embeddings_device" if spec.key == EMBEDDING_KEY else "encoder_device"


def gpu_split_as_indices(gpu_split: Sequence[float], num_devices: int) -> list[int]:
    """Returns the devices that a gpu_split such as [0, 1, 2] seems to name, or none if it reads as GiB."""
    highest = max(num_devices, len(gpu_split)) - 1
    indices = [int(entry) for entry in gpu_split if entry == int(entry) and entry <= highest]
    return indices if len(set(indices)) == len(gpu_split) else []


def free_bytes_when_idle(device: Device) -> int:
    """This is a cautious estimate: the driver keeps some of every card, and the OS some of the host."""
    kept_bytes = min(device.total_bytes // 16, GIB) if device.kind == "cuda" else device.total_bytes // 8
    return max(device.free_bytes, device.total_bytes - kept_bytes)


def _describe_host_shortage(failure: PlacementFailure, request: PlanRequest) -> str:
    assert request.host
    encoders_bytes = failure.demand.reservation.host_bytes
    needed, budget = (
        failure.host_bytes + encoders_bytes,
        int(failure.demand.host_budget_bytes) + encoders_bytes,
    )
    return (
        f"{failure.demand.model.id} is {format_bytes(needed - budget)} short of host memory, so the machine "
        f"would swap. With its offloaded weights, the plan takes {format_bytes(needed)} there, against a "
        f"budget of {format_bytes(budget)}. The host has {format_bytes(request.host.free_bytes)} free, and "
        f"{required_host_bytes(needed, request.devices) // GIB:,} GiB would be enough on an idle machine."
    )


def _describe_running_shortage(failure: PlacementFailure) -> str:
    demand = replace(failure.demand, budgets=tuple(failure.budgets))
    assert demand.current
    tokens, current = demand.required_cache_tokens, demand.current
    estimates = [own for replica in current.replicas for own in estimate_current(demand, replica).estimates]
    missing = {own.device_index: own.missing_bytes(tokens) for own in estimates if own.missing_bytes(tokens)}
    addition = "these adapters"
    if demand.spec.loras == current.spec.loras:
        specs = (plan.spec for plan in demand.reservation.plans if plan.device.index in missing)
        names = ["the embedding model" if own.key == EMBEDDING_KEY else own.id for own in specs]
        addition = format_list(names or ["the other models"])
    return (
        f"{current.id} is {format_bytes(sum(missing.values()))} short on {format_devices(missing)}: as it is "
        f"laid out now, it has no room for {addition} beside its smallest cache, of {tokens:,} tokens."
    )


def _describe_nearest_miss(placement: Placement) -> str:
    tokens, estimates = placement.demand.required_cache_tokens, placement.estimates
    slots = placement.demand.limits.state_slots
    short = [estimate.device_index for estimate in estimates if estimate.missing_bytes(tokens)]
    where = f", with too little of it on {format_devices(short)}" if len(short) < len(estimates) else ""
    return (
        f"The nearest miss is {describe_replicas(placement.replicas)}: "
        f"{format_bytes(sum(estimate.weights_bytes for estimate in estimates))} of weights, "
        f"{format_bytes(sum(estimate.overhead_bytes for estimate in estimates))} of overhead and "
        f"{format_bytes(sum(estimate.cache_bytes(tokens) for estimate in estimates))} of cache "
        f"for {tokens:,} tokens{f' and {slots:,} recurrent states' if slots else ''}, "
        f"against a budget of {format_bytes(sum(estimate.budget.bytes for estimate in estimates))}{where}."
    )


def _describe_obstacle(demand: Demand) -> str:
    """Says why no placement exists, however much memory the devices had."""
    space, spec = search_space(demand.settings), demand.spec
    if not demand.budgets:
        return "its settings leave it no device"
    if (space.tp_size or 1) > demand.max_tp_size:
        shards = format_count(demand.max_tp_size, "shard")
        heads = [axis.size for axis in spec.axes if axis.name in ("heads", "linear_heads")]
        parts = format_count(min(heads), "head") if min(heads) == demand.max_tp_size else "layers"
        return f"tensor_parallel_size is {space.tp_size}, and its {parts} make at most {shards}"
    if (space.pp_size or 1) > spec.max_pipeline_stages:
        limit = f"it has {format_count(spec.num_layers, 'layer')}"
        if spec.max_pipeline_stages < spec.num_layers:
            limit = (
                f"its layers share KV caches, which allows {format_count(spec.max_pipeline_stages, 'stage')}"
            )
        return f"pipeline_parallel_size is {space.pp_size}, and {limit}"
    needed = (space.num_replicas or 1) * space.device_multiple
    degrees = format_list(fixed_degrees(demand.settings))
    return f"with {degrees} it needs {needed} devices, and it may use {len(demand.budgets)}"


def _describe_other_users(failure: PlacementFailure) -> Iterator[str]:
    for alone, remaining in zip(failure.demand.budgets, failure.budgets, strict=True):
        device = alone.device
        if device.free_bytes < free_bytes_when_idle(device):
            used = format_bytes(device.total_bytes - device.free_bytes)
            yield f"{used} of {device.label} is already in use."
        if remaining.bytes < alone.bytes:
            yield f"Other models leave it {format_bytes(remaining.bytes)} of {device.label}."
