"""A served embedding model. It has a language model's lifecycle, with another task and worker."""

import asyncio
import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from backends.errors import GenerationError, ModelUnavailableError, QueueFullError, WorkerError
from backends.protocol.environment import worker_environment
from backends.protocol.messages import Embed, Embedding, EmbedResult, EncoderReady, LoadEncoder
from backends.serving.launch_spec import EmbeddingLaunchSpec
from backends.serving.model import ModelVersion
from backends.serving.replica import Replica, ReplicaOwner, ReplicaState
from loaders.settings.limits import LimitSettings

_WORKER_MODULE = "backends.worker.embedding_main"
# The folder is complete before a worker starts, and a progress bar would garble the log.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

_TYPICAL_CHARACTERS_PER_TOKEN = 4
# A tokenizer reads a whole text before truncating it, and takes 100 times the text's size to do so.
_MAX_CHARACTERS_PER_TOKEN = 64
_MAX_BATCH_TEXTS = 256


@dataclass(eq=False)
class _Job:
    texts: Sequence[str]
    result: asyncio.Future[list[Embedding]]
    num_sent: int = 0
    embeddings: list[Embedding] = field(default_factory=list)


class EmbeddingReplica(Replica[EmbeddingLaunchSpec]):
    """Sends its worker about one batch at a time, filled round-robin from all requests.

    So a short request never waits for a long one to end, and a client that leaves costs no further batch.
    """

    def __init__(self, owner: ReplicaOwner[EmbeddingLaunchSpec], index: int) -> None:
        super().__init__(owner, index)
        self.dimensions = 0  # known once it has started
        self._jobs: set[_Job] = set()
        self._queue: deque[_Job] = deque()  # the jobs with texts left to send
        self._queue_changed = asyncio.Event()
        self._batch_in_flight = False
        self._restart_over = asyncio.Event()

    @property
    def load(self) -> int:
        return len(self._jobs)

    async def embed(self, texts: Sequence[str], limits: LimitSettings) -> list[Embedding]:
        if self.load > (limit := limits.max_queued_requests):  # one of them is running
            raise QueueFullError(
                f"The queue for {self.name} is full: {limit} requests (limits.max_queued_requests)."
            )
        job = _Job(texts, asyncio.get_running_loop().create_future())
        self._jobs.add(job)
        self._queue.append(job)
        self._queue_changed.set()
        try:
            async with asyncio.timeout(limits.max_wait_s):
                await self._restart_over.wait()
            return await job.result
        except TimeoutError:
            message = f"{self.name} did not restart within {limits.max_wait_s:g} s (limits.max_wait_s)."
            raise ModelUnavailableError(message) from None
        finally:
            job.result.cancel()
            self._jobs.discard(job)
            if job in self._queue:
                self._queue.remove(job)

    async def _launch(self) -> None:
        launch_spec, (shard,) = self._owner.launch_spec, self.plan.shards
        model, device = launch_spec.model, shard.device
        environment = worker_environment(device, [device], None, os.environ) | _ENVIRONMENT
        worker = await self.group.start_worker(_WORKER_MODULE, device, environment)
        command = LoadEncoder(
            folder=str(launch_spec.fingerprints[0].folder),
            dtype=model.dtype,
            max_tokens=model.max_tokens,
            batch_tokens=model.batch_tokens,
            weights_bytes=model.weights_bytes,
            planned_bytes=shard.planned_bytes,
            device=device,
        )
        worker.process.send(command)
        self.dimensions = (await self.group.replies(EncoderReady))[0].dimensions

    async def _serve_until_failure(self) -> WorkerError:
        self._restart_over.set()
        failure, (worker,) = self.group.failure, self.group.workers
        failure.add_done_callback(lambda _: self._queue_changed.set())
        max_characters = _MAX_CHARACTERS_PER_TOKEN * self._owner.launch_spec.model.max_tokens
        while not failure.done():
            if not (batch := self._next_batch()):
                self._queue_changed.clear()
                await self._queue_changed.wait()
                continue
            worker.process.send(Embed([text[:max_characters] for _, text in batch]))
            self._batch_in_flight = True
            try:
                (reply,) = await self.group.replies(EmbedResult)
            except WorkerError as error:
                return error
            finally:
                self._batch_in_flight = False
            for (job, text), embedding in zip(batch, reply.embeddings, strict=True):
                was_cut = len(text) > max_characters
                job.embeddings.append(replace(embedding, truncated=True) if was_cut else embedding)
                if len(job.embeddings) == len(job.texts) and not job.result.done():
                    job.result.set_result(job.embeddings)
        return failure.result()

    def _has_work(self) -> bool:
        """A batch must meet its deadline even if all its clients have left."""
        return self._batch_in_flight or not self.is_ready

    def _next_batch(self) -> list[tuple[_Job, str]]:
        model, tokens = self._owner.launch_spec.model, 0
        batch: list[tuple[_Job, str]] = []
        while self._queue and tokens < model.batch_tokens and len(batch) < _MAX_BATCH_TEXTS:
            job = self._queue.popleft()
            batch.append((job, text := job.texts[job.num_sent]))
            tokens += min(len(text) // _TYPICAL_CHARACTERS_PER_TOKEN, model.max_tokens)
            job.num_sent += 1
            if job.num_sent < len(job.texts):
                self._queue.append(job)
        return batch

    def _drop_requests(self, reason: str) -> None:
        self._queue.clear()
        for job in self._jobs:
            if not job.result.done():
                job.result.set_exception(GenerationError(reason))
        self._restart_over.set()
        if self.state is ReplicaState.RESTARTING:
            self._restart_over.clear()


class Embedder(ModelVersion[EmbeddingLaunchSpec, EmbeddingReplica]):
    """Routes get one from `ModelRegistry.wait_for_embedder`. Its plan has a single replica."""

    task = "embed"
    replica_type = EmbeddingReplica

    @property
    def dimensions(self) -> int:
        return self.replicas[0].dimensions

    async def embed(self, texts: Sequence[str], limits: LimitSettings) -> list[Embedding]:
        """`texts` must not be empty. A request that arrives during a restart waits for it."""
        for replica in self.replicas:
            if replica.state in (ReplicaState.READY, ReplicaState.RESTARTING):
                return await replica.embed(texts, limits)
        raise ModelUnavailableError(" ".join(self.errors) or self._unloaded_reason)
