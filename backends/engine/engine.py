"""The body of the leader's loop: schedule a step, launch it on every shard, and collect an earlier one."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import OutOfMemoryError, Tensor

from backends.engine.batch_builder import pack_step
from backends.engine.model_runner import ModelRunner
from backends.engine.output_processor import count_step, update_from_output
from backends.engine.pending_drafts import PendingDrafts
from backends.protocol.messages import SequenceFailure, StepReport
from backends.protocol.packed_step import PackedStep
from backends.sampling.metadata import SamplerOutput, SamplingMetadata, build_sample_rows
from backends.sampling.sampler import Sampler
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Step

_OUT_OF_MEMORY = (
    "The device ran out of memory for this request. If another program took some, leave it room with "
    "autosplit_reserve; else lower chunk_size or max_batch_size."
)


class SpeculativeDecoder(Protocol):
    """The engine's view of speculative decoding, which `backends.speculative` implements."""

    def should_draft(self) -> bool: ...
    def add_drafts(self, step: Step) -> tuple[Step, bool, PendingDrafts | None]: ...
    def draft_ahead(self, step: Step, samples: Tensor) -> None: ...
    def record(self, step: Step, duration_s: float | None) -> None: ...


@dataclass(slots=True)
class _InFlightStep:
    step: Step
    packed: PackedStep
    start_s: float
    is_typical_decode: bool  # whether its duration tells what a decode step costs, with drafts or without
    device_s: float = 0.0  # how long the device's work on it blocked the host
    drafts: PendingDrafts | None = None
    output: SamplerOutput | None = None  # set once the leader has queued its own part


class Engine:
    """Keeps several steps in flight, so that no device waits for Python or for another pipeline stage.

    With one stage and `overlap`, step n+1 is queued while the device runs step n, and reads its input tokens
    on the device. With several, each stage works on its own step. The leader is in the last stage, so it
    executes a step only when that step is the oldest.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        send_to_followers: Callable[[PackedStep], None],
        pp_size: int,
        overlap: bool,
        speculator: SpeculativeDecoder | None = None,
    ) -> None:
        self.scheduler = scheduler
        self._runner = runner
        self._send_to_followers = send_to_followers
        self._pp_size = pp_size
        self._max_in_flight = 2 if pp_size == 1 and overlap else pp_size
        self._speculator = speculator
        self._in_flight: deque[_InFlightStep] = deque()
        self._last_output: SamplerOutput | None = None
        self._last_collected_s = 0.0
        self._counted_until_s: float | None = None  # None after idle time, which belongs to no step

    @property
    def busy(self) -> bool:
        return bool(self._in_flight or self.scheduler.running or self.scheduler.waiting)

    def advance(self) -> StepReport:
        """Launches as many steps as may be in flight, and then waits for the oldest."""
        while len(self._in_flight) < self._max_in_flight:
            start_s = time.perf_counter()
            speculator = self._speculator if self._speculator and self._speculator.should_draft() else None
            # Drafting needs the last token on the host, and a step with drafts accepts an unknown number.
            if self._pp_size == 1 and self._in_flight and (speculator or self._in_flight[0].step.has_drafts):
                break
            if not (step := self.scheduler.schedule()):
                break
            try:
                self._launch(step, speculator, start_s)
            except (RuntimeError, MemoryError) as error:
                # Followers would be left waiting in a collective, so a distributed replica must restart.
                if self._runner.is_distributed or not is_out_of_memory(error):
                    raise
                return self._abort_on_oom(step)
        if self._in_flight:
            return self._collect()
        self._counted_until_s = None
        return StepReport([], [], self.scheduler.stats)

    def drain(self) -> list[StepReport]:
        """Collects the steps in flight without launching more."""
        return [self._collect() for _ in range(len(self._in_flight))]

    def _launch(self, step: Step, speculator: SpeculativeDecoder | None, start_s: float) -> None:
        is_typical, draft_s, drafts = step.num_decodes == len(step.chunks), 0.0, None
        if speculator and is_typical:
            if self._runner.draft and self._runner.draft.is_distributed:
                # The stage's other ranks run steps in the order they were sent, so the leader must too.
                for earlier in self._in_flight:
                    earlier.output = earlier.output or self._execute(earlier)
            step, is_typical, drafts = speculator.add_drafts(step)
            if drafts and self._pp_size > 1:  # The first stage gets its tokens from the host.
                drafts.wait()
                drafts = None
            draft_s = time.perf_counter() - start_s if self._runner.draft else 0.0
        packed = pack_step(step, self._runner.graph_sizes)
        current = _InFlightStep(step, packed, start_s, is_typical, draft_s, drafts)
        self._in_flight.append(current)
        self._send_to_followers(current.packed)
        if self._pp_size == 1:
            current.output = self._execute(current)
            samples = current.output.device_tokens
            if self._speculator and self._max_in_flight > 1 and samples is not None:
                self._speculator.draft_ahead(step, samples)

    def _execute(self, current: _InFlightStep) -> SamplerOutput:
        """Queues the forward pass, the sampling, and the copies of the results to the host."""
        runner, previous = self._runner, self._last_output
        prev_samples = previous.device_tokens if previous else None
        sampler = Sampler(runner.model, SamplingMetadata.for_step(current.step), prev_samples)
        start_s = time.perf_counter()
        # No other step is in flight beside one with drafts, so its other tokens are all on the host.
        drafts = current.drafts
        batch = runner.prepare_inputs(current.packed, drafts.device_tokens if drafts else prev_samples)
        hidden = runner.forward(batch)
        if drafts:
            current.device_s += drafts.wait()
        sampler.pool_hidden_states(hidden)
        for first_row, logits in runner.compute_logits(batch, hidden):
            if first_row == 0:
                # This may wait for the previous step, so it comes after the device has been given work.
                rows, sampler.output.failures = build_sample_rows(current.step, previous)
            sampler.sample(logits, first_row, rows)
            del logits
        elapsed_s = time.perf_counter() - start_s
        runner.running_s += elapsed_s
        if runner.is_synchronous:
            current.device_s += elapsed_s
        self._last_output = sampler.finish()
        return self._last_output

    def _collect(self) -> StepReport:
        oldest = self._in_flight.popleft()
        output = oldest.output or self._execute(oldest)
        output.wait_for_tokens()
        counted_from_s, self._counted_until_s = self._counted_until_s or oldest.start_s, time.perf_counter()
        step_s = self._counted_until_s - counted_from_s
        count_step(self.scheduler, oldest.step, oldest.packed, step_s, oldest.device_s + output.waited_s)
        self._runner.running_s += output.waited_s
        report = update_from_output(self.scheduler, oldest.step, output)
        if not self.busy:
            self._counted_until_s = None
        start_s, self._last_collected_s = max(oldest.start_s, self._last_collected_s), time.perf_counter()
        if self._speculator:
            duration_s = self._last_collected_s - start_s if oldest.is_typical_decode else None
            self._speculator.record(oldest.step, duration_s)
        return report

    def _abort_on_oom(self, step: Step) -> StepReport:
        """Fails the request with the largest chunk. The rest are recomputed, since their cache has gaps."""
        victim = max(step.chunks, key=lambda chunk: (chunk.stop - chunk.start, chunk.sequence.id)).sequence
        self._in_flight.clear()
        self._counted_until_s = None
        self.scheduler.finish(victim.id)
        self.scheduler.reset(self.scheduler.pool.num_blocks)
        return StepReport([], [SequenceFailure(victim.id, _OUT_OF_MEMORY)], self.scheduler.stats)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
