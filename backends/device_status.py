"""What /v1/status and /metrics say of each device: the plan, beside what its driver reports."""

from collections import defaultdict
from dataclasses import dataclass

from backends.registry import ModelRegistry
from loaders.devices.readings import CardReading


@dataclass(frozen=True)
class DeviceStatus:
    index: int
    name: str
    total_bytes: int
    budget_bytes: int
    planned_bytes: int  # for the workers that are on it now
    used_bytes: int | None  # by every process on a card; by our workers on a CPU or a virtual GPU
    utilization: float | None


def describe_devices(registry: ModelRegistry) -> list[DeviceStatus]:
    planned_bytes: defaultdict[int, int] = defaultdict(int)
    held_bytes: defaultdict[int, list[int | None]] = defaultdict(list)
    for replica in registry.all_replicas():
        for shard in replica.plan.shards:
            planned_bytes[shard.device.index] += shard.planned_bytes
        for worker in replica.group.workers:
            held_bytes[worker.device.index].append(worker.heartbeat.memory_bytes)

    described = []
    for entry in registry.devices:
        device = entry.device
        reading, held = registry.cards.get(device.index, CardReading()), held_bytes[device.index]
        ours_bytes = None if None in held else sum(filter(None, held))
        described.append(
            DeviceStatus(
                index=device.index,
                name=device.name,
                total_bytes=device.total_bytes,
                budget_bytes=entry.budget_bytes,
                planned_bytes=planned_bytes[device.index],
                used_bytes=ours_bytes if device.virtual or device.kind == "cpu" else reading.used_bytes,
                utilization=reading.utilization,
            )
        )
    return described
