"""The leader's loop body: schedule a step, set it going everywhere, and read an earlier one back."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from torch import OutOfMemoryError

from backends.engine.meter import count_step
from backends.engine.outcomes import commit_step
from backends.engine.packing import pack_step
from backends.engine.readout import Readout
from backends.engine.runner import Runner
from backends.engine.scheduler import Scheduler
from backends.engine.sequence import Step
from backends.model.layout import PackedStep
from backends.speculation.speculator import Speculator
from backends.workers.messages import Failure, StepReport

_OUT_OF_MEMORY = (
    "The device ran out of memory for this request. If another program took some, leave it room with "
    "autosplit_reserve; else lower chunk_size or max_batch_size."
)


@dataclass(slots=True)
class _Flight:
    step: Step
    packed: PackedStep
    begun_s: float
    is_timed: bool  # it tells what decoding takes, with guesses or without
    device_s: float = 0.0  # for which the device's work on it held up the host
    readout: Readout | None = None  # set once the leader's own part is queued


class Engine:
    """Keeps several steps in flight, so that no device waits for Python or for another stage.

    With one stage and `overlap`, step n+1 is queued while the device runs step n, and takes its tokens
    from the device. With several, each stage has a step of its own to work on, and the leader, which
    is last, runs its part of a step only when that step is the oldest.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        tell_followers: Callable[[PackedStep], None],
        stages: int,
        overlap: bool,
        speculator: Speculator | None = None,
    ) -> None:
        self.scheduler = scheduler
        self._runner = runner
        self._tell_followers = tell_followers
        self._stages = stages
        self._depth = 2 if stages == 1 and overlap else stages
        self._speculator = speculator
        self._flights: deque[_Flight] = deque()
        self._last_readout: Readout | None = None
        self._last_landing_s = 0.0
        self._counted_until_s: float | None = None  # None after a pause, which belongs to no step

    @property
    def busy(self) -> bool:
        return bool(self._flights or self.scheduler.running or self.scheduler.waiting)

    def advance(self) -> StepReport:
        while len(self._flights) < self._depth:
            begun_s = time.perf_counter()
            speculator = self._speculator if self._speculator and self._speculator.wants_to_guess() else None
            # Guesses start from known tokens, and leave open how many will follow.
            if self._stages == 1 and self._flights and (speculator or self._flights[0].step.has_guesses):
                break
            if not (step := self.scheduler.schedule()):
                break
            try:
                self._take_off(step, speculator, begun_s)
            except (RuntimeError, MemoryError) as error:
                # Followers would be left waiting in a collective, so a split replica has to restart.
                if not (self._runner.is_alone and _is_out_of_memory(error)):
                    raise
                return self._shed(step)
        if self._flights:
            return self._land()
        self._counted_until_s = None
        return StepReport([], [], self.scheduler.stats)

    def land_all(self) -> list[StepReport]:
        """Finishes the steps in flight, and begins no more."""
        return [self._land() for _ in range(len(self._flights))]

    def _take_off(self, step: Step, speculator: Speculator | None, begun_s: float) -> None:
        is_timed, drafting_s = step.decode_rows == len(step.chunks), 0.0
        if speculator and is_timed:
            step, is_timed = speculator.add_guesses(step)
            drafting_s = time.perf_counter() - begun_s if self._runner.draft else 0.0
        flight = _Flight(step, pack_step(step, self._runner.graph_rows), begun_s, is_timed, drafting_s)
        self._flights.append(flight)
        self._tell_followers(flight.packed)
        if self._stages == 1:
            flight.readout = self._launch(flight)

    def _land(self) -> StepReport:
        flight = self._flights.popleft()
        readout = flight.readout or self._launch(flight)
        readout.tokens()
        self._count(flight, readout.waited_s)
        report = commit_step(self.scheduler, flight.step, readout)
        if not self.busy:
            self._counted_until_s = None
        started_s, self._last_landing_s = max(flight.begun_s, self._last_landing_s), time.perf_counter()
        if self._speculator:
            duration_s = self._last_landing_s - started_s if flight.is_timed else None
            self._speculator.learn(flight.step, duration_s)
        return report

    def _count(self, flight: _Flight, waited_s: float) -> None:
        started_s, self._counted_until_s = self._counted_until_s or flight.begun_s, time.perf_counter()
        step_s = self._counted_until_s - started_s
        count_step(self.scheduler, flight.step, flight.packed, step_s, flight.device_s + waited_s)
        self._runner.running_s += waited_s

    def _shed(self, failed: Step) -> StepReport:
        """Ends the request that asked most of the step. The rest are recomputed: their cache has holes."""
        victim = max(failed.chunks, key=lambda chunk: (chunk.stop - chunk.start, chunk.sequence.id)).sequence
        self._flights.clear()
        self._counted_until_s = None
        self.scheduler.end(victim.id)
        self.scheduler.start_over(self.scheduler.pool.total)
        return StepReport([], [Failure(victim.id, _OUT_OF_MEMORY)], self.scheduler.stats)

    def _launch(self, flight: _Flight) -> Readout:
        previous = self._last_readout
        readout = Readout.of_step(flight.step, self._runner.model, previous)
        last_draws = previous.draws_on_device if previous else None
        before_s = self._runner.running_s
        self._runner.run(flight.packed, last_draws, readout.take_logits, readout.take_hidden)
        if self._runner.blocks:
            flight.device_s += self._runner.running_s - before_s
        readout.close()
        self._last_readout = readout
        return readout


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
