"""The embedding model's part in a transition. It follows the same rule as a replica."""

import asyncio
import logging
import time
from contextlib import suppress

from backends.embeddings.embedder import Embedder
from backends.errors import WorkerError
from backends.registry import ModelRegistry
from daemon.live.target import Target
from daemon.live.together import to_the_end
from loaders.planning.plan import HOST_INDEX, EmbeddingPlan, identity

log = logging.getLogger(__name__)


async def stop_embedder(embedder: Embedder, drain_timeout_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(drain_timeout_s):
            await embedder.stop()
    await embedder.stop()  # the deadline may have come while its worker was ending


class EmbedderChange:
    def __init__(
        self, registry: ModelRegistry, target: Target, may_fail: bool, drain_timeout_s: float
    ) -> None:
        self._registry = registry
        self._entry = registry.embedding
        self._target = target
        self._may_fail = may_fail
        self._drain_timeout_s = drain_timeout_s
        self.failure: str | None = None
        kept = next(filter(self._is_wanted, self._entry.versions), None)
        self.leaving = [embedder for embedder in self._entry.versions if embedder is not kept]
        self.arriving: EmbeddingPlan | None = target.plan.embedding if target.embedding and not kept else None
        self._entry.expected = self.arriving is not None
        if kept:
            registry.embedder, kept.hardware = kept, target.wishes.loaded.config.hardware
        if target.embedding:
            self._entry.id = target.embedding.id

    @property
    def leaves_a_stranger(self) -> bool:
        """One on a device that was since redefined, which may overlap any of today's."""
        known = {identity(entry.device) for entry in self._target.plan.devices}
        devices = (embedder.device for embedder in self.leaving)
        return any(device.index != HOST_INDEX and identity(device) not in known for device in devices)

    async def start(self) -> None:
        """The one that it replaces, if that still runs, serves until `retire`."""
        plan, model, self.arriving = self.arriving, self._target.embedding, None
        if not (plan and model):
            return
        embedder = Embedder(
            model,
            plan.device,
            plan.planned_bytes,
            self._target.wishes.loaded.config.hardware,
            self._target.embedding_fingerprint,
        )
        self._entry.versions.append(embedder)
        started_s = time.monotonic()
        try:
            await embedder.start()
        except BaseException as error:
            await to_the_end([self._stop(embedder)])
            if not (isinstance(error, WorkerError) and self._may_fail):
                raise
            log.error("%s", error)
            self.failure = self._entry.load_error = str(error)
        else:
            log.info("%s is ready after %.1f s.", model.id, time.monotonic() - started_s)
            self._registry.embedder, self._entry.load_error = embedder, None
        self._entry.expected = False
        self._registry.announce()

    async def retire(self) -> None:
        leaving, self.leaving = self.leaving, []
        if self._registry.embedder in leaving:
            self._registry.embedder = None
        await to_the_end(map(self._stop, leaving))
        for embedder in leaving:
            log.info("%s is unloaded.", embedder.model.id)

    async def _stop(self, embedder: Embedder) -> None:
        await stop_embedder(embedder, self._drain_timeout_s)
        self._entry.versions.remove(embedder)

    def _is_wanted(self, embedder: Embedder) -> bool:
        plan = self._target.plan.embedding
        return (
            plan is not None
            and embedder.model == self._target.embedding
            and embedder.fingerprint == self._target.embedding_fingerprint
            and identity(embedder.device) == identity(plan.device)
        )
