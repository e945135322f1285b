"""The one account of device memory. Each worker holds its planned bytes from its start to its end."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from backends.registry import ModelRegistry
from backends.replica import Replica
from loaders.devices.device import Device
from loaders.planning.plan import HOST_INDEX, EmbeddingPlan, Plan, ReplicaPlan


class Ledger:
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._last_free_bytes: dict[str | None, int] = {}  # by card; None is the host

    def has_room(
        self,
        newcomers: Iterable[ReplicaPlan],
        plan: Plan,
        embedding: EmbeddingPlan | None = None,
        replaced: Collection[Replica] = (),
    ) -> bool:
        """Whether these could start now, beside all that runs but `replaced`, within the plan's budgets."""
        wanted = _bytes_by_device(newcomers)
        if embedding and embedding.device.index != HOST_INDEX:  # the host beside GPUs has no budget
            wanted[embedding.device.index] += embedding.planned_bytes
        reserved = _bytes_by_device(replica.plan for replica in self._replicas() if replica not in replaced)
        for embedder in self._registry.embedding.versions:
            reserved[embedder.device.index] += embedder.planned_bytes
        budgets = {entry.device.index: entry.budget_bytes for entry in plan.devices}
        return all(reserved[index] + wanted[index] <= budgets[index] for index in wanted)

    def free_bytes_reader(self) -> Callable[[Device], int]:
        """Gives what a device would have free without our workers. Any thread may call it."""
        held = [
            (worker.device.uuid, worker.heartbeat.memory_bytes)
            for replica in self._replicas()
            for worker in replica.launch.crew.workers
        ]
        held += [
            (each.device.uuid, each.memory_bytes) for each in self._registry.embedding.versions if each.pid
        ]

        def free_bytes(device: Device) -> int:
            ours = [size for uuid, size in held if uuid == device.uuid]
            # Where the driver does not list processes, the last reading that we could interpret stands.
            if None not in ours or device.uuid not in self._last_free_bytes:
                free = device.free_bytes + sum(filter(None, ours))
                self._last_free_bytes[device.uuid] = min(free, device.total_bytes)
            return self._last_free_bytes[device.uuid]

        return free_bytes

    def _replicas(self) -> list[Replica]:
        return [replica for entry in self._registry.entries() for replica in entry.replicas]


def _bytes_by_device(replicas: Iterable[ReplicaPlan]) -> Counter[int]:
    totals: Counter[int] = Counter()
    for replica in replicas:
        totals.update({shard.device.index: shard.planned_bytes for shard in replica.shards})
    return totals
