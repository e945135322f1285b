"""A served language model: it spreads sequences over its replicas, each of which runs an engine."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from backends.errors import UnsatisfiableRequestError
from backends.protocol.messages import Cancel, Command, StepReport, Submit
from backends.protocol.requests import EngineStats, Request
from backends.serving.generation import Generation, RequestHandle
from backends.serving.history import History, Snapshot
from backends.serving.launch import EngineLaunch
from backends.serving.launch_spec import LaunchSpec
from backends.serving.launcher import Launcher
from backends.serving.load_balancer import LoadBalancer
from backends.serving.model import ModelVersion
from backends.serving.replica import Replica, ReplicaOwner, ReplicaState
from backends.serving.totals import ModelTotals
from loaders.models.vision import Vision
from loaders.planner.plan import ModelPlan
from loaders.settings.model import ModelSettings
from loaders.tokenization.model_text import ModelText

log = logging.getLogger(__name__)


class EngineReplica(Replica[LaunchSpec]):
    """Sends sequences to its leader worker, and delivers the outputs that come back."""

    def __init__(self, owner: ReplicaOwner[LaunchSpec], index: int) -> None:
        super().__init__(owner, index)
        self.stats = EngineStats()
        self.history = History(self._sample)
        self.served_sequences = 0
        self.launch = EngineLaunch(self._owner.launch_spec, self.plan, self.name, self.group)
        self._counted = EngineStats()  # what the totals already include; each engine counts from 0
        self._sequence_ids = count()
        self._handles: dict[int, RequestHandle] = {}
        self._retries: list[RequestHandle] = []

    @property
    def load(self) -> int:
        return len(self._handles)

    def submit(self, handles: Sequence[RequestHandle]) -> None:
        if not self._handles:
            self.history.mark_busy(time.monotonic())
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
        self._send_to_leader(Submit.pack(requests))

    def take_retries(self) -> list[RequestHandle]:
        """Hands over the sequences that had produced no output when the workers went down."""
        retries, self._retries = self._retries, []
        return retries

    def _cancel(self, sequence_id: int) -> None:
        if self._handles.pop(sequence_id, None):
            self._send_to_leader(Cancel(sequence_id))

    def _send_to_leader(self, command: Command) -> None:
        if workers := self.group.workers:
            workers[self.plan.leader_rank].process.send(command)

    def _on_report(self, report: StepReport) -> None:
        totals, before, self._counted = self._owner.totals, self._counted, report.stats
        totals.preemptions += report.stats.preemptions - before.preemptions
        totals.drafted_tokens += report.stats.drafted_tokens - before.drafted_tokens
        totals.accepted_tokens += report.stats.accepted_tokens - before.accepted_tokens
        self.stats = report.stats
        self.history.record(time.monotonic())
        for output in report.outputs:
            # A cancelled sequence may still have a step or two in flight.
            if handle := self._handles.get(output.sequence_id):
                if output.finish_reason:
                    del self._handles[output.sequence_id]
                handle.started = True
                handle.generation.deliver(handle.index, output)
        for sequence_id, reason, unsatisfiable in report.failures:
            if (handle := self._handles.pop(sequence_id, None)) and unsatisfiable:
                handle.generation.fail(UnsatisfiableRequestError(reason))
            elif handle:
                log.warning("%s: %s", self.name, reason)
                handle.fail(reason)

    def _sample(self) -> Snapshot:
        times = tuple(worker.heartbeat.times for worker in self.group.workers)
        return Snapshot(time.monotonic(), time.thread_time(), self.stats, times)

    async def _launch(self) -> None:
        self.launch = EngineLaunch(self._owner.launch_spec, self.plan, self.name, self.group)
        self._counted = EngineStats()  # before the launch, since the first report may arrive during it
        await self.launch.run()
        self.stats = EngineStats()
        self.history.clear()

    async def _apply_plan(self) -> None:
        await self.launch.resize_cache(self.plan, self._owner.launch_spec.adapters)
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


class ServedModel(ModelVersion[LaunchSpec, EngineReplica]):
    """Routes get one from `ModelRegistry.use`, and start sequences with `ModelRegistry.submit`."""

    task = "generate"
    replica_type = EngineReplica

    def __init__(
        self, launch_spec: LaunchSpec, launcher: Launcher, totals: ModelTotals, on_change: Callable[[], None]
    ) -> None:
        super().__init__(launch_spec, launcher, totals, on_change)
        self.vocab_size = self.plan.spec.vocab_size
        # Its unfinished HTTP requests and their prompt tokens, by caller. The registry keeps these counts.
        self.open_requests: Counter[str] = Counter()
        self.open_tokens: Counter[str] = Counter()
        self._balancer = LoadBalancer([], 0)
        self._group_ids = count(1)
        self._preparing: set[asyncio.Task[Any] | None] = set()
        self._backlog: dict[RequestHandle, None] = {}  # waiting for a restart, oldest first

    @property
    def settings(self) -> ModelSettings:
        return self.launch_spec.model.settings

    @property
    def plan(self) -> ModelPlan:
        return self.launch_spec.plan

    @property
    def folder(self) -> Path:
        return self.launch_spec.model.folder

    @property
    def text(self) -> ModelText:
        return self.launch_spec.files.text

    @property
    def vision(self) -> Vision | None:
        return self.plan.spec.vision

    @property
    def adapter_names(self) -> list[str]:
        return [adapter.name for adapter in self.launch_spec.adapters]

    @property
    def cache_tokens(self) -> int:
        """The size of the smallest KV cache among its replicas."""
        allocated = (replica.launch.cache_tokens or replica.plan.cache_tokens for replica in self.replicas)
        return min(allocated, default=self.plan.replicas[0].cache_tokens)

    @property
    def max_seq_len(self) -> int:
        return min(self.plan.limits.max_seq_len, self.cache_tokens)

    @property
    def slots(self) -> int:
        """How many sequences it runs at once, which is 0 if it takes no requests."""
        return self.plan.limits.max_batch_size * sum(replica.is_serving for replica in self.replicas)

    @property
    def num_undispatched(self) -> int:
        return len(self._preparing) + len(self._backlog)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Keeps the last replica from being stopped until this task has called `generate`."""
        task = asyncio.current_task()
        self._preparing.add(task)
        try:
            yield
        finally:
            self._preparing.discard(task)

    def generate(
        self, requests: Sequence[Request], caller: str = "", cache_namespace: bytes = b""
    ) -> Generation:
        generation, group_id = Generation(), next(self._group_ids)
        requests = [
            replace(request, caller=caller, group_id=group_id, cache_namespace=cache_namespace)
            for request in requests
        ]
        self._dispatch([RequestHandle(generation, index, request) for index, request in enumerate(requests)])
        self._preparing.discard(asyncio.current_task())
        return generation

    def _dispatch(self, handles: list[RequestHandle]) -> None:
        ready = {index: replica for index, replica in enumerate(self.replicas) if replica.is_ready}
        # A request that was accepted before the last replica began to drain is still served by it.
        candidates = {index: replica for index, replica in ready.items() if replica.is_active} or ready
        if candidates:
            loads = {index: replica.load for index, replica in candidates.items()}
            batches = defaultdict(list)
            for handle in handles:
                request = handle.request
                chosen = self._balancer.choose(request.prompt, loads, request.cache_namespace, request.images)
                loads[chosen] += 1
                batches[chosen].append(handle)
            for chosen, batch in batches.items():
                candidates[chosen].submit(batch)
        elif any(replica.state is ReplicaState.RESTARTING for replica in self.replicas):
            for handle in handles:
                self._backlog[handle] = None
                handle.generation.track(handle.index, partial(self._leave_backlog, handle))
        else:
            for handle in handles:
                handle.fail(" ".join(self.errors) or self._unloaded_reason)

    def _leave_backlog(self, handle: RequestHandle) -> None:
        self._backlog.pop(handle, None)

    def _set_replicas(self, replicas: list[EngineReplica]) -> None:
        super()._set_replicas(replicas)
        cache_tokens = [replica.plan.cache_tokens for replica in replicas]
        self._balancer = LoadBalancer(cache_tokens, self.plan.limits.max_batch_size)

    def on_replica_change(self) -> None:
        backlog, self._backlog = self._backlog, {}
        self._dispatch(
            [*backlog, *(handle for replica in self.replicas for handle in replica.take_retries())]
        )
        super().on_replica_change()
