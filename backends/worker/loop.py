"""A worker's main loop: load the shard, and then schedule steps (the leader) or run the leader's steps."""

import socket
import traceback
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace

from backends.engine.engine import Engine, is_out_of_memory
from backends.engine.host_copier import HostCopier
from backends.engine.model_runner import ModelRunner
from backends.errors import WorkerError
from backends.kernels.host_memory import host_buffer
from backends.protocol.messages import (
    AllocateCache,
    Cancel,
    Command,
    DraftStep,
    LoadShard,
    Ready,
    SequenceFailure,
    StepReport,
    Submit,
    Wakeup,
    WorkerPhase,
)
from backends.protocol.packed_step import PackedStep
from backends.protocol.transfers import Transfer, TransferDone
from backends.scheduler.images import EncoderCache
from backends.scheduler.pending_queue import PendingQueue
from backends.scheduler.scheduler import Scheduler
from backends.speculative.proposers import DraftModelProposer, MtpProposer, NgramProposer, Proposer
from backends.speculative.speculator import Speculator
from backends.worker.loading import ShardLoader
from backends.worker.process import HeartbeatSender
from loaders.planner.plan import NO_HOST_CACHE
from loaders.process.channel import ThreadChannel, frame

if TYPE_CHECKING:
    from backends.worker.image_encoder import ImageEncoder

_FollowerCommand = PackedStep | DraftStep | Transfer | TransferDone | AllocateCache


@torch.inference_mode()
def load_and_serve(load: LoadShard, channel: ThreadChannel[Command], heartbeat: HeartbeatSender) -> None:
    try:
        _load_and_serve(load, channel, heartbeat)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        traceback.print_exception(error)
        raise WorkerError(
            "it ran out of memory. If another program took some after the plan was made, stop it or leave it "
            "room with gpu_memory_utilization; else lower chunk_size or max_batch_size."
        ) from None


def _load_and_serve(load: LoadShard, channel: ThreadChannel[Command], heartbeat: HeartbeatSender) -> None:
    is_leader = load.rank == load.replica.leader_rank
    loader = ShardLoader(load, heartbeat)
    role = (
        _Leader(load, channel, heartbeat, loader.image_encoder) if is_leader else _Follower(load, heartbeat)
    )
    channel.send(loader.profile_memory())
    command = channel.inbox.get()
    assert isinstance(command, AllocateCache)
    allocate_host = cache(host_buffer)  # Pinning is slow, so the buffer outlives a resize of the KV cache.
    while True:
        runner, copier = loader.create_runner(command), None
        if (sizes := load.replica.host_cache) != NO_HOST_CACHE:
            copier = HostCopier(runner.pool_tensors(is_leader), sizes, runner.model.device, allocate_host)
        heartbeat.times = runner.times
        heartbeat.enter(WorkerPhase.SERVING)
        channel.send(Ready(num_cuda_graphs=len(runner.graph_sizes)))
        command = role.serve(runner, copier, command.num_blocks)
        if copier:
            copier.abandon()
        del runner, copier  # The next KV cache may not fit beside this one.


