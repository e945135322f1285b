"""A name in the registry, and the versions of the model that stand behind it."""

import enum
import time
from typing import Any, Generic, Literal, TypeVar

from backends.replica import Replica
from backends.served_model import ServedModel
from backends.serving.model import ModelVersion
from backends.serving.replica import ReplicaState
from backends.totals import ModelTotals
from loaders.settings import ModelSettings

State = Literal["unloaded", "loading", "ready", "draining", "failed"]  # as the status and the metrics show it
VersionT = TypeVar("VersionT", bound=ModelVersion[Any, Any])


class PendingChange(enum.Enum):
    """What the transition that is under way does to an entry."""

    NONE = enum.auto()
    LOADING = enum.auto()  # it starts replicas, or changes its LoRA adapters
    UNLOADING = enum.auto()
    REPLACING = enum.auto()  # it unloads in favour of another model, and comes back if that one fails


class RegistryEntry(Generic[VersionT]):
    """The part of an entry that is the same for every task. Only the reconciler changes it."""

    def __init__(self, model_id: str, totals: ModelTotals) -> None:
        self.id = model_id
        self.totals = totals
        self.versions: list[VersionT] = []  # oldest first; there are several only during a swap
        self.change = PendingChange.NONE
        self.deferred = False  # its next request loads it
        self.load_error: str | None = None
        self.held_requests = 0
        self.last_used_s = time.monotonic()
        self.created = int(time.time())

    @property
    def model(self) -> VersionT | None:
        """The newest version that takes requests."""
        return next((version for version in reversed(self.versions) if version.is_serving), None)

    @property
    def expected(self) -> bool:
        return self.change in (PendingChange.LOADING, PendingChange.REPLACING)

    @property
    def leaving(self) -> bool:
        return self.change in (PendingChange.UNLOADING, PendingChange.REPLACING)

    @property
    def awaited(self) -> bool:
        """Whether a load or a restart is under way that a request should wait for."""
        replicas = (replica for version in self.versions for replica in version.replicas)
        return self.expected or any(
            replica.is_active and replica.state is ReplicaState.RESTARTING for replica in replicas
        )

    @property
    def offered(self) -> bool:
        """Whether a request would be served, now or after a wait."""
        return bool(self.model) or self.awaited or self.deferred

    @property
    def is_busy(self) -> bool:
        return bool(self.held_requests or any(version.load for version in self.versions))

    @property
    def errors(self) -> list[str]:
        if self.load_error:
            return [self.load_error]
        return [error for version in self.versions for error in version.errors]


class ModelEntry(RegistryEntry[ServedModel]):
    """A language model, which also answers to its aliases and to the names of its LoRA adapters."""

    def __init__(self, settings: ModelSettings, totals: ModelTotals) -> None:
        super().__init__(settings.served_id, totals)
        self.settings = settings

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.settings.aliases

    @property
    def adapter_names(self) -> list[str]:
        """The LoRA adapters that it has, or will have once it is loaded or changed."""
        names = [name for version in self.versions for name in version.adapter_names]
        if self.expected or not self.replicas:
            names += [choice.name for choice in self.settings.lora.loras]
        return list(dict.fromkeys(names))

    @property
    def replicas(self) -> list[Replica]:
        return [replica for version in self.versions for replica in version.replicas]

    @property
    def state(self) -> State:
        if self.model:
            return "ready"
        if any(replica.load or (self.leaving and replica.group.workers) for replica in self.replicas):
            return "draining"
        if self.errors and not self.expected:
            return "failed"
        return "loading" if self.change is PendingChange.LOADING else "unloaded"
