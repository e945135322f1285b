"""The one way in which running state changes: start-up, reloads, admin calls and demand, one at a time."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

from anyio import to_thread

from backends.errors import RefusedChangeError
from backends.serving.admission import Admission
from backends.serving.entry import PendingChange
from backends.serving.launcher import Launcher
from backends.serving.registry import ModelRegistry
from daemon.config.load import LoadedConfig
from daemon.reconciler.desired_state import DesiredState
from daemon.reconciler.devices import MemoryAccounting, watch_cards
from daemon.reconciler.optional_parts import optional_parts, prepare_without_some, skippable_parts
from daemon.reconciler.target import (
    ObservedState,
    TargetState,
    check_before_downloading,
    check_deferred_models,
    make_target,
    needs_downloads,
    read_models,
    read_tasks,
)
from daemon.reconciler.transition import Transition
from endpoints.generation.control import StalePreviewError
from loaders.devices.inventory import read_inventory
from loaders.errors import GpuloomError

Result = TypeVar("Result")

_IDLE_CHECK_S = 0.25
_MAX_FAILED_LOADS = 16
_SHUTDOWN = "The server is shutting down."
_CUT_SHORT = "its load was cut short by a save that then failed."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Change:
    edit: Callable[[DesiredState], DesiredState]  # applied once the earlier changes are done
    file: LoadedConfig | None = None  # for a reload, which rereads all models and retries those that failed
    skip_queue: bool = False  # end running requests instead of draining them
    reread: tuple[str, ...] = ()  # the keys of models whose files are read again
    if_revision: str | None = None  # it is refused once the current target has another

    @classmethod
    def reload(cls, loaded: LoadedConfig) -> Self:
        return cls(lambda desired: desired.with_file(loaded), loaded)


class Reconciler:
    def __init__(self, loaded: LoadedConfig, launcher: Launcher) -> None:
        self.registry = ModelRegistry(_admission(loaded), self._load_on_demand)
        self.on_config: Callable[[LoadedConfig], None] = lambda loaded: None
        self.current = TargetState(DesiredState.at_start(loaded))
        self.failed_loads: dict[str, str] = {}  # by id, oldest first
        self._launcher = launcher
        self._memory = MemoryAccounting(self.registry)
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._on_demand_loads: dict[str, asyncio.Task[None]] = {}
        self._stopping = False
        self._publish()
        self.registry.knows_tasks = False
        for key in self.current.desired.running:
            self.registry.all_entries()[key].change = PendingChange.LOADING

    def start(self) -> asyncio.Task[None]:
        """The task raises if the config cannot be served. A model whose workers fail only shows as failed."""
        self.spawn(self._unload_idle_models())
        self.spawn(watch_cards(self.registry))
        return self.spawn(self._start_up())

    async def stop(self) -> None:
        self._stopping = True
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        entries = self.registry.all_entries().values()
        for entry in entries:
            entry.change, entry.deferred, entry.load_error = PendingChange.NONE, False, _SHUTDOWN
        self.registry.knows_tasks = True
        self.registry.notify()
        versions = [version for entry in entries for version in entry.versions]
        await asyncio.gather(
            *(
                version.remove_replica(replica, _SHUTDOWN)
                for version in versions
                for replica in version.replicas
            )
        )

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """Starts a task that outlives whoever asked for it, but not the daemon."""

        async def until_shutdown() -> Result:
            try:
                return await work
            except asyncio.CancelledError:
                if self._stopping:
                    raise GpuloomError(_SHUTDOWN) from None
                raise

        self._tasks.add(task := asyncio.create_task(until_shutdown()))
        task.add_done_callback(self._on_task_done)
        return task

    async def apply(self, change: Change) -> None:
        """If the change fails, this rolls back, and then raises RefusedChangeError."""
        async with self._lock:
            self.require_revision(change.if_revision)
            before = self.current
            try:
                target = await self.prepare(change)
                # A model that had already failed, and that the edit left alone, must not block the edit.
                old, new = before.desired.all_models, target.desired.all_models
                retried = {key for key in before.desired.failures if change.file and old[key] == new.get(key)}
                await self._move_to(target, retried, change.skip_queue)
            except Exception as error:
                if not isinstance(error, GpuloomError):
                    log.exception("A change failed unexpectedly.")
                unplanned = before.desired.running.keys() - before.launch_specs.keys()
                cut_short = {
                    key: f"{before.desired.running[key].served_id}: {_CUT_SHORT}" for key in unplanned
                }
                rollback = replace(before, desired=before.desired.with_failures(cut_short))
                await self._move_to(rollback, may_fail=before.launch_specs.keys())
                raise RefusedChangeError(str(error)) from None

    def require_revision(self, revision: str | None) -> None:
        if revision not in (None, self.current.revision):
            raise StalePreviewError(
                "The models have changed since this load was previewed. Preview it again."
            )

    @contextmanager
    def recording_failure(self, model_id: str) -> Iterator[None]:
        """Keeps the reason why a load fails, since the rollback leaves no other trace of it in the status."""
        self.failed_loads.pop(model_id, None)
        try:
            yield
        except RefusedChangeError as error:
            if not isinstance(error, StalePreviewError):
                failed = [*self.failed_loads.items(), (model_id, str(error))]
                self.failed_loads = dict(failed[-_MAX_FAILED_LOADS:])
            raise

    async def prepare(self, change: Change) -> TargetState:
        """Validates and plans a change without touching what runs. It may skip a config's optional parts."""
        try:
            return await self._prepare(change)
        except GpuloomError:
            if (file := change.file) is None:
                raise
            skippable = optional_parts(file.config)
            if self.registry.started:
                skippable = skippable_parts(file.config, self.current.desired.loaded)
            if not skippable:
                raise
        target = await prepare_without_some(file, skippable, lambda less: self._prepare(Change.reload(less)))
        for warning in target.desired.loaded.warnings[len(file.warnings) :]:
            log.warning("%s", warning)
        return target

    async def observe(self, desired: DesiredState) -> ObservedState:
        hardware, free_bytes = desired.loaded.config.hardware, self._memory.free_bytes_reader()
        devices = await _in_thread(partial(read_inventory, hardware, free_bytes=free_bytes))
        entries = sorted(self.registry.listed_entries(), key=lambda entry: (entry.is_busy, entry.last_used_s))
        current, wanted = self.current, desired.running
        evictable = [
            name
            for name in (entry.id for entry in entries)
            if name in current.launch_specs
            and name in wanted
            and desired.models[name].load == "on_demand"
            and desired.admin_loads.get(name) == current.desired.admin_loads.get(name)
        ]
        return ObservedState(current, devices, evictable)

    async def _prepare(self, change: Change) -> TargetState:
        current = self.current
        desired = await _in_thread(partial(change.edit, current.desired))
        reread = desired.all_models.keys() if change.file else change.reread
        desired = await _in_thread(partial(read_tasks, desired, reread))
        if (
            not self.registry.knows_tasks
        ):  # Requests that came early need not wait for downloads to learn them.
            self.registry.knows_tasks = True
            self.registry.set_models(current.desired.all_models, desired.tasks)
        if await _in_thread(partial(needs_downloads, desired)):
            await _in_thread(partial(check_before_downloading, desired, reread, await self.observe(desired)))
        read = await _in_thread(partial(read_models, desired, current, reread))
        observed = await self.observe(desired)
        target = await _in_thread(partial(make_target, desired, read, observed))
        await _in_thread(partial(check_deferred_models, target, reread, observed.devices))
        return target

    async def _move_to(
        self, target: TargetState, may_fail: Collection[str], skip_queue: bool = False
    ) -> None:
        if self._stopping:
            raise GpuloomError(_SHUTDOWN)
        loaded, registry = target.desired.loaded, self.registry
        registry.admission, registry.devices = _admission(loaded), target.plan.devices
        registry.knows_tasks = True
        self.on_config(loaded)
        logged = {*loaded.warnings, *(self.current.desired.warnings if registry.started else ())}
        for warning in target.desired.warnings:
            if warning not in logged:
                log.warning("%s", warning)
        for name, launch_spec in target.language_models.items():
            if not any(entry.id == name and entry.replicas for entry in registry.entries()):
                for warning in launch_spec.model.warnings:
                    log.warning("%s", warning)
        drain_timeout_s = 0 if skip_queue else loaded.config.limits.drain_timeout_s
        failures = await Transition(
            target, registry, self._memory, self._launcher, may_fail, drain_timeout_s
        ).run()
        running = {
            key: launch_spec for key, launch_spec in target.launch_specs.items() if key not in failures
        }
        self.current = TargetState(target.desired.with_failures(failures), running, target.plan)
        self._publish()
        registry.started = True

    def _publish(self) -> None:
        """Leaves the registry with the names of the current target, and no pending change."""
        desired = self.current.desired
        self.registry.set_models(
            desired.all_models, {key: desired.task_of(key) for key in desired.all_models}
        )
        for key, entry in self.registry.all_entries().items():
            if entry.deferred and key in self.current.launch_specs:
                entry.last_used_s = time.monotonic()
            entry.versions = [version for version in entry.versions if version.replicas]
            entry.change, entry.deferred = PendingChange.NONE, key in desired.deferred
            entry.load_error = desired.failures.get(key)
            entry.loaded_by_call = desired.is_loaded_by_call(key)

    async def _start_up(self) -> None:
        async with self._lock:
            if not self.current.desired.all_models:
                log.warning("No model is configured. Set model.model_name in config.yml, or pass --model.")
            # It becomes current at once: if a save cancels this load and then fails, we roll back to it.
            self.current = target = await self.prepare(Change.reload(self.current.desired.loaded))
            device = target.plan.devices[0].device
            if device.kind == "cpu" and not device.virtual:
                log.warning("No GPU is visible, so gpuloom serves on the CPU.")
            await self._move_to(target, may_fail=target.launch_specs.keys())

    def _load_on_demand(self, name: str) -> asyncio.Task[None]:
        """All the requests that wait for a model share one load."""

        async def load() -> None:
            try:
                with self.recording_failure(name):
                    await self.apply(
                        Change(lambda now: now.with_running(name) if name in now.deferred else now)
                    )
            except RefusedChangeError as error:
                log.error("%s could not be loaded on demand: %s", name, error)
                raise
            finally:
                del self._on_demand_loads[name]

        if name not in self._on_demand_loads:
            self._on_demand_loads[name] = self.spawn(load())
        return self._on_demand_loads[name]

    async def _unload_idle_models(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_CHECK_S)
            now_s, idle = time.monotonic(), []
            for entry in self.registry.listed_entries():
                if entry.is_busy or not entry.is_serving:
                    entry.last_used_s = now_s
                elif (limit_s := entry.settings.idle_unload_s) and now_s - entry.last_used_s > limit_s:
                    idle.append(entry.id)
            if idle and not self._lock.locked():
                log.info("Unused for idle_unload_s: %s.", ", ".join(idle))
                try:
                    await self.apply(Change(partial(DesiredState.with_deferred, names=idle)))
                except RefusedChangeError as error:
                    log.error("They could not be unloaded: %s", error)
                    for entry in self.registry.listed_entries():
                        entry.last_used_s = time.monotonic()

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and not isinstance(error := task.exception(), GpuloomError | None):
            log.error("A change failed unexpectedly.", exc_info=error)


def _admission(loaded: LoadedConfig) -> Admission:
    config = loaded.config
    dummy_names = config.model.dummy_model_names if config.model.use_dummy_models else ()
    return Admission(
        not config.has_models_list, dummy_names, config.limits, config.network.share_prefix_cache
    )


async def _in_thread(work: Callable[[], Result]) -> Result:
    return await to_thread.run_sync(work, abandon_on_cancel=True)
