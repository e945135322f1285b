"""From whatever runs to a target, replica by replica.

One rule gives every kind of swap: a new replica starts as soon as the ledger has room for it, and an old
one is drained only when it stands in the way, or at the end. Going back is one more transition.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from copy import copy
from typing import NamedTuple

from backends.errors import WorkerError
from backends.launch import Blueprint
from backends.model_entry import ModelEntry
from backends.registry import ModelRegistry
from backends.replica import Replica
from backends.served_model import ServedModel
from backends.workers.messages import Stage
from daemon.live.embedder_change import EmbedderChange
from daemon.live.ledger import Ledger
from daemon.live.likeness import can_become, same_adapters, same_workers
from daemon.live.target import Goal, Target
from daemon.live.together import all_or_none, to_the_end
from loaders.planning.plan import ReplicaPlan, identity
from loaders.planning.report import draw_plan

_PROGRESS_INTERVAL_S = 5

log = logging.getLogger(__name__)


class _Arrival(NamedTuple):
    model: ServedModel
    place: int
    plan: ReplicaPlan


class Transition:
    """If it fails or is cancelled, it leaves every replica either running or gone."""

    def __init__(
        self,
        registry: ModelRegistry,
        ledger: Ledger,
        target: Target,
        embedder: EmbedderChange,
        may_fail: Collection[str],
        drain_timeout_s: float,
    ) -> None:
        self._registry = registry
        self._ledger = ledger
        self._target = target
        self._embedder = embedder
        self._may_fail = may_fail
        self._drain_timeout_s = drain_timeout_s
        self._arriving: list[_Arrival] = []
        self._leaving: dict[Replica, ServedModel] = {}
        self._resizing: dict[Replica, ReplicaPlan] = {}
        self._adapting: dict[ServedModel, dict[Replica, ReplicaPlan]] = {}
        self._failures: dict[str, str] = {}

    async def run(self) -> dict[str, str]:
        """Returns the errors of the models that `may_fail` and did. Another's is raised."""
        self._compare()
        if self._arriving or self._resizing or self._adapting or self._embedder.arriving:
            log.info("The plan:\n%s", draw_plan(self._target.plan))
        await self._resize(shrinking=True)
        if self._embedder.leaving and not self._has_room_for_all():
            await self._embedder.retire()
        # Those that give memory back go first.
        for model in sorted(self._adapting, key=self._most_growth):
            await self._change_adapters(model)
        if not self._leaving or self._has_room_for_all():
            await all_or_none([self._start_arrivals(), self._embedder.start()])
        await self._start_arrivals()
        await self._retire(list(self._leaving))
        await self._embedder.start()
        await self._embedder.retire()
        await self._resize(shrinking=False)
        return self._failures

    async def _start_arrivals(self) -> None:
        while self._arriving:
            startable: list[_Arrival] = []
            for arrival in self._arriving:
                plans = [each.plan for each in (*startable, arrival)]
                if not self._in_the_way(arrival) or self._has_room(plans):
                    startable.append(arrival)
            if startable:
                await self._start(startable)
            else:
                await self._retire(min(map(self._in_the_way, self._arriving), key=len))

    def _compare(self) -> None:
        """Applies what changes in place, and notes the rest."""
        entries = {entry.id: entry for entry in self._registry.entries()}
        for name, settings in self._target.wishes.models.items():
            entries.setdefault(name, self._registry.new_entry(settings)).settings = settings
        for name, entry in entries.items():
            self._leaving |= {replica: model for model in entry.versions for replica in model.replicas}
            if goal := self._target.goals.get(name):
                self._match(entry, goal)
        arriving = {arrival.model.id for arrival in self._arriving}
        for name, entry in entries.items():
            entry.leaving = name not in self._target.goals and bool(entry.replicas or entry.leaving)
            entry.dormant |= name in self._target.wishes.dormant  # it is on offer while it drains, too
            # Should the newcomer fail, the model that made way for it comes back.
            entry.expected = name in arriving or (entry.leaving and bool(arriving))
            entry.expected |= any(model in self._adapting for model in entry.versions)
        self._registry.set_entries(list(entries.values()))

    def _match(self, entry: ModelEntry, goal: Goal) -> None:
        wanted = goal.blueprint
        model = next((each for each in entry.versions if _can_serve(each, wanted)), None)
        model = model or ServedModel(wanted, goal.files.text, self._registry.announce, entry.totals)
        if same_adapters(model.blueprint, wanted):
            model.blueprint, model.text = wanted, goal.files.text
        else:
            self._adapting[model] = {}
        entry.versions = [*(other for other in entry.versions if other is not model), model]
        for place, plan in enumerate(wanted.plan.replicas):
            replica = next((each for each in model.replicas if can_become(each, plan)), None)
            if replica is None:
                self._arriving.append(_Arrival(model, place, plan))
                continue
            del self._leaving[replica]
            replica.index, replica.open = place, True
            if model in self._adapting:
                self._adapting[model][replica] = plan
            elif replica.plan.cache_tokens != plan.cache_tokens:
                self._resizing[replica] = plan
        for replica in model.replicas if model in self._adapting else ():
            replica.open = False  # newcomers are meant for the new adapters

    def _has_room_for_all(self) -> bool:
        """Whether the whole change fits beside what leaves."""
        plan = self._target.plan
        adapted = {replica: own for replicas in self._adapting.values() for replica, own in replicas.items()}
        if self._strangers() or self._embedder.leaves_a_stranger:
            return False
        newcomers = [*(arrival.plan for arrival in self._arriving), *adapted.values()]
        return self._ledger.has_room(newcomers, plan, self._embedder.arriving, replaced=adapted)

    def _most_growth(self, model: ServedModel) -> int:
        return max(max(_growth(replica, plan)) for replica, plan in self._adapting[model].items())

    async def _change_adapters(self, model: ServedModel) -> None:
        """Requests that were let in end under the adapters that they began with."""
        plans, goal = self._adapting[model], self._target.goals[model.id]
        devices = {index for plan in plans.values() for index in plan.device_indices}
        if self._ledger.has_room(plans.values(), self._target.plan, replaced=plans):
            devices.clear()
        in_the_way = [
            replica
            for replica, owner in self._leaving.items()
            if owner is model or devices & replica.plan.device_indices
        ]
        if in_the_way:
            await self._retire(in_the_way)
        with suppress(TimeoutError):
            await asyncio.wait_for(all_or_none(map(model.drain, plans)), self._drain_timeout_s)

        async def take_up(replica: Replica, plan: ReplicaPlan) -> None:
            model.blueprint, model.text = goal.blueprint, goal.files.text
            # By a new object, a replica that is restarting sees that it has something to take up.
            await replica.resize_cache(copy(plan))

        were_up = [replica for replica in plans if replica.up]
        await to_the_end(take_up(replica, plan) for replica, plan in plans.items())
        del self._adapting[model]
        if model.id not in self._may_fail and not all(replica.up for replica in were_up):
            raise WorkerError(" ".join(model.errors))
        names = ", ".join(adapter.name for adapter in model.plan.architecture.adapters)
        log.info("%s: the adapters are now %s.", model.id, names or "none")
        self._open(plans)

    def _has_room(self, plans: list[ReplicaPlan]) -> bool:
        return not self._strangers() and self._ledger.has_room(plans, self._target.plan)

    def _strangers(self) -> list[Replica]:
        """Those on devices that were since redefined, which may overlap any of today's."""
        known = {identity(entry.device) for entry in self._target.plan.devices}
        return [
            replica
            for replica in self._leaving
            if any(identity(shard.device) not in known for shard in replica.plan.shards)
        ]

    def _in_the_way(self, arrival: _Arrival) -> list[Replica]:
        devices = arrival.plan.device_indices
        return self._strangers() or [each for each in self._leaving if devices & each.plan.device_indices]

    async def _resize(self, shrinking: bool) -> None:
        chosen = {
            replica: plan
            for replica, plan in self._resizing.items()
            if (plan.cache_tokens < replica.plan.cache_tokens) == shrinking
        }
        for replica, plan in chosen.items():
            del self._resizing[replica]
            sizes = replica.plan.cache_tokens, plan.cache_tokens
            log.info("%s: the cache goes from %d to %d tokens.", replica.name, *sizes)
        await to_the_end(replica.resize_cache(plan) for replica, plan in chosen.items())

    async def _start(self, arrivals: list[_Arrival]) -> None:
        self._arriving = [arrival for arrival in self._arriving if arrival not in arrivals]
        batches: dict[ServedModel, list[Replica]] = {}
        for model, place, _ in arrivals:
            batches.setdefault(model, []).append(model.add_replica(place))
        try:
            await all_or_none(self._start_replicas(model, batch) for model, batch in batches.items())
        finally:
            await to_the_end(
                model.remove_replica(replica, f"{model.id} was not loaded.")
                for model, batch in batches.items()
                for replica in batch
                if not (replica.up or replica.restarts or replica.recovering)
            )

    async def _start_replicas(self, model: ServedModel, batch: list[Replica]) -> None:
        started_s = time.monotonic()
        reporter = asyncio.create_task(_report_progress(model.id, batch))
        try:
            with model.totals.counting_load():
                await all_or_none(replica.start() for replica in batch)
        except WorkerError as error:
            reason = f"{model.id}: {error}"
            if model.id not in self._may_fail:
                raise WorkerError(reason) from None
            log.error("%s", reason)
            self._failures[model.id] = reason
            self._arriving = [arrival for arrival in self._arriving if arrival.model is not model]
            await to_the_end(model.remove_replica(replica, reason) for replica in model.replicas)
            entry = self._registry.find(model.id)
            entry.expected, entry.load_error = False, reason
            self._registry.announce()
            return
        finally:
            reporter.cancel()
        name = batch[0].name if len(batch) == 1 else model.id
        log.info("%s is ready after %.1f s.", name, time.monotonic() - started_s)
        if model.max_seq_len < model.plan.limits.max_seq_len:
            log.warning("%s: max_seq_len is lowered to the trimmed cache, %d.", name, model.max_seq_len)
        if not self._leaving:
            self._open(batch)

    def _open(self, replicas: Iterable[Replica]) -> None:
        for replica in replicas:
            replica.open = True
        self._registry.announce()

    async def _retire(self, replicas: list[Replica]) -> None:
        """The newcomers take over in the same instant, so that clients go from old to new and not back."""
        for replica in replicas:
            replica.open = False
        models = (model for entry in self._registry.entries() for model in entry.versions)
        everyone = (replica for model in models if model not in self._adapting for replica in model.replicas)
        self._open(replica for replica in everyone if replica not in self._leaving)
        await all_or_none(self._drain_and_stop(replica, self._leaving.pop(replica)) for replica in replicas)

    async def _drain_and_stop(self, replica: Replica, model: ServedModel) -> None:
        reason = f"{model.id} was unloaded before this request ended"
        reason += " (limits.drain_timeout_s)." if self._drain_timeout_s else "."
        try:
            await asyncio.wait_for(model.drain(replica), self._drain_timeout_s)
        except TimeoutError:
            if replica.load:
                log.warning("%s is stopped with %d sequences unfinished.", replica.name, replica.load)
        await to_the_end([model.remove_replica(replica, reason)])
        log.info("%s on devices %s is unloaded.", model.id, sorted(replica.plan.device_indices))


def _can_serve(model: ServedModel, wanted: Blueprint) -> bool:
    """Other adapters are worth taking up only in workers that stay."""
    stays = any(can_become(replica, plan) for replica in model.replicas for plan in wanted.plan.replicas)
    return same_workers(model.blueprint, wanted) and (stays or same_adapters(model.blueprint, wanted))


def _growth(replica: Replica, plan: ReplicaPlan) -> list[int]:
    """In bytes, for each shard."""
    return [
        new.planned_bytes - old.planned_bytes
        for old, new in zip(replica.plan.shards, plan.shards, strict=True)
    ]


async def _report_progress(model_id: str, replicas: list[Replica]) -> None:
    while True:
        await asyncio.sleep(_PROGRESS_INTERVAL_S)
        parts = []
        for replica in replicas:
            for worker in replica.launch.crew.workers:
                stage = worker.heartbeat.stage
                share = f" {replica.loaded_share:.0%}" if stage == Stage.WEIGHT_READING else ""
                if stage != Stage.SERVING:
                    parts.append(f"{stage}{share} on device {worker.device.index}")
        log.info("%s is loading: %s.", model_id, ", ".join(parts) or "changing route")
