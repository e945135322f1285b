"""Workers that stand or fall together, and the deadlines that they are held to."""

import asyncio
import contextlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import psutil
from anyio import to_thread

from backends.errors import WorkerError
from backends.links.routes import Route
from backends.workers.environment import worker_environment
from backends.workers.messages import HEARTBEAT_S, Failed, Heartbeat, News, Reply, Stage, StepReport
from backends.workers.process import Worker, spawn
from loaders.devices.device import Device
from loaders.fingerprint import Fingerprint, take_fingerprint
from loaders.settings import HardwareSettings

ReplyKind = TypeVar("ReplyKind", bound=Reply)

_SILENT_AFTER_S = 8 * HEARTBEAT_S
# By the kernel's word for a process. One that waits for a core or a disk is slow, not frozen, and one
# that sleeps may be waiting for a driver that another process holds.
_FROZEN_AFTER_S: dict[str, float] = {psutil.STATUS_STOPPED: 1, psutil.STATUS_SLEEPING: 10}
_IDLE_CPU_PERCENT = 20  # threads that wait for the interpreter use a little


class StageError(WorkerError):
    def __init__(self, stage: Stage, devices: Sequence[Device], problem: str) -> None:
        super().__init__(f"{stage} failed on {' and '.join(device.label for device in devices)}: {problem}")
        self.stage = stage
        self.problem = problem


async def require_same_files(fingerprints: Sequence[Fingerprint], devices: Sequence[Device]) -> None:
    """Workers that read other files than their model was loaded from would give one name two versions."""
    for known in fingerprints:
        if known != await to_thread.run_sync(take_fingerprint, known.folder, abandon_on_cancel=True):
            problem = f"the files in {known.folder} have changed. Load the model again, or reload the config"
            raise StageError(Stage.WEIGHT_READING, devices, problem)


def deadline_s(stage: Stage, hardware: HardwareSettings) -> float:
    if stage == Stage.SERVING:
        return hardware.step_timeout_s
    if stage in (Stage.LINK_PROBE, Stage.GROUP_SET_UP):
        # Less patience where another route is still to be tried.
        return max(min(hardware.load_timeout_s, 30), hardware.load_timeout_s / 5)
    return hardware.load_timeout_s


