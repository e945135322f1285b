"""Moves some models to a target, replica by replica. `diff` has decided which replicas stay.

One rule gives every kind of swap: a new replica starts as soon as there is memory for it, and an old one is
drained only when it is in the way, or at the end. A rollback is one more transition.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple

from backends.errors import WorkerError
from backends.protocol.messages import WorkerPhase
from backends.serving.encoder_model import ServedEncoder
from backends.serving.entry import ModelEntry, PendingChange
from backends.serving.language_model import ServedModel
from backends.serving.launch_spec import LaunchSpec, find_changed_files
from backends.serving.launcher import Launcher
from backends.serving.model import ModelVersion
from backends.serving.registry import ModelRegistry
from backends.serving.replica import Replica, ReplicaState, Traffic
from daemon.reconciler.devices import MemoryAccounting
from daemon.reconciler.diff import diff_model
from daemon.reconciler.target import TargetState
from loaders.planner.explain.report import draw_plan
from loaders.planner.plan import ReplicaPlan

_Version = ModelVersion[Any, Any]
_Replica = Replica[Any]

_PROGRESS_INTERVAL_S = 5
_DRAIN_CHECK_S = 0.05

log = logging.getLogger(__name__)


class _NewReplica(NamedTuple):
    version: _Version
    plan_index: int
    plan: ReplicaPlan
    begun: _Replica | None = None  # by a transition that this one took over from


class Transition:
    """If it fails, it leaves every replica running or stopped. If it is cancelled, they go on starting.

    It touches only the models with `keys`. `drain_timeout_s` takes a key, and its answer may change.
    """

    def __init__(
        self,
        target: TargetState,
        keys: Collection[str],
        registry: ModelRegistry,
        memory: MemoryAccounting,
        launcher: Launcher,
        may_fail: Collection[str],
        drain_timeout_s: Callable[[str], float],
    ) -> None:
        self._target = target
        self._registry = registry
        self._memory = memory
        self._launcher = launcher
        self._may_fail = may_fail
        self._drain_timeout_s = drain_timeout_s
        self._entries = {key: entry for key, entry in registry.all_entries().items() if key in keys}
        self._keys: dict[_Version, str] = {}  # of the versions that the target runs
        self._to_start: list[_NewReplica] = []
        self._to_stop: dict[_Replica, _Version] = {}
        self._to_resize: dict[_Replica, ReplicaPlan] = {}
        self._to_change_adapters: dict[_Version, dict[_Replica, ReplicaPlan]] = {}
        self._failures: dict[str, str] = {}
        self._find_steps()

    async def run(self) -> dict[str, str]:
        """Returns, by key, the errors of the models in `may_fail`. Any other model's error is raised."""
        abandoned = [old for old in self._to_stop if old.state is ReplicaState.STARTING]
        await _uninterrupted(_abandon(replica, self._to_stop.pop(replica)) for replica in abandoned)
        # A model whose files have changed could not be started again, so it must not be drained for a move.
        for version in {new.version for new in self._to_start}:
            problem = await find_changed_files(version.launch_spec)
            if problem and self._keys[version] not in self._may_fail:
                raise WorkerError(f"{version.id}: {problem}")
        if self._to_start or self._to_resize or self._to_change_adapters:
            log.info("The plan:\n%s", draw_plan(self._target.plan))
        # Steps that free memory come before those that take it.
        await self._resize_caches(shrinking=True)
        for version in sorted(self._to_change_adapters, key=self._max_growth_bytes):
            await self._change_adapters(version)
        while self._to_start:
            if startable := self._startable():
                await self._start(startable)
            else:
                await self._stop(min(map(self._in_the_way, self._to_start), key=len))
        await self._stop(list(self._to_stop))
        await self._resize_caches(shrinking=False)
        return self._failures

    def _find_steps(self) -> None:
        """Applies what changes in place, and tells each entry what will happen to it."""
        target, entries = self._target, self._entries
        for key, entry in entries.items():
            self._to_stop |= {replica: version for version in entry.versions for replica in version.replicas}
            if key in target.launch_specs:
                self._find_model_steps(key, entry)
        starting = {new.version for new in self._to_start}
        loading = {self._keys[version] for version in (*starting, *self._to_change_adapters)}
        for key, entry in entries.items():
            entry.deferred |= key in target.desired.deferred  # so that it stays available while it drains
            entry.load_error = target.desired.failures.get(key, entry.load_error)
            has_replicas = any(version.replicas for version in entry.versions)
            if key in target.launch_specs or not (has_replicas or entry.is_unloading):
                entry.change = PendingChange.LOADING if key in loading else PendingChange.NONE
            elif any(new.task == old.task for new in starting for old in entry.versions):
                entry.change = PendingChange.REPLACING
            else:
                entry.change = PendingChange.UNLOADING
        self._registry.notify()

    def _find_model_steps(self, key: str, entry: ModelEntry) -> None:
        wanted = self._target.launch_specs[key]
        version, kept = diff_model(entry.versions, wanted)
        if version is None:
            version_type: type[_Version] = ServedModel if isinstance(wanted, LaunchSpec) else ServedEncoder
            version = version_type(wanted, self._launcher, entry.totals, self._registry.notify)
        self._keys[version] = key
        entry.versions = [*(other for other in entry.versions if other is not version), version]
        for index, plan in enumerate(wanted.plan.replicas):
            if (replica := kept.get(index)) is None:
                self._to_start.append(_NewReplica(version, index, plan))
                continue
            del self._to_stop[replica]
            replica.index = index
            if replica.state is ReplicaState.STARTING:
                self._to_start.append(_NewReplica(version, index, plan, replica))
            else:
                replica.traffic = Traffic.ACTIVE
        plans = {replica: wanted.plan.replicas[index] for index, replica in kept.items()}
        if version.launch_spec.adapters == wanted.adapters:
            version.launch_spec = wanted
            self._to_resize |= {
                replica: plan
                for replica, plan in plans.items()
                if plan.cache_tokens != replica.plan.cache_tokens
            }
        else:
            self._to_change_adapters[version] = plans
            self._set_traffic(version.replicas, Traffic.DRAINING)  # new requests wait for the new adapters

    async def _resize_caches(self, shrinking: bool) -> None:
        plans = {
            replica: plan
            for replica, plan in self._to_resize.items()
            if (plan.cache_tokens < replica.plan.cache_tokens) == shrinking
        }
        for replica, plan in plans.items():
            del self._to_resize[replica]
            sizes = replica.plan.cache_tokens, plan.cache_tokens
            log.info("%s: the KV cache goes from %d to %d tokens.", replica.name, *sizes)
        await _uninterrupted(replica.resize_cache(plan) for replica, plan in plans.items())

    def _max_growth_bytes(self, version: _Version) -> int:
        return max(
            new.planned_bytes - old.planned_bytes
            for replica, plan in self._to_change_adapters[version].items()
            for old, new in zip(replica.plan.shards, plan.shards, strict=True)
        )

    async def _change_adapters(self, version: _Version) -> None:
        """Requests that were already accepted finish with the LoRA adapters that they began with."""
        key, plans = self._keys[version], self._to_change_adapters[version]
        crowded = {index for plan in plans.values() for index in plan.device_indices}
        if self._memory.fits(plans.values(), self._target.plan, replaced=plans):
            crowded.clear()
        await self._stop(
            [
                old
                for old, owner in self._to_stop.items()
                if owner is version or crowded & old.plan.device_indices
            ]
        )
        await _all_or_none(self._drain(replica, version) for replica in plans)

        were_ready = [replica for replica in plans if replica.is_ready]
        version.launch_spec = wanted = self._target.launch_specs[key]
        # A replica that is restarting notices the change by the plan's identity, hence the copy.
        await _uninterrupted(replica.resize_cache(copy(plan)) for replica, plan in plans.items())
        del self._to_change_adapters[version]
        if key not in self._may_fail and not all(replica.is_ready for replica in were_ready):
            raise WorkerError(" ".join(version.errors))
        names = ", ".join(adapter.name for adapter in wanted.adapters)
        log.info("%s: the LoRA adapters are now %s.", version.id, names or "none")
        self._set_traffic(plans, Traffic.ACTIVE)

    def _startable(self) -> list[_NewReplica]:
        startable: list[_NewReplica] = []
        for new in self._to_start:
            plans = [other.plan for other in (*startable, new) if not other.begun]
            fits = not self._on_redefined_devices() and self._memory.fits(plans, self._target.plan)
            if new.begun or fits or not self._in_the_way(new):
                startable.append(new)
        return startable

    def _in_the_way(self, new: _NewReplica) -> list[_Replica]:
        """Replicas make room on the host one at a time, so that the others go on serving."""
        sharing = [old for old in self._to_stop if new.plan.device_indices & old.plan.device_indices]
        on_host = [old for old in self._to_stop if new.plan.memory_indices & old.plan.memory_indices]
        return self._on_redefined_devices() or sharing or on_host[:1]

    def _on_redefined_devices(self) -> list[_Replica]:
        """The old replicas on devices that the target no longer has, and that may overlap any that it has."""
        has_device = self._target.plan.has_device
        return [
            old for old in self._to_stop if not all(has_device(shard.device) for shard in old.plan.shards)
        ]

    async def _start(self, startable: list[_NewReplica]) -> None:
        self._to_start = [new for new in self._to_start if new not in startable]
        batches: dict[_Version, list[_Replica]] = {}
        for version, index, _, begun in startable:
            batches.setdefault(version, []).append(begun or version.add_replica(index))
        try:
            await _all_or_none(self._start_batch(version, batch) for version, batch in batches.items())
        except Exception:
            await _uninterrupted(
                _abandon(replica, version)
                for version, batch in batches.items()
                for replica in batch
                if replica.state is ReplicaState.STARTING
            )
            raise

    async def _start_batch(self, version: _Version, batch: list[_Replica]) -> None:
        started_s, key = time.monotonic(), self._keys[version]
        reporter = asyncio.create_task(_log_progress(version.id, batch))
        try:
            with version.totals.counting_load():
                await _all_or_none(replica.start() for replica in batch)
        except (WorkerError, OSError) as error:  # the host may be short of descriptors or disk
            reason = f"{version.id}: {error}"
            if key not in self._may_fail:
                raise WorkerError(reason) from None
            log.error("%s", reason)
            self._failures[key] = reason
            self._to_start = [new for new in self._to_start if new.version is not version]
            await _uninterrupted(version.remove_replica(replica, reason) for replica in version.replicas)
            entry = self._entries[key]
            entry.change, entry.load_error = PendingChange.NONE, reason
            self._registry.notify()
            return
        finally:
            reporter.cancel()
        name = batch[0].name if len(batch) == 1 else version.id
        log.info("%s is ready after %.1f s.", name, time.monotonic() - started_s)
        if isinstance(version, ServedModel) and version.max_seq_len < version.plan.limits.max_seq_len:
            log.warning("%s: max_seq_len is lowered to the trimmed KV cache, %d.", name, version.max_seq_len)
        if not any(old.is_active and owner.task == version.task for old, owner in self._to_stop.items()):
            self._set_traffic(batch, Traffic.ACTIVE)

    async def _stop(self, replicas: list[_Replica]) -> None:
        """Their successors take over in the same instant, so clients go from old to new and never back."""
        owners = {replica: self._to_stop.pop(replica) for replica in replicas}
        tasks = {version.task for version in owners.values()}
        self._set_traffic(replicas, Traffic.DRAINING)
        for version in self._keys:
            if version.task in tasks and version not in self._to_change_adapters:
                staying = set(version.replicas) - self._to_stop.keys() - owners.keys()
                self._set_traffic(staying, Traffic.ACTIVE)
        await _all_or_none(self._drain_and_stop(replica, version) for replica, version in owners.items())

    async def _drain_and_stop(self, replica: _Replica, version: _Version) -> None:
        await self._drain(replica, version)
        if replica.load:
            log.warning("%s is stopped with %d sequences unfinished.", replica.name, replica.load)
        reason = f"{version.id} was unloaded before this request ended"
        reason += " (limits.drain_timeout_s)." if self._drain_limit_s(version) else "."
        await _uninterrupted([version.remove_replica(replica, reason)])
        devices = " and ".join(shard.device.label for shard in replica.plan.shards)
        log.info("%s is unloaded from %s.", version.id, devices)

    async def _drain(self, replica: _Replica, version: _Version) -> None:
        started_s = time.monotonic()
        while time.monotonic() - started_s < self._drain_limit_s(version):
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_CHECK_S):
                    await version.drain(replica)
                return

    def _drain_limit_s(self, version: _Version) -> float:
        (key,) = (key for key, entry in self._entries.items() if version in entry.versions)
        return self._drain_timeout_s(key)

    def _set_traffic(self, replicas: Iterable[_Replica], traffic: Traffic) -> None:
        for replica in replicas:
            replica.traffic = traffic
        self._registry.notify()


