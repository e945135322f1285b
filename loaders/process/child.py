"""The one way that gpuloom starts a child process: a module of its own, at the other end of a socket pair."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Self

_SOURCE_ROOT = Path(__file__).resolve().parents[2]


class Child:
    """A running child. Leaving its `with` block kills it and closes the connection, without waiting."""

    def __init__(self, process: "subprocess.Popen[bytes]", connection: socket.socket) -> None:
        self.pid = process.pid
        self.connection = connection
        self._exit_code: Future[int] = Future()
        self._exit_code.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it
        threading.Thread(target=lambda: self._exit_code.set_result(process.wait()), daemon=True).start()

    def wait(self, timeout_s: float) -> int | None:
        """The exit code, which is minus the signal that ended it, or None if it is still running."""
        with contextlib.suppress(TimeoutError):
            return self._exit_code.result(timeout_s)
        return None

    async def exited(self) -> int:
        return await asyncio.wrap_future(self._exit_code)

    def kill(self) -> None:
        """Also kills what the child has started, such as a compiler."""
        if not self._exit_code.done():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        self.connection.close()


def start_child(
    module: str,
    environment: Mapping[str, str] = os.environ,
    descriptors: Sequence[int] = (),
    *,
    quiet: bool = False,
) -> Child:
    """Runs `python -m module`, which inherits `descriptors`. A `quiet` child's output is discarded."""
    search_path = os.pathsep.join(filter(None, [str(_SOURCE_ROOT), environment.get("PYTHONPATH")]))
    output = subprocess.DEVNULL if quiet else None
    ours, theirs = socket.socketpair()
    with theirs, contextlib.ExitStack() as on_failure:
        on_failure.callback(ours.close)
        process = subprocess.Popen(
            # -P keeps the working folder off the module path: TabbyAPI's has `backends` and `endpoints` too.
            (sys.executable, "-P", "-m", module, str(theirs.fileno())),
            env={**environment, "PYTHONPATH": search_path},
            pass_fds=[theirs.fileno(), *descriptors],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is for the parent, which may want to drain first
        )
        on_failure.pop_all()
    return Child(process, ours)


def parent_connection() -> socket.socket:
    """In a child, its end of the socket pair. It closes when the parent dies, however that happens."""
    return socket.socket(fileno=int(sys.argv[1]))