class Crew:
    """`failure` resolves to the first thing that goes wrong. Whoever starts a crew must stop it."""

    def __init__(
        self,
        hardware: Callable[[], HardwareSettings],
        on_report: Callable[[StepReport], None],
        has_work: Callable[[], bool],
    ) -> None:
        self.workers: list[Worker] = []
        self.failure: asyncio.Future[StageError] = asyncio.get_running_loop().create_future()
        self._hardware = hardware
        self._on_report = on_report
        self._has_work = has_work
        self._replies: dict[Worker, asyncio.Queue[Reply]] = {}
        self._stalled_s = 0.0
        self._tasks = [asyncio.create_task(self._keep_deadlines())]

    @property
    def stage(self) -> Stage:
        """That of the worker that the others wait for."""
        return min((worker.heartbeat.stage for worker in self.workers), default=Stage.PROCESS_START)

    async def start_worker(
        self, device: Device, peers: Sequence[Device], route: Route | None, descriptors: Sequence[int] = ()
    ) -> Worker:
        environment = worker_environment(device, peers, route, os.environ)
        return await self._start("backends.workers.main", News, device, environment, descriptors)

    async def _start(
        self,
        module: str,
        news_type: Any,
        device: Device,
        environment: Mapping[str, str],
        descriptors: Sequence[int],
    ) -> Worker:
        try:
            process, connection = await spawn(module, environment, descriptors)
        except OSError as error:
            raise StageError(Stage.PROCESS_START, [device], str(error)) from None
        worker = Worker(device, process)
        self.workers.append(worker)
        self._replies[worker] = asyncio.Queue()
        self._tasks += map(asyncio.create_task, (self._mourn(worker), self._notice_freezing(worker)))
        await worker.listen(connection, news_type, self._hear)
        return worker

    async def replies(self, kind: type[ReplyKind]) -> list[ReplyKind]:
        """The next reply of each worker."""

        async def collect() -> list[Reply]:
            return [await self._replies[worker].get() for worker in self.workers]

        collecting = asyncio.create_task(collect())
        try:
            outcomes: list[asyncio.Future[Any]] = [collecting, self.failure]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        finally:
            collecting.cancel()
        if self.failure.done():
            raise self.failure.result()
        replies: list[ReplyKind] = [reply for reply in collecting.result() if isinstance(reply, kind)]
        assert len(replies) == len(self.workers)
        return replies

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(worker.stop() for worker in self.workers))
        self.workers = []

    def _hear(self, worker: Worker, news: News) -> None:
        worker.silent_s = 0
        if isinstance(news, StepReport):
            self._on_report(news)
        elif isinstance(news, Heartbeat):
            if news.ticks != worker.heartbeat.ticks:
                self._stalled_s = 0
            worker.heartbeat = news
        elif isinstance(news, Failed):
            # When a worker dies, its peers may notice before we do. Its death is the better explanation.
            error = StageError(news.stage, [worker.device], news.reason)
            asyncio.get_running_loop().call_later(HEARTBEAT_S, self._fail, error)
        else:
            self._replies[worker].put_nowait(news)

    async def _mourn(self, worker: Worker) -> None:
        ending = await worker.wait_for_exit()
        self._fail(StageError(worker.heartbeat.stage, [worker.device], f"its worker {ending}"))

    async def _notice_freezing(self, worker: Worker) -> None:
        """Silence alone proves nothing: a compiler may hold the interpreter, or the machine be busy."""
        motionless_s, limit_s = 0.0, math.inf
        with contextlib.suppress(psutil.Error):  # it has ended
            process = psutil.Process(worker.pid)
            while motionless_s < limit_s:
                await asyncio.sleep(HEARTBEAT_S)
                is_silent = self.stage == Stage.SERVING and worker.silent_s > 2 * HEARTBEAT_S
                is_idle = is_silent and process.cpu_percent() < _IDLE_CPU_PERCENT
                limit_s = _FROZEN_AFTER_S.get(process.status(), math.inf) if is_idle else math.inf
                motionless_s = motionless_s + HEARTBEAT_S if limit_s < math.inf else 0
            problem = f"its worker has not responded for {worker.silent_s:g} s, and is frozen"
            self._fail(StageError(Stage.SERVING, [worker.device], problem))

    async def _keep_deadlines(self) -> None:
        # Ticks are counted, not the clock read: time in which this process was held up blames no worker.
        while not self.failure.done():
            await asyncio.sleep(HEARTBEAT_S)
            expects_progress = self.stage < Stage.SERVING or self._has_work()
            self._stalled_s = self._stalled_s + HEARTBEAT_S if expects_progress else 0
            for worker in self.workers:
                worker.silent_s += HEARTBEAT_S
            limit_s = deadline_s(self.stage, self._hardware())
            longest_silence_s = max((worker.silent_s for worker in self.workers), default=0)
            if self._stalled_s > limit_s or longest_silence_s > max(limit_s, _SILENT_AFTER_S):
                self._fail(self._stall_error(limit_s))

    def _stall_error(self, limit_s: float) -> StageError:
        stage = self.stage
        setting = "hardware.step_timeout_s" if stage == Stage.SERVING else "hardware.load_timeout_s"
        if silent := [
            worker.device for worker in self.workers if worker.silent_s >= min(_SILENT_AFTER_S, limit_s)
        ]:
            return StageError(stage, silent, f"its worker has not responded for {limit_s:g} s ({setting})")
        behind = [worker for worker in self.workers if worker.heartbeat.stage == stage]
        if stage == Stage.SERVING:
            fewest_steps = min(worker.heartbeat.done for worker in behind)
            behind = [worker for worker in behind if worker.heartbeat.done == fewest_steps]
        return StageError(
            stage, [worker.device for worker in behind], f"no progress for {limit_s:g} s ({setting})"
        )

    def _fail(self, error: StageError) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
