"""A request's state inside the engine, and the chunks of sequences that make up a step."""

import struct
from array import array
from concurrent.futures import Future
from dataclasses import dataclass, field
from hashlib import sha256

import numpy
from numpy.typing import NDArray

from backends.protocol.packed_step import NO_SLOT
from backends.protocol.requests import FinishReason, Logprobs, Output, Request
from backends.scheduler.block_pool import BlockKey, Priority
from backends.scheduler.images import ImageSlice, PromptImages
from backends.structured_output.constraint import Constraint, ConstraintError
from backends.structured_output.token_mask import TokenLists, TokenMask

_SLOW_MASK_S = 0.0005  # A typical JSON mask takes a tenth of this.


@dataclass(slots=True)
class StateSlots:
    """A sequence's slots in the pool of recurrent states. `StateCache` maintains them."""

    own: int = NO_SLOT  # which its next chunk may overwrite
    current: int = NO_SLOT  # has the state at `num_computed`: its own slot, or at first a snapshot or none
    pinned: list[int] = field(default_factory=list)  # snapshots that the newest step reads or writes
    reserved: list[int] = field(default_factory=list)  # for drafts that may yet be added to that step
    drafts: list[int] = field(default_factory=list)  # for each draft token that awaits verification
    rolling: list[BlockKey] = field(default_factory=list)  # its latest snapshots, which may have been evicted


class Sequence:
    """With classifier-free guidance, a sequence has a negative sequence that gets the same output tokens.

    These two branches are admitted, preempted and finished together, and sample in adjacent rows.
    """

    def __init__(
        self, sequence_id: int, request: Request, lora_id: int = 0, constraint: Constraint | None = None
    ) -> None:
        self.id = sequence_id
        self.request = request
        self.lora_id = lora_id
        self.constraint = constraint
        self.constrained_output: list[int] = []  # the output as the constraint sees it, if there is one
        self.held_outputs: list[Output] = []  # not sent yet, because the constraint may roll them back
        # Another thread computes the next token's mask. Until its job is done, only it uses the constraint.
        self.mask_job: Future[None] | None = None  # None until that mask is started
        self.mask: TokenMask | ConstraintError | None = None
        self.mask_s = 0.0  # a moving average of the CPU time that its masks take
        self.token_lists: TokenLists | None = None  # built when first needed

        self.tokens = array("i", request.prompt)  # the prompt, and the output that has reached the host
        self.prompt_length = len(request.prompt)
        self.images: PromptImages | None = None  # set by the scheduler, if the prompt has any
        # A prefill samples a token even if max_tokens is 0. That token is not reported.
        self.max_length = self.prompt_length + max(request.max_tokens, 1)
        self.num_pending = 0  # tokens that steps in flight are sampling
        self.pending_index = 0  # of the newest pending token among its step's sampled tokens
        self.num_stale = 0  # pending tokens to discard, because they follow text that was rolled back
        self.may_roll_back = may_roll_back(request)
        self.finished = False

        self.negative: Sequence | None = None
        self.is_negative = False
        if request.guidance:
            negative_request = Request(
                request.guidance.negative_prompt, request.max_tokens, cache_namespace=request.cache_namespace
            )
            self.negative = Sequence(sequence_id, negative_request, lora_id)
            self.negative.is_negative = True
            self.negative.may_roll_back = self.may_roll_back

        self.block_table = array("i")
        self.window_table = array("i")  # its blocks in the sliding-window pool
        self.window_start = 0  # how many blocks before those have left the window
        self.state = StateSlots()
        self.num_computed = 0  # tokens that are in the KV cache, or will be after the scheduled steps
        self.num_draft_computed = 0  # the same for the draft model's cache
        self.num_cached_blocks = 0  # leading blocks that the prefix cache knows
        self.block_keys: list[BlockKey] = []  # of the leading blocks that have been hashed so far
        self.hit_points: dict[int, Priority] = {}  # block edges where a later request is likely to resume
        self.rope_length = 0  # the length that sets the RoPE frequencies, if they depend on one
        self.cached_tokens: int | None = None  # the length of the prefix cache hit at first admission
        self.device_hit: int | None = None  # its hit in tokens before it waited for the host tier, if it has
        self.max_drafts: int | None = None  # set only if the draft length is dynamic

        # Scored positions yield prompt logprobs or are pooled. `unscored` are those not yet scheduled.
        self.scored = self.unscored = _scored_positions(request)
        self.num_scores_collected = 0
        self.prompt_logprobs: list[Logprobs] = []
        self.pooled: NDArray[numpy.float32] | None = None

    @property
    def length(self) -> int:
        return len(self.tokens) + self.num_pending

    @property
    def branches(self) -> "tuple[Sequence, ...]":
        return (self, self.negative) if self.negative else (self,)

    @property
    def awaits_image(self) -> bool:
        """Whether its next token belongs to an image that is still being encoded."""
        return self.images is not None and self.images.is_waiting_at(self.num_computed)

    @property
    def has_slow_masks(self) -> bool:
        return self.mask_s > _SLOW_MASK_S

    @property
    def awaits_slow_mask(self) -> bool:
        return self.has_slow_masks and self.mask_job is not None and not self.mask_job.done()

    def hash_blocks(self, num_blocks: int, block_tokens: int) -> list[BlockKey]:
        """Extends `block_keys` to at least this many, and returns it.

        Prompts are untrusted, and a collision would give one the cache of another, so the hash is SHA-256.
        """
        keys = self.block_keys
        # Other RoPE frequencies or LoRA adapters give other keys and values, so each has its own root.
        # Every pool uses these keys, so the namespace in the root keeps callers apart in all of them.
        root = struct.pack("<qq", self.lora_id, self.rope_length) + self.request.cache_namespace
        key = keys[-1] if keys else root
        # All images of one size have the same tokens, so the block in which one begins takes its hash too.
        image_hashes: dict[int, bytes] = {}
        for span in self.request.images:
            index = span.start // block_tokens
            image_hashes[index] = image_hashes.get(index, b"") + span.image.content_hash
        for index in range(len(keys), num_blocks):
            tokens = self.tokens[index * block_tokens : (index + 1) * block_tokens].tobytes()
            key = sha256(key + tokens + image_hashes.get(index, b"")).digest()
            keys.append(key)
        return keys

    def finish_reason(self) -> FinishReason | None:
        if self.request.max_tokens and self.tokens[-1] in self.request.stop_token_ids:
            return "stop"
        return "length" if len(self.tokens) == self.max_length else None


