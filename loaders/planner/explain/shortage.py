"""What a model that does not fit is short of."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from loaders.devices.device import Device
from loaders.planner.budget import budget_notes, free_bytes_when_idle
from loaders.planner.demand import Demand
from loaders.planner.explain.phrases import format_bytes, format_count, format_devices, format_list
from loaders.planner.explain.reasons import describe_layout, fixed_degrees
from loaders.planner.placement import Misfit
from loaders.planner.search import Layout, Search, rules_of
from loaders.planner.sharding import cut_as_it_stands


def describe_shortage(misfit: Misfit, devices: Sequence[Device]) -> str:
    demand, settings = misfit.demand, misfit.demand.settings
    search = Search(demand, misfit.rooms, rules_of(settings).at_their_smallest())
    if demand.standing:
        sentences = [_standing_shortage(misfit), *_other_holders(misfit)]
    elif layout := search.nearest_miss():
        missing_bytes = sum(map(search.missing_bytes, layout))
        sentences = [f"{settings.served_id} is {format_bytes(missing_bytes)} short.", _sums(demand, layout)]
        sentences += _other_holders(misfit)
    else:
        sentences = [f"{settings.served_id} cannot be placed: {_obstacle(demand)}."]
    sentences += budget_notes(settings, devices)
    if numbers := split_as_device_numbers(settings.gpu_split, len(devices)):
        sentences.append(
            f"gpu_split is in GiB, not device numbers: to choose devices, write gpus: {numbers}."
        )
    return " ".join(sentences)


def split_as_device_numbers(gpu_split: Sequence[float], device_count: int) -> list[int]:
    """The devices that a gpu_split such as [0, 1, 2] seems meant to name. Empty if it reads as GiB."""
    highest = max(device_count, len(gpu_split)) - 1
    numbers = [int(entry) for entry in gpu_split if entry == int(entry) and entry <= highest]
    return numbers if len(set(numbers)) == len(gpu_split) else []


def _standing_shortage(misfit: Misfit) -> str:
    demand = replace(misfit.demand, rooms=tuple(misfit.rooms))
    assert demand.standing
    tokens, standing = demand.required_cache_tokens, demand.standing
    pieces = [piece for replica in standing.replicas for piece in cut_as_it_stands(demand, replica).pieces]
    missing = {piece.room.device.index: tokens * piece.token_bytes - piece.spare_bytes for piece in pieces}
    over = {index: missing_bytes for index, missing_bytes in missing.items() if missing_bytes > 0}
    same_adapters = demand.spec.loras == standing.spec.loras
    return (
        f"{standing.id} is {format_bytes(sum(over.values()))} short on {format_devices(over)}: as it is laid out "
        f"now, it has no room for {'the embedding model' if same_adapters else 'these adapters'} beside "
        f"its smallest cache, of {tokens:,} tokens."
    )


def _sums(demand: Demand, layout: Layout) -> str:
    tokens = demand.required_cache_tokens
    pieces = [piece for cut in layout for piece in cut.pieces]
    over = [piece.room.device.index for piece in pieces if piece.spare_bytes < tokens * piece.token_bytes]
    where = f", with too little of it on {format_devices(over)}" if len(over) < len(pieces) else ""
    return (
        f"The nearest miss is {describe_layout(layout)}: "
        f"{format_bytes(sum(piece.weights_bytes for piece in pieces))} of weights, "
        f"{format_bytes(sum(piece.overhead_bytes for piece in pieces))} of overhead and "
        f"{format_bytes(sum(tokens * piece.token_bytes for piece in pieces))} of cache for {tokens:,} tokens, "
        f"against a budget of {format_bytes(sum(piece.room.bytes for piece in pieces))}{where}."
    )


def _obstacle(demand: Demand) -> str:
    """Why no layout exists, however much memory there were."""
    rules, spec = rules_of(demand.settings), demand.spec
    if not demand.rooms:
        return "its settings leave it no device"
    if (rules.tp_size or 1) > demand.most_tensor_shards:
        heads, shards = format_count(spec.num_heads, "head"), format_count(demand.most_tensor_shards, "shard")
        return f"tensor_parallel_size is {rules.tp_size}, and its {heads} make at most {shards}"
    if (rules.stages or 1) > spec.num_layers:
        return (
            f"pipeline_parallel_size is {rules.stages}, and it has {format_count(spec.num_layers, 'layer')}"
        )
    needed = (rules.replicas or 1) * rules.devices_per_replica
    degrees = format_list(fixed_degrees(demand.settings))
    return f"with {degrees} it needs {needed} devices, and it may use {len(demand.rooms)}"


def _other_holders(misfit: Misfit) -> Iterator[str]:
    for alone, left in zip(misfit.demand.rooms, misfit.rooms, strict=True):
        device = alone.device
        if device.free_bytes < free_bytes_when_idle(device):
            yield f"{format_bytes(device.total_bytes - device.free_bytes)} of {device.label} is already in use."
        if left.bytes < alone.bytes:
            yield f"Other models leave it {format_bytes(left.bytes)} of {device.label}."
