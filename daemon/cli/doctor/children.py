"""Runs checks in child processes, and gives up on those that do not answer."""

import selectors
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from backends.protocol.diagnostics import Done
from backends.protocol.messages import Heartbeat, WorkerFailed
from loaders.process.channel import FrameDecoder, frame
from loaders.process.child import Child, start_child

_EXIT_TIMEOUT_S = 2  # A process that is stuck in a driver survives even SIGKILL.


@dataclass(frozen=True)
class ChildFailure:
    """This replaces the remaining replies of a child that failed, died or timed out."""

    problem: str
    stalled: bool = False


def run_children(
    module: str, requests: Sequence[tuple[msgspec.Struct, Mapping[str, str]]], replies: Any, timeout_s: float
) -> Generator[tuple[int, Any], None, None]:
    """Starts a child for each request and environment, and yields (the request's index, reply).

    The children are killed once none of them has replied for `timeout_s`.
    """
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for index, (request, environment) in enumerate(requests):
            try:
                # A child that cannot be killed must not hold our output pipes open, so it is quiet.
                child = start_child(module, environment, quiet=True)
                stack.callback(child.wait, _EXIT_TIMEOUT_S)  # This runs after the next line's kill.
                stack.enter_context(child)
                child.connection.settimeout(timeout_s)
                child.connection.sendall(frame(request))
            except OSError as error:
                yield index, ChildFailure(f"its process did not start ({error})")
                continue
            decoder: FrameDecoder[Any] = FrameDecoder(replies | Done | WorkerFailed | Heartbeat)
            selector.register(child.connection, selectors.EVENT_READ, (index, child, decoder))

        deadline_s = time.monotonic() + timeout_s
        while selector.get_map() and time.monotonic() < deadline_s:
            for key, _ in selector.select(deadline_s - time.monotonic()):
                index, child, decoder = key.data
                for reply in _read_replies(child, decoder):
                    if not isinstance(reply, Done):
                        yield index, reply
                    deadline_s = time.monotonic() + timeout_s
                    if isinstance(reply, Done | ChildFailure):
                        selector.unregister(child.connection)
                        break
        for key in list(selector.get_map().values()):
            yield key.data[0], ChildFailure(f"no answer came in {timeout_s:g} s", stalled=True)


def _read_replies(child: Child, decoder: FrameDecoder[Any]) -> list[Any]:
    with suppress(ConnectionError):
        if data := child.connection.recv(2**20):
            # Heartbeats continue while the work is stuck, so they must not extend the deadline.
            return [
                ChildFailure(message.reason) if isinstance(message, WorkerFailed) else message
                for message in decoder.feed(data)
                if not isinstance(message, Heartbeat)
            ]
    return [ChildFailure(f"its process ended with status {child.wait(_EXIT_TIMEOUT_S)}")]
