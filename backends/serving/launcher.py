"""How the API process starts a worker. Tests give the reconciler a launcher whose workers are fakes."""

import asyncio
import logging
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from loaders.devices.device import Device
from loaders.process.channel import LoopChannel, frame
from loaders.process.child import Child, start_child

_EXIT_TIMEOUT_S = 30

log = logging.getLogger(__name__)


class WorkerProcess(Protocol):
    @property
    def pid(self) -> int: ...

    def send(self, command: msgspec.Struct) -> None:
        """Never blocks. A command to a worker that has ended is dropped."""

    async def wait_for_exit(self) -> str:
        """Returns how it ended, in words that follow "its worker"."""

    async def stop(self) -> None:
        """Returns once the process is gone, and with it its memory."""


class Launcher(Protocol):
    async def start(
        self,
        module: str,
        device: Device,
        environment: Mapping[str, str],
        descriptors: Sequence[int],
        event_type: Any,
        on_event: Callable[[Any], None],
    ) -> WorkerProcess:
        """Runs the entry point `module`, or raises OSError. Each of its events goes to `on_event`."""


class ProcessLauncher:
    """Starts each worker as a child process."""

    async def start(
        self,
        module: str,
        device: Device,
        environment: Mapping[str, str],
        descriptors: Sequence[int],
        event_type: Any,
        on_event: Callable[[Any], None],
    ) -> WorkerProcess:
        child = start_child(module, environment, descriptors)
        try:
            transport, _ = await asyncio.get_running_loop().create_unix_connection(
                lambda: LoopChannel(event_type, on_event), sock=child.connection
            )
        except BaseException:
            child.kill()
            raise
        return _ChildWorker(child, transport, device)


class _ChildWorker:
    def __init__(self, child: Child, transport: asyncio.Transport, device: Device) -> None:
        self.pid = child.pid
        self._child = child
        self._transport = transport
        self._device = device

    def send(self, command: msgspec.Struct) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(command))

    async def wait_for_exit(self) -> str:
        code = await self._child.exited()
        if code == -signal.SIGKILL:
            return "was killed (if not by you, the host probably ran out of memory: see dmesg)"
        if code < 0:
            return f"died of signal {-code} ({signal.strsignal(-code)})"
        return f"exited with code {code}"

    async def stop(self) -> None:
        self._child.kill()  # a worker has nothing to save
        self._transport.abort()
        try:
            await asyncio.wait_for(self._child.exited(), _EXIT_TIMEOUT_S)
        except TimeoutError:
            log.error(
                "Worker %d on %s is stuck in the driver and keeps its memory.", self.pid, self._device.label
            )
