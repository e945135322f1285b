"""The body of the leader's loop: schedule a step, launch it on every shard, and collect an earlier one."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple, Protocol

from torch import OutOfMemoryError, Tensor

from backends.engine.batch_builder import pack_step
from backends.engine.host_copier import HostCopier
from backends.engine.mask_executor import MaskExecutor, wait_for_a_mask
from backends.engine.model_runner import ModelRunner
from backends.engine.output_processor import count_step, update_from_output
from backends.engine.pending_drafts import PendingDrafts
from backends.kernels.batch import Batch
from backends.kernels.sampling import PagedTokens
from backends.protocol.messages import SequenceFailure, StepReport
from backends.protocol.packed_step import PackedStep
from backends.protocol.transfers import Transfer, TransferDone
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
    def draft_ahead(self, step: Step, token_ids: Tensor, samples: Tensor) -> None: ...
    def record(self, step: Step, duration_s: float | None) -> None: ...


class _QueuedForward(NamedTuple):
    """A forward pass that has been queued, and whose sampling has not."""

    sampler: Sampler
    batch: Batch
    logits: Iterator[tuple[int, Tensor]]


@dataclass(slots=True)
class _InFlightStep:
    step: Step
    packed: PackedStep
    start_s: float
    is_typical_decode: bool  # whether its duration tells what a decode step costs, with drafts or without
    device_s: float = 0.0  # how long the device's work on it blocked the host
    drafts: PendingDrafts | None = None
    forward: _QueuedForward | None = None
    output: SamplerOutput | None = None  # set once the leader has queued its own part
    transfers: list[Transfer] = field(default_factory=list)  # to start once its forward pass is queued


class Engine:
    """Keeps several steps in flight, so that no device waits for Python or for another pipeline stage.

    With one stage and `overlap`, step n+1 is queued while the device runs step n, and reads its input tokens
    on the device. With several, each stage works on its own step. The leader is in the last stage, so it
    executes a step only when that step is the oldest.

    A token mask for step n+1 needs the token of step n. So only the forward pass of step n+1 is queued before
    step n is collected. Other threads then compute the masks, and the sampling is queued once they are ready.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        send_to_followers: Callable[[PackedStep | Transfer | TransferDone], None],
        pp_size: int,
        overlap: bool,
        speculator: SpeculativeDecoder | None = None,
        copier: HostCopier | None = None,
    ) -> None:
        self.scheduler = scheduler
        self._runner = runner
        self._send_to_followers = send_to_followers
        self._pp_size = pp_size
        self._max_in_flight = 2 if pp_size == 1 and overlap else pp_size
        self._speculator = speculator
        self._in_flight: deque[_InFlightStep] = deque()
        self._masks = MaskExecutor()
        self._copier = copier
        self._last_output: SamplerOutput | None = None
        self._last_collected_s = 0.0
        self.awaits_images = False  # whether the last `advance` found that only the image encoder has work
        self._counted_until_s: float | None = None  # None after idle time, which belongs to no step

    @property
    def busy(self) -> bool:
        scheduler, host = self.scheduler, self.scheduler.kv_cache.host
        return bool(self._in_flight or scheduler.running or scheduler.waiting or (host and host.busy))

    def advance(self) -> StepReport:
        """Launches as many steps as may be in flight, and then waits for the oldest."""
        self.awaits_images = False
        if self._in_flight and (newest := self._in_flight[-1]).forward:
            try:
                self._sample(newest)
            except (RuntimeError, MemoryError) as error:
                return self._abort_on_oom(newest.step, error)
        while self._copier and self._copier.has_finished_one:
            self._copier.finish()
            self._send_to_followers(TransferDone())
            self.scheduler.kv_cache.finish_transfer()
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
                return self._abort_on_oom(step, error)
        if self._copier:
            self._start_transfers(self._copier)
        if self._in_flight:
            return self._collect()
        if self._copier:
            self._copier.wait_for_one()
        wait_for_a_mask(chain(self.scheduler.running.values(), self.scheduler.waiting.values()))
        running, host = self.scheduler.running.values(), self.scheduler.kv_cache.host
        if running and not (host and host.busy):
            self.awaits_images = all(sequence.awaits_image for sequence in running)
        self._counted_until_s = None
        return StepReport([], [], self.scheduler.stats)

    def drain(self) -> list[StepReport]:
        """Collects the steps in flight without launching more."""
        return [self._collect() for _ in range(len(self._in_flight))]

    def _launch(self, step: Step, speculator: SpeculativeDecoder | None, start_s: float) -> None:
        self._masks.start(step)
        is_typical, draft_s, drafts = step.num_decodes == len(step.chunks), 0.0, None
        if speculator and is_typical:
            if self._runner.draft and self._runner.draft.is_distributed:
                # The stage's other ranks run steps in the order they were sent, so the leader must too.
                for earlier in self._in_flight:
                    self._execute(earlier)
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
            self._forward(current)
            if not any(chunk.sequence.constraint and chunk.prev_sample_index >= 0 for chunk in step.chunks):
                self._sample(current)

    def _start_transfers(self, copier: HostCopier) -> None:
        assert self.scheduler.kv_cache.host
        for transfer in self.scheduler.kv_cache.host.take_transfers():
            self._send_to_followers(transfer)
            if self._in_flight and not ((newest := self._in_flight[-1]).forward or newest.output):
                newest.transfers.append(transfer)
            else:
                copier.start(transfer)

    def _execute(self, current: _InFlightStep) -> SamplerOutput:
        """Queues whatever the leader has not yet queued of this step."""
        if not (current.output or current.forward):
            self._forward(current)
            for transfer in current.transfers:
                assert self._copier
                self._copier.start(transfer)
        return current.output or self._sample(current)

    def _forward(self, current: _InFlightStep) -> None:
        """Queues the forward pass, up to the first slice of logits."""
        runner, start_s = self._runner, time.perf_counter()
        # No other step is in flight beside one with drafts, so its other tokens are all on the host.
        source = current.drafts or self._last_output
        batch = runner.prepare_inputs(current.packed, source.device_tokens if source else None)
        hidden, inputs = runner.forward(batch), batch.device
        runner.token_ids[inputs.slot_mapping] = inputs.token_ids
        context = PagedTokens(runner.token_ids, inputs.block_tables)
        sampler = Sampler(runner.model, SamplingMetadata.for_step(current.step), context)
        sampler.pool_hidden_states(hidden)
        logits = _prefetch_first(runner.compute_logits(batch, hidden))
        current.forward = _QueuedForward(sampler, batch, logits)
        self._count_running(current, start_s)

    def _sample(self, current: _InFlightStep) -> SamplerOutput:
        """Queues the sampling, and the copies of the results to the host."""
        assert current.forward
        (sampler, batch, slices), current.forward = current.forward, None
        step, start_s = current.step, time.perf_counter()
        rows, sampler.output.failures = build_sample_rows(
            step, batch.host.block_table_starts.tolist(), self._runner.model.spec.vocab_size
        )
        for first_row, logits in slices:
            sampler.sample(logits, first_row, rows)
            del logits
        self._count_running(current, start_s)
        output = current.output = self._last_output = sampler.finish()
        overlaps = self._pp_size == 1 and self._max_in_flight > 1
        if self._speculator and overlaps and output.device_tokens is not None:
            self._speculator.draft_ahead(step, batch.device.token_ids, output.device_tokens)
        return output

    def _count_running(self, current: _InFlightStep, start_s: float) -> None:
        elapsed_s = time.perf_counter() - start_s
        self._runner.running_s += elapsed_s
        if self._runner.is_synchronous:
            current.device_s += elapsed_s

    def _collect(self) -> StepReport:
        oldest = self._in_flight.popleft()
        output = self._execute(oldest)
        if oldest.drafts:
            oldest.device_s += oldest.drafts.wait()
        output.wait_for_tokens()
        counted_from_s, self._counted_until_s = self._counted_until_s or oldest.start_s, time.perf_counter()
        step_s = self._counted_until_s - counted_from_s
        count_step(self.scheduler, oldest.step, oldest.packed, step_s, oldest.device_s + output.waited_s)
        self._runner.running_s += output.waited_s
        report = update_from_output(self.scheduler, oldest.step, output)
        self._masks.start(oldest.step)
        if not self.busy:
            self._counted_until_s = None
        start_s, self._last_collected_s = max(oldest.start_s, self._last_collected_s), time.perf_counter()
        if self._speculator:
            duration_s = self._last_collected_s - start_s if oldest.is_typical_decode else None
            self._speculator.record(oldest.step, duration_s)
        return report

    def _abort_on_oom(self, step: Step, error: Exception) -> StepReport:
        """Fails the request with the largest chunk. The rest are recomputed, since their cache has gaps."""
        # Followers would be left waiting in a collective, so a distributed replica must restart.
        if self._runner.is_distributed or not is_out_of_memory(error):
            raise error
        victim = max(step.chunks, key=lambda chunk: (chunk.stop - chunk.start, chunk.sequence.id)).sequence
        self._in_flight.clear()
        if self._copier:
            self._copier.abandon()
        self._counted_until_s = None
        self.scheduler.finish(victim.id)
        self.scheduler.reset(self.scheduler.pool.num_blocks)
        return StepReport([], [SequenceFailure(victim.id, _OUT_OF_MEMORY)], self.scheduler.stats)


def _prefetch_first(slices: Iterator[tuple[int, Tensor]]) -> Iterator[tuple[int, Tensor]]:
    """Queues the first slice now. Unlike `chain`, the result lets go of that slice once it has yielded it."""
    first = list(islice(slices, 1))

    def resume() -> Iterator[tuple[int, Tensor]]:
        while first:
            yield first.pop()
        yield from slices

    return resume()


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
