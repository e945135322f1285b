"""A worker's life: load, then lead its replica or follow the leader's steps."""

import socket
from pathlib import Path

import torch

from backends.engine.engine import Engine
from backends.engine.runner import Runner
from backends.engine.scheduler import Scheduler
from backends.model.layout import PackedStep
from backends.speculation.draft_model import ModelGuesser
from backends.speculation.ngrams import NgramGuesser
from backends.speculation.speculator import Guesser, Speculator
from backends.workers.channel import ThreadChannel, frame
from backends.workers.loading import ShardLoader
from backends.workers.messages import (
    AllocateCache,
    Assignment,
    Cancel,
    Failure,
    Order,
    Ready,
    Stage,
    StepReport,
    Submit,
    Wake,
)
from backends.workers.progress import Progress
from backends.workers.reception import Reception


@torch.inference_mode()
def load_and_serve(assignment: Assignment, channel: ThreadChannel[Order], progress: Progress) -> None:
    leads = assignment.rank == assignment.replica.leader_rank
    role = _Leader(assignment, channel, progress) if leads else _Follower(assignment, progress)
    loader = ShardLoader(assignment, progress)
    channel.send(loader.measure())
    order = channel.inbox.get()
    assert isinstance(order, AllocateCache)
    while True:
        runner = loader.finish(order)
        progress.times = runner.times
        progress.enter(Stage.SERVING)
        channel.send(Ready(graphs=len(runner.graph_rows)))
        order = role.serve(runner, order.pages)
        del runner  # there may be no room for the next cache beside this one


class _Leader:
    def __init__(self, assignment: Assignment, channel: ThreadChannel[Order], progress: Progress) -> None:
        self._channel = channel
        self._progress = progress
        self._stages = assignment.replica.stages
        self._scheduler = Scheduler(assignment.limits, 0, self._stages, rope=assignment.architecture.rope)
        self._followers = [socket.socket(fileno=descriptor) for descriptor in assignment.step_sockets]
        self._speculation = assignment.speculation
        self._adapters = assignment.architecture.adapters
        self._reception = Reception(
            self._scheduler,
            Path(assignment.folder),
            assignment.architecture.vocab_size,
            lambda: channel.inbox.put(Wake()),
        )

    def serve(self, runner: Runner, pages: int) -> AllocateCache:
        """Until the cache is to be resized. Sequences outlast that, as they do a preemption."""
        self._scheduler.start_over(pages)
        self._report(self._reception.turn_out_misfits())
        # A CPU computes in the calling thread, so there is nothing to overlap with.
        overlap = runner.model.device.type == "cuda"
        engine = Engine(
            self._scheduler, runner, self._tell_followers, self._stages, overlap, self._speculator(runner)
        )
        order = None
        while order is None:
            self._report(self._reception.let_in(self._adapters))
            runs_a_step = engine.busy
            self._channel.send(engine.advance())
            self._progress.advance(runs_a_step)
            self._progress.times = runner.times
            order = self._take_orders(must_wait=not engine.busy)
        for report in engine.land_all():
            self._channel.send(report)
        if order.refit:
            self._report(self._reception.turn_out_all("The model's adapters were changed."))
            self._adapters = order.refit.adapters
        self._tell_followers(order)
        return order

    def _take_orders(self, must_wait: bool) -> AllocateCache | None:
        while must_wait or not self._channel.inbox.empty():
            must_wait = False
            match self._channel.inbox.get():
                case Submit(requests):
                    for sequence_id, request in requests:
                        self._reception.receive(sequence_id, request)
                case Cancel(sequence_id):
                    self._reception.cancel(sequence_id)
                case AllocateCache() as order:
                    return order
        return None

    def _report(self, failures: list[Failure]) -> None:
        if failures:
            self._channel.send(StepReport([], failures, self._scheduler.stats))

    def _speculator(self, runner: Runner) -> Speculator | None:
        if not self._speculation:
            return None
        guesser: Guesser = NgramGuesser(self._speculation.ngram_match_min)
        if runner.draft:
            guesser = ModelGuesser(runner.draft, self._scheduler, runner.model.architecture.vocab_size)
        return Speculator(self._scheduler, guesser, self._speculation.dynamic)

    def _tell_followers(self, message: PackedStep | AllocateCache) -> None:
        if self._followers:
            data = frame(message)
            for follower in self._followers:
                follower.sendall(data)


class _Follower:
    def __init__(self, assignment: Assignment, progress: Progress) -> None:
        (descriptor,) = assignment.step_sockets
        self._progress = progress
        self._steps: ThreadChannel[PackedStep | AllocateCache] = ThreadChannel(
            descriptor, PackedStep | AllocateCache, on_close=lambda: None
        )

    def serve(self, runner: Runner, pages: int) -> AllocateCache:
        while isinstance(step := self._steps.inbox.get(), PackedStep):
            runner.run(step)
            self._progress.advance()
            self._progress.times = runner.times
        return step
