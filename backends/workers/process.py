"""One worker process, as the API process sees it."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from backends.workers.channel import LoopChannel, frame
from backends.workers.messages import Heartbeat
from loaders.devices.device import Device

_EXIT_TIMEOUT_S = 30

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, device: Device, process: asyncio.subprocess.Process) -> None:
        self.device = device
        self.pid = process.pid
        self.heartbeat = Heartbeat()
        self.silent_s = 0.0
        self._process = process
        self._transport: asyncio.Transport | None = None

    async def listen(
        self, connection: socket.socket, news_type: Any, on_news: Callable[["Worker", Any], None]
    ) -> None:
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(
            lambda: LoopChannel(news_type, lambda news: on_news(self, news)), sock=connection
        )

    def send(self, order: msgspec.Struct) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(frame(order))

    async def wait_for_exit(self) -> str:
        """How it ended."""
        code = await self._process.wait()
        if code == -signal.SIGKILL:
            return "was killed (if not by you, the host probably ran out of memory: see dmesg)"
        return (
            f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        )

    async def stop(self) -> None:
        """Returns once the process is gone, and with it its memory. A worker has nothing to save."""
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        if self._transport:
            self._transport.abort()
        try:
            await asyncio.wait_for(self._process.wait(), _EXIT_TIMEOUT_S)
        except TimeoutError:
            log.error(
                "Worker %d on %s is stuck in the driver and keeps its memory.", self.pid, self.device.label
            )


async def spawn(
    module: str, environment: Mapping[str, str], descriptors: Sequence[int]
) -> tuple[asyncio.subprocess.Process, socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        # -P keeps the working folder off the module path: TabbyAPI's has `backends` and `endpoints` too.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", module, str(theirs.fileno())),
            env=environment,
            pass_fds=[theirs.fileno(), *descriptors],
            stdin=asyncio.subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the daemon, which drains first
        )
    return process, ours