def may_roll_back(request: Request) -> bool:
    return bool(request.constraint and request.constraint.banned_strings)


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
    samples: bool  # whether it reaches the sequence's end, so that a token is sampled from its last logits
    prev_sample_index: int = -1  # where its input token is in the previous step's samples, if not on the host
    scored: range = range(0)
    draft_tokens: tuple[int, ...] = ()  # assumed to follow the known tokens; the last is this chunk's input
    state_source: int = NO_SLOT  # holds the recurrent state before it
    state_target: int = NO_SLOT  # gets the state after it
    snapshots: tuple[tuple[int, int], ...] = ()  # a position inside it, and a slot for the state before that
    images: tuple[ImageSlice, ...] = ()


@dataclass(slots=True)
class Step:
    chunks: list[Chunk]  # decodes (chunks of one token) come first, and among them the pairs of guidance
    num_decodes: int
    sampling_chunks: list[Chunk]
    has_drafts: bool = False
    has_window: bool = False  # whether it uses the sliding-window pool, which a draft model's steps never do

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "Step":
        guided, decodes, prefills = list[Chunk](), list[Chunk](), list[Chunk]()
        for chunk in chunks:
            if chunk.stop - chunk.start > 1:
                prefills.append(chunk)
            else:
                (guided if chunk.sequence.negative or chunk.sequence.is_negative else decodes).append(chunk)
        chunks = guided + decodes + prefills
        return cls(chunks, len(guided) + len(decodes), [chunk for chunk in chunks if chunk.samples])
