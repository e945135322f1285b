"""Runs checks in child processes, and gives up on those that do not answer."""

import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from backends.protocol.diagnostics import Done
from backends.protocol.messages import Heartbeat, WorkerFailed
from loaders.process.channel import FrameDecoder, frame

_EXIT_TIMEOUT_S = 2  # a process that is stuck in a driver outlives even SIGKILL


@dataclass(frozen=True)
class ChildFailure:
    """In index of a child's remaining replies."""

    problem: str
    stalled: bool = False


def run_children(
    module: str, requests: Sequence[tuple[msgspec.Struct, Mapping[str, str]]], replies: Any, timeout_s: float
) -> Generator[tuple[int, Any], None, None]:
    """Starts a child for each request, and yields (its index, reply). Replies are due within `timeout_s`."""
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for index, (request, environment) in enumerate(requests):
            ours, theirs = map(stack.enter_context, socket.socketpair())
            try:
                process = _start(module, environment, theirs)
                stack.callback(_end, process)
                ours.settimeout(timeout_s)
                ours.sendall(frame(request))
            except OSError as error:
                yield index, ChildFailure(f"its process did not start ({error})")
                continue
            theirs.close()
            unframer: FrameDecoder[Any] = FrameDecoder(replies | Done | WorkerFailed | Heartbeat)
            selector.register(ours, selectors.EVENT_READ, (index, ours, process, unframer))

        deadline_s = time.monotonic() + timeout_s
        while selector.get_map() and time.monotonic() < deadline_s:
            for key, _ in selector.select(deadline_s - time.monotonic()):
                index, ours, process, unframer = key.data
                for reply in _read(ours, process, unframer):
                    if not isinstance(reply, Done):
                        yield index, reply
                    deadline_s = time.monotonic() + timeout_s
                    if isinstance(reply, Done | ChildFailure):
                        selector.unregister(ours)
                        break
        for key in list(selector.get_map().values()):
            yield key.data[0], ChildFailure(f"no answer came in {timeout_s:g} s", stalled=True)


def _start(
    module: str, environment: Mapping[str, str], connection: socket.socket
) -> "subprocess.Popen[bytes]":
    # It gets none of our pipes, or whoever reads them would wait for a child that cannot be ended.
    return subprocess.Popen(
        (sys.executable, "-P", "-m", module, str(connection.fileno())),
        env=environment,
        pass_fds=[connection.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _read(
    connection: socket.socket, process: "subprocess.Popen[bytes]", unframer: FrameDecoder[Any]
) -> list[Any]:
    with suppress(ConnectionError):
        if data := connection.recv(2**20):
            # A heartbeat goes on while the work is stuck, so it earns no time.
            news = (each for each in unframer.feed(data) if not isinstance(each, Heartbeat))
            return [ChildFailure(each.reason) if isinstance(each, WorkerFailed) else each for each in news]
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_TIMEOUT_S)
    return [ChildFailure(f"its process ended with status {process.returncode}")]


def _end(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)  # with a compiler that it may have started
            process.wait(_EXIT_TIMEOUT_S)
