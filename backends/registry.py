"""The models that the daemon knows, by name. The reconciler writes it; requests read it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from backends.embeddings.embedder import Embedder
from backends.errors import ModelUnavailableError, QueueFullError, UnknownModelError
from backends.model_entry import EmbeddingEntry, ModelEntry, adapters_of
from backends.served_model import ServedModel
from backends.totals import ModelTotals
from loaders.devices.readings import CardReading
from loaders.errors import GpuloomError
from loaders.limits import LimitSettings
from loaders.planning.plan import DevicePlan
from loaders.settings import ModelSettings

_MOST_GONE_MODELS = 16  # whose totals are kept, for their last scrape and in case they return


@dataclass(frozen=True)
class Admission:
    serves_any_name: bool  # while it has one model
    dummy_names: tuple[str, ...]
    limits: LimitSettings


class ModelRegistry:
    def __init__(self, admission: Admission, wake: Callable[[str], asyncio.Task[None]]) -> None:
        """`wake` loads a dormant model."""
        self.admission = admission
        self.started = False
        self.embedder: Embedder | None = None  # the one that takes requests
        self.embedding = EmbeddingEntry()
        self.devices: tuple[DevicePlan, ...] = ()  # of the newest plan
        self.cards: dict[int, CardReading] = {}  # by device index, about a second old
        self.totals: dict[str, ModelTotals] = {}  # by model id, the longest gone first
        self._wake = wake
        self._past_adapters: set[str] = set()
        self._entries: list[ModelEntry] = []
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.started and not self.problems()

    def entries(self) -> list[ModelEntry]:
        return list(self._entries)

    def new_entry(self, settings: ModelSettings) -> ModelEntry:
        """An id that returns goes on counting where it left off."""
        return ModelEntry(settings, totals=self.totals.get(settings.served_id) or ModelTotals())

    def set_entries(self, entries: list[ModelEntry]) -> None:
        self._entries = entries
        present = {entry.id: entry.totals for entry in entries}
        gone = [(name, totals) for name, totals in self.totals.items() if name not in present]
        self.totals = dict(gone[-_MOST_GONE_MODELS:]) | present
        self._past_adapters.update(
            name for entry in entries for version in entry.versions for name in adapters_of(version)
        )
        self.announce()

    def announce(self) -> None:
        """Has the requests that wait look again."""
        self._changed.set()
        self._changed = asyncio.Event()

    def problems(self) -> list[str]:
        failed = [entry for entry in self._entries if entry.state == "failed" and not entry.dormant]
        errors = [error for entry in failed for error in entry.errors]
        return [*errors, self.embedding_error] if self.embedding_error else errors

    @property
    def embedding_error(self) -> str | None:
        if self.embedder:
            return self.embedder.error
        return None if self.embedding.expected else self.embedding.load_error

    async def wait_for_embedder(self) -> Embedder | None:
        """Waits through a load or a swap. None if there is no embedding model."""
        limit_s = self.admission.limits.max_wait_s
        try:
            async with asyncio.timeout(limit_s):
                while self.embedding.expected and not self.embedder:
                    await self._changed.wait()
        except TimeoutError:
            message = f"{self.embedding.id} did not load within {limit_s:g} s (limits.max_wait_s)."
            raise ModelUnavailableError(message) from None
        if not self.embedder and self.embedding.load_error:
            raise ModelUnavailableError(self.embedding.load_error)
        return self.embedder

    def find(self, name: str | None) -> ModelEntry:
        return self._resolve(name)[0][0]

    def current(self, name: str | None = None) -> ServedModel:
        """A model that serves now, with no waiting or loading. With no name, the first."""
        entries = self._resolve(name)[0] if name else self._entries
        if model := next(filter(None, (entry.model for entry in entries)), None):
            return model
        raise _unavailable(entries)

    @asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[ServedModel]:
        """Waits through swaps, restarts and on-demand loads."""
        entries, adapter = self._resolve(name)
        self._require_room(entries)
        model = _least_loaded(entries, adapter) or await self._hold(name)
        self.find(model.id).last_used_s = time.monotonic()
        with model.preparing():
            yield model

    async def _hold(self, name: str | None) -> ServedModel:
        limit_s = self.admission.limits.max_wait_s
        deadline_s = asyncio.get_running_loop().time() + limit_s
        while not (model := _least_loaded(*(found := self._resolve(name)))):
            entry = (entries := found[0])[0]
            if not (entry.awaited or entry.dormant):
                raise _unavailable(entries)
            entry.held_requests += 1
            try:
                async with asyncio.timeout_at(deadline_s):
                    await (self._changed.wait() if entry.awaited else self._wake_up(entry))
            except TimeoutError:
                message = f"{entry.id} did not load within {limit_s:g} s (limits.max_wait_s)."
                raise ModelUnavailableError(message) from None
            finally:
                entry.held_requests -= 1
        return model

    async def _wake_up(self, entry: ModelEntry) -> None:
        try:
            await asyncio.shield(self._wake(entry.id))
        except GpuloomError as error:
            raise ModelUnavailableError(str(error)) from None

    def _require_room(self, entries: list[ModelEntry]) -> None:
        serving = [version for entry in entries for version in entry.versions if version.slots]
        waiting = sum(entry.held_requests for entry in entries)
        waiting += sum(version.load - version.slots for version in serving)
        if waiting >= (limit := self.admission.limits.max_queued_requests):
            raise QueueFullError(
                f"The queue for {entries[0].id} is full: {limit} requests (limits.max_queued_requests)."
            )

    def _resolve(self, name: str | None) -> tuple[list[ModelEntry], str | None]:
        """The models that answer to a name, and the adapter that it picks, if it picks one."""
        if not name or any(name in (entry.id, *entry.aliases) for entry in self._entries):
            return self._answering(name), None
        entries = sorted(self._entries, key=lambda entry: (not entry.offered, entry.leaving))
        picks = [(entry, adapter) for entry in entries if (adapter := _picked_name(name, entry))]
        holders = [entry for entry, adapter in picks if adapter in entry.adapter_names]
        if len(rivals := [entry.id for entry in holders if entry.offered and not entry.leaving]) > 1:
            choices = ", ".join(f"{model_id}:{name}" for model_id in rivals)
            raise UnknownModelError(
                f"Several models have the adapter {name[:200]!r}. Ask for one of {choices}."
            )
        if holders:
            return holders, _picked_name(name, holders[0])
        # A server that answers to any name must not pass the bare model off as an adapter.
        for entry, adapter in picks:
            if adapter in self._past_adapters or (adapter != name and entry.adapter_names):
                loaded = ", ".join(entry.adapter_names) or "none"
                raise UnknownModelError(
                    f"The adapter {adapter[:200]!r} is not loaded. {entry.id} has: {loaded}."
                )
        return self._answering(name), None

    def _answering(self, name: str | None) -> list[ModelEntry]:
        """Never empty. During a swap there may be several, and the one that stays comes first."""
        entries = sorted(self._entries, key=lambda entry: (not entry.offered, entry.leaving))
        named = [entry for entry in entries if name == entry.id or name in entry.aliases]
        if any(entry.model or (entry.offered and not entry.leaving) for entry in named):
            return named
        staying = [entry for entry in entries if entry.offered and not entry.leaving]
        leaving = [entry for entry in entries if entry.offered and entry.leaving]
        if self.admission.serves_any_name or name in self.admission.dummy_names:
            staying = [entry for entry in staying if not entry.dormant] or staying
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


def _picked_name(name: str, entry: ModelEntry) -> str:
    """What `name` would call an adapter of this model."""
    prefixes = (f"{own}:" for own in (entry.id, *entry.aliases))
    return next((name.removeprefix(prefix) for prefix in prefixes if name.startswith(prefix)), name)


def _least_loaded(entries: list[ModelEntry], adapter: str | None) -> ServedModel | None:
    serving = [version for entry in entries for version in entry.versions if version.slots]
    serving = [version for version in serving if adapter is None or adapter in adapters_of(version)]
    return min(serving, key=lambda version: version.load / version.slots, default=None)


def _unavailable(entries: list[ModelEntry]) -> ModelUnavailableError:
    if not entries:
        return ModelUnavailableError(
            "No model is loaded. Set model.model_name in the config, or call /v1/model/load."
        )
    entry = entries[0]
    return ModelUnavailableError(" ".join(entry.errors) or f"{entry.id} is {entry.state}.")
