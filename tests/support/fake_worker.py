"""Workers that speak the real protocol inside the test's event loop, and compute nothing.

Give a `FakeLauncher` to the reconciler. Its workers take their planned memory as real ones do, and answer
each command after a short random delay. A model whose folder is named `broken` fails its warm-up.
"""

import asyncio
import itertools
from array import array
from collections import Counter
from pathlib import Path

from backends.protocol.messages import (
    HEARTBEAT_S,
    AllocateCache,
    Cancel,
    Embedding,
    Encode,
    EncodeResult,
    EncoderReady,
    Heartbeat,
    LoadEncoder,
    LoadShard,
    ProbeLinks,
    ProbeResult,
    ProfileResult,
    Ready,
    StepReport,
    Submit,
    WorkerFailed,
    WorkerPhase,
)
from backends.protocol.requests import EngineStats, Output
from loaders.planner.plan import blocks_for

MAX_DELAY_S = 0.004
FIRST_PID = 2**22 + 1  # above any that Linux gives out


def token_of(folder):
    """The one token that a model generates, by which a test tells who answered."""
    return ord(Path(folder).name[0])


class FakeLauncher:
    def __init__(self, rng):
        self.rng = rng
        self.workers = []  # those that are alive
        self.num_started = 0
        self.overcommitted = []  # each device that was ever asked for more than it has, with the bytes
        self.held_steps = set()  # the indices of devices whose workers generate nothing for now
        self.held_loads = set()  # those whose workers do not finish loading for now
        self._pids = itertools.count(FIRST_PID)

    async def start(self, module, device, environment, descriptors, event_type, on_event):
        await self.pause()
        self.workers.append(worker := FakeWorker(self, next(self._pids), device, on_event))
        self.num_started += 1
        return worker

    async def pause(self):
        await asyncio.sleep(self.rng.uniform(0, MAX_DELAY_S))

    def check_memory(self):
        held = Counter()
        for worker in self.workers:
            held[worker.device.index] += worker.held_bytes
            if 0 < worker.device.total_bytes < held[worker.device.index]:
                self.overcommitted.append((worker.device.index, held[worker.device.index]))


class FakeWorker:
    def __init__(self, launcher, pid, device, emit):
        self.pid, self.device = pid, device
        self.folder = None
        self.held_bytes = self.num_blocks = 0
        self._launcher, self._emit = launcher, emit
        self._load = None
        self._phase = WorkerPhase.PROCESS_START
        self._ticks = 0
        self._tokens_left = {}
        self._commands = asyncio.Queue()
        self._exited = asyncio.Event()
        self._tasks = [asyncio.create_task(work) for work in (self._run(), self._send_heartbeats())]

    def send(self, command):
        self._commands.put_nowait(command)

    async def wait_for_exit(self):
        await self._exited.wait()
        return "was killed"

    async def stop(self):
        for task in self._tasks:
            task.cancel()
        await self._launcher.pause()  # a killed process keeps its memory for a moment
        self.crash()

    def hang(self):
        """It handles no further command, but its heartbeats go on."""
        self._tasks[0].cancel()

    def crash(self):
        for task in self._tasks:
            task.cancel()
        if not self._exited.is_set():
            self._launcher.workers.remove(self)
            self._exited.set()

    async def _send_heartbeats(self):
        while True:
            self._emit(Heartbeat(self._phase, self._ticks))
            await asyncio.sleep(HEARTBEAT_S)

    async def _run(self):
        while True:
            while not (self._tokens_left and self._commands.empty()):
                command = await self._commands.get()
                await self._launcher.pause()
                while isinstance(command, LoadShard) and self.device.index in self._launcher.held_loads:
                    await self._launcher.pause()
                self._handle(command)
            await self._launcher.pause()
            if self.device.index not in self._launcher.held_steps:
                self._step()

    def _handle(self, command):
        self._ticks += 1
        match command:
            case ProbeLinks():
                self._emit(ProbeResult([]))
            case LoadShard():
                self._load, self.folder = command, command.folder
                self._allocate(0)
                self._emit(ProfileResult(blocks_for(command.replica.cache_tokens), 0))
            case AllocateCache() if Path(self.folder).name == "broken":
                self._emit(WorkerFailed(WorkerPhase.WARM_UP, "its logits are not finite"))
            case AllocateCache(num_blocks):
                # Only a resize goes through the leader, who passes it on.
                for worker in self._replica() if self._phase == WorkerPhase.SERVING else [self]:
                    worker._allocate(num_blocks)
                    worker._become_ready(Ready(0))
            case Submit(requests):
                self._tokens_left |= {sequence_id: request.max_tokens for sequence_id, request in requests}
            case Cancel(sequence_id):
                self._tokens_left.pop(sequence_id, None)
            case LoadEncoder():
                self.folder, self.held_bytes = command.folder, command.planned_bytes
                self._launcher.check_memory()
                self._become_ready(EncoderReady(1))
            case Encode(inputs):
                vector = array("f", [token_of(self.folder)]).tobytes()
                self._emit(EncodeResult([Embedding(vector, 1) for _ in inputs]))

    def _replica(self):
        loaded = (worker for worker in self._launcher.workers if worker._load)
        return [worker for worker in loaded if worker._load.store_path == self._load.store_path]

    def _allocate(self, num_blocks):
        replica = self._load.replica
        shard = replica.shards[self._load.rank]
        block_bytes = shard.cache_bytes // blocks_for(replica.cache_tokens)
        self.num_blocks = num_blocks
        self.held_bytes = shard.weights_bytes + shard.overhead_bytes + num_blocks * block_bytes
        self._launcher.check_memory()

    def _become_ready(self, reply):
        self._phase = WorkerPhase.SERVING
        self._emit(Heartbeat(self._phase, self._ticks))
        self._emit(reply)

    def _step(self):
        self._ticks += 1
        outputs = [
            Output(sequence_id, token_of(self.folder), "length" if left == 1 else None)
            for sequence_id, left in self._tokens_left.items()
        ]
        self._tokens_left = {key: left - 1 for key, left in self._tokens_left.items() if left > 1}
        self._emit(StepReport(outputs, [], EngineStats(running=len(self._tokens_left))))
