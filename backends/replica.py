"""One copy of a model: its workers, the sequences that they have in hand, and their restart."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from backends.bottleneck.history import History, Sample
from backends.errors import UnmetRulesError, WorkerError
from backends.generation import Ticket
from backends.launch import Blueprint, Launch
from backends.requests import EngineStats
from backends.totals import ModelTotals
from backends.workers.crew import Crew
from backends.workers.messages import Cancel, Order, Stage, StepReport, Submit
from backends.workers.restarts import keep_running
from loaders.planning.plan import ReplicaPlan

log = logging.getLogger(__name__)


class Replica:
    """`on_change` is called when it goes up or down, with the sequences that it could not begin."""

    def __init__(
        self,
        blueprint: Callable[[], Blueprint],
        index: int,
        on_change: Callable[[list[Ticket]], None],
        totals: ModelTotals,
    ) -> None:
        self.index = index
        self.plan = blueprint().plan.replicas[index]
        self.up = False  # its workers are ready
        self.open = False  # it is to be given new requests
        self.recovering = False  # it went down, and no restart has failed since
        self.error: str | None = None
        self.stats = EngineStats()
        self.history = History(self._sample)
        self.served_sequences = 0
        self.restarts = 0
        self._blueprint = blueprint
        self._on_change = on_change
        self._totals = totals
        self._counted = EngineStats()  # as far as they are in the totals; each engine counts from 0
        self._sequence_ids = count()
        self._tickets: dict[int, Ticket] = {}
        self._resizing = False
        self._supervisor: asyncio.Task[None] | None = None
        self.launch = self._new_launch()

    @property
    def name(self) -> str:
        plan = self._blueprint().plan
        return plan.id + (f", replica {self.index}" if len(plan.replicas) > 1 else "")

    @property
    def load(self) -> int:
        return len(self._tickets)

    @property
    def loaded_share(self) -> float:
        """Of its weights."""
        read_bytes = 0
        for worker, shard in zip(self.launch.crew.workers, self.plan.shards, strict=False):
            if worker.heartbeat.stage == Stage.WEIGHT_READING:
                read_bytes += worker.heartbeat.done
            elif worker.heartbeat.stage > Stage.WEIGHT_READING:
                read_bytes += shard.weights_bytes
        return read_bytes / sum(shard.weights_bytes for shard in self.plan.shards)

    async def start(self) -> None:
        await self.launch.run()
        self.up = True
        self._supervisor = asyncio.create_task(
            keep_running(lambda: self.name, self._wait_for_failure, self._shut_down, self._restart)
        )

    async def stop(self, reason: str) -> None:
        """Returns once its memory is back."""
        if self._supervisor:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        self.open = self.recovering = False
        self._go_down(reason)
        await self.launch.close()

    async def resize_cache(self, plan: ReplicaPlan) -> None:
        """Also takes up the blueprint's adapters. If they differ, drain it first: what still runs fails."""
        self.plan = plan
        if not self.up:
            return  # its restart sees to it
        self._resizing = True
        try:
            await self.launch.resize_cache(plan, self._blueprint().plan.architecture.adapters)
        except WorkerError:
            await self.launch.close()  # the supervisor reports it, and restarts to the new plan
        finally:
            self._resizing = False
            self.history.clear()

    def submit(self, tickets: Sequence[Ticket]) -> None:
        if not self._tickets:
            self.history.wake(time.monotonic())
        numbered = []
        for ticket in tickets:
            request, room = ticket.request, self.launch.cache_tokens
            if len(request.prompt) + request.max_tokens > room:
                ticket.fail(f"{self.name} has restarted with a cache of only {room} tokens.")
                continue
            sequence_id = next(self._sequence_ids)
            self._tickets[sequence_id] = ticket
            ticket.tries += 1
            ticket.generation.track(ticket.place, partial(self._cancel, sequence_id))
            numbered.append((sequence_id, request))
        self.served_sequences += len(numbered)
        self._tell_leader(Submit(numbered))

    def _new_launch(self) -> Launch:
        def new_crew() -> Crew:
            return Crew(
                lambda: self._blueprint().hardware,
                self._deliver,
                lambda: bool(self._tickets) or self._resizing or not self.up,
            )

        return Launch(self._blueprint(), self.plan, self.name, new_crew)

    def _sample(self) -> Sample:
        times = tuple(worker.heartbeat.times for worker in self.launch.crew.workers)
        return Sample(time.monotonic(), time.thread_time(), self.stats, times)

    def _cancel(self, sequence_id: int) -> None:
        if self._tickets.pop(sequence_id, None):
            self._tell_leader(Cancel(sequence_id))

    def _tell_leader(self, order: Order) -> None:
        if workers := self.launch.crew.workers:
            workers[self.plan.leader_rank].send(order)

    def _deliver(self, report: StepReport) -> None:
        totals, before, self._counted = self._totals, self._counted, report.stats
        totals.preemptions += report.stats.preemptions - before.preemptions
        totals.drafted_tokens += report.stats.drafted_tokens - before.drafted_tokens
        totals.accepted_tokens += report.stats.accepted_tokens - before.accepted_tokens
        self.stats = report.stats
        self.history.note(time.monotonic())
        for output in report.outputs:
            # A sequence that we cancelled may have a step or two still under way.
            if ticket := self._tickets.get(output.sequence_id):
                if output.finish_reason:
                    del self._tickets[output.sequence_id]
                ticket.started = True
                ticket.generation.deliver(ticket.place, output)
        for sequence_id, reason, by_own_rules in report.failures:
            if (ticket := self._tickets.pop(sequence_id, None)) and by_own_rules:
                ticket.generation.fail(UnmetRulesError(reason))
            elif ticket:
                log.warning("%s: %s", self.name, reason)
                ticket.fail(reason)

    async def _wait_for_failure(self) -> WorkerError:
        return await asyncio.shield(self.launch.crew.failure)

    async def _shut_down(self, reason: str, was_up: bool) -> None:
        self.recovering, self.error = was_up, reason
        self._go_down(reason)
        await self.launch.close()

    async def _restart(self) -> None:
        self.restarts += 1
        self._totals.restarts += 1
        self._counted = EngineStats()
        self.launch, launched = self._new_launch(), self.plan
        await self.launch.run()
        while launched is not self.plan:
            launched = self.plan
            await self.launch.resize_cache(launched, self._blueprint().plan.architecture.adapters)
        self.up, self.recovering, self.error = True, False, None
        self.stats = EngineStats()
        self.history.clear()
        self._on_change([])

    def _go_down(self, reason: str) -> None:
        self.up = False
        self.stats = EngineStats()
        tickets, self._tickets = list(self._tickets.values()), {}
        for ticket in tickets:
            if not ticket.may_be_retried:
                ticket.fail(reason)
        self._on_change([ticket for ticket in tickets if ticket.may_be_retried])
