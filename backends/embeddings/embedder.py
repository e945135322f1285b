"""The API process's handle on the embedding model: its worker, the texts that wait, and its restart."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from backends.embeddings.crew import EmbeddingCrew
from backends.embeddings.messages import Embed, Embedded, Embedding, Load, Loaded
from backends.errors import GenerationError, ModelUnavailableError, QueueFullError, WorkerError
from backends.workers.crew import require_same_files
from backends.workers.process import Worker
from backends.workers.restarts import keep_running
from loaders.devices.device import Device
from loaders.embedding_model import EmbeddingModel
from loaders.fingerprint import Fingerprint, take_fingerprint
from loaders.limits import LimitSettings
from loaders.settings import HardwareSettings

_USUAL_CHARACTERS_PER_TOKEN = 4
_MOST_CHARACTERS_PER_TOKEN = 64  # a tokenizer reads all of a text before it cuts it, in 100 times its size
_MOST_TEXTS_PER_TURN = 256


@dataclass(eq=False)
class _Job:
    texts: Sequence[str]
    outcome: asyncio.Future[list[Embedding]]
    sent: int = 0
    embeddings: list[Embedding] = field(default_factory=list)


class Embedder:
    """The worker gets about one batch at a time, drawn from all requests in turn.

    So a short request never waits for a long one to end, and a client that leaves costs no further batch.
    `hardware` may be replaced while it serves.
    """

    def __init__(
        self,
        model: EmbeddingModel,
        device: Device,
        planned_bytes: int,
        hardware: HardwareSettings,
        fingerprint: Fingerprint | None = None,
    ) -> None:
        self.fingerprint = fingerprint or take_fingerprint(model.folder)
        self.model = model
        self.device = device
        self.planned_bytes = planned_bytes
        self.hardware = hardware
        self.dimensions = 0  # known once it has started
        self.error: str | None = None
        self.restarts = 0
        self._crew: EmbeddingCrew | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._is_open = False  # it is up, or its first restart is under way
        self._is_settled = asyncio.Event()  # it is not in that restart
        self._jobs: set[_Job] = set()
        self._turns: deque[_Job] = deque()  # those with texts to send
        self._arrival = asyncio.Event()

    @property
    def pid(self) -> int | None:
        return self._worker.pid if self._worker else None

    @property
    def memory_bytes(self) -> int | None:
        return self._worker.heartbeat.memory_bytes if self._worker else None

    @property
    def peak_memory_bytes(self) -> int | None:
        return self._worker.heartbeat.peak_memory_bytes if self._worker else None

    @property
    def _worker(self) -> Worker | None:
        return self._crew.workers[0] if self._crew and self._crew.workers else None

    async def start(self) -> None:
        """If it raises or is cancelled, no worker is left."""
        try:
            await self._launch()
        except WorkerError as error:
            self.error = f"{self.model.id}: {error}"
            raise WorkerError(self.error) from None
        self._supervisor = asyncio.create_task(
            keep_running(lambda: self.model.id, self._serve, self._shut_down, self._restart)
        )

    async def stop(self) -> None:
        """Lets the requests in hand finish, unless it is cancelled. Returns once the memory is back."""
        supervisor, self._supervisor = self._supervisor, None
        try:
            if outcomes := [job.outcome for job in self._jobs]:
                await asyncio.wait(outcomes)
        finally:
            self._fail_jobs(f"{self.model.id} was unloaded.")
            if supervisor:
                supervisor.cancel()
                await asyncio.wait([supervisor])
            if self._crew:
                await self._crew.stop()

    async def embed(self, texts: Sequence[str], limits: LimitSettings) -> list[Embedding]:
        """`texts` is not empty. A request that comes during a restart waits for it."""
        if not (self._supervisor and self._is_open):
            raise ModelUnavailableError(self.error or f"{self.model.id} is not loaded.")
        if len(self._jobs) > (limit := limits.max_queued_requests):  # one of them is being served
            raise QueueFullError(
                f"The queue for {self.model.id} is full: {limit} requests (limits.max_queued_requests)."
            )
        job = _Job(texts, asyncio.get_running_loop().create_future())
        self._jobs.add(job)
        self._turns.append(job)
        self._arrival.set()
        try:
            async with asyncio.timeout(limits.max_wait_s):
                await self._is_settled.wait()
            return await job.outcome
        except TimeoutError:
            message = f"{self.model.id} did not restart within {limits.max_wait_s:g} s (limits.max_wait_s)."
            raise ModelUnavailableError(message) from None
        finally:
            job.outcome.cancel()
            self._jobs.discard(job)
            if job in self._turns:
                self._turns.remove(job)

    async def _launch(self) -> None:
        model = self.model
        load = Load(
            folder=str(self.fingerprint.folder),
            dtype=model.dtype,
            max_tokens=model.max_tokens,
            batch_tokens=model.batch_tokens,
            weights_bytes=model.weights_bytes,
            planned_bytes=self.planned_bytes,
            device=self.device,
        )
        self._crew = crew = EmbeddingCrew(lambda: self.hardware)
        try:
            await require_same_files([self.fingerprint], [self.device])
            await crew.start(self.device)
            self.dimensions = (await crew.ask(load, Loaded)).dimensions
            await require_same_files([self.fingerprint], [self.device])
        except BaseException:
            await crew.stop()
            raise
        self._is_open, self.error = True, None
        self._is_settled.set()

    async def _shut_down(self, reason: str, was_up: bool) -> None:
        self.error, self._is_open = reason, was_up
        self._fail_jobs(reason)
        if was_up:
            self._is_settled.clear()
        assert self._crew
        await self._crew.stop()

    async def _restart(self) -> None:
        self.restarts += 1
        await self._launch()

    async def _serve(self) -> WorkerError:
        """Until the worker fails."""
        crew = self._crew
        assert crew
        crew.failure.add_done_callback(lambda _: self._arrival.set())
        most_characters = _MOST_CHARACTERS_PER_TOKEN * self.model.max_tokens
        while not crew.failure.done():
            if not (turn := self._take_turn()):
                self._arrival.clear()
                await self._arrival.wait()
                continue
            try:
                answer = await crew.ask(Embed([text[:most_characters] for _, text in turn]), Embedded)
            except WorkerError as error:
                return error
            for (job, text), embedding in zip(turn, answer.embeddings, strict=True):
                was_cut = len(text) > most_characters
                job.embeddings.append(replace(embedding, truncated=True) if was_cut else embedding)
                if len(job.embeddings) == len(job.texts) and not job.outcome.done():
                    job.outcome.set_result(job.embeddings)
        return crew.failure.result()

    def _take_turn(self) -> list[tuple[_Job, str]]:
        turn: list[tuple[_Job, str]] = []
        tokens = 0
        while self._turns and tokens < self.model.batch_tokens and len(turn) < _MOST_TEXTS_PER_TURN:
            job = self._turns.popleft()
            turn.append((job, text := job.texts[job.sent]))
            tokens += min(len(text) // _USUAL_CHARACTERS_PER_TOKEN, self.model.max_tokens)
            job.sent += 1
            if job.sent < len(job.texts):
                self._turns.append(job)
        return turn

    def _fail_jobs(self, reason: str) -> None:
        self._turns.clear()
        self._is_settled.set()
        for job in self._jobs:
            if not job.outcome.done():
                job.outcome.set_exception(GenerationError(reason))
