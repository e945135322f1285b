"""One version of a model: replicas that give the same answers, and the text side that requests need."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from backends.generation import Generation, Ticket
from backends.launch import Blueprint
from backends.replica import Replica
from backends.requests import Request
from backends.routing import Router
from backends.totals import ModelTotals
from loaders.planning.plan import ModelPlan
from loaders.settings import ModelSettings
from loaders.text.model_text import ModelText

_DRAIN_POLL_S = 0.02


class ServedModel:
    """`blueprint` and `text` may be replaced while it serves, by ones that need the same workers."""

    def __init__(
        self, blueprint: Blueprint, text: ModelText, on_change: Callable[[], None], totals: ModelTotals
    ) -> None:
        self.blueprint = blueprint
        self.text = text
        self.totals = totals
        self.id = blueprint.plan.id
        self.vocab_size = blueprint.plan.architecture.vocab_size
        self.replicas: list[Replica] = []
        self._on_change = on_change
        self._router = Router([], 0)
        self._preparing: set[asyncio.Task[Any] | None] = set()
        self._backlog: dict[Ticket, None] = {}  # waiting for a restart, oldest first
        self._last_reason = f"{self.id} is not loaded."

    @property
    def settings(self) -> ModelSettings:
        return self.blueprint.settings

    @property
    def plan(self) -> ModelPlan:
        return self.blueprint.plan

    @property
    def folder(self) -> Path:
        return self.blueprint.folder

    @property
    def cache_tokens(self) -> int:
        """Of the replica that has the least."""
        allocated = (replica.launch.cache_tokens or replica.plan.cache_tokens for replica in self.replicas)
        return min(allocated, default=self.plan.replicas[0].cache_tokens)

    @property
    def max_seq_len(self) -> int:
        return min(self.plan.limits.max_seq_len, self.cache_tokens)

    @property
    def slots(self) -> int:
        """How many sequences it runs at once. 0 if it takes no requests."""
        return self.plan.limits.max_batch_size * sum(replica.up and replica.open for replica in self.replicas)

    @property
    def load(self) -> int:
        return len(self._preparing) + len(self._backlog) + sum(replica.load for replica in self.replicas)

    @property
    def loaded_share(self) -> float:
        """Of the weights of all the replicas in its plan."""
        shares = (1.0 if replica.up else replica.loaded_share for replica in self.replicas)
        return min(1.0, sum(shares) / len(self.plan.replicas))

    @property
    def errors(self) -> list[str]:
        return [replica.error for replica in self.replicas if replica.error]

    def add_replica(self, index: int) -> Replica:
        replica = Replica(lambda: self.blueprint, index, self._take_back, self.totals)
        self._set_replicas([*self.replicas, replica])
        return replica

    async def drain(self, replica: Replica) -> None:
        """Returns once nothing depends on a replica that was closed."""
        while replica.load or ((self._preparing or self._backlog) and not self.slots):
            await asyncio.sleep(_DRAIN_POLL_S)

    async def remove_replica(self, replica: Replica, reason: str) -> None:
        self._last_reason = reason
        await replica.stop(reason)
        self._set_replicas([other for other in self.replicas if other is not replica])

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Keeps a replica from being stopped until this task has called `generate`."""
        task = asyncio.current_task()
        self._preparing.add(task)
        try:
            yield
        finally:
            self._preparing.discard(task)

    def generate(self, requests: Sequence[Request]) -> Generation:
        generation = Generation()
        self._dispatch([Ticket(generation, place, request) for place, request in enumerate(requests)])
        self._preparing.discard(asyncio.current_task())
        return generation

    def _set_replicas(self, replicas: list[Replica]) -> None:
        self.replicas = replicas
        self._router = Router([each.plan.cache_tokens for each in replicas], self.plan.limits.max_batch_size)

    def _take_back(self, unstarted: list[Ticket]) -> None:
        backlog, self._backlog = self._backlog, {}
        self._dispatch([*backlog, *unstarted])
        self._on_change()

    def _dispatch(self, tickets: list[Ticket]) -> None:
        running = {place: replica for place, replica in enumerate(self.replicas) if replica.up}
        # A request that was let in before the last replica closed is still served by it.
        takers = {place: replica for place, replica in running.items() if replica.open} or running
        if takers:
            loads = {place: replica.load for place, replica in takers.items()}
            shares = defaultdict(list)
            for ticket in tickets:
                chosen = self._router.choose(ticket.request.prompt, loads)
                loads[chosen] += 1
                shares[chosen].append(ticket)
            for chosen, share in shares.items():
                takers[chosen].submit(share)
        elif any(replica.recovering for replica in self.replicas):
            for ticket in tickets:
                self._backlog[ticket] = None
                ticket.generation.track(ticket.place, partial(self._forget, ticket))
        else:
            for ticket in tickets:
                ticket.fail(" ".join(self.errors) or self._last_reason)

    def _forget(self, ticket: Ticket) -> None:
        self._backlog.pop(ticket, None)
