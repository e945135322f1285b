"""A crew of one embedding worker, held to the deadlines of any other."""

import asyncio
import os
import socket
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from backends.embeddings.messages import Embedded, EmbeddingNews, EmbeddingOrder, Loaded
from backends.workers.channel import LoopChannel, frame
from backends.workers.crew import Crew, StageError
from backends.workers.environment import worker_environment
from backends.workers.messages import Stage
from backends.workers.process import Worker
from loaders.devices.device import Device
from loaders.settings import HardwareSettings

Answer = TypeVar("Answer", Loaded, Embedded)

# The folder is whole before a worker starts, and a progress bar would garble the log.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


class EmbeddingCrew(Crew):
    def __init__(self, hardware: Callable[[], HardwareSettings]) -> None:
        self._answer: asyncio.Future[Any] | None = None
        self._transport: asyncio.Transport | None = None
        super().__init__(hardware, lambda report: None, lambda: self._answer is not None)

    async def start(self, device: Device) -> None:
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "backends.embeddings.main", str(theirs.fileno())),
                    env=worker_environment(device, [device], None, os.environ) | _ENVIRONMENT,
                    pass_fds=[theirs.fileno()],
                    stdin=asyncio.subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the daemon, which drains first
                )
        except OSError as error:
            ours.close()
            raise StageError(Stage.PROCESS_START, [device], str(error)) from None
        worker = Worker(device, process)
        self.workers.append(worker)
        self._tasks += map(asyncio.create_task, (self._mourn(worker), self._notice_freezing(worker)))
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(
            lambda: LoopChannel(EmbeddingNews, lambda news: self._hear_any(worker, news)), sock=ours
        )

    async def ask(self, order: EmbeddingOrder, kind: type[Answer]) -> Answer:
        """One order at a time."""
        assert self._transport and self._answer is None
        self._answer = answer = asyncio.get_running_loop().create_future()
        try:
            if not self._transport.is_closing():
                self._transport.write(frame(order))
            await asyncio.wait([answer, self.failure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._answer = None
        if not answer.done():
            raise self.failure.result()
        reply = answer.result()
        assert isinstance(reply, kind)
        return reply

    async def stop(self) -> None:
        if self._transport:
            self._transport.abort()
        await super().stop()

    def _hear_any(self, worker: Worker, news: EmbeddingNews) -> None:
        if not isinstance(news, Loaded | Embedded):
            self._hear(worker, news)
        elif self._answer:
            self._answer.set_result(news)
