"""Brings up a replica's workers, by the fastest route between its devices that proves sound."""

import contextlib
import itertools
import logging
import secrets
import socket
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from backends.errors import WorkerError
from backends.links.routes import Route, routes_for, stage_pairs, tensor_groups
from backends.workers.crew import Crew, StageError, require_same_files
from backends.workers.messages import (
    AllocateCache,
    Assignment,
    Measured,
    Probed,
    ProbeLinks,
    Ready,
    Refit,
    Speculation,
    Stage,
)
from loaders.checkpoint import Checkpoint
from loaders.fingerprint import Fingerprint
from loaders.model.adapter import Adapter
from loaders.planning.memory import MIB
from loaders.planning.plan import PAGE_TOKENS, ModelPlan, ReplicaPlan, pages_for
from loaders.settings import HardwareSettings, ModelSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    """Everything that it takes to start a model's replicas."""

    settings: ModelSettings
    hardware: HardwareSettings
    plan: ModelPlan
    folder: Path
    checkpoint: Checkpoint
    spare_bytes: Mapping[int, int]  # by device: this model's share of the budget that the plan leaves unused
    draft_checkpoint: Checkpoint | None
    fingerprints: tuple[Fingerprint, ...]


class Launch:
    """One replica's start. Its attributes can be read while it is under way."""

    def __init__(
        self, blueprint: Blueprint, plan: ReplicaPlan, name: str, new_crew: Callable[[], Crew]
    ) -> None:
        self._rendezvous = tempfile.TemporaryDirectory(prefix="gpuloom-")  # first, since it can fail
        self.crew = new_crew()
        self.route: Route | None = None
        self.link_findings: list[str] = []
        self.cache_tokens = 0
        self.graphs = 0
        self.measured_overhead_bytes: list[int] = []  # by rank
        self.adapters = blueprint.plan.architecture.adapters
        self._trimmed_tokens = 0
        self._blueprint = blueprint
        self._plan = plan
        self._devices = [shard.device for shard in self._plan.shards]
        self._name = name
        self._new_crew = new_crew

    async def run(self) -> None:
        await require_same_files(self._blueprint.fingerprints, self._devices)
        await self._load_by_any_route()
        await require_same_files(self._blueprint.fingerprints, self._devices)

    async def _load_by_any_route(self) -> None:
        if len(self._devices) == 1:
            await self._load()
            return
        first_route = self._blueprint.hardware.link_route
        routes = routes_for(self._plan, first_route)
        if first_route == "auto" and (finding := await self._probe(routes[0])):
            self._note(finding)
            del routes[0]
        for self.route in routes:
            await self.crew.stop()
            self.crew = self._new_crew()
            try:
                await self._load()
            except StageError as error:
                if error.stage != Stage.GROUP_SET_UP:
                    raise
                self._note(f"Over {self.route.description}, {error}. {self.route.suspect}")
            else:
                log.info("%s: the devices are linked by %s, verified.", self._name, self.route.description)
                return
        raise WorkerError(f"no route between the devices works. {self.link_findings[-1]}")

    async def resize_cache(self, plan: ReplicaPlan, adapters: tuple[Adapter, ...]) -> None:
        """A cache that was trimmed at the start stays short by as much, but still holds any one request."""
        least_tokens = min(self.cache_tokens, self._blueprint.plan.limits.max_seq_len)
        pages = pages_for(max(plan.cache_tokens - self._trimmed_tokens, least_tokens))
        refit = None if adapters == self.adapters else Refit(adapters, plan)
        self.adapters = adapters
        self.crew.workers[self._plan.leader_rank].send(AllocateCache(pages, refit))
        await self.crew.replies(Ready)
        self.cache_tokens = pages * PAGE_TOKENS

    async def close(self) -> None:
        await self.crew.stop()
        self._rendezvous.cleanup()

    async def _probe(self, direct: Route) -> str | None:
        """Why no transfer may go directly, if so. One bad pair decides for the whole replica."""
        pairs = [pair for group in tensor_groups(self._plan) for pair in itertools.combinations(group, 2)]
        pairs += stage_pairs(self._plan)

        def between(pair: tuple[int, int]) -> str:
            return " and ".join(self._devices[rank].label for rank in pair)

        prober = await self.crew.start_worker(self._devices[0], self._devices, route=None)
        prober.send(ProbeLinks(self._devices, pairs))
        try:
            (probed,) = await self.crew.replies(Probed)
        except StageError as error:
            if error.stage != Stage.LINK_PROBE:
                raise
            pair = pairs[min(prober.heartbeat.done, len(pairs) - 1)]
            return f"The link probe failed between {between(pair)}: {error.problem}. {direct.suspect}"
        if probed.without_direct_copies:
            return f"The driver offers no direct transfers between {between(probed.without_direct_copies)}."
        return None

    async def _load(self) -> None:
        await self._start_workers()
        measured = await self.crew.replies(Measured)
        self.measured_overhead_bytes = [reply.overhead_bytes for reply in measured]
        pages = self._settle_cache(measured)
        for worker in self.crew.workers:
            worker.send(AllocateCache(pages))
        self.graphs = min(ready.graphs for ready in await self.crew.replies(Ready))
        self.cache_tokens = pages * PAGE_TOKENS
        self._trimmed_tokens = self._plan.cache_tokens - self.cache_tokens

    async def _start_workers(self) -> None:
        blueprint, model, leader = self._blueprint, self._blueprint.plan, self._plan.leader_rank
        drafting = blueprint.settings.draft_model
        speculation = Speculation(
            blueprint.draft_checkpoint, drafting.ngram_match_min, drafting.dynamic_draft
        )
        check_seed = secrets.randbits(63)
        with contextlib.ExitStack() as sockets:
            step_sockets: list[list[int]] = [[] for _ in self._devices]
            for follower in range(len(self._devices)):
                if follower != leader:
                    for rank, end in zip((leader, follower), socket.socketpair(), strict=True):
                        step_sockets[rank].append(sockets.enter_context(end).fileno())
            for rank, device in enumerate(self._devices):
                worker = await self.crew.start_worker(device, self._devices, self.route, step_sockets[rank])
                assignment = Assignment(
                    architecture=model.architecture,
                    checkpoint=blueprint.checkpoint,
                    dtype=model.dtype,
                    limits=model.limits,
                    replica=self._plan,
                    rank=rank,
                    least_pages=pages_for(blueprint.settings.cache_size or model.limits.max_seq_len),
                    spare_bytes=blueprint.spare_bytes.get(device.index, 0),
                    route=self.route,
                    store_path=str(Path(self._rendezvous.name) / str(check_seed)),
                    check_seed=check_seed,
                    step_sockets=step_sockets[rank],
                    folder=str(blueprint.folder),
                    speculation=speculation if rank == leader and model.limits.draft_tokens else None,
                )
                worker.send(assignment)

    def _settle_cache(self, measured: list[Measured]) -> int:
        """Every shard holds every page, so the tightest device decides."""
        for shard, reply in zip(self._plan.shards, measured, strict=True):
            tokens, settings = reply.pages * PAGE_TOKENS, self._blueprint.settings
            if tokens == self._plan.cache_tokens:
                continue
            finding = (
                f"overhead is {reply.overhead_bytes // MIB:,} MiB, not the planned "
                f"{shard.overhead_bytes // MIB:,}, which leaves a cache "
                f"of {tokens:,} tokens of the planned {self._plan.cache_tokens:,}"
            )
            if tokens < max(settings.max_seq_len or 0, PAGE_TOKENS):
                remedy = "Lower max_seq_len or chunk_size, or allow more memory"
                raise StageError(Stage.WARM_UP, [shard.device], f"{finding}. {remedy}")
            log.warning("%s: on %s, %s.", self._name, shard.device.label, finding)
        return min(reply.pages for reply in measured)

    def _note(self, finding: str) -> None:
        self.link_findings.append(finding)
        log.warning("%s: %s", self._name, finding)
