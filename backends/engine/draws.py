"""What the sampler is to know of each row that draws."""

from array import array
from collections.abc import Callable

from backends.engine.sampler import Draw
from backends.engine.sequence import Chunk
from backends.guides.interface import GuideError
from backends.workers.messages import Failure


def describe_draws(
    chunks: list[Chunk], wait_for_last_draws: Callable[[], list[int]]
) -> tuple[list[Draw], dict[int, Failure]]:
    """With the reason for each row whose guide gave up.

    Call it once the step's forward pass is queued: a wait for the step before then leaves the device busy.
    """
    draws, problems = [], {}
    for row, chunk in enumerate(chunks):
        sequence, request = chunk.sequence, chunk.sequence.request
        may_stop = chunk.stop - sequence.prompt_length >= request.min_tokens
        banned = frozenset() if may_stop else request.stop_token_ids
        draw = Draw(
            request.sampling, chunk.stop, sequence.tokens, sequence.prompt_length, chunk.source_row, banned
        )
        if chunk.guesses:
            draw.history = draw.history + array("i", chunk.guesses)
        elif chunk.source_row >= 0 and (sequence.guide or request.sampling.reads_history):
            draw.history = draw.history + array("i", [max(wait_for_last_draws()[chunk.source_row], 0)])
            draw.source_row = -1
        if sequence.guide:
            try:
                draw.allowed = sequence.guide.allowed(draw.history[sequence.prompt_length :])
            except GuideError as error:
                problems[row] = Failure(sequence.id, str(error), error.by_own_rules)
        draws.append(draw)
    return draws, problems
