"""The models that the daemon knows, by name. The reconciler writes the registry, and requests read it."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from backends.errors import ModelUnavailableError, UnknownModelError, WrongTaskError
from backends.protocol.requests import Request
from backends.serving.admission import (
    MIN_QUEUED_TOKENS,
    Admission,
    check_queued_requests,
    check_queued_tokens,
    counted,
)
from backends.serving.encoder_model import ServedEncoder
from backends.serving.entry import ModelEntry
from backends.serving.generation import Generation
from backends.serving.language_model import ServedModel
from backends.serving.replica import Replica
from backends.serving.totals import ModelTotals
from loaders.devices.readings import CardReading
from loaders.errors import GpuloomError
from loaders.planner.plan import DevicePlan, HostPlan
from loaders.settings.model import EMBEDDING_KEY, TASK_NOUNS, ModelSettings, Task

_MAX_REMOVED_MODELS = 16  # their totals are kept for a last scrape, and in case they return
_ROUTES: Mapping[Task, str] = {
    "generate": "/v1/chat/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
}


class ModelRegistry:
    def __init__(self, admission: Admission, load_on_demand: Callable[[str], asyncio.Task[None]]) -> None:
        self.admission = admission
        self.started = False
        self.knows_tasks = True  # False at start-up, until the models' config files have been read
        self.devices: tuple[DevicePlan, ...] = ()  # of the newest plan
        self.host = HostPlan()
        self.cards: dict[int, CardReading] = {}  # by device index, about a second old
        self.totals: dict[str, ModelTotals] = {}  # by model id, removed models first
        self._load_on_demand = load_on_demand
        self._past_adapters: set[str] = set()
        self._entries: dict[str, ModelEntry] = {}  # by key
        self._language_models: list[ModelEntry] = []
        # The requests that wait for each model to load, by caller.
        self._held: WeakKeyDictionary[ModelEntry, Counter[str]] = WeakKeyDictionary()
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.started and not self.problems()

    @property
    def embedding(self) -> ModelEntry | None:
        """The model of the `embeddings:` section, which has routes and fields of its own."""
        return self._entries.get(EMBEDDING_KEY)

    def entries(self) -> list[ModelEntry]:
        """The language models."""
        return list(self._language_models)

    def encoders(self) -> list[ModelEntry]:
        """The embedding models and rerankers. That of the `embeddings:` section is first."""
        encoders = (entry for entry in self._entries.values() if entry.task != "generate")
        return sorted(encoders, key=lambda entry: entry.key != EMBEDDING_KEY)

    def listed_entries(self) -> list[ModelEntry]:
        """The models of every task, except that of the `embeddings:` section. Their ids are unique."""
        return [entry for key, entry in self._entries.items() if key != EMBEDDING_KEY]

    def all_entries(self) -> dict[str, ModelEntry]:
        """The models of every task, by key."""
        return dict(self._entries)

    def all_replicas(self) -> list[Replica[Any]]:
        return [replica for entry in self._entries.values() for replica in entry.all_replicas]

    def problems(self) -> list[str]:
        failed = [entry for entry in self._entries.values() if entry.state == "failed" and not entry.deferred]
        return [error for entry in failed for error in entry.errors]

    def set_models(self, models: Mapping[str, ModelSettings], tasks: Mapping[str, Task]) -> None:
        """Replaces the models. A key keeps its entry, and an id regains its totals if it comes back."""
        known, self._entries = self._entries, {}
        versions = (version for entry in known.values() for version in entry.language_versions)
        self._past_adapters.update(name for version in versions for name in version.adapter_names)
        for key, settings in models.items():
            entry = known.get(key) or ModelEntry(key, settings, self.totals.get(key) or ModelTotals())
            entry.settings, entry.task = settings, tasks.get(key, entry.task)
            self._entries[key] = entry
        self._language_models = [entry for entry in self._entries.values() if entry.task == "generate"]
        present = {entry.id: entry.totals for entry in self.listed_entries()}
        removed = [(name, totals) for name, totals in self.totals.items() if name not in present]
        self.totals = dict(removed[-_MAX_REMOVED_MODELS:]) | present
        self.notify()

    def notify(self) -> None:
        """Wakes the requests that wait for a model, so that they look again."""
        self._changed.set()
        self._changed = asyncio.Event()

    def find(self, name: str | None) -> ModelEntry:
        """The entry of any task that has this name, or else the language model that would answer to it."""
        named = [entry for entry in _named(self.listed_entries(), name) if entry.task != "generate"]
        return (named or self._resolve(name)[0])[0]

    def current(self, name: str | None = None) -> ServedModel:
        """A model that serves right now; it never waits or loads. With no name, it is the first one."""
        entries = self._resolve(name)[0] if name else self._language_models
        if model := next(filter(None, (entry.model for entry in entries)), None):
            return model
        raise _unavailable(entries)

    @asynccontextmanager
    async def use(self, name: str | None, caller: str = "") -> AsyncIterator[ServedModel]:
        """The model for one request. It waits through swaps, restarts and on-demand loads."""
        if not self.knows_tasks:
            await self.wait_for_tasks()
        entries, adapter = self._resolve(name)
        self._check_queue(entries, caller)
        model = _least_loaded(entries, adapter) or await self._wait_for_model(name, caller)
        self._entries[model.id].last_used_s = time.monotonic()
        with counted(model.open_requests, caller), model.preparing():
            yield model

    @contextmanager
    def submit(
        self, model: ServedModel, requests: Sequence[Request], caller: str, cache_salt: str
    ) -> Iterator[Generation]:
        """Runs the sequences of one HTTP request, on the model that `use` gave it."""
        check_queued_tokens(model.id, model.open_tokens, caller, self.admission.limits)
        tokens = sum(max(len(request.prompt), MIN_QUEUED_TOKENS) for request in requests)
        namespace = self.admission.cache_namespace(caller, cache_salt)
        with (
            counted(model.open_tokens, caller, tokens),
            model.generate(requests, caller, namespace) as generation,
        ):
            yield generation

    async def wait_for_tasks(self, name: str | None = None, caller: str = "") -> None:
        """Returns once each name's task is known, which takes a moment at start-up.

        Only a load tells the task of a model whose folder was missing, so the one with `name` is tried again.
        """
        since_s = asyncio.get_running_loop().time()
        while not self.knows_tasks and self._entries:
            await self._wait_for_change(next(iter(self._entries.values())), since_s)
        has_waited = False
        while missing := [
            own for own in _named(self.listed_entries(), name) if own.deferred and own.load_error
        ]:
            if not has_waited:
                self._check_queue(missing, caller)
            await self._hold(missing[0], caller, since_s)
            has_waited = True

    def encoders_named(self, name: str | None) -> list[ModelEntry]:
        """An encoder also answers to its model_name, and during a swap to the id of its old version."""
        by_id = [entry for entry in self.encoders() if name in (entry.id, *entry.aliases)]
        return by_id or [
            entry
            for entry in self.encoders()
            if name in (entry.settings.model_name, *(version.id for version in entry.versions))
        ]

    async def find_encoder(self, name: str | None, task: Task, caller: str = "") -> ServedEncoder | None:
        """Waits as `use` does. Give it the request at once, since nothing holds it back from a swap.

        No name means the first model of the task, and None is returned if there is none.
        """
        await self.wait_for_tasks()
        since_s, has_waited = asyncio.get_running_loop().time(), False
        while entries := self._answering_encoders(name, task):
            for entry in entries:
                # The `embeddings:` section keeps its entry when it names another model.
                is_meant = (
                    version for version in entry.encoder_versions if name != entry.id or name == version.id
                )
                if serving := [
                    version for version in is_meant if version.is_serving and version.task == task
                ]:
                    entry.last_used_s = time.monotonic()
                    return serving[-1]
            if not (entries[0].is_pending or entries[0].deferred):
                if entries[0].is_unloading and not name:
                    return None
                raise _unavailable(entries)
            if not has_waited:
                self._check_queue(entries, caller)
            await self._hold(entries[0], caller, since_s)
            has_waited = True
        return None

    def _answering_encoders(self, name: str | None, task: Task) -> list[ModelEntry]:
        if name:
            named = self.encoders_named(name)
            if right := [entry for entry in named if entry.task == task]:
                return right[:1]
            if named := named or _named(self._language_models, name):
                raise WrongTaskError(_describe_wrong_task(named[0], task))
            raise UnknownModelError(f"There is no model {name[:200]!r}. {self.describe_encoders(task)}")
        # A model that failed or waits for its first request stays the default: another has other vectors.
        entries = [entry for entry in self.encoders() if entry.task == task]
        leaving = [entry for entry in entries if entry.is_unloading and not entry.deferred]
        staying = [
            entry for entry in entries if entry not in leaving and (entry.is_available or entry.errors)
        ]
        if staying and staying[0].is_serving:
            return staying[:1]
        return staying[:1] + [entry for entry in leaving if not staying or staying[0].holds_requests]

    def describe_encoders(self, task: Task) -> str:
        ids = ", ".join(entry.id for entry in self.encoders() if entry.task == task) or "none"
        return f"For {_ROUTES[task]}, this server has: {ids}."

    async def _wait_for_model(self, name: str | None, caller: str) -> ServedModel:
        since_s = asyncio.get_running_loop().time()
        while True:
            entries, adapter = self._resolve(name)
            if model := _least_loaded(entries, adapter):
                return model
            if not (entries[0].is_pending or entries[0].deferred):
                raise _unavailable(entries)
            await self._hold(entries[0], caller, since_s)

    async def _hold(self, entry: ModelEntry, caller: str, since_s: float) -> None:
        with counted(self._held.setdefault(entry, Counter()), caller):
            await self._wait_for_change(entry, since_s)

    async def _wait_for_change(self, entry: ModelEntry, since_s: float) -> None:
        limit_s = self.admission.limits.max_wait_s
        entry.held_requests += 1
        try:
            async with asyncio.timeout_at(since_s + limit_s):
                await (
                    self._changed.wait()
                    if entry.is_pending or not self.knows_tasks
                    else asyncio.shield(self._load_on_demand(entry.key))
                )
        except TimeoutError:
            message = f"{entry.id} did not load within {limit_s:g} s (limits.max_wait_s)."
            raise ModelUnavailableError(message) from None
        except GpuloomError as error:
            raise ModelUnavailableError(str(error)) from None
        finally:
            entry.held_requests -= 1

    def _check_queue(self, entries: list[ModelEntry], caller: str) -> None:
        serving = [version for entry in entries for version in entry.language_versions if version.slots]
        requests: Counter[str] = Counter()
        for counts in (*map(self._held.get, entries), *(version.open_requests for version in serving)):
            requests.update(counts)
        slots = sum(version.slots for version in serving)
        check_queued_requests(entries[0].id, requests, caller, slots, self.admission.limits)

    def _resolve(self, name: str | None) -> tuple[list[ModelEntry], str | None]:
        """Returns the models that answer to a name, and the LoRA adapter that it selects, if any."""
        if not name or _named(self._language_models, name):
            return self._answering(name), None
        if encoders := _named(self.listed_entries(), name):
            raise WrongTaskError(_describe_wrong_task(encoders[0], "generate"))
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
        named = _named(entries, name)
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
        if self.embedding and name == self.embedding.id:
            raise UnknownModelError(_describe_wrong_task(self.embedding, "generate"))
        known = ", ".join(entry.id for entry in self._language_models)
        raise UnknownModelError(f"{asked}. This server has: {known}.")

    def _by_priority(self) -> list[ModelEntry]:
        return sorted(self._language_models, key=lambda entry: (not entry.is_available, entry.is_unloading))


def _named(entries: list[ModelEntry], name: str | None) -> list[ModelEntry]:
    return [entry for entry in entries if name == entry.id or name in entry.aliases]


def _describe_wrong_task(entry: ModelEntry, needed: Task) -> str:
    return (
        f"{entry.id} is {TASK_NOUNS[entry.task]}, and this request needs {TASK_NOUNS[needed]}. "
        f"Name another model, or send it to {_ROUTES[entry.task]}."
    )


def _as_adapter(name: str, entry: ModelEntry) -> str:
    """Reads `name` as `ADAPTER` or `MODEL:ADAPTER`, and returns the adapter's part."""
    prefixes = (f"{model_name}:" for model_name in (entry.id, *entry.aliases))
    return next((name.removeprefix(prefix) for prefix in prefixes if name.startswith(prefix)), name)


def _least_loaded(entries: list[ModelEntry], adapter: str | None) -> ServedModel | None:
    serving = [version for entry in entries for version in entry.language_versions if version.slots]
    serving = [version for version in serving if adapter is None or adapter in version.adapter_names]
    return min(serving, key=lambda version: version.load / version.slots, default=None)


def _unavailable(entries: list[ModelEntry]) -> ModelUnavailableError:
    if not entries:
        return ModelUnavailableError(
            "No model is loaded. Set model.model_name in the config, or call /v1/model/load."
        )
    entry = entries[0]
    return ModelUnavailableError(" ".join(entry.errors) or f"{entry.id} is {entry.state}.")
