"""The workers of one replica, which fail together, and the deadlines that they must meet."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
import psutil

from backends.errors import WorkerError
from backends.protocol.messages import (
    HEARTBEAT_S,
    Event,
    Heartbeat,
    StepReport,
    WorkerFailed,
    WorkerPhase,
)
from backends.serving.launcher import Launcher, WorkerProcess
from loaders.devices.device import Device
from loaders.settings.hardware import HardwareSettings

ReplyT = TypeVar("ReplyT", bound=msgspec.Struct)

_SILENT_AFTER_S = 8 * HEARTBEAT_S
# The keys are the kernel's process states. A process that waits for a core or a disk is slow, not frozen.
# One that sleeps gets longer, since it may be waiting for a driver lock that another process holds.
_FROZEN_AFTER_S: dict[str, float] = {psutil.STATUS_STOPPED: 1, psutil.STATUS_SLEEPING: 10}
_IDLE_CPU_PERCENT = 20  # threads that wait for the GIL use a little


class PhaseError(WorkerError):
    def __init__(self, phase: WorkerPhase, devices: Sequence[Device], problem: str) -> None:
        super().__init__(f"{phase} failed on {' and '.join(device.label for device in devices)}: {problem}")
        self.phase = phase
        self.problem = problem


def deadline_s(phase: WorkerPhase, hardware: HardwareSettings) -> float:
    if phase == WorkerPhase.SERVING:
        return hardware.step_timeout_s
    if phase in (WorkerPhase.LINK_PROBE, WorkerPhase.GROUP_SET_UP):
        # These time out sooner, since another transport may still work.
        return max(min(hardware.load_timeout_s, 30), hardware.load_timeout_s / 5)
    return hardware.load_timeout_s


class Worker:
    """A worker process, and what it last reported."""

    process: WorkerProcess  # set once it has started; its first events may arrive sooner

    def __init__(self, device: Device) -> None:
        self.device = device
        self.heartbeat = Heartbeat()
        self.silent_s = 0.0
        self.replies: asyncio.Queue[msgspec.Struct] = asyncio.Queue()


class WorkerGroup:
    """`failure` resolves to the first thing that goes wrong. After `stop`, the group can start again."""

    failure: asyncio.Future[PhaseError]  # a new one for each start

    def __init__(
        self,
        launcher: Launcher,
        hardware: Callable[[], HardwareSettings],
        on_report: Callable[[StepReport], None],
        has_work: Callable[[], bool],
    ) -> None:
        self.workers: list[Worker] = []
        self._launcher = launcher
        self._hardware = hardware
        self._on_report = on_report
        self._has_work = has_work
        self._stalled_s = 0.0
        self._watchers: list[asyncio.Task[None]] = []

    @property
    def phase(self) -> WorkerPhase:
        """The phase of the slowest worker."""
        return min((worker.heartbeat.phase for worker in self.workers), default=WorkerPhase.PROCESS_START)

    async def start_worker(
        self, module: str, device: Device, environment: Mapping[str, str], descriptors: Sequence[int] = ()
    ) -> Worker:
        if not self._watchers:
            self.failure, self._stalled_s = asyncio.get_running_loop().create_future(), 0
            self._watchers.append(asyncio.create_task(self._watch_deadlines()))
        worker = Worker(device)
        try:
            worker.process = await self._launcher.start(
                module, device, environment, descriptors, Event, partial(self._on_event, worker)
            )
        except OSError as error:
            raise PhaseError(WorkerPhase.PROCESS_START, [device], str(error)) from None
        self.workers.append(worker)
        self._watchers += map(asyncio.create_task, (self._watch_exit(worker), self._watch_freezing(worker)))
        return worker

    async def replies(self, kind: type[ReplyT]) -> list[ReplyT]:
        """Waits for the next reply of each worker, or raises the group's failure."""

        async def collect() -> list[msgspec.Struct]:
            return [await worker.replies.get() for worker in self.workers]

        collecting, failure = asyncio.create_task(collect()), self.failure
        try:
            outcomes: list[asyncio.Future[Any]] = [collecting, failure]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        finally:
            collecting.cancel()
        if failure.done():
            raise failure.result()
        replies = [reply for reply in collecting.result() if isinstance(reply, kind)]
        assert len(replies) == len(self.workers)
        return replies

    async def stop(self) -> None:
        while self._watchers:
            self._watchers.pop().cancel()
        await asyncio.gather(*(worker.process.stop() for worker in self.workers))
        self.workers = []

    def _on_event(self, worker: Worker, event: Event) -> None:
        worker.silent_s = 0
        if isinstance(event, StepReport):
            self._on_report(event)
        elif isinstance(event, Heartbeat):
            if event.ticks != worker.heartbeat.ticks:
                self._stalled_s = 0
            worker.heartbeat = event
        elif isinstance(event, WorkerFailed):
            # When a worker dies, its peers may notice before we do. Its death is the better explanation.
            error = PhaseError(event.phase, [worker.device], event.reason)
            asyncio.get_running_loop().call_later(HEARTBEAT_S, _fail, self.failure, error)
        else:
            worker.replies.put_nowait(event)

    async def _watch_exit(self, worker: Worker) -> None:
        ending = await worker.process.wait_for_exit()
        _fail(self.failure, PhaseError(worker.heartbeat.phase, [worker.device], f"its worker {ending}"))

    async def _watch_freezing(self, worker: Worker) -> None:
        """Silence alone proves nothing: a compiler may hold the GIL, or the machine may be busy."""
        frozen_s, limit_s = 0.0, math.inf
        with contextlib.suppress(psutil.Error):  # it has exited, which `_watch_exit` reports
            process = psutil.Process(worker.process.pid)
            while frozen_s < limit_s:
                await asyncio.sleep(HEARTBEAT_S)
                is_silent = self.phase == WorkerPhase.SERVING and worker.silent_s > 2 * HEARTBEAT_S
                is_idle = is_silent and process.cpu_percent() < _IDLE_CPU_PERCENT
                limit_s = _FROZEN_AFTER_S.get(process.status(), math.inf) if is_idle else math.inf
                frozen_s = frozen_s + HEARTBEAT_S if limit_s < math.inf else 0
            problem = f"its worker has not responded for {worker.silent_s:g} s, and is frozen"
            _fail(self.failure, PhaseError(WorkerPhase.SERVING, [worker.device], problem))

    async def _watch_deadlines(self) -> None:
        # It counts its wake-ups instead of reading the clock, so a pause of this process blames no worker.
        while not self.failure.done():
            await asyncio.sleep(HEARTBEAT_S)
            expects_progress = self.phase < WorkerPhase.SERVING or self._has_work()
            self._stalled_s = self._stalled_s + HEARTBEAT_S if expects_progress else 0
            for worker in self.workers:
                worker.silent_s += HEARTBEAT_S
            limit_s = deadline_s(self.phase, self._hardware())
            max_silent_s = max((worker.silent_s for worker in self.workers), default=0)
            if self._stalled_s > limit_s or max_silent_s > max(limit_s, _SILENT_AFTER_S):
                _fail(self.failure, self._stall_error(limit_s))

    def _stall_error(self, limit_s: float) -> PhaseError:
        phase = self.phase
        setting = "hardware.step_timeout_s" if phase == WorkerPhase.SERVING else "hardware.load_timeout_s"
        limit = f"{limit_s:g} s ({setting})"
        silent = [worker for worker in self.workers if worker.silent_s >= min(_SILENT_AFTER_S, limit_s)]
        if silent:
            devices = [worker.device for worker in silent]
            return PhaseError(phase, devices, f"its worker has not responded for {limit}")
        behind = [worker for worker in self.workers if worker.heartbeat.phase == phase]
        if phase == WorkerPhase.SERVING:
            min_steps = min(worker.heartbeat.done for worker in behind)
            behind = [worker for worker in behind if worker.heartbeat.done == min_steps]
        return PhaseError(phase, [worker.device for worker in behind], f"no progress for {limit}")


def _fail(failure: asyncio.Future[PhaseError], error: PhaseError) -> None:
    if not failure.done():
        failure.set_result(error)