class _Leader:
    """The first rank of the last pipeline stage. It schedules, samples, and talks to the API process."""

    def __init__(
        self,
        load: LoadShard,
        channel: ThreadChannel[Command],
        heartbeat: HeartbeatSender,
        encoder: "ImageEncoder | None",
    ) -> None:
        def wake_up(*_: object) -> None:
            channel.inbox.put(Wakeup())

        self._channel = channel
        self._heartbeat = heartbeat
        self._pp_size = load.replica.pp_size
        self._scheduler = Scheduler(
            load.limits,
            0,
            self._pp_size,
            rope=load.spec.rope,
            sliding_window=load.spec.sliding_window,
            host_cache=load.replica.host_cache,
            encoder_cache=EncoderCache(encoder.vision, encoder.submit, wake_up) if encoder else None,
        )
        self._followers = [socket.socket(fileno=descriptor) for descriptor in load.step_sockets]
        followers = (own for rank, own in enumerate(load.replica.shards) if rank != load.rank)
        self._reads_images = [load.spec.reads_image_embeddings(own.shard) for own in followers]
        self._speculation = load.speculation
        self._loras = load.spec.loras
        self._pending = PendingQueue(self._scheduler, Path(load.folder), load.spec.vocab_size, wake_up)

    def serve(self, runner: ModelRunner, copier: HostCopier | None, num_blocks: int) -> AllocateCache:
        """Serves until the KV cache must be reallocated. Sequences survive that, as after a preemption."""
        self._scheduler.reset(num_blocks)
        self._report(self._pending.abort_oversized())
        # A CPU computes in the calling thread, so there is nothing to overlap with.
        overlap = runner.model.device.type == "cuda"
        speculator = self._new_speculator(runner)
        engine = Engine(
            self._scheduler, runner, self._send_to_followers, self._pp_size, overlap, speculator, copier
        )
        command = None
        while command is None:
            self._report(self._pending.submit_ready(self._loras))
            if runner.model.spec.vision:
                self._report(self._pending.abort_unencodable())
            runs_a_step = engine.busy
            self._channel.send(engine.advance())
            self._heartbeat.advance(runs_a_step)
            self._heartbeat.times = runner.times
            command = self._handle_commands(must_wait=not engine.busy or engine.awaits_images)
        for report in engine.drain():
            self._channel.send(report)
        if command.lora_update:
            self._report(self._pending.abort_all("The model's adapters were changed."))
            self._loras = command.lora_update.adapters
        self._send_to_followers(command)
        return command

    def _handle_commands(self, must_wait: bool) -> AllocateCache | None:
        while must_wait or not self._channel.inbox.empty():
            must_wait = False
            match self._channel.inbox.get():
                case Submit() as submit:
                    for sequence_id, request in submit.unpack():
                        self._pending.add(sequence_id, request)
                case Cancel(sequence_id):
                    self._pending.cancel(sequence_id)
                case AllocateCache() as command:
                    return command
        return None

    def _report(self, failures: list[SequenceFailure]) -> None:
        if failures:
            self._channel.send(StepReport([], failures, self._scheduler.stats))

    def _new_speculator(self, runner: ModelRunner) -> Speculator | None:
        if not self._speculation:
            return None
        proposer: Proposer = NgramProposer(self._speculation.ngram_match_min)
        if runner.draft and runner.model.spec.mtp:
            proposer = MtpProposer(runner.draft, lambda step: self._send_to_followers(DraftStep(step)))
        elif runner.draft:
            proposer = DraftModelProposer(runner.draft, self._scheduler, runner.model.spec.vocab_size)
        return Speculator(self._scheduler, proposer, self._speculation.dynamic)

    def _send_to_followers(self, message: _FollowerCommand) -> None:
        if self._followers:
            data = lean = frame(message)
            if isinstance(message, PackedStep) and message.images:
                lean = frame(replace(message, images=replace(message.images, embeddings=b"")))
            for follower, reads_images in zip(self._followers, self._reads_images, strict=True):
                follower.sendall(data if reads_images else lean)


class _Follower:
    """Any other rank. It runs the steps that the leader sends."""

    def __init__(self, load: LoadShard, heartbeat: HeartbeatSender) -> None:
        (descriptor,) = load.step_sockets
        self._heartbeat = heartbeat
        self._steps: ThreadChannel[_FollowerCommand] = ThreadChannel(
            socket.socket(fileno=descriptor), _FollowerCommand, on_close=lambda: None
        )

    def serve(self, runner: ModelRunner, copier: HostCopier | None, num_blocks: int) -> AllocateCache:
        while not isinstance(command := self._steps.inbox.get(), AllocateCache):
            if isinstance(command, Transfer | TransferDone):
                assert copier
                if isinstance(command, Transfer):
                    copier.start(command)
                else:
                    copier.finish()
                continue
            if isinstance(command, PackedStep):
                runner.run(command)
            elif runner.draft:
                runner.draft.run(command.step)
            self._heartbeat.advance()
            self._heartbeat.times = runner.times
        return command
