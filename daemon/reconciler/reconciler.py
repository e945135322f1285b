"""The one way in which running state changes: start-up, reloads, admin calls and demand.

Changes are planned one at a time, each from the target that the last one left. They are then carried out
together, unless their claims conflict. Nothing holds the lock through a download, a drain or a load.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from backends.errors import RefusedChangeError
from backends.serving.admission import Admission
from backends.serving.entry import ModelEntry, PendingChange
from backends.serving.launcher import Launcher
from backends.serving.registry import ModelRegistry
from daemon.config.load import LoadedConfig
from daemon.reconciler.claims import Claim
from daemon.reconciler.config_changes import describe_changes
from daemon.reconciler.desired_state import DesiredState
from daemon.reconciler.devices import MemoryAccounting, watch_cards
from daemon.reconciler.preparation import Change, Preparer
from daemon.reconciler.publication import publish
from daemon.reconciler.target import TargetState
from daemon.reconciler.transition import Transition
from endpoints.generation.control import StalePreviewError
from loaders.errors import GpuloomError

Result = TypeVar("Result")

_IDLE_CHECK_S = 0.25
_MAX_FAILED_LOADS = 16
_SHUTDOWN = "The server is shutting down."

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _ActiveChange:
    """A change that has been accepted, and is being carried out or rolled back."""

    change: Change
    claim: Claim
    fallback: TargetState  # what its models go back to if it fails
    may_fail: Collection[str]  # the keys whose failure does not roll it back
    skipped_drains: set[str] = field(default_factory=set)  # keys, for later changes with skip_queue
    task: asyncio.Task[None] = field(init=False)


class Reconciler:
    def __init__(self, loaded: LoadedConfig, launcher: Launcher) -> None:
        self.current = TargetState(DesiredState.at_start(loaded).awaiting_config())  # the newest accepted
        self.settings = loaded  # its server settings apply, which may be before its models do
        self._settings_source = loaded  # the save that they come from, and whose failure withdraws them
        self.registry = ModelRegistry(self._admission(), self._load_on_demand)
        self.on_config: Callable[[LoadedConfig], None] = lambda loaded: None
        self.failed_loads: dict[str, str] = {}  # by id, oldest first
        self._launcher = launcher
        self._memory = MemoryAccounting(self.registry)
        self.preparer = Preparer(self.registry, self._memory)
        self._lock = asyncio.Condition()  # guards `current` and `_active`; notified when a change ends
        self._active: list[_ActiveChange] = []
        self._unaccepted_saves: list[asyncio.Task[Any]] = []  # oldest first
        self._tasks: set[asyncio.Task[Any]] = set()
        self._on_demand_loads: dict[str, asyncio.Task[None]] = {}
        self._stopping = False
        self._publish()
        self.registry.knows_tasks = False

    def start(self) -> asyncio.Task[None]:
        """The task raises if the config cannot be served. A model whose workers fail only shows as failed."""
        self.spawn(self._unload_idle_models())
        self.spawn(watch_cards(self.registry))
        if not self.current.desired.all_models:
            log.warning("No model is configured. Set model.model_name in config.yml, or pass --model.")
        return self.spawn(self.apply(Change.reload(self.settings)))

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
        """If the change fails, this rolls back, and then raises RefusedChangeError.

        A save is cancelled if a newer valid save takes its place.
        """
        task = cast("asyncio.Task[Any]", asyncio.current_task())
        if change.file:
            self._unaccepted_saves.append(task)
        try:
            await asyncio.shield((await self._accept(change)).task)
        except Exception as error:
            if self._stopping:
                raise GpuloomError(_SHUTDOWN) from None
            if not isinstance(error, GpuloomError):
                log.exception("A change failed unexpectedly.")
            async with self._lock:
                if change.file is self._settings_source and change.file is not self.current.desired.loaded:
                    self._withdraw_settings(str(error))
            raise error if isinstance(error, RefusedChangeError) else RefusedChangeError(str(error)) from None
        finally:
            self._unaccepted_saves = [save for save in self._unaccepted_saves if save is not task]

    async def prepare(self, change: Change) -> TargetState:
        """Validates and plans a change without touching what runs."""
        return await self.preparer.prepare(change, self.current)

    def require_revision(self, revision: str | None) -> None:
        if revision not in (None, self.current.revision):
            raise StalePreviewError("The models have changed since this load's preview. Preview it again.")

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

    async def _accept(self, change: Change) -> _ActiveChange:
        """Plans a change, and begins it once no other change is in its way."""
        if self._stopping:
            raise GpuloomError(_SHUTDOWN)
        async with self._lock:
            needs_downloads = await self.preparer.needs_downloads(change, self.current)
        planned = change
        if needs_downloads:
            target = await self.preparer.prepare(change, self.current, lambda: self._on_valid(change))
            if change.file:  # The optional parts that could not be downloaded are not tried again.
                planned = Change.reload(target.desired.loaded)
        async with self._lock:
            while True:
                self.require_revision(change.if_revision)
                target = await self.prepare(planned)
                self._on_valid(change)
                target, claim, in_the_way = await self._find_way(change, target)
                if not in_the_way:
                    return await self._begin(change, target, claim)
                log.info("A change waits for an earlier change to %s.", " and ".join(sorted(in_the_way)))
                blockers = [other for other in self._active if other.claim.keys & in_the_way]
                for other in blockers if change.skip_queue else ():
                    other.skipped_drains |= in_the_way
                while any(other in self._active for other in blockers):
                    await self._lock.wait()

    async def _find_way(self, change: Change, target: TargetState) -> tuple[TargetState, Claim, set[str]]:
        """Returns the target to follow, its claim, and the keys of other changes that it must wait for."""
        older = self._older_save(change)
        held = [other.claim for other in self._active if other is not older]

        def with_claim(target: TargetState) -> tuple[TargetState, Claim, set[str]]:
            claim = Claim.between(self.current, target, change.named_keys)
            claim = claim | older.claim if older else claim
            return target, claim, claim.keys_in_the_way(held, target)

        _, claim, in_the_way = first = with_claim(target)
        # The plan counts on memory that other changes have yet to free. A load takes other devices rather
        # than wait for it, unless it may cut their drains short or must follow its preview.
        if in_the_way and claim.takes_memory and not (change.skip_queue or change.if_revision):
            busy = {index for other in held for index in other.device_indices}
            if elsewhere := await self.preparer.avoid_devices(target, busy, self.current):
                _, other_claim, still_in_the_way = second = with_claim(elsewhere)
                if not still_in_the_way and other_claim.keys <= claim.keys:
                    return second
        return first

    def _older_save(self, change: Change) -> _ActiveChange | None:
        """A save takes over from the one before it, with the loads and drains that it has begun."""
        return next((other for other in self._active if change.file and other.change.file), None)

    async def _begin(self, change: Change, target: TargetState, claim: Claim) -> _ActiveChange:
        before, older = self.current, self._older_save(change)
        if change.file:
            self._unaccepted_saves.pop(0)
        if change.file and not (self.registry.started or older):
            # At start-up there is no earlier config to go back to.
            active = _ActiveChange(change, claim, target, target.launch_specs.keys())
            device = target.plan.devices[0].device
            if device.kind == "cpu" and not device.virtual:
                log.warning("No GPU is visible, so gpuloom serves on the CPU.")
        else:
            # A model that had already failed, and that a save left alone, must not block the save.
            failed = {*before.desired.failures, *(older.may_fail if older else ())} if change.file else ()
            retried = {key for key in failed if target.desired.has_same_settings(before.desired, key)}
            active = _ActiveChange(change, claim, self._rolled_back(older) if older else before, retried)
        if older:
            older.task.cancel()
            await asyncio.wait([older.task])
            self._active.remove(older)
            self._lock.notify_all()
        self._log_warnings(target, claim)
        self._active.append(active)
        transition = self._head_for(target, active, active.may_fail, change.skip_queue)
        active.task = self.spawn(self._carry_out(active, transition))
        return active

    async def _carry_out(self, active: _ActiveChange, transition: Transition) -> None:
        try:
            failures = await transition.run()
        except Exception:
            async with self._lock:
                rollback = self._head_for(self._rolled_back(active), active, active.claim.keys)
            try:
                failures = await rollback.run()
            except Exception as error:  # Its claim must still end, or these models could never change again.
                log.exception("A rollback failed unexpectedly.")
                failures = {
                    key: f"{key}: {error}" for key in self.current.launch_specs.keys() & active.claim.keys
                }
            await self._end(active, failures)
            raise
        for key in active.claim.keys & self.current.launch_specs.keys() - failures.keys():
            self.failed_loads.pop(key, None)
        await self._end(active, failures)

    def _rolled_back(self, active: _ActiveChange) -> TargetState:
        return self.current.reverted(active.fallback, active.claim.keys, bool(active.change.file))

    def _head_for(
        self, target: TargetState, active: _ActiveChange, may_fail: Collection[str], skip_queue: bool = False
    ) -> Transition:
        """Makes a target current, and returns the transition that takes the claimed models there."""

        def drain_timeout_s(key: str) -> float:
            is_skipped = skip_queue or key in active.skipped_drains
            return 0 if is_skipped else self.settings.config.limits.drain_timeout_s

        self.current = target
        self.registry.knows_tasks = True
        self._publish()
        return Transition(
            target, active.claim.keys, self.registry, self._memory, self._launcher, may_fail, drain_timeout_s
        )

    async def _end(self, active: _ActiveChange, failures: dict[str, str]) -> None:
        async with self._lock:
            self._active.remove(active)
            if failures:
                self.current = self.current.with_failures(failures)
            self._publish()
            self.registry.started |= bool(active.change.file)
            self._lock.notify_all()

    def _publish(self) -> None:
        """Gives the registry the current target's names, and brings the unclaimed entries up to date."""
        claimed = {key for active in self._active for key in active.claim.keys}
        self.registry.admission = self._admission()
        publish(self.current, claimed, self.registry)

    def _admission(self) -> Admission:
        config, settings = self.current.desired.loaded.config, self.settings.config
        dummy_names = config.model.dummy_model_names if config.model.use_dummy_models else ()
        return Admission(
            not config.has_models_list, dummy_names, settings.limits, settings.network.share_prefix_cache
        )

    def _log_warnings(self, target: TargetState, claim: Claim) -> None:
        """Logs those that are new. The reloader logs the config's own."""
        known = self.current.desired.warnings if self.registry.started else ()
        warnings = [own for own in target.desired.warnings if own not in (*known, *self.settings.warnings)]
        for key, launch_spec in target.language_models.items():
            if key in claim.keys and key not in self.current.launch_specs:
                warnings += (*launch_spec.model.warnings, *launch_spec.plan.warnings)
        for warning in warnings:
            log.warning("%s", warning)

    def _on_valid(self, change: Change) -> None:
        """A valid save's server settings wait for no model, and older saves need no longer be accepted."""
        if change.file:
            self._apply_settings(change.file, "The config changes")
            self._settings_source = change.file
            while self._unaccepted_saves[0] is not asyncio.current_task():
                self._unaccepted_saves.pop(0).cancel()

    def _apply_settings(self, loaded: LoadedConfig, heading: str) -> None:
        self.on_config(loaded)
        if lines := describe_changes(self.settings.config, loaded.config):
            log.info("%s:\n  %s", heading, "\n  ".join(lines))
        self.settings = loaded
        self.registry.admission = self._admission()

    def _withdraw_settings(self, reason: str) -> None:
        """Returns to the last good config, after a valid save has failed."""
        desired, network = self.current.desired, self.settings.config.network
        if desired.awaited:  # The save had cancelled the start-up.
            self.current = self.current.with_failures({key: f"{key}: {reason}" for key in desired.awaited})
            self._publish()
            self.registry.started = True
        self._settings_source = good = desired.loaded
        if not network.disable_auth:  # A model's failure must not let in those whom the save shut out.
            good = replace(good, config=good.config.model_copy(update={"network": network}))
        self._apply_settings(good, "The config is rolled back")

    def _load_on_demand(self, name: str) -> asyncio.Task[None]:
        """All the requests that wait for a model share one load."""

        def edit(desired: DesiredState) -> DesiredState:
            return desired.with_running(name) if name in desired.deferred else desired

        async def load() -> None:
            try:
                with self.recording_failure(name):
                    await self.apply(Change(edit, key=name))
            except RefusedChangeError as error:
                log.error("%s could not be loaded on demand: %s", name, error)
                raise
            finally:
                del self._on_demand_loads[name]

        if name not in self._on_demand_loads:
            self._on_demand_loads[name] = self.spawn(load())
        return self._on_demand_loads[name]

    async def _unload_idle_models(self) -> None:
        unloads: dict[str, asyncio.Task[None]] = {}
        while True:
            await asyncio.sleep(_IDLE_CHECK_S)
            unloads = {key: task for key, task in unloads.items() if not task.done()}
            for entry in self.registry.listed_entries():
                if entry.is_busy or not entry.is_serving:
                    entry.last_used_s = time.monotonic()
                elif entry.is_idle and entry.key in self.current.launch_specs and entry.key not in unloads:
                    unloads[entry.key] = self.spawn(self._unload_if_idle(entry))

    async def _unload_if_idle(self, entry: ModelEntry) -> None:
        def edit(desired: DesiredState) -> DesiredState:
            # It may have been used, or unloaded, while this change waited for another.
            is_idle = entry.is_idle and entry.key in desired.running
            return desired.with_deferred([entry.key]) if is_idle else desired

        log.info("Unused for idle_unload_s: %s.", entry.id)
        try:
            await self.apply(Change(edit))
        except RefusedChangeError as error:
            log.error("%s could not be unloaded: %s", entry.id, error)
            entry.last_used_s = time.monotonic()

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and not isinstance(error := task.exception(), GpuloomError | None):
            log.error("A change failed unexpectedly.", exc_info=error)
