"""A crew of one embedding worker, held to the deadlines of any other."""

import asyncio
import os
from collections.abc import Callable
from typing import Any, TypeVar

from backends.embeddings.messages import Embedded, EmbeddingNews, EmbeddingOrder, Loaded
from backends.workers.crew import Crew
from backends.workers.environment import worker_environment
from backends.workers.process import Worker
from loaders.devices.device import Device
from loaders.settings import HardwareSettings

Answer = TypeVar("Answer", Loaded, Embedded)

# The folder is whole before a worker starts, and a progress bar would garble the log.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


class EmbeddingCrew(Crew):
    def __init__(self, hardware: Callable[[], HardwareSettings]) -> None:
        self._answer: asyncio.Future[Any] | None = None
        super().__init__(hardware, lambda report: None, lambda: self._answer is not None)

    async def start(self, device: Device) -> None:
        environment = worker_environment(device, [device], None, os.environ) | _ENVIRONMENT
        await self._start("backends.embeddings.main", EmbeddingNews, device, environment, ())

    async def ask(self, order: EmbeddingOrder, kind: type[Answer]) -> Answer:
        """One order at a time."""
        assert self._answer is None
        self._answer = answer = asyncio.get_running_loop().create_future()
        try:
            self.workers[0].send(order)
            await asyncio.wait([answer, self.failure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._answer = None
        if not answer.done():
            raise self.failure.result()
        reply = answer.result()
        assert isinstance(reply, kind)
        return reply

    def _hear(self, worker: Worker, news: EmbeddingNews) -> None:
        if not isinstance(news, Loaded | Embedded):
            super()._hear(worker, news)
        elif self._answer:
            worker.silent_s = 0
            self._answer.set_result(news)
