"""A served language model: it spreads sequences over its replicas, each of which runs an engine."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

from backends.bottleneck.history import History, Sample
from backends.errors import UnmetRulesError
from backends.generation import RequestHandle
from backends.launch import EngineLaunch
from backends.requests import EngineStats
from backends.serving.launch_spec import LaunchSpec
from backends.serving.replica import BaseReplica
from backends.workers.messages import Cancel, Order, StepReport, Submit

log = logging.getLogger(__name__)


class Replica(BaseReplica[LaunchSpec]):
    """Sends sequences to its leader worker, and delivers the outputs that come back."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.stats = EngineStats()
        self.history = History(self._sample)
        self.served_sequences = 0
        self.launch = EngineLaunch(self._launch_spec(), self.plan, self.name, self.group)
        self._counted = EngineStats()  # what the totals already include; each engine counts from 0
        self._sequence_ids = count()
        self._handles: dict[int, RequestHandle] = {}
        self._retries: list[RequestHandle] = []

    @property
    def load(self) -> int:
        return len(self._handles)

    @property
    def up(self) -> bool:
        return self.is_ready

    @property
    def open(self) -> bool:
        return self.is_active

    def submit(self, handles: Sequence[RequestHandle]) -> None:
        if not self._handles:
            self.history.wake(time.monotonic())
        requests = []
        for handle in handles:
            request, cache_tokens = handle.request, self.launch.cache_tokens
            if len(request.prompt) + request.max_tokens > cache_tokens:
                handle.fail(f"{self.name} has restarted with a cache of only {cache_tokens} tokens.")
                continue
            sequence_id = next(self._sequence_ids)
            self._handles[sequence_id] = handle
            handle.attempts += 1
            handle.generation.track(handle.index, partial(self._cancel, sequence_id))
            requests.append((sequence_id, request))
        self.served_sequences += len(requests)
        self._send_to_leader(Submit(requests))

    def take_retries(self) -> list[RequestHandle]:
        """Hands over the sequences that had produced no output when the workers went down."""
        retries, self._retries = self._retries, []
        return retries

    def _cancel(self, sequence_id: int) -> None:
        if self._handles.pop(sequence_id, None):
            self._send_to_leader(Cancel(sequence_id))

    def _send_to_leader(self, command: Order) -> None:
        if workers := self.group.workers:
            workers[self.plan.leader_rank].process.send(command)

    def _on_report(self, report: StepReport) -> None:
        totals, before, self._counted = self._totals, self._counted, report.stats
        totals.preemptions += report.stats.preemptions - before.preemptions
        totals.drafted_tokens += report.stats.drafted_tokens - before.drafted_tokens
        totals.accepted_tokens += report.stats.accepted_tokens - before.accepted_tokens
        self.stats = report.stats
        self.history.note(time.monotonic())
        for output in report.outputs:
            # A cancelled sequence may still have a step or two in flight.
            if handle := self._handles.get(output.sequence_id):
                if output.finish_reason:
                    del self._handles[output.sequence_id]
                handle.started = True
                handle.generation.deliver(handle.index, output)
        for sequence_id, reason, unsatisfiable in report.failures:
            if (handle := self._handles.pop(sequence_id, None)) and unsatisfiable:
                handle.generation.fail(UnmetRulesError(reason))
            elif handle:
                log.warning("%s: %s", self.name, reason)
                handle.fail(reason)

    def _sample(self) -> Sample:
        times = tuple(worker.heartbeat.times for worker in self.group.workers)
        return Sample(time.monotonic(), time.thread_time(), self.stats, times)

    async def _launch(self) -> None:
        self.launch = EngineLaunch(self._launch_spec(), self.plan, self.name, self.group)
        await self.launch.run()
        self.stats = self._counted = EngineStats()
        self.history.clear()

    async def _apply_plan(self) -> None:
        await self.launch.resize_cache(self.plan, self._launch_spec().adapters)
        self.history.clear()

    async def _stop_workers(self) -> None:
        await self.launch.close()

    def _drop_requests(self, reason: str) -> None:
        self.stats = EngineStats()
        handles, self._handles = self._handles, {}
        for handle in handles.values():
            if handle.can_retry:
                self._retries.append(handle)
            else:
                handle.fail(reason)
