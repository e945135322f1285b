"""Decides whose turn it is: which waiting sequence is admitted next, and which running one is preempted.

Turns go by caller, then by group (the sequences of one HTTP request), and then in order of arrival. Both
levels follow the same rules, so a caller and a group are each called a client here. A client's share is what
its running sequences hold. As in dominant resource fairness, a sequence is weighed by whichever it takes more
of: the KV cache, or the batch.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from backends.scheduler.sequence import Sequence

# A batch job may give up its last running sequence, or its turn, to a single-sequence request. It does so at
# most this many times for each sequence that it finishes, so it is never starved, even in a batch of one.
MAX_YIELDS = 16


@dataclass(eq=False, slots=True)
class _Client:
    running: dict[int, Sequence] = field(default_factory=dict)  # oldest first
    num_sequences: int = 0  # running or waiting
    yields: int = 0  # how often it has lost its last running sequence or its turn, since one finished

    @property
    def may_yield(self) -> bool:
        return self.num_sequences > 1 and self.yields < MAX_YIELDS

    @property
    def newest(self) -> Sequence:
        return next(reversed(self.running.values()))


@dataclass(eq=False, slots=True)
class _Group(_Client):
    waiting: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)


@dataclass(eq=False, slots=True)
class _Caller(_Client):
    groups: dict[int, _Group] = field(default_factory=dict)
    queue: OrderedDict[_Group, None] = field(default_factory=OrderedDict)  # its groups with waiting sequences

    @property
    def batch_groups(self) -> list[_Group]:
        """Its groups of several sequences. Most callers have none, which is known without a search."""
        if self.num_sequences == len(self.groups):
            return []
        return [group for group in self.groups.values() if group.num_sequences > 1]


ClientT = TypeVar("ClientT", bound=_Client)


class FairQueue:
    """Holds every unfinished sequence. Shares are in tokens, and are computed only when clients compete."""

    def __init__(self) -> None:
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: dict[int, Sequence] = {}
        self.batch_size = 0  # With guidance, a running sequence counts twice.
        self._callers: dict[str, _Caller] = {}
        self._queue: OrderedDict[_Caller, None] = OrderedDict()  # the callers with waiting sequences
        self._min_weight = 1
        self._shares: dict[_Client, int] = {}

    def begin_step(self, tokens_per_slot: int) -> None:
        """`tokens_per_slot` is the part of the KV cache that equals one place in the batch."""
        self._min_weight = tokens_per_slot
        self._shares.clear()  # The sequences have grown.

    def add(self, sequence: Sequence) -> None:
        request = sequence.request
        if request.caller not in self._callers:
            self._callers[request.caller] = _Caller()
        if request.group_id not in (groups := self._callers[request.caller].groups):
            groups[request.group_id] = _Group()
        for client in self._clients(sequence):
            client.num_sequences += 1
        self._enqueue(sequence)

    def start(self, sequence: Sequence) -> None:
        """Makes a waiting sequence a running one. Its caller and group go to the back of their queues."""
        caller, group = self._clients(sequence)
        _take_turn(self._queue, caller)
        _take_turn(caller.queue, group)
        self._dequeue(sequence)
        self.running[sequence.id] = caller.running[sequence.id] = group.running[sequence.id] = sequence
        self._account(sequence, 1)

    def requeue(self, sequence: Sequence) -> None:
        """Makes a running sequence a waiting one, at the front of each queue."""
        caller, group = self._clients(sequence)
        self._stop(sequence)
        self._enqueue(sequence)
        group.waiting.move_to_end(sequence.id, last=False)
        caller.queue.move_to_end(group, last=False)
        self._queue.move_to_end(caller, last=False)
        for client in (caller, group):
            client.yields += not client.running

    def remove(self, sequence: Sequence) -> None:
        caller, group = self._clients(sequence)
        if sequence.id in self.running:
            self._stop(sequence)
        else:
            self._dequeue(sequence)
        for client in (caller, group):
            client.num_sequences -= 1
            client.yields = 0
        if not group.num_sequences:
            del caller.groups[sequence.request.group_id]
        if not caller.num_sequences:
            del self._callers[sequence.request.caller]

    def candidates(self) -> Iterator[Sequence]:
        """Yields each caller's next waiting sequence, beginning with the one whose turn it is."""
        if self._queue:
            yield self._next_of(first := self._next_client(self._queue))
            others = (caller for caller in self._queue if caller is not first)
            yield from map(self._next_of, sorted(others, key=self._share))

    def choose_victim(self) -> Sequence:
        """Returns the sequence to preempt when the running ones outgrow the cache.

        It comes from the largest share that can spare one. Among single sequences, it is the newest.
        """
        if caller := self._largest(self._callers.values()):
            return self._victim_of(caller)
        return next(reversed(self.running.values()))

    def victim_for(self, sequence: Sequence, free_tokens: int) -> Sequence | None:
        """Returns a running sequence that has less right to its place than this waiting one, if any."""
        caller, group = self._clients(sequence)
        weight, shortfall = self._weight(sequence), sequence.length - free_tokens
        for own, clients in ((caller, self._callers.values()), (group, caller.batch_groups)):
            if not (rival := self._largest(client for client in clients if client is not own)):
                continue
            victim = self._victim_of(rival)
            # The rival keeps about twice as much, so shares that drift never cause a preemption in return.
            kept = self._share(rival) - max(self._weight(victim), shortfall)
            if kept >= 2 * self._share(own) + weight:
                return victim
            is_smaller = self._share(own) + weight <= self._weight(victim)
            if is_smaller and group.num_sequences == 1 and self._can_pause(rival, victim):
                return victim
        return None

    def _next_of(self, caller: _Caller) -> Sequence:
        return next(iter(self._next_client(caller.queue).waiting.values()))

    def _next_client(self, queue: OrderedDict[ClientT, None]) -> ClientT:
        """The smallest share goes first. Among clients with none, a batch job lets single sequences pass."""
        if len(queue) == 1:
            return next(iter(queue))
        idle = (client for client in queue if not client.running)
        if not (first := next(idle, None)):
            return min(queue, key=self._share)
        return (
            next((client for client in idle if client.num_sequences == 1), first)
            if first.may_yield
            else first
        )

    def _largest(self, clients: Iterable[ClientT]) -> ClientT | None:
        """Returns the client with the largest share, among those that can spare a running sequence."""
        able = [
            client
            for client in clients
            if len(client.running) > 1 or (client.running and self._can_pause(client, client.newest))
        ]
        return able[0] if len(able) == 1 else max(able, key=self._share, default=None)

    def _can_pause(self, client: _Client, sequence: Sequence) -> bool:
        """Only a request that has more sequences waiting may lose its client's last running one."""
        return client.may_yield and bool(self._clients(sequence)[1].waiting)

    def _victim_of(self, client: _Client) -> Sequence:
        group = self._largest(client.batch_groups) if isinstance(client, _Caller) else None
        return (group or client).newest

    def _share(self, client: _Client) -> int:
        if client not in self._shares:
            self._shares[client] = sum(map(self._weight, client.running.values()))
        return self._shares[client]

    def _weight(self, sequence: Sequence) -> int:
        """A prefix that sequences have in common counts for each of them, since each reads it."""
        weight = max(self._min_weight, sequence.length)
        return weight + self._weight(sequence.negative) if sequence.negative else weight

    def _clients(self, sequence: Sequence) -> tuple[_Caller, _Group]:
        caller = self._callers[sequence.request.caller]
        return caller, caller.groups[sequence.request.group_id]

    def _enqueue(self, sequence: Sequence) -> None:
        caller, group = self._clients(sequence)
        self.waiting[sequence.id] = group.waiting[sequence.id] = sequence
        caller.queue[group] = self._queue[caller] = None

    def _dequeue(self, sequence: Sequence) -> None:
        caller, group = self._clients(sequence)
        del self.waiting[sequence.id], group.waiting[sequence.id]
        if not group.waiting:
            del caller.queue[group]
        if not caller.queue:
            del self._queue[caller]

    def _stop(self, sequence: Sequence) -> None:
        caller, group = self._clients(sequence)
        del self.running[sequence.id], caller.running[sequence.id], group.running[sequence.id]
        self._account(sequence, -1)

    def _account(self, sequence: Sequence, sign: int) -> None:
        self.batch_size += sign * len(sequence.branches)
        for client in self._clients(sequence):
            if client in self._shares:
                self._shares[client] += sign * self._weight(sequence)


def _take_turn(queue: OrderedDict[ClientT, None], client: ClientT) -> None:
    for passed in queue:
        if passed is client:
            break
        passed.yields += not passed.running
    queue.move_to_end(client)
