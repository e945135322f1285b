"""Counts each step as it lands, for the bottleneck verdict."""

import numpy

from backends.engine.scheduler import Scheduler
from backends.engine.sequence import Step
from backends.model.layout import PackedStep, section_slices


def count_step(scheduler: Scheduler, step: Step, packed: PackedStep, step_s: float, device_s: float) -> None:
    """Call before the step is committed, while the requests that it ends still run."""
    work, prompts = scheduler.work, step.chunks[step.decode_rows :]
    place = section_slices(packed.rows, packed.sequences).context_lengths
    context_tokens = int(numpy.frombuffer(packed.data, numpy.int32)[place].sum())
    prompt_rows = sum(chunk.stop - chunk.start for chunk in prompts)
    rows = step.decode_rows + prompt_rows
    work.steps += 1
    work.rows += rows
    work.logit_rows += packed.logit_rows
    work.context_tokens += context_tokens
    work.attended_pairs += context_tokens
    for chunk in prompts:
        work.attended_pairs += (chunk.stop - chunk.start) * (chunk.start + chunk.stop + 1) // 2 - chunk.stop
    # By rows, since with many streams nearly every step also reads some prompt.
    work.prefill_s += step_s * prompt_rows / rows
    work.decode_s += step_s * step.decode_rows / rows
    work.device_s += device_s
    work.running_request_s += step_s * len(scheduler.running)
    work.waiting_request_s += step_s * len(scheduler.waiting)
    if scheduler.lacking == "rows":
        work.batch_full_s += step_s
    elif scheduler.lacking == "pages":
        work.cache_full_s += step_s
