"""Takes a change to the target that it leads to: reads, downloads and plans. Nothing that runs is touched."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

from anyio import to_thread

from backends.serving.registry import ModelRegistry
from daemon.config.load import LoadedConfig
from daemon.reconciler.desired_state import DesiredState
from daemon.reconciler.devices import MemoryAccounting
from daemon.reconciler.missing_folders import set_aside_missing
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
    target_without_devices,
)
from loaders.devices.inventory import read_inventory
from loaders.errors import GpuloomError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Change:
    edit: Callable[[DesiredState], DesiredState]  # runs in a thread, and again if the change has to wait
    file: LoadedConfig | None = None  # for a save, which rereads all models and retries those that failed
    skip_queue: bool = False  # end running requests instead of draining them
    reread: tuple[str, ...] = ()  # the keys of models whose files are read again
    key: str | None = None  # of a model whose earlier change it waits for, even if the edit alters nothing
    if_revision: str | None = None  # it is refused once the current target has another

    @classmethod
    def reload(cls, loaded: LoadedConfig) -> Self:
        return cls(lambda desired: desired.with_file(loaded), loaded)

    @property
    def named_keys(self) -> tuple[str, ...]:
        return (*self.reread, self.key) if self.key else self.reread


class Preparer:
    def __init__(self, registry: ModelRegistry, memory: MemoryAccounting) -> None:
        self._registry = registry
        self._memory = memory

    async def needs_downloads(self, change: Change, current: TargetState) -> bool:
        return await _in_thread(lambda: needs_downloads(change.edit(current.desired)))

    async def prepare(
        self, change: Change, current: TargetState, before_download: Callable[[], None] = lambda: None
    ) -> TargetState:
        """It may skip a config's optional parts. `before_download` is called once the models would fit."""
        try:
            return await self._prepare(change, current, before_download)
        except GpuloomError:
            if (file := change.file) is None:
                raise
            skippable = optional_parts(file.config)
            if self._registry.started:
                skippable = skippable_parts(file.config, current.desired.loaded)
            if not skippable:
                raise
        return await prepare_without_some(
            file, skippable, lambda less: self._prepare(Change.reload(less), current, before_download)
        )

    async def avoid_devices(
        self, target: TargetState, indices: Collection[int], current: TargetState
    ) -> TargetState | None:
        observed = await self.observe(target.desired, current)
        return await _in_thread(partial(target_without_devices, target, indices, observed))

    async def observe(self, desired: DesiredState, current: TargetState) -> ObservedState:
        hardware, free_bytes = desired.loaded.config.hardware, self._memory.free_bytes_reader()
        read_host = self._memory.host_reader()
        devices = await _in_thread(partial(read_inventory, hardware, free_bytes=free_bytes))
        host = await _in_thread(read_host)
        entries = sorted(
            self._registry.listed_entries(), key=lambda entry: (entry.is_busy, entry.last_used_s)
        )
        wanted = desired.running
        evictable = [
            name
            for name in (entry.id for entry in entries)
            if name in current.launch_specs
            and name in wanted
            and desired.models[name].load == "on_demand"
            and desired.admin_loads.get(name) == current.desired.admin_loads.get(name)
        ]
        return ObservedState(current, devices, host, evictable)

    async def _prepare(
        self, change: Change, current: TargetState, before_download: Callable[[], None]
    ) -> TargetState:
        desired, reread = await _in_thread(partial(change.edit, current.desired)), set(change.reread)
        if change.file:
            desired, unreadable = await _in_thread(partial(set_aside_missing, desired, current))
            reread = desired.all_models.keys() - unreadable
        desired = await _in_thread(partial(read_tasks, desired, reread))
        # Requests that came early need not wait for downloads to learn the tasks.
        if not self._registry.knows_tasks:
            self._registry.knows_tasks = True
            self._registry.set_models(current.desired.all_models, desired.tasks)
        if await _in_thread(partial(needs_downloads, desired)):
            observed = await self.observe(desired, current)
            await _in_thread(partial(check_before_downloading, desired, reread, observed))
            before_download()
        read = await _in_thread(partial(read_models, desired, current, reread))
        observed = await self.observe(desired, current)
        target = await _in_thread(partial(make_target, desired, read, observed))
        await _in_thread(partial(check_deferred_models, target, reread, observed))
        return target


async def _in_thread(work: Callable[[], Result]) -> Result:
    return await to_thread.run_sync(work, abandon_on_cancel=True)
