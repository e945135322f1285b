"""Applies a finished step to its sequences, and builds the outputs for their clients."""

import numpy

from backends.protocol.messages import SequenceFailure, StepReport
from backends.protocol.packed_step import PackedStep, input_slices
from backends.protocol.requests import Logprobs, Output
from backends.sampling.metadata import NO_TOKEN, SamplerOutput
from backends.scheduler.scheduler import Scheduler
from backends.scheduler.sequence import Sequence, Step
from backends.structured_output.constraint import Constraint, ConstraintError

_OVERFLOW = "The model's logits were not finite for this prompt. If dtype is float16, use bfloat16."


def update_from_output(scheduler: Scheduler, step: Step, sampled: SamplerOutput) -> StepReport:
    tokens, logprobs = sampled.wait_for_tokens(), sampled.logprobs()
    _collect_scores(step, sampled, logprobs)
    outputs, failures = [], []
    for row, (chunk, token_id) in enumerate(zip(step.sampling_chunks, tokens, strict=True)):
        if not scheduler.append_token(chunk, token_id):
            continue
        sequence = chunk.sequence
        if token_id == NO_TOKEN or row in sampled.failures:
            scheduler.finish(sequence.id)
            failures.append(sampled.failures.get(row, SequenceFailure(sequence.id, _OVERFLOW)))
            continue
        try:
            output = _make_output(sequence, token_id, logprobs.get(row))
            if sequence.constraint:
                outputs += _release_or_roll_back(scheduler, sequence, sequence.constraint, output)
            else:
                output.finish_reason = scheduler.check_stop(sequence)
                outputs.append(output)
        except ConstraintError as error:
            scheduler.finish(sequence.id)
            failures.append(SequenceFailure(sequence.id, str(error), error.unsatisfiable))
    return StepReport(outputs, failures, scheduler.stats)


def _collect_scores(step: Step, sampled: SamplerOutput, logprobs: dict[int, Logprobs]) -> None:
    """Accumulates prompt logprobs and pooled states over the chunks of a prefill."""
    row, sums = len(step.sampling_chunks), iter(sampled.pooled_sums)
    for chunk in step.chunks:
        if not chunk.scored:
            continue
        sequence = chunk.sequence
        sequence.num_scores_collected += len(chunk.scored)
        if sequence.request.pooling:
            chunk_sum = next(sums).numpy()
            sequence.pooled = chunk_sum.copy() if sequence.pooled is None else sequence.pooled + chunk_sum
        else:
            sequence.prompt_logprobs += [logprobs[row + offset] for offset in range(len(chunk.scored))]
            row += len(chunk.scored)


def _make_output(sequence: Sequence, token_id: int, logprobs: Logprobs | None) -> Output:
    output = Output(sequence.id, token_id, None, logprobs)
    if len(sequence.tokens) == sequence.prompt_length + 1:
        output.cached_tokens = sequence.cached_tokens or 0
        if sequence.request.score_prompt:
            output.prompt_logprobs = sequence.prompt_logprobs
        if sequence.pooled is not None:
            output.embedding = bytes(sequence.pooled / max(float(numpy.linalg.norm(sequence.pooled)), 1e-30))
        if sequence.request.max_tokens == 0:
            output.token_id = output.logprobs = None
    return output


def _release_or_roll_back(
    scheduler: Scheduler, sequence: Sequence, constraint: Constraint, newest: Output
) -> list[Output]:
    """Returns the outputs that the constraint can no longer roll back, and holds the rest."""
    generated, held = sequence.constrained_output, sequence.held_outputs
    generated.append(sequence.tokens[-1])
    sequence.mask_job = None
    held.append(newest)
    num_sent = len(generated) - len(held)
    review = constraint.review(generated, finished=sequence.finish_reason() is not None)
    if review.kept_tokens < len(generated):
        del generated[review.kept_tokens :], held[review.kept_tokens - num_sent :]
        scheduler.rollback(sequence, review.kept_tokens)
    else:
        newest.finish_reason = scheduler.check_stop(sequence)
    count = len(held) if sequence.finished else max(0, review.released_tokens - num_sent)
    released, held[:] = held[:count], held[count:]
    return released


def count_step(scheduler: Scheduler, step: Step, packed: PackedStep, step_s: float, device_s: float) -> None:
    """Updates the bottleneck counters. Call this before `update_from_output` removes finished sequences."""
    counters, prefills = scheduler.counters, step.chunks[step.num_decodes :]
    lengths = input_slices(packed.num_tokens, packed.num_seqs).seq_lens
    context_tokens = int(numpy.frombuffer(packed.data, numpy.int32)[lengths].sum())
    prefill_tokens = sum(chunk.stop - chunk.start for chunk in prefills)
    num_tokens = step.num_decodes + prefill_tokens
    counters.steps += 1
    counters.tokens += num_tokens
    counters.logit_tokens += packed.num_logits
    counters.context_tokens += context_tokens
    counters.attention_pairs += context_tokens
    for chunk in prefills:
        causal_pairs = (chunk.stop - chunk.start) * (chunk.start + chunk.stop + 1) // 2
        counters.attention_pairs += causal_pairs - chunk.stop  # Its last token was counted above.
    # Under load nearly every step mixes prefill with decode, so its time is divided by tokens.
    counters.prefill_s += step_s * prefill_tokens / num_tokens
    counters.decode_s += step_s * step.num_decodes / num_tokens
    counters.device_s += device_s
    counters.running_request_s += step_s * len(scheduler.running)
    counters.waiting_request_s += step_s * len(scheduler.waiting)
    if scheduler.limited_by == "batch":
        counters.batch_full_s += step_s
    elif scheduler.limited_by == "cache":
        counters.cache_full_s += step_s