async def _abandon(replica: _Replica, version: _Version) -> None:
    await version.remove_replica(replica, f"{version.id} was not loaded.")


async def _log_progress(model_id: str, replicas: list[_Replica]) -> None:
    while True:
        await asyncio.sleep(_PROGRESS_INTERVAL_S)
        parts = []
        for replica in replicas:
            for worker in replica.group.workers:
                phase = worker.heartbeat.phase
                percent = f" {replica.loaded_fraction:.0%}" if phase == WorkerPhase.WEIGHT_READING else ""
                if phase != WorkerPhase.SERVING:
                    parts.append(f"{phase}{percent} on {worker.device.label}")
        log.info("%s is loading: %s.", model_id, ", ".join(parts) or "trying another transport")


async def _all_or_none(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Runs these together. The first error cancels the rest, and is raised once they have ended.

    A TaskGroup would drop a cancellation that meets an error, and the cancelled change would then roll back.
    """
    if not (tasks := [asyncio.create_task(coroutine) for coroutine in work]):
        return
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for task in tasks:
            task.cancel()
        await _uninterrupted([asyncio.gather(*tasks, return_exceptions=True)])
    for task in tasks:
        if not task.cancelled():
            task.result()


async def _uninterrupted(work: Iterable[Awaitable[object]]) -> None:
    """A cancellation waits for these, since half a stop or resize would leave the memory accounting wrong."""
    together = asyncio.gather(*work)
    try:
        await asyncio.shield(together)
    except asyncio.CancelledError:
        await asyncio.wait([together])
        raise
