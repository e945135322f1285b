"""The one way in which running state changes: start-up, edits, admin calls and demand, one at a time."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any, Self, TypeVar

from anyio import to_thread

from backends.errors import RefusedChangeError
from backends.registry import Admission, ModelRegistry
from daemon.config.load import LoadedConfig
from daemon.live.card_watch import watch_cards
from daemon.live.embedder_change import EmbedderChange, stop_embedder
from daemon.live.ledger import Ledger
from daemon.live.optional_parts import dispensable_parts, optional_parts, prepare_without_some
from daemon.live.target import (
    Situation,
    Target,
    check_dormant_models,
    find_target,
    gather_embedding,
    gather_files,
)
from daemon.live.transition import Transition
from daemon.live.wishes import Wishes
from loaders.devices.inventory import read_inventory
from loaders.errors import GpuloomError
from loaders.fingerprint import take_fingerprint

Result = TypeVar("Result")

_IDLE_CHECK_S = 0.25
_SHUTDOWN = "The server is shutting down."
_CUT_SHORT = "its load was cut short by a save that then failed."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Change:
    amend: Callable[[Wishes], Wishes]  # applied when its turn comes
    file: LoadedConfig | None = None  # with one, all files are read again, and failed models get another try
    skip_queue: bool = False
    reread: tuple[str, ...] = ()  # models whose files are read again
    reread_embedding: bool = False

    @classmethod
    def to_file(cls, loaded: LoadedConfig) -> Self:
        return cls(lambda wishes: wishes.with_file(loaded), loaded)


class Reconciler:
    def __init__(self, loaded: LoadedConfig) -> None:
        self.registry = ModelRegistry(_admission(loaded), self._wake)
        self.on_config: Callable[[LoadedConfig], None] = lambda loaded: None
        self.current = Target(Wishes.at_start(loaded))
        self._ledger = Ledger(self.registry)
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._wakings: dict[str, asyncio.Task[None]] = {}
        self._stopping = False
        self._show(self.current)
        for entry in self.registry.entries():
            entry.expected = not entry.dormant
        self.registry.embedding.expected = self.current.wishes.embeds

    def start(self) -> asyncio.Task[None]:
        """It raises what makes the config unservable. A model whose workers fail only shows as failed."""
        self.spawn(self._unload_idle_models())
        self.spawn(watch_cards(self.registry))
        return self.spawn(self._start_up())

    async def stop(self) -> None:
        self._stopping = True
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        models = [model for entry in self.registry.entries() for model in entry.versions]
        for entry in self.registry.entries():
            entry.expected, entry.dormant, entry.load_error = False, False, _SHUTDOWN
        embedding, self.registry.embedder = self.registry.embedding, None
        embedding.expected, embedding.load_error = False, _SHUTDOWN
        self.registry.announce()
        await asyncio.gather(
            *(model.remove_replica(replica, _SHUTDOWN) for model in models for replica in model.replicas),
            *(stop_embedder(embedder, 0) for embedder in embedding.versions),
        )

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """A task that outlives whoever asked for it, but not the daemon."""

        async def until_shutdown() -> Result:
            try:
                return await work
            except asyncio.CancelledError:
                if self._stopping:
                    raise GpuloomError(_SHUTDOWN) from None
                raise

        self._tasks.add(task := asyncio.create_task(until_shutdown()))
        task.add_done_callback(self._forget)
        return task

    async def apply(self, change: Change) -> None:
        """Raises RefusedChangeError once what ran before is running again."""
        async with self._turn:
            before = self.current
            try:
                target = await self.prepare(change)
                retried = {
                    name
                    for name in before.wishes.failures
                    if change.file and before.wishes.models[name] == target.wishes.models.get(name)
                }
                retries_embedding = bool(change.file and before.wishes.embedding_failure)
                retries_embedding &= before.wishes.embedding == target.wishes.embedding
                await self._move_to(target, retried, retries_embedding, change.skip_queue)
            except Exception as error:
                if not isinstance(error, GpuloomError):
                    log.exception("A change failed unexpectedly.")
                unplanned = before.wishes.running.keys() - before.goals.keys()
                cut_short = {name: f"{name}: {_CUT_SHORT}" for name in unplanned}
                of_embedding = f"The embedding model: {_CUT_SHORT}" if before.wishes.embeds else None
                wishes = before.wishes.with_failures(cut_short, None if before.embedding else of_embedding)
                await self._move_to(
                    replace(before, wishes=wishes), before.goals.keys(), embedder_may_fail=True
                )
                raise RefusedChangeError(str(error)) from None

    async def prepare(self, change: Change) -> Target:
        """Validates and plans. Nothing that runs is touched.

        Start-up may go without any of the file's optional parts.
        """
        try:
            return await self._prepare(change)
        except GpuloomError:
            if (file := change.file) is None:
                raise
            dispensable = optional_parts(file.config)
            if self.registry.started:
                dispensable = dispensable_parts(file.config, self.current.wishes.loaded)
            if not dispensable:
                raise
        target = await prepare_without_some(
            file, dispensable, lambda less: self._prepare(Change.to_file(less))
        )
        for warning in target.wishes.loaded.warnings[len(file.warnings) :]:
            log.warning("%s", warning)
        return target

    async def _prepare(self, change: Change) -> Target:
        current = self.current
        wishes = await _in_thread(partial(change.amend, current.wishes))
        reread = wishes.models.keys() if change.file else change.reread
        files = await _in_thread(partial(gather_files, wishes, current, reread))
        reread_embedding = bool(change.file) or change.reread_embedding
        embedding = await _in_thread(partial(gather_embedding, wishes, current, reread_embedding))
        fingerprint = current.embedding_fingerprint
        if embedding and embedding is not current.embedding:
            fingerprint = await _in_thread(partial(take_fingerprint, embedding.folder))
        situation = await self.survey(wishes)
        target = await _in_thread(partial(find_target, wishes, files, embedding, situation))
        await _in_thread(partial(check_dormant_models, target, reread, situation.devices))
        return replace(target, embedding_fingerprint=fingerprint)

    async def survey(self, wishes: Wishes) -> Situation:
        hardware, free_bytes = wishes.loaded.config.hardware, self._ledger.free_bytes_reader()
        devices = await _in_thread(partial(read_inventory, hardware, free_bytes=free_bytes))
        entries = sorted(self.registry.entries(), key=lambda entry: (entry.busy, entry.last_used_s))
        current, wanted = self.current, wishes.running
        evictable = [
            name
            for name in (entry.id for entry in entries)
            if name in current.goals
            and name in wanted
            and wanted[name].load == "on_demand"
            and wishes.admin_loads.get(name) == current.wishes.admin_loads.get(name)
        ]
        return Situation(current, devices, evictable)

    async def _start_up(self) -> None:
        async with self._turn:
            if not self.current.wishes.models and not self.current.wishes.embeds:
                log.warning("No model is configured. Set model.model_name in config.yml, or pass --model.")
            # In force at once: should a save cut this short and then fail, this is what to go back to.
            self.current = target = await self.prepare(Change.to_file(self.current.wishes.loaded))
            device = target.plan.devices[0].device
            if device.kind == "cpu" and not device.virtual:
                log.warning("No GPU is visible, so gpuloom serves on the CPU.")
            await self._move_to(target, target.goals.keys(), embedder_may_fail=True)

    async def _move_to(
        self, target: Target, may_fail: Collection[str], embedder_may_fail: bool, skip_queue: bool = False
    ) -> None:
        if self._stopping:
            raise GpuloomError(_SHUTDOWN)
        loaded = target.wishes.loaded
        self.registry.admission = _admission(loaded)
        self.registry.devices = target.plan.devices
        self.on_config(loaded)
        for name, goal in target.goals.items():
            if not any(entry.id == name and entry.replicas for entry in self.registry.entries()):
                for warning in goal.files.outline.warnings:
                    log.warning("%s", warning)
        drain_timeout_s = 0 if skip_queue else loaded.config.limits.drain_timeout_s
        embedder = EmbedderChange(self.registry, target, embedder_may_fail, drain_timeout_s)
        transition = Transition(self.registry, self._ledger, target, embedder, may_fail, drain_timeout_s)
        failures = await transition.run()
        goals = {name: goal for name, goal in target.goals.items() if name not in failures}
        wishes = target.wishes.with_failures(failures, embedder.failure)
        self.current = replace(
            target, wishes=wishes, goals=goals, embedding=target.embedding if wishes.embeds else None
        )
        self._show(self.current)
        self.registry.started = True

    def _show(self, target: Target) -> None:
        """Leaves the registry with the target's names, and no trace of the change."""
        known, wishes = {entry.id: entry for entry in self.registry.entries()}, target.wishes
        entries = [
            known.get(name) or self.registry.new_entry(settings) for name, settings in wishes.models.items()
        ]
        for entry in entries:
            if entry.dormant and entry.id in target.goals:
                entry.last_used_s = time.monotonic()
            entry.versions = [model for model in entry.versions if model.replicas]
            entry.expected = entry.leaving = False
            entry.dormant = entry.id in wishes.dormant
            entry.load_error = wishes.failures.get(entry.id)
        embedding, name = self.registry.embedding, wishes.embedding.embedding_model_name
        embedding.id = PurePosixPath(name).name if name else None
        embedding.expected, embedding.load_error = False, wishes.embedding_failure
        self.registry.set_entries(entries)

    def _wake(self, name: str) -> asyncio.Task[None]:
        async def wake() -> None:
            try:
                await self.apply(Change(lambda now: now.with_awake(name) if name in now.dormant else now))
            except RefusedChangeError as error:
                log.error("%s could not be loaded on demand: %s", name, error)
                raise
            finally:
                del self._wakings[name]

        if name not in self._wakings:
            self._wakings[name] = self.spawn(wake())
        return self._wakings[name]

    async def _unload_idle_models(self) -> None:
        def idle_names() -> list[str]:
            now_s = time.monotonic()
            return [
                entry.id
                for entry in self.registry.entries()
                if (limit_s := entry.settings.idle_unload_s)
                and entry.id in self.current.goals
                and not entry.busy
                and now_s - entry.last_used_s > limit_s
            ]

        while True:
            await asyncio.sleep(_IDLE_CHECK_S)
            for entry in self.registry.entries():
                if entry.busy or not entry.model:
                    entry.last_used_s = time.monotonic()
            if not self._turn.locked() and (names := idle_names()):
                log.info("Unused for idle_unload_s: %s.", ", ".join(names))
                try:
                    await self.apply(Change(partial(Wishes.with_dormant, names=names)))
                except RefusedChangeError as error:
                    log.error("They could not be unloaded: %s", error)
                    for entry in self.registry.entries():
                        entry.last_used_s = time.monotonic()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and not isinstance(error := task.exception(), GpuloomError | None):
            log.error("A change failed unexpectedly.", exc_info=error)


def _admission(loaded: LoadedConfig) -> Admission:
    config = loaded.config
    dummy_names = config.model.dummy_model_names if config.model.use_dummy_models else ()
    return Admission(not config.has_models_list, dummy_names, config.limits)


async def _in_thread(work: Callable[[], Result]) -> Result:
    return await to_thread.run_sync(work, abandon_on_cancel=True)
