"""A served language model: it spreads sequences over its replicas, each of which runs an engine."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from backends.generation import Generation, RequestHandle
from backends.replica import Replica
from backends.requests import Request
from backends.routing import LoadBalancer
from backends.serving.launch_spec import LaunchSpec
from backends.serving.model import ModelVersion
from backends.serving.replica import ReplicaState
from loaders.planning.plan import ModelPlan
from loaders.settings import ModelSettings
from loaders.text.model_text import ModelText


class ServedModel(ModelVersion[LaunchSpec, Replica]):
    """A request's entry to the backend is `generate`."""

    task = "generate"
    replica_type = Replica

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.vocab_size = self.plan.architecture.vocab_size
        self._balancer = LoadBalancer([], 0)
        self._preparing: set[asyncio.Task[Any] | None] = set()
        self._backlog: dict[RequestHandle, None] = {}  # waiting for a restart, oldest first

    @property
    def blueprint(self) -> LaunchSpec:
        return self.launch_spec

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
    def num_pending(self) -> int:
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

    def generate(self, requests: Sequence[Request]) -> Generation:
        generation = Generation()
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
                chosen = self._balancer.choose(handle.request.prompt, loads)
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

    def _set_replicas(self, replicas: list[Replica]) -> None:
        super()._set_replicas(replicas)
        cache_tokens = [replica.plan.cache_tokens for replica in replicas]
        self._balancer = LoadBalancer(cache_tokens, self.plan.limits.max_batch_size)

    def _on_replica_change(self) -> None:
        backlog, self._backlog = self._backlog, {}
        self._dispatch(
            [*backlog, *(handle for replica in self.replicas for handle in replica.take_retries())]
        )
        super()._on_replica_change()
