"""A model's name in the registry, and whatever stands behind it at the moment."""

import time
from dataclasses import dataclass, field
from typing import Literal

from backends.embeddings.embedder import Embedder
from backends.replica import Replica
from backends.served_model import ServedModel
from backends.totals import ModelTotals
from loaders.settings import ModelSettings

State = Literal["unloaded", "loading", "ready", "draining", "failed"]


@dataclass(eq=False)
class ModelEntry:
    settings: ModelSettings
    versions: list[ServedModel] = field(default_factory=list)  # oldest first; several only during a swap
    expected: bool = False  # a change is under way, after which it may serve
    leaving: bool = False  # unless that change fails, it will not
    dormant: bool = False  # its next request loads it
    load_error: str | None = None
    held_requests: int = 0
    totals: ModelTotals = field(default_factory=ModelTotals)
    last_used_s: float = field(default_factory=time.monotonic)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def id(self) -> str:
        return self.settings.served_id

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.settings.aliases

    @property
    def adapter_names(self) -> list[str]:
        """Those that it has, or will have once it is loaded or changed."""
        names = [name for version in self.versions for name in adapters_of(version)]
        if self.expected or not self.replicas:
            names += [choice.name for choice in self.settings.lora.loras]
        return list(dict.fromkeys(names))

    @property
    def replicas(self) -> list[Replica]:
        return [replica for version in self.versions for replica in version.replicas]

    @property
    def model(self) -> ServedModel | None:
        """The newest version that takes requests."""
        return next((version for version in reversed(self.versions) if version.slots), None)

    @property
    def awaited(self) -> bool:
        """Whether a request does well to wait for it."""
        return self.expected or any(replica.open and replica.recovering for replica in self.replicas)

    @property
    def offered(self) -> bool:
        return bool(self.model) or self.awaited or self.dormant

    @property
    def busy(self) -> bool:
        return bool(self.held_requests or any(version.load for version in self.versions))

    @property
    def errors(self) -> list[str]:
        if self.load_error:
            return [self.load_error]
        return [error for version in self.versions for error in version.errors]

    @property
    def state(self) -> State:
        if self.model:
            return "ready"
        if any(replica.load or (self.leaving and replica.launch.crew.workers) for replica in self.replicas):
            return "draining"
        if self.errors and not self.expected:
            return "failed"
        return "loading" if self.expected and not self.leaving else "unloaded"


@dataclass(eq=False)
class EmbeddingEntry:
    id: str | None = None  # None if no embedding model is wanted
    versions: list[Embedder] = field(default_factory=list)  # all that hold memory, serving or not
    expected: bool = False
    load_error: str | None = None
    created: int = field(default_factory=lambda: int(time.time()))


def adapters_of(model: ServedModel) -> list[str]:
    return [adapter.name for adapter in model.plan.architecture.adapters]
