"""The models that the daemon knows, by name. The reconciler writes the registry, and requests read it."""

import asyncio
import enum
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from backends.errors import ModelUnavailableError, QueueFullError, UnknownModelError
from backends.serving.embedding_model import Embedder
from backends.serving.language_model import EngineReplica, ServedModel
from backends.serving.model import ModelVersion
from backends.serving.replica import Replica, ReplicaState
from backends.serving.totals import ModelTotals
from loaders.devices.readings import CardReading
from loaders.errors import GpuloomError
from loaders.planner.plan import DevicePlan
from loaders.settings.limits import LimitSettings
from loaders.settings.model import ModelSettings

# A language model's key is its id. The embedding model may share that id, so it has a key that no id equals.
EMBEDDING_KEY = "\0embedding"

_MAX_REMOVED_MODELS = 16  # their totals are kept for a last scrape, and in case they return

ModelState = Literal["unloaded", "loading", "ready", "draining", "failed"]  # the status and metrics show it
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
    def holds_requests(self) -> bool:
        return self.change in (PendingChange.LOADING, PendingChange.REPLACING)

    @property
    def is_unloading(self) -> bool:
        return self.change in (PendingChange.UNLOADING, PendingChange.REPLACING)

    @property
    def is_pending(self) -> bool:
        """Whether a load or a restart is under way that a request should wait for."""
        replicas = (replica for version in self.versions for replica in version.replicas)
        return self.holds_requests or any(
            replica.is_active and replica.state is ReplicaState.RESTARTING for replica in replicas
        )

    @property
    def is_available(self) -> bool:
        """Whether a request would be served, now or after a wait."""
        return bool(self.model) or self.is_pending or self.deferred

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
        if self.holds_requests or not self.replicas:
            names += [choice.name for choice in self.settings.lora.loras]
        return list(dict.fromkeys(names))

    @property
    def replicas(self) -> list[EngineReplica]:
        return [replica for version in self.versions for replica in version.replicas]

    @property
    def state(self) -> ModelState:
        if self.model:
            return "ready"
        if any(replica.load or (self.is_unloading and replica.group.workers) for replica in self.replicas):
            return "draining"
        if self.errors and not self.holds_requests:
            return "failed"
        return "loading" if self.change is PendingChange.LOADING else "unloaded"


@dataclass(frozen=True)
class Admission:
    serves_any_name: bool  # as long as there is only one model
    dummy_names: tuple[str, ...]
    limits: LimitSettings


