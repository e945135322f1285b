"""A request as the scheduler sees it, and the pieces that a step takes from it."""

from array import array
from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

from backends.engine.pages import EMPTY_PREFIX
from backends.guides.interface import Guide
from backends.requests import FinishReason, Logprobs, Output, Request


class Sequence:
    """`tokens` holds what the host knows. `pending` more have been scheduled but not yet read back.

    With guidance it has a shadow: the negative prompt, which is continued with the same tokens. The two
    are admitted, preempted and ended together, and draw side by side.
    """

    def __init__(self, sequence_id: int, request: Request, mix: int = 0, guide: Guide | None = None) -> None:
        self.id = sequence_id
        self.request = request
        self.mix = mix  # of adapters, as model/mixes.py numbers them
        self.tokens = array("i", request.prompt)
        self.prompt_length = len(request.prompt)
        # Reading a prompt ends in a draw even when no token is wanted; that one is not reported.
        self.final_length = self.prompt_length + max(request.max_tokens, 1)
        self.pending = 0
        self.pending_row = 0  # where the newest pending token lies among its step's draws
        self.stale = 0  # pending tokens that follow text which was taken back
        self.ended = False

        self.shadow: Sequence | None = None
        self.is_shadow = False
        if request.guidance:
            self.shadow = Sequence(
                sequence_id, Request(request.guidance.negative_prompt, request.max_tokens), mix
            )
            self.shadow.is_shadow = True

        self.pages = array("i")
        self.computed = 0  # tokens whose keys and values are cached, or will be by a scheduled step
        self.drafted = 0  # the same, in the draft model's cache
        self.published_pages = 0
        self.prefix = EMPTY_PREFIX  # the one that those pages spell
        self.rope_tokens = 0  # the length for which its keys are turned, where RoPE depends on that
        self.cached_tokens: int | None = None  # found in the cache when first admitted
        self.most_guesses: int | None = None  # where that follows how its guesses fare

        self.scored = self.unscored = _scored_positions(request)  # unscored: by no step that was scheduled
        self.scores_read = 0
        self.prompt_logprobs: list[Logprobs] = []
        self.pooled: NDArray[numpy.float32] | None = None

        self.guide = guide
        self.held: list[Output] = []  # the newest outputs, which the guide may yet take back

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def parts(self) -> "tuple[Sequence, ...]":
        return (self, self.shadow) if self.shadow else (self,)

    def finish_reason(self) -> FinishReason | None:
        if self.request.max_tokens and self.tokens[-1] in self.request.stop_token_ids:
            return "stop"
        return "length" if len(self.tokens) == self.final_length else None


def _scored_positions(request: Request) -> range:
    length = len(request.prompt)
    if request.pooling:
        return range(0 if request.pooling == "mean" else length - 1, length)
    return range(length - 1 if request.score_prompt else 0)


@dataclass(slots=True)
class Chunk:
    """Consecutive positions of one sequence in one step."""

    sequence: Sequence
    start: int
    stop: int
    draws: bool  # it reaches the sequence's end, so its last logits yield a token
    source_row: int = -1  # if its token is still on the device: that draw's row in the step before
    scored: range = range(0)  # positions whose logits score the prompt's next token, or that are pooled
    guesses: tuple[int, ...] = ()  # what is supposed to follow the known tokens, up to this chunk's own


@dataclass(slots=True)
class Step:
    chunks: list[Chunk]  # those of one token come first, led by sequences that have a shadow, each with it
    decode_rows: int
    draws: list[Chunk]
    has_guesses: bool = False

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "Step":
        decodes = [chunk for chunk in chunks if chunk.stop - chunk.start == 1]
        decodes.sort(key=lambda chunk: not (chunk.sequence.shadow or chunk.sequence.is_shadow))
        chunks = decodes + [chunk for chunk in chunks if chunk.stop - chunk.start > 1]
        return cls(chunks, len(decodes), [chunk for chunk in chunks if chunk.draws])
