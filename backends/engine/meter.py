"""Counts each step for the bottleneck verdict."""

import numpy

from backends.engine.scheduler import Scheduler
from backends.engine.sequence import Step
from backends.model.layout import PackedStep, section_slices


def count_step(scheduler: Scheduler, step: Step, packed: PackedStep, step_s: float, device_s: float) -> None:
    """Updates the bottleneck counters. Call this before `process_outputs` removes finished sequences."""
    work, prefills = scheduler.work, step.chunks[step.num_decodes :]
    lengths = section_slices(packed.rows, packed.sequences).context_lengths
    context_tokens = int(numpy.frombuffer(packed.data, numpy.int32)[lengths].sum())
    prefill_tokens = sum(chunk.stop - chunk.start for chunk in prefills)
    num_tokens = step.num_decodes + prefill_tokens
    work.steps += 1
    work.rows += num_tokens
    work.logit_rows += packed.logit_rows
    work.context_tokens += context_tokens
    work.attended_pairs += context_tokens
    for chunk in prefills:
        work.attended_pairs += (chunk.stop - chunk.start) * (chunk.start + chunk.stop + 1) // 2 - chunk.stop
    # Under load nearly every step mixes prefill with decode, so its time is divided by tokens.
    work.prefill_s += step_s * prefill_tokens / num_tokens
    work.decode_s += step_s * step.num_decodes / num_tokens
    work.device_s += device_s
    work.running_request_s += step_s * len(scheduler.running)
    work.waiting_request_s += step_s * len(scheduler.waiting)
    if scheduler.limited_by == "batch":
        work.batch_full_s += step_s
    elif scheduler.limited_by == "cache":
        work.cache_full_s += step_s