class ModelRegistry:
    def __init__(self, admission: Admission, load_on_demand: Callable[[str], asyncio.Task[None]]) -> None:
        self.admission = admission
        self.started = False
        self.embedding = RegistryEntry[Embedder]("", ModelTotals())  # its id is empty if none is wanted
        self.devices: tuple[DevicePlan, ...] = ()  # of the newest plan
        self.cards: dict[int, CardReading] = {}  # by device index, about a second old
        self.totals: dict[str, ModelTotals] = {}  # by model id, removed models first
        self._load_on_demand = load_on_demand
        self._past_adapters: set[str] = set()
        self._entries: list[ModelEntry] = []
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.started and not self.problems()

    @property
    def embedder(self) -> Embedder | None:
        """The version of the embedding model that requests are meant for, even if its worker is down."""
        versions = reversed(self.embedding.versions)
        return next(
            (model for model in versions if any(replica.is_active for replica in model.replicas)), None
        )

    @property
    def embedding_error(self) -> str | None:
        if embedder := self.embedder:
            return " ".join(embedder.errors) or None
        return None if self.embedding.holds_requests else self.embedding.load_error

    def entries(self) -> list[ModelEntry]:
        """The language models."""
        return list(self._entries)

    def all_entries(self) -> dict[str, RegistryEntry[Any]]:
        """The models of every task, by key."""
        return {**{entry.id: entry for entry in self._entries}, EMBEDDING_KEY: self.embedding}

    def all_replicas(self) -> list[Replica[Any]]:
        versions = (version for entry in self.all_entries().values() for version in entry.versions)
        return [replica for version in versions for replica in version.replicas]

    def problems(self) -> list[str]:
        failed = [entry for entry in self._entries if entry.state == "failed" and not entry.deferred]
        errors = [error for entry in failed for error in entry.errors]
        return [*errors, self.embedding_error] if self.embedding_error else errors

    def set_models(self, models: Iterable[ModelSettings]) -> None:
        """Replaces the language models. An id keeps its entry, and regains its totals if it comes back."""
        known = {entry.id: entry for entry in self._entries}
        self._past_adapters.update(
            name for entry in self._entries for version in entry.versions for name in version.adapter_names
        )
        self._entries = []
        for settings in models:
            name = settings.served_id
            entry = known.get(name) or ModelEntry(settings, self.totals.get(name) or ModelTotals())
            entry.settings = settings
            self._entries.append(entry)
        present = {entry.id: entry.totals for entry in self._entries}
        removed = [(name, totals) for name, totals in self.totals.items() if name not in present]
        self.totals = dict(removed[-_MAX_REMOVED_MODELS:]) | present
        self.notify()

    def notify(self) -> None:
        """Wakes the requests that wait for a model, so that they look again."""
        self._changed.set()
        self._changed = asyncio.Event()

    def find(self, name: str | None) -> ModelEntry:
        return self._resolve(name)[0][0]

    def current(self, name: str | None = None) -> ServedModel:
        """A model that serves right now; it never waits or loads. With no name, it is the first one."""
        entries = self._resolve(name)[0] if name else self._entries
        if model := next(filter(None, (entry.model for entry in entries)), None):
            return model
        raise _unavailable(entries)

    @asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[ServedModel]:
        """The model for one request. It waits through swaps, restarts and on-demand loads."""
        entries, adapter = self._resolve(name)
        self._check_queue(entries)
        model = _least_loaded(entries, adapter) or await self._wait_for_model(name)
        self.find(model.id).last_used_s = time.monotonic()
        with model.preparing():
            yield model

    async def wait_for_embedder(self) -> Embedder | None:
        """Waits through a load or a swap. Returns None if there is no embedding model."""
        since_s = asyncio.get_running_loop().time()
        while self.embedding.holds_requests and not self.embedder:
            await self._wait_for_change(self.embedding, since_s)
        if not self.embedder and self.embedding.load_error:
            raise ModelUnavailableError(self.embedding.load_error)
        return self.embedder

    async def _wait_for_model(self, name: str | None) -> ServedModel:
        since_s = asyncio.get_running_loop().time()
        while True:
            entries, adapter = self._resolve(name)
            if model := _least_loaded(entries, adapter):
                return model
            if not (entries[0].is_pending or entries[0].deferred):
                raise _unavailable(entries)
            await self._wait_for_change(entries[0], since_s)

    async def _wait_for_change(self, entry: RegistryEntry[Any], since_s: float) -> None:
        limit_s = self.admission.limits.max_wait_s
        entry.held_requests += 1
        try:
            async with asyncio.timeout_at(since_s + limit_s):
                await (
                    self._changed.wait()
                    if entry.is_pending
                    else asyncio.shield(self._load_on_demand(entry.id))
                )
        except TimeoutError:
            message = f"{entry.id} did not load within {limit_s:g} s (limits.max_wait_s)."
            raise ModelUnavailableError(message) from None
        except GpuloomError as error:
            raise ModelUnavailableError(str(error)) from None
        finally:
            entry.held_requests -= 1

    def _check_queue(self, entries: list[ModelEntry]) -> None:
        serving = [version for entry in entries for version in entry.versions if version.slots]
        waiting = sum(entry.held_requests for entry in entries)
        waiting += sum(version.load - version.slots for version in serving)
        if waiting >= (limit := self.admission.limits.max_queued_requests):
            raise QueueFullError(
                f"The queue for {entries[0].id} is full: {limit} requests (limits.max_queued_requests)."
            )

    def _resolve(self, name: str | None) -> tuple[list[ModelEntry], str | None]:
        """Returns the models that answer to a name, and the LoRA adapter that it selects, if any."""
        if not name or any(name in (entry.id, *entry.aliases) for entry in self._entries):
            return self._answering(name), None
        readings = [
            (entry, adapter) for entry in self._by_priority() if (adapter := _as_adapter(name, entry))
        ]
        owners = [entry for entry, adapter in readings if adapter in entry.adapter_names]
        if (
            len(staying := [entry.id for entry in owners if entry.is_available and not entry.is_unloading])
            > 1
        ):
            choices = ", ".join(f"{model_id}:{name}" for model_id in staying)
            raise UnknownModelError(
                f"Several models have the adapter {name[:200]!r}. Ask for one of {choices}."
            )
        if owners:
            return owners, _as_adapter(name, owners[0])
        # A server that answers to any name must not pass the base model off as an adapter.
        for entry, adapter in readings:
            if adapter in self._past_adapters or (adapter != name and entry.adapter_names):
                loaded = ", ".join(entry.adapter_names) or "none"
                raise UnknownModelError(
                    f"The adapter {adapter[:200]!r} is not loaded. {entry.id} has: {loaded}."
                )
        return self._answering(name), None

    def _answering(self, name: str | None) -> list[ModelEntry]:
        """The models that answer to a name, at least one. During a swap, the one that stays is first."""
        entries = self._by_priority()
        named = [entry for entry in entries if name == entry.id or name in entry.aliases]
        if any(entry.model or (entry.is_available and not entry.is_unloading) for entry in named):
            return named
        staying = [entry for entry in entries if entry.is_available and not entry.is_unloading]
        leaving = [entry for entry in entries if entry.is_available and entry.is_unloading]
        if self.admission.serves_any_name or name in self.admission.dummy_names:
            staying = [entry for entry in staying if not entry.deferred] or staying
        if name in self.admission.dummy_names and not named and staying:
            return [staying[0], *leaving]
        if self.admission.serves_any_name or not name or name in self.admission.dummy_names:
            if len(staying) == 1 and not any(entry.errors for entry in named):
                return staying + leaving
            if not staying and entries:
                return named or entries
        if named:
            return named
        if not entries:
            raise _unavailable(entries)
        asked = f"There is no model {name[:200]!r}" if name else "The request names no model"
        known = ", ".join(entry.id for entry in self._entries)
        raise UnknownModelError(f"{asked}. This server has: {known}.")

    def _by_priority(self) -> list[ModelEntry]:
        return sorted(self._entries, key=lambda entry: (not entry.is_available, entry.is_unloading))


def _as_adapter(name: str, entry: ModelEntry) -> str:
    """Reads `name` as `ADAPTER` or `MODEL:ADAPTER`, and returns the adapter's part."""
    prefixes = (f"{model_name}:" for model_name in (entry.id, *entry.aliases))
    return next((name.removeprefix(prefix) for prefix in prefixes if name.startswith(prefix)), name)


def _least_loaded(entries: list[ModelEntry], adapter: str | None) -> ServedModel | None:
    serving = [version for entry in entries for version in entry.versions if version.slots]
    serving = [version for version in serving if adapter is None or adapter in version.adapter_names]
    return min(serving, key=lambda version: version.load / version.slots, default=None)


def _unavailable(entries: list[ModelEntry]) -> ModelUnavailableError:
    if not entries:
        return ModelUnavailableError(
            "No model is loaded. Set model.model_name in the config, or call /v1/model/load."
        )
    entry = entries[0]
    return ModelUnavailableError(" ".join(entry.errors) or f"{entry.id} is {entry.state}.")
