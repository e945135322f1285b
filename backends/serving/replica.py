"""One copy of a model, whatever its task: its state, its workers, and their restart after a failure."""

import asyncio
import enum
import logging
import time
from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

from backends.errors import WorkerError
from backends.protocol.messages import StepReport, WorkerPhase
from backends.serving.launch_spec import AnyLaunchSpec, find_changed_files
from backends.serving.launcher import Launcher
from backends.serving.totals import ModelTotals
from backends.serving.worker_group import PhaseError, WorkerGroup
from loaders.planner.plan import ReplicaPlan

LaunchSpecT = TypeVar("LaunchSpecT", bound=AnyLaunchSpec)

_MIN_BACK_OFF_S = 0.5
_MAX_BACK_OFF_S = 60.0  # workers that stayed up for this long start again from the minimum

log = logging.getLogger(__name__)


class ReplicaState(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    RESTARTING = enum.auto()  # its workers failed, and requests wait for the first restart
    FAILED = enum.auto()  # a restart failed too, so requests no longer wait, though restarts go on
    STOPPED = enum.auto()


class Traffic(enum.Enum):
    """Whether new requests are meant for a replica. The reconciler sets it, and a restart leaves it alone."""

    STANDBY = enum.auto()  # the replicas that it replaces still take them
    ACTIVE = enum.auto()
    DRAINING = enum.auto()


class ReplicaOwner(Protocol[LaunchSpecT]):
    """What a replica needs of its model."""

    launch_spec: LaunchSpecT  # a reload may replace it with one that needs the same workers
    launcher: Launcher
    totals: ModelTotals

    def on_replica_change(self) -> None:
        """A replica has gone down or come back."""


class Replica(ABC, Generic[LaunchSpecT]):
    """A subclass launches the workers of its task and holds their requests."""

    def __init__(self, owner: ReplicaOwner[LaunchSpecT], index: int) -> None:
        self.index = index
        self.plan = owner.launch_spec.plan.replicas[index]
        self.state = ReplicaState.STARTING
        self.traffic = Traffic.STANDBY
        self.error: str | None = None
        self.restarts = 0
        self.group = WorkerGroup(
            owner.launcher, lambda: owner.launch_spec.hardware, self._on_report, self._has_work
        )
        self._owner = owner
        self._resizing = False
        self._first_start: asyncio.Task[None] | None = None
        self._supervisor: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        plan = self._owner.launch_spec.plan
        return plan.id + (f", replica {self.index}" if len(plan.replicas) > 1 else "")

    @property
    def is_ready(self) -> bool:
        return self.state is ReplicaState.READY

    @property
    def is_active(self) -> bool:
        return self.traffic is Traffic.ACTIVE

    @property
    def is_serving(self) -> bool:
        return self.is_ready and self.is_active

    @property
    def is_memory_changing(self) -> bool:
        """Whether it is being loaded, resized or unloaded. Restarts do not count, as they may never end."""
        return self._resizing or self.state in (ReplicaState.STARTING, ReplicaState.STOPPED)

    @property
    def loaded_fraction(self) -> float:
        """The fraction of its weights that its workers have read."""
        read_bytes = 0
        for worker, shard in zip(self.group.workers, self.plan.shards, strict=False):
            if worker.heartbeat.phase == WorkerPhase.WEIGHT_READING:
                read_bytes += worker.heartbeat.done
            elif worker.heartbeat.phase > WorkerPhase.WEIGHT_READING:
                read_bytes += shard.loaded_bytes
        return read_bytes / sum(shard.loaded_bytes for shard in self.plan.shards)

    async def start(self) -> None:
        """Only `stop` ends the start, so that another caller can take over the wait from a cancelled one.

        The last caller must call `stop` in the end, even if this raises.
        """

        async def start() -> None:
            await self._start_workers()
            self._supervisor = asyncio.create_task(self._supervise())

        self._first_start = self._first_start or asyncio.create_task(start())
        await asyncio.shield(self._first_start)

    async def stop(self, reason: str) -> None:
        """Returns once its memory is free."""
        if task := self._supervisor or self._first_start:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        self.traffic = Traffic.DRAINING
        await self._go_down(ReplicaState.STOPPED, reason)

    async def resize_cache(self, plan: ReplicaPlan) -> None:
        """Also applies the launch spec's LoRA adapters. New ones fail running requests, so drain first."""
        self.plan = plan
        if not self.is_ready:
            return  # its restart applies the plan
        self._resizing = True
        try:
            await self._apply_plan()
        except WorkerError:
            await self._stop_workers()  # the supervisor reports the error, and restarts with the new plan
        finally:
            self._resizing = False

    @property
    @abstractmethod
    def load(self) -> int:
        """How many sequences or requests it holds."""

    @abstractmethod
    async def _launch(self) -> None:
        """Starts the workers, and returns once they are ready."""

    @abstractmethod
    def _drop_requests(self, reason: str) -> None:
        """Fails, or sets aside for a retry, all that the workers held."""

    async def _apply_plan(self) -> None:
        """Gives running workers the KV cache of `self.plan`, if their task has one."""

    def _on_report(self, report: StepReport) -> None:
        """Receives the outputs of an engine step, if the workers run an engine."""

    async def _serve_until_failure(self) -> WorkerError:
        return await asyncio.shield(self.group.failure)

    async def _stop_workers(self) -> None:
        await self.group.stop()

    def _has_work(self) -> bool:
        return bool(self.load) or self._resizing or not self.is_ready

    async def _start_workers(self) -> None:
        await self._require_same_files()
        launched = self.plan
        await self._launch()
        await self._require_same_files()
        while launched is not self.plan:  # it was resized during the launch
            launched = self.plan
            await self._apply_plan()
        self.state, self.error = ReplicaState.READY, None

    async def _require_same_files(self) -> None:
        if problem := await find_changed_files(self._owner.launch_spec):
            raise PhaseError(
                WorkerPhase.WEIGHT_READING, [shard.device for shard in self.plan.shards], problem
            )

    async def _go_down(self, state: ReplicaState, reason: str) -> None:
        self.state = state
        self._drop_requests(reason)
        self._owner.on_replica_change()
        await self._stop_workers()

    async def _supervise(self) -> None:
        """Restarts failed workers, after a pause that doubles while they keep failing."""
        back_off_s = _MIN_BACK_OFF_S
        while True:
            ready_at_s = time.monotonic()
            problem, state = str(await self._serve_until_failure()), ReplicaState.RESTARTING
            if time.monotonic() - ready_at_s > _MAX_BACK_OFF_S:
                back_off_s = _MIN_BACK_OFF_S
            while True:
                log.error("%s: %s. Restarting in %g s.", self.name, problem.rstrip("."), back_off_s)
                self.error = f"{self.name}: {problem}"
                await self._go_down(state, self.error)
                await asyncio.sleep(back_off_s)
                back_off_s = min(2 * back_off_s, _MAX_BACK_OFF_S)
                self.restarts += 1
                self._owner.totals.restarts += 1
                try:
                    await self._start_workers()
                    break
                except (WorkerError, OSError) as error:  # the host may be short of descriptors or disk
                    problem, state = str(error), ReplicaState.FAILED
            log.info("%s serves again.", self.name)
            self._owner.on_replica_change()
