"""One name in the registry: a model of any task, with the versions of it that have workers."""

import enum
import time
from typing import Any, Literal

from backends.serving.encoder_model import ServedEncoder
from backends.serving.language_model import EngineReplica, ServedModel
from backends.serving.model import ModelVersion
from backends.serving.replica import Replica, ReplicaState
from backends.serving.totals import ModelTotals
from loaders.settings.model import ModelSettings, Task

ModelState = Literal["unloaded", "loading", "ready", "draining", "failed"]  # the status and metrics show it


class PendingChange(enum.Enum):
    """What the transition that is under way does to an entry."""

    NONE = enum.auto()
    LOADING = enum.auto()  # it starts replicas, or changes its LoRA adapters
    UNLOADING = enum.auto()
    REPLACING = enum.auto()  # it unloads in favour of another model, and comes back if that one fails


class ModelEntry:
    """Only the reconciler changes it. A swap may change its task, so its versions can differ in theirs."""

    def __init__(self, key: str, settings: ModelSettings, totals: ModelTotals) -> None:
        self.key = key
        self.settings = settings
        self.task: Task = "generate"
        self.totals = totals
        self.versions: list[ModelVersion[Any, Any]] = []  # oldest first; there are several only during a swap
        self.change = PendingChange.NONE
        self.deferred = False  # its next request loads it
        self.loaded_by_call = False  # its settings come from an admin's load, and not from the config
        self.load_error: str | None = None
        self.held_requests = 0
        self.last_used_s = time.monotonic()
        self.created = int(time.time())

    @property
    def id(self) -> str:
        return self.settings.served_id

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.settings.aliases

    @property
    def language_versions(self) -> list[ServedModel]:
        return [version for version in self.versions if isinstance(version, ServedModel)]

    @property
    def encoder_versions(self) -> list[ServedEncoder]:
        return [version for version in self.versions if isinstance(version, ServedEncoder)]

    @property
    def model(self) -> ServedModel | None:
        """The newest version that takes requests, if it is a language model."""
        return next((version for version in reversed(self.language_versions) if version.is_serving), None)

    @property
    def is_serving(self) -> bool:
        return any(version.is_serving and version.task == self.task for version in self.versions)

    @property
    def all_replicas(self) -> list[Replica[Any]]:
        return [replica for version in self.versions for replica in version.replicas]

    @property
    def replicas(self) -> list[EngineReplica]:
        """The replicas that run an engine, which an encoder's do not."""
        return [replica for version in self.language_versions for replica in version.replicas]

    @property
    def adapter_names(self) -> list[str]:
        """The LoRA adapters that it has, or will have once it is loaded or changed."""
        names = [name for version in self.language_versions for name in version.adapter_names]
        if self.task == "generate" and (self.holds_requests or not self.replicas):
            names += [choice.name for choice in self.settings.lora.loras]
        return list(dict.fromkeys(names))

    @property
    def holds_requests(self) -> bool:
        return self.change in (PendingChange.LOADING, PendingChange.REPLACING)

    @property
    def is_unloading(self) -> bool:
        return self.change in (PendingChange.UNLOADING, PendingChange.REPLACING)

    @property
    def is_pending(self) -> bool:
        """Whether a load or a restart is under way that a request should wait for."""
        return self.holds_requests or any(
            replica.is_active and replica.state is ReplicaState.RESTARTING for replica in self.all_replicas
        )

    @property
    def is_available(self) -> bool:
        """Whether a request would be served, now or after a wait."""
        return self.is_serving or self.is_pending or self.deferred

    @property
    def is_busy(self) -> bool:
        return bool(self.held_requests or any(version.load for version in self.versions))

    @property
    def is_idle(self) -> bool:
        """Whether it has gone unused for longer than its idle_unload_s."""
        limit_s = self.settings.idle_unload_s
        return bool(limit_s and not self.is_busy and time.monotonic() - self.last_used_s > limit_s)

    @property
    def errors(self) -> list[str]:
        if self.load_error:
            return [self.load_error]
        return [error for version in self.versions for error in version.errors]

    @property
    def state(self) -> ModelState:
        if self.is_serving:
            return "ready"
        if any(
            replica.load or (self.is_unloading and replica.group.workers) for replica in self.all_replicas
        ):
            return "draining"
        if self.errors and not self.holds_requests:
            return "failed"
        return "loading" if self.change is PendingChange.LOADING else "unloaded"
