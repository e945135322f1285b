"""Accounts for device and host memory, and keeps the readings of the cards fresh."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from anyio import to_thread

from backends.serving.registry import ModelRegistry
from backends.serving.replica import Replica
from loaders.devices.device import Device
from loaders.devices.host_memory import HostMemory, read_host_memory
from loaders.devices.readings import take_readings
from loaders.planner.plan import Plan, ReplicaPlan, bytes_by_device

_INTERVAL_S = 1.0
_STALE_AFTER_S = 3.0

log = logging.getLogger(__name__)


class MemoryAccounting:
    """A replica counts with its planned bytes, from before its workers start until they have exited."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._last_free_bytes: dict[str | None, int] = {}  # by card UUID; None is the CPU
        self._last_host: HostMemory | None = None

    def fits(self, new: Iterable[ReplicaPlan], plan: Plan, replaced: Collection[Replica[Any]] = ()) -> bool:
        """Whether `new` could start now within the plan's budgets, beside all that runs except `replaced`."""
        needed = bytes_by_device(new)
        running = (replica.plan for replica in self._registry.all_replicas() if replica not in replaced)
        reserved = bytes_by_device(running)
        return all(reserved[index] + needed[index] <= plan.budget_bytes(index) for index in needed)

    def free_bytes_reader(self) -> Callable[[Device], int]:
        """The reader gives what a device would have free without our workers. Any thread may call it."""
        held = [
            (worker.device.uuid, worker.heartbeat.memory_bytes)
            for replica in self._registry.all_replicas()
            for worker in replica.group.workers
        ]
        held += [
            (shard.device.uuid, None)
            for replica in self._registry.all_replicas()
            if replica.is_memory_changing
            for shard in replica.plan.shards
        ]

        def free_bytes(device: Device) -> int:
            ours = [size for uuid, size in held if uuid == device.uuid]
            # Our share is unknown while it changes faster than heartbeats report it, or if the driver does
            # not list memory by process. The last reading then stands.
            if None not in ours or device.uuid not in self._last_free_bytes:
                free = device.free_bytes + sum(filter(None, ours))
                self._last_free_bytes[device.uuid] = min(free, device.total_bytes)
            return self._last_free_bytes[device.uuid]

        return free_bytes

    def host_reader(self) -> Callable[[], HostMemory]:
        """The reader counts what our replicas keep in host memory as free. Any thread may call it."""
        replicas = self._registry.all_replicas()
        is_changing = any(replica.is_memory_changing and replica.plan.host_bytes for replica in replicas)
        held_bytes = sum(
            (worker.heartbeat.memory_bytes or 0) if shard.device.is_host else shard.host_bytes
            for replica in replicas
            for worker, shard in zip(replica.group.workers, replica.plan.shards, strict=False)
        )

        def read() -> HostMemory:
            if self._last_host is None or not is_changing:
                total_bytes, free_bytes = read_host_memory()
                self._last_host = HostMemory(total_bytes, min(free_bytes + held_bytes, total_bytes))
            return self._last_host

        return read


async def watch_cards(registry: ModelRegistry) -> None:
    """Takes one reading at a time, so a driver that hangs costs only one thread and the status's figures."""
    loop = asyncio.get_running_loop()
    while True:
        if cards := [entry.device for entry in registry.devices if entry.device.uuid]:
            expiry = loop.call_later(_STALE_AFTER_S, setattr, registry, "cards", {})
            try:
                registry.cards = await to_thread.run_sync(
                    partial(take_readings, cards), abandon_on_cancel=True
                )
            except Exception:
                log.exception("The cards cannot be read, so the status leaves their figures out.")
                registry.cards = {}
                return
            finally:
                expiry.cancel()
        else:
            registry.cards = {}
        await asyncio.sleep(_INTERVAL_S)
