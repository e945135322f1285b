"""Predicts where later requests will resume a prompt, without knowing its chat template.

Full attention can resume at any block edge. A sliding window or a recurrent state can resume only where its
blocks or a snapshot were kept, and there is room for few of those.
"""

from backends.scheduler.block_pool import Priority
from backends.scheduler.sequence import Sequence

MIN_SAVED_BLOCKS = 4  # Fewer are worth neither a snapshot of their own nor a wait for one.


def prompt_point(sequence: Sequence, block_tokens: int) -> int:
    """The next turn's template may rewrite the last few tokens, such as `<think>`, so a block is left out."""
    return max(0, sequence.prompt_length // block_tokens - 1)


def find_hit_points(sequence: Sequence, block_tokens: int, hit: int, shared: int) -> dict[int, Priority]:
    """Returns prefix lengths in blocks, the longest first, and how much each is worth.

    The sequence resumes after `hit` blocks, and another prompt is known to begin with its first `shared`.
    """
    last = prompt_point(sequence, block_tokens)
    points = {last: Priority.PROMPT, max(last, hit): Priority.PROMPT}
    if shared - hit >= MIN_SAVED_BLOCKS:
        points[min(shared, last)] = Priority.SHARED
    if (system := _first_message_length(sequence) // block_tokens) <= last:
        points[system] = Priority.SHARED
    return {blocks: points[blocks] for blocks in sorted(points, reverse=True) if blocks}


def _first_message_length(sequence: Sequence) -> int:
    """The token that ends a reply also ends the system prompt, in most templates."""
    prompt, stop_ids = sequence.request.prompt, sequence.request.stop_token_ids
    return next((index for index, token_id in enumerate(prompt) if token_id in stop_ids), 0)
