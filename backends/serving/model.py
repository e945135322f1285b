"""One version of a model, whatever its task: the replicas that give the same answers."""

import asyncio
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from backends.serving.launcher import Launcher
from backends.serving.replica import LaunchSpecT, Replica
from backends.serving.totals import ModelTotals
from loaders.settings.model import Task

ReplicaT = TypeVar("ReplicaT", bound=Replica[Any])

_DRAIN_POLL_S = 0.02


class ModelVersion(Generic[LaunchSpecT, ReplicaT]):
    """Its subclasses are `ServedModel`, which generates, and `ServedEncoder`."""

    task: Task
    replica_type: type[ReplicaT]

    def __init__(
        self, launch_spec: LaunchSpecT, launcher: Launcher, totals: ModelTotals, on_change: Callable[[], None]
    ) -> None:
        self.launch_spec = launch_spec
        self.id = launch_spec.plan.id
        self.totals = totals
        self.replicas: list[ReplicaT] = []
        self.launcher = launcher
        self._on_change = on_change
        self._unloaded_reason = f"{self.id} is not loaded."

    @property
    def is_serving(self) -> bool:
        return any(replica.is_serving for replica in self.replicas)

    @property
    def num_undispatched(self) -> int:
        """How many requests it has accepted and not yet given to a replica."""
        return 0

    @property
    def load(self) -> int:
        return self.num_undispatched + sum(replica.load for replica in self.replicas)

    @property
    def loaded_fraction(self) -> float:
        """The fraction that has been read of the weights of all the replicas in its plan."""
        fractions = (1.0 if replica.is_ready else replica.loaded_fraction for replica in self.replicas)
        return min(1.0, sum(fractions) / len(self.launch_spec.plan.replicas))

    @property
    def errors(self) -> list[str]:
        return [replica.error for replica in self.replicas if replica.error]

    def add_replica(self, index: int) -> ReplicaT:
        """`index` is the replica's position in the plan. The caller starts it."""
        replica = self.replica_type(self, index)
        self._set_replicas([*self.replicas, replica])
        return replica

    async def drain(self, replica: ReplicaT) -> None:
        """Returns once no request depends on a draining replica."""
        while replica.load or (self.num_undispatched and not self.is_serving):
            await asyncio.sleep(_DRAIN_POLL_S)

    async def remove_replica(self, replica: ReplicaT, reason: str) -> None:
        self._unloaded_reason = reason
        await replica.stop(reason)
        self._set_replicas([other for other in self.replicas if other is not replica])

    def on_replica_change(self) -> None:
        self._on_change()

    def _set_replicas(self, replicas: list[ReplicaT]) -> None:
        self.replicas = replicas
