"""Turns what a step read back into news for the clients."""

import numpy

from backends.engine.readout import Readout
from backends.engine.sampler import NO_TOKEN
from backends.engine.scheduler import Scheduler
from backends.engine.sequence import Sequence, Step
from backends.guides.interface import Guide, GuideError
from backends.requests import Logprobs, Output
from backends.workers.messages import Failure, StepReport

_OVERFLOW = "The model's logits were not finite for this prompt. If dtype is float16, use bfloat16."


def commit_step(scheduler: Scheduler, step: Step, readout: Readout) -> StepReport:
    tokens, logprobs = readout.wait()
    _keep_scores(step, readout, logprobs)
    outputs, failures = [], []
    for row, (chunk, token_id) in enumerate(zip(step.draws, tokens, strict=True)):
        if not scheduler.take(chunk, token_id):
            continue
        sequence = chunk.sequence
        if token_id == NO_TOKEN or row in readout.problems:
            scheduler.end(sequence.id)
            failures.append(readout.problems.get(row, Failure(sequence.id, _OVERFLOW)))
            continue
        try:
            output = _output(sequence, token_id, logprobs.get(row))
            if sequence.guide:
                outputs += _released(scheduler, sequence, sequence.guide, output)
            else:
                output.finish_reason = scheduler.settle(sequence)
                outputs.append(output)
        except GuideError as error:
            scheduler.end(sequence.id)
            failures.append(Failure(sequence.id, str(error), error.by_own_rules))
    return StepReport(outputs, failures, scheduler.stats)


def _keep_scores(step: Step, readout: Readout, logprobs: dict[int, Logprobs]) -> None:
    row, sums = len(step.draws), iter(readout.pooled_sums)
    for chunk in step.chunks:
        if not chunk.scored:
            continue
        sequence = chunk.sequence
        sequence.scores_read += len(chunk.scored)
        if sequence.request.pooling:
            part = next(sums).numpy()
            sequence.pooled = part.copy() if sequence.pooled is None else sequence.pooled + part
        else:
            sequence.prompt_logprobs += [logprobs[row + n] for n in range(len(chunk.scored))]
            row += len(chunk.scored)


def _output(sequence: Sequence, token_id: int, logprobs: Logprobs | None) -> Output:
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


def _released(scheduler: Scheduler, sequence: Sequence, guide: Guide, newest: Output) -> list[Output]:
    drawn, held = sequence.tokens[sequence.prompt_length :], sequence.held
    held.append(newest)
    shown_tokens = len(drawn) - len(held)
    review = guide.review(drawn, finished=sequence.finish_reason() is not None)
    if review.kept_tokens < len(drawn):
        del held[review.kept_tokens - shown_tokens :]
        scheduler.take_back(sequence, review.kept_tokens)
    else:
        newest.finish_reason = scheduler.settle(sequence)
    count = len(held) if sequence.ended else max(0, review.released_tokens - shown_tokens)
    released, held[:] = held[:count], held[count:]
    return released
