"""A thread pool in which callers take turns, so that one caller's backlog does not delay another."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

Args = TypeVarTuple("Args")
Result = TypeVar("Result")
_Call = tuple[Future[Any], Callable[[], object]]


class FairExecutor:
    """A free thread goes to the caller with the fewest running calls, and among those round-robin.

    A running call cannot be interrupted. With `max_per_caller` below `num_threads`, one caller's slow calls
    still leave a thread for the others.
    """

    def __init__(self, name: str, num_threads: int, max_per_caller: int) -> None:
        self._threads = ThreadPoolExecutor(num_threads, name)
        self._max_per_caller = max_per_caller
        self._lock = threading.Lock()
        self._queues: dict[str, deque[_Call]] = {}  # none is empty, and the longest unserved comes first
        self._running: Counter[str] = Counter()

    def submit(self, caller: str, function: Callable[[*Args], Result], *args: *Args) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            self._queues.setdefault(caller, deque()).append((future, partial(function, *args)))
        self._threads.submit(self._work)
        return future

    def _work(self) -> None:
        while turn := self._begin_turn():
            caller, (future, function) = turn
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)
            self._end_turn(caller)
            # An error's traceback refers to this frame. These names would make that a reference cycle, which
            # would keep a refused request's body in memory until the next full collection.
            del future, function

    def _begin_turn(self) -> tuple[str, _Call] | None:
        with self._lock:
            caller = min(self._queues, key=self._running.__getitem__, default=None)
            if caller is None or self._running[caller] >= self._max_per_caller:
                return None
            self._running[caller] += 1
            call = self._queues[caller].popleft()
            if not self._queues[caller]:
                del self._queues[caller]
            return caller, call

    def _end_turn(self, caller: str) -> None:
        with self._lock:
            self._running -= Counter([caller])  # This also drops a count of 0.
            if caller in self._queues:
                self._queues[caller] = self._queues.pop(caller)
