"""A served embedding model or reranker. It has a language model's lifecycle, with another task and worker."""

import asyncio
import math
import os
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from backends.errors import (
    GenerationError,
    ModelUnavailableError,
    TooManyTokensError,
    WorkerError,
)
from backends.protocol.environment import worker_environment
from backends.protocol.messages import (
    Embedding,
    Encode,
    EncodeResult,
    EncoderInput,
    EncoderReady,
    LoadEncoder,
)
from backends.serving.admission import check_queued_requests, counted
from backends.serving.launch_spec import EncoderLaunchSpec
from backends.serving.launcher import Launcher
from backends.serving.model import ModelVersion
from backends.serving.replica import Replica, ReplicaOwner, ReplicaState
from backends.serving.totals import ModelTotals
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
    shared: EncoderInput  # all but the text of each input
    caller: str
    on_tokens: Callable[[int], None] | None  # is told the size of each input that was encoded
    tokens_left: float = math.inf
    result: asyncio.Future[list[Embedding]] = field(default_factory=asyncio.Future)
    num_sent: int = 0
    embeddings: list[Embedding] = field(default_factory=list)


class EncoderReplica(Replica[EncoderLaunchSpec]):
    """Sends its worker about one batch at a time, filled round-robin by caller, and then by request.

    So a short request never waits for a long one to end, and a client that leaves costs no further batch.
    """

    def __init__(self, owner: ReplicaOwner[EncoderLaunchSpec], index: int) -> None:
        super().__init__(owner, index)
        self.dimensions = 0  # known once it has started
        self._jobs: set[_Job] = set()
        self._jobs_by_caller: Counter[str] = Counter()
        self._queue: OrderedDict[str, deque[_Job]] = OrderedDict()  # each caller's jobs with texts to send
        self._queue_changed = asyncio.Event()
        self._batch_in_flight = False
        self._restart_over = asyncio.Event()

    @property
    def load(self) -> int:
        return len(self._jobs)

    async def run(self, job: _Job, limits: LimitSettings) -> list[Embedding]:
        check_queued_requests(self.name, self._jobs_by_caller, job.caller, 1, limits)
        self._jobs.add(job)
        self._queue.setdefault(job.caller, deque()).append(job)
        self._queue_changed.set()
        try:
            with counted(self._jobs_by_caller, job.caller):
                async with asyncio.timeout(limits.max_wait_s):
                    await self._restart_over.wait()
                return await job.result
        except TimeoutError:
            message = f"{self.name} did not restart within {limits.max_wait_s:g} s (limits.max_wait_s)."
            raise ModelUnavailableError(message) from None
        finally:
            job.result.cancel()
            self._jobs.discard(job)
            if job in (queued := self._queue.get(job.caller, deque())):
                queued.remove(job)
                if not queued:
                    del self._queue[job.caller]

    async def _launch(self) -> None:
        launch_spec, (shard,) = self._owner.launch_spec, self.plan.shards
        model, device = launch_spec.model, shard.device
        environment = worker_environment(device, [device], None, os.environ) | _ENVIRONMENT
        worker = await self.group.start_worker(_WORKER_MODULE, device, environment)
        command = LoadEncoder(
            is_reranker=model.task == "rerank",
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
        while not failure.done():
            if not (batch := self._next_batch()):
                self._queue_changed.clear()
                await self._queue_changed.wait()
                continue
            worker.process.send(Encode([item for _, item in batch]))
            self._batch_in_flight = True
            try:
                (reply,) = await self.group.replies(EncodeResult)
            except WorkerError as error:
                return error
            finally:
                self._batch_in_flight = False
            for (job, item), embedding in zip(batch, reply.embeddings, strict=True):
                self._deliver(job, item, embedding)
        return failure.result()

    def _deliver(self, job: _Job, item: EncoderInput, embedding: Embedding) -> None:
        self._owner.totals.prompt_tokens += embedding.tokens
        if job.result.done():
            return
        if job.on_tokens:
            job.on_tokens(embedding.tokens)
        was_cut = (item.text, item.query) != (job.texts[len(job.embeddings)], job.shared.query)
        job.embeddings.append(replace(embedding, truncated=True) if was_cut else embedding)
        job.tokens_left -= embedding.tokens
        if job.tokens_left < 0:
            job.result.set_exception(TooManyTokensError())
        elif len(job.embeddings) == len(job.texts):
            job.result.set_result(job.embeddings)

    def _has_work(self) -> bool:
        """A batch must meet its deadline even if all its clients have left."""
        return self._batch_in_flight or not self.is_ready

    def _next_batch(self) -> list[tuple[_Job, EncoderInput]]:
        model, tokens = self._owner.launch_spec.model, 0
        batch: list[tuple[_Job, EncoderInput]] = []
        max_characters = _MAX_CHARACTERS_PER_TOKEN * model.max_tokens
        while self._queue and tokens < model.batch_tokens and len(batch) < _MAX_BATCH_TEXTS:
            caller, jobs = self._queue.popitem(last=False)
            job = jobs.popleft()
            text, query = job.texts[job.num_sent][:max_characters], job.shared.query
            batch.append((job, replace(job.shared, text=text, query=query and query[:max_characters])))
            tokens += min((len(text) + len(query or "")) // _TYPICAL_CHARACTERS_PER_TOKEN, model.max_tokens)
            job.num_sent += 1
            if job.num_sent < len(job.texts):
                jobs.append(job)
            if jobs:
                self._queue[caller] = jobs
        return batch

    def _drop_requests(self, reason: str) -> None:
        self._queue.clear()
        for job in self._jobs:
            if not job.result.done():
                job.result.set_exception(GenerationError(reason))
        self._restart_over.set()
        if self.state is ReplicaState.RESTARTING:
            self._restart_over.clear()


class ServedEncoder(ModelVersion[EncoderLaunchSpec, EncoderReplica]):
    """Routes get one from `ModelRegistry.find_encoder`. Its plan has a single replica.

    A request must have at least one text. If it arrives during a restart, it waits.
    """

    replica_type = EncoderReplica

    def __init__(
        self,
        launch_spec: EncoderLaunchSpec,
        launcher: Launcher,
        totals: ModelTotals,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(launch_spec, launcher, totals, on_change)
        self.task = launch_spec.model.task

    @property
    def dimensions(self) -> int:
        return self.replicas[0].dimensions

    async def embed(
        self,
        texts: Sequence[str],
        limits: LimitSettings,
        prompt: str | None = None,
        caller: str = "",
        on_tokens: Callable[[int], None] | None = None,
    ) -> list[Embedding]:
        """Without a `prompt`, the folder's default prompt applies."""
        return await self._run(_Job(texts, EncoderInput("", prompt), caller, on_tokens), limits)

    async def score(
        self,
        query: str,
        documents: Sequence[str],
        limits: LimitSettings,
        max_document_tokens: int | None = None,
        caller: str = "",
        on_tokens: Callable[[int], None] | None = None,
    ) -> list[Embedding]:
        """Each result's vector is the score. Raises TooManyTokensError past `limits.max_request_tokens`."""
        max_tokens = max_document_tokens and min(max_document_tokens, self.launch_spec.model.max_tokens)
        shared = EncoderInput("", query=query, max_text_tokens=max_tokens)
        return await self._run(_Job(documents, shared, caller, on_tokens, limits.max_request_tokens), limits)

    async def _run(self, job: _Job, limits: LimitSettings) -> list[Embedding]:
        for replica in self.replicas:
            if replica.state in (ReplicaState.READY, ReplicaState.RESTARTING):
                return await replica.run(job, limits)
        raise ModelUnavailableError(" ".join(self.errors) or self._unloaded_reason)
