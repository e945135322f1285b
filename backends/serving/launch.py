"""Starts the workers of a language model's replica, on the fastest transport that passes its checks."""

import contextlib
import itertools
import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path

from backends.errors import WorkerError
from backends.protocol.environment import worker_environment
from backends.protocol.messages import (
    AllocateCache,
    LoadShard,
    LoraUpdate,
    ProbeLinks,
    ProbeResult,
    ProfileResult,
    Ready,
    SpeculativeConfig,
    WorkerPhase,
)
from backends.protocol.transport import DIRECT_TRANSFER_HINT, Transport, stage_pairs, transports_for
from backends.serving.launch_spec import LaunchSpec
from backends.serving.worker_group import PhaseError, Worker, WorkerGroup
from loaders.devices.device import MIB
from loaders.models.lora import LoraAdapter
from loaders.planner.plan import BLOCK_TOKENS, ReplicaPlan, blocks_for

_WORKER_MODULE = "backends.worker.main"

log = logging.getLogger(__name__)


class EngineLaunch:
    """One start of a replica's workers, and what it found out. The status reads it while it runs."""

    def __init__(self, launch_spec: LaunchSpec, plan: ReplicaPlan, name: str, group: WorkerGroup) -> None:
        self.transport: Transport | None = None
        self.link_findings: list[str] = []
        self.cache_tokens = 0
        self.num_cuda_graphs = 0
        self.profiles: list[ProfileResult] = []  # by rank
        self._launch_spec = launch_spec
        self._plan = plan
        self._name = name
        self._group = group
        self._devices = [shard.device for shard in plan.shards]
        self._adapters = launch_spec.adapters
        self._trimmed_tokens = 0
        self._cleanup = contextlib.ExitStack()

    async def run(self) -> None:
        if len(self._devices) == 1:
            await self.load_over(None)
            return
        transports = transports_for(self._devices, self._launch_spec.hardware.link_route)
        if transports[0].is_direct and (finding := await self._probe()):
            self._add_finding(finding)
            transports = [transport for transport in transports if not transport.is_direct]
        for transport in transports:
            await self._group.stop()
            try:
                await self.load_over(transport)
            except PhaseError as error:
                if error.phase != WorkerPhase.GROUP_SET_UP:
                    raise
                self._add_finding(f"Over {transport.description}, {error}. {transport.failure_hint}")
            else:
                log.info("%s: the devices are linked by %s, verified.", self._name, transport.description)
                return
        raise WorkerError(f"no route between the devices works. {self.link_findings[-1]}")

    async def load_over(self, transport: Transport | None) -> None:
        """The workers read their weights and do a profile run. Then all allocate the same KV cache."""
        self.transport = transport
        await self._start_shards()
        self.profiles = await self._group.replies(ProfileResult)
        num_blocks = self._choose_num_blocks(self.profiles)
        for worker in self._group.workers:
            worker.process.send(AllocateCache(num_blocks))
        self.num_cuda_graphs = min(ready.num_cuda_graphs for ready in await self._group.replies(Ready))
        self.cache_tokens = num_blocks * BLOCK_TOKENS
        self._trimmed_tokens = self._plan.cache_tokens - self.cache_tokens

    async def resize_cache(self, plan: ReplicaPlan, adapters: tuple[LoraAdapter, ...]) -> None:
        """A cache that was trimmed at the start stays short by as much, but still holds any one request."""
        min_tokens = min(self.cache_tokens, self._launch_spec.plan.limits.max_seq_len)
        num_blocks = blocks_for(max(plan.cache_tokens - self._trimmed_tokens, min_tokens))
        lora_update = None if adapters == self._adapters else LoraUpdate(adapters, plan)
        self._adapters = adapters
        self._group.workers[self._plan.leader_rank].process.send(AllocateCache(num_blocks, lora_update))
        await self._group.replies(Ready)
        self.cache_tokens = num_blocks * BLOCK_TOKENS

    async def close(self) -> None:
        await self._group.stop()
        self._cleanup.close()

    async def _probe(self) -> str | None:
        """Returns the finding if a direct copy is wrong or stalls. NCCL cannot avoid just that pair."""
        pairs = [pair for group in self._plan.tp_groups for pair in itertools.combinations(group, 2)]
        pairs += stage_pairs(self._plan)

        def between(pair: tuple[int, int]) -> str:
            return " and ".join(self._devices[rank].label for rank in pair)

        prober = await self._start_worker(rank=0)
        prober.process.send(ProbeLinks(self._devices, pairs))
        try:
            (result,) = await self._group.replies(ProbeResult)
        except PhaseError as error:
            if error.phase != WorkerPhase.LINK_PROBE:
                raise
            pair = pairs[min(prober.heartbeat.done, len(pairs) - 1)]
            return f"The link probe failed between {between(pair)}: {error.problem}. {DIRECT_TRANSFER_HINT}"
        if result.without_direct_copies:
            log.info(
                "%s: the driver offers no direct transfers for %d of %d pairs of devices, such as %s. "
                "Those pairs use shared memory.",
                self._name,
                len(result.without_direct_copies),
                len(pairs),
                between(result.without_direct_copies[0]),
            )
        return None

    async def _start_shards(self) -> None:
        model, files, plan = self._launch_spec.model, self._launch_spec.files, self._launch_spec.plan
        drafting, leader = model.settings.draft_model, self._plan.leader_rank
        speculation = SpeculativeConfig(
            files.draft_checkpoint, drafting.ngram_match_min, drafting.dynamic_draft
        )
        rendezvous = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpuloom-")))
        check_seed = secrets.randbits(63)
        with contextlib.ExitStack() as sockets:
            step_sockets: list[list[int]] = [[] for _ in self._devices]
            for follower in range(len(self._devices)):
                if follower != leader:
                    for rank, end in zip((leader, follower), socket.socketpair(), strict=True):
                        step_sockets[rank].append(sockets.enter_context(end).fileno())
            for rank, device in enumerate(self._devices):
                worker = await self._start_worker(rank, step_sockets[rank])
                command = LoadShard(
                    spec=plan.spec,
                    checkpoint=files.checkpoint,
                    dtype=plan.dtype,
                    limits=plan.limits,
                    replica=self._plan,
                    rank=rank,
                    min_blocks=blocks_for(model.settings.cache_size or plan.limits.max_seq_len),
                    spare_bytes=self._launch_spec.spare_bytes.get(device.index, 0),
                    transport=self.transport,
                    store_path=str(rendezvous / "store"),
                    check_seed=check_seed,
                    step_sockets=step_sockets[rank],
                    folder=str(model.folder),
                    speculation=speculation if rank == leader and plan.limits.draft_tokens else None,
                )
                worker.process.send(command)

    async def _start_worker(self, rank: int, descriptors: Sequence[int] = ()) -> Worker:
        environment = worker_environment(self._devices[rank], self._devices, self.transport, os.environ)
        return await self._group.start_worker(_WORKER_MODULE, self._devices[rank], environment, descriptors)

    def _choose_num_blocks(self, profiles: list[ProfileResult]) -> int:
        """Every shard holds its part of every block, so the device with the least memory decides."""
        for shard, profile in zip(self._plan.shards, profiles, strict=True):
            tokens = profile.num_blocks * BLOCK_TOKENS
            if tokens == self._plan.cache_tokens:
                continue
            finding = (
                f"overhead is {profile.overhead_bytes // MIB:,} MiB, not the planned "
                f"{shard.overhead_bytes // MIB:,}, which leaves a cache "
                f"of {tokens:,} tokens of the planned {self._plan.cache_tokens:,}"
            )
            if tokens < max(self._launch_spec.model.settings.max_seq_len or 0, BLOCK_TOKENS):
                remedy = "Lower max_seq_len or chunk_size, or allow more memory"
                raise PhaseError(WorkerPhase.WARM_UP, [shard.device], f"{finding}. {remedy}")
            log.warning("%s: on %s, %s.", self._name, shard.device.label, finding)
        return min(profile.num_blocks for profile in profiles)

    def _add_finding(self, finding: str) -> None:
        self.link_findings.append(finding)
        log.warning("%s: %s", self._name, finding)
