"""Continuous batching with chunked prefill: decides which tokens each step computes.

A step may be scheduled while earlier ones are in flight. That is safe because every device runs steps in
order, so a block that is reallocated, or cached before it is written, is also accessed in that order.
Within a step there is no such order, so a sequence that has a chunk in it is never preempted.
"""

from functools import partial
from typing import Literal

from msgspec.structs import replace

from backends.protocol.counters import StepCounters
from backends.protocol.packed_step import NO_SLOT
from backends.protocol.requests import EngineStats, FinishReason, Request
from backends.scheduler.block_pool import BlockPool
from backends.scheduler.fair_queue import FairQueue
from backends.scheduler.images import EncoderCache, PromptImages
from backends.scheduler.kv_cache_manager import KVCacheManager
from backends.scheduler.sequence import Chunk, Sequence, Step, may_roll_back
from loaders.models.rope import Rope
from loaders.planner.plan import BLOCK_TOKENS, NO_HOST_CACHE, EngineLimits, HostCache

# A step's slow token masks may take this long together, which is about as long as a short forward pass.
_SLOW_MASKS_PER_STEP_S = 0.004


class Scheduler:
    """`FairQueue` says which sequence to admit, and which to preempt. A preempted one is recomputed.

    With one pipeline stage, a sequence decodes from a token that is still on the device, so at most one
    step may be in flight when the next is scheduled. With several, a sequence waits until its token reaches
    the host, and the running sequences are divided into one microbatch per stage.

    A prefill that empties the sliding-window pool is cut short, and stalls until blocks are freed. The oldest
    sequence never stalls, because it claims a block for its next token first, and preempts others for that.
    A prefill also stops at an image that is still being encoded, and leaves the budget to the others.
    """

    def __init__(
        self,
        limits: EngineLimits,
        num_blocks: int,
        pp_size: int = 1,
        block_tokens: int = BLOCK_TOKENS,
        rope: Rope | None = None,
        sliding_window: int = 0,
        host_cache: HostCache = NO_HOST_CACHE,
        encoder_cache: EncoderCache | None = None,
    ) -> None:
        self.limits = limits
        self._queue = FairQueue()
        self.running, self.waiting = self._queue.running, self._queue.waiting
        self.limited_by: Literal["batch", "cache"] | None = None  # why the last step left a request waiting
        # The engine updates these. They are kept here because a cache resize replaces the engine.
        self.counters = StepCounters()
        self._projected_blocks = self._projected_window_blocks = 0
        self._new_kv_cache = partial(
            KVCacheManager,
            limits,
            block_tokens=block_tokens,
            sliding_window=sliding_window,
            host_cache=host_cache,
        )
        self.kv_cache = self._new_kv_cache(num_blocks)
        self._encoder_cache = encoder_cache
        self._pp_size = pp_size
        self._rope = rope if rope and rope.depends_on_length else None
        # The step that is being scheduled. Its decodes get chunks last, so until then they can be preempted.
        self._decodes: dict[int, Sequence] = {}
        self._prefills: dict[Sequence, int] = {}  # those under way, and the tokens that each has left
        self._chunks: list[Chunk] = []
        self._has_preempted = False
        self._preemptions = self._reused_tokens = self._drafted_tokens = self._accepted_tokens = 0
        self._host_reused_tokens = 0

    @property
    def pool(self) -> BlockPool:
        return self.kv_cache.pool

    @property
    def stats(self) -> EngineStats:
        """Blocks are those of the full pool. If the window pool is fuller, they express its share instead.

        The state pool has a slot for each sequence of a full batch, so it is never the lasting limit.
        """
        used, projected = self.pool.num_used, self._projected_blocks
        if (window := self.kv_cache.window) and (size := window.pool.num_blocks):
            used = max(used, window.pool.num_used * self.pool.num_blocks // size)
            projected = max(projected, self._projected_window_blocks * self.pool.num_blocks // size)
        return EngineStats(
            running=len(self.running),
            waiting=len(self.waiting),
            used_blocks=used,
            projected_blocks=projected,
            preemptions=self._preemptions,
            reused_tokens=self._reused_tokens,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
            host_reused_tokens=self._host_reused_tokens,
            counters=replace(self.counters),
        )

    def fits(self, request: Request) -> bool:
        prompts = [request.prompt, *([request.guidance.negative_prompt] if request.guidance else [])]
        if not all(prompts) or max(map(len, prompts)) + request.max_tokens > self.limits.max_seq_len:
            return False
        num_blocks, window_blocks = self._max_blocks(request)
        window = self.kv_cache.window
        return num_blocks <= self.pool.num_blocks and (not window or window_blocks <= window.pool.num_blocks)

    def add(self, sequence: Sequence) -> None:
        assert self.fits(sequence.request)
        if sequence.request.images:
            assert self._encoder_cache
            sequence.images = PromptImages(sequence.request, self._encoder_cache)
        self._queue.add(sequence)
        self._project(sequence, 1)

    def finish(self, sequence_id: int) -> None:
        """Removes a running or waiting sequence and frees its blocks. Any other id is ignored."""
        if sequence := self.running.get(sequence_id) or self.waiting.get(sequence_id):
            self._queue.remove(sequence)
            sequence.finished = True
            self._project(sequence, -1)
            self._free(sequence)

    def reset(self, num_blocks: int) -> None:
        """Starts with empty caches, and no steps or transfers in flight. Sequences keep their tokens."""
        for sequence in reversed(list(self.running.values())):
            self._preempt(sequence)
        for sequence in self.waiting.values():
            for branch in sequence.branches:
                branch.num_pending = branch.num_stale = 0
            sequence.unscored = sequence.scored[sequence.num_scores_collected :]
        self.kv_cache = self._new_kv_cache(num_blocks)

    def schedule(self) -> Step | None:
        """Schedules decodes, then the prefills under way, then waiting sequences while the budget lasts."""
        self.kv_cache.begin_step(self.running.values())
        cache_tokens = self.pool.num_blocks * self.kv_cache.block_tokens
        self._queue.begin_step(max(1, cache_tokens // self.limits.max_batch_size))
        self._decodes, self._prefills, self._chunks, self._has_preempted = {}, {}, [], False
        self._select_running()
        self.limited_by = "cache" if self._has_preempted else None
        num_decodes = len(self._decodes) + sum(1 for each in self._decodes.values() if each.negative)
        self._admit(self._continue_prefills(self.limits.prefill_tokens(num_decodes)))
        chunks = []
        for sequence in self._decodes.values():
            chunks.append(self._schedule_chunk(sequence, 1))
            if sequence.negative:
                chunks.append(self._schedule_chunk(sequence.negative, 1))
        chunks += self._chunks
        if not chunks:
            # The victim may have been all of this microbatch, and then other sequences can take its place.
            return self.schedule() if self._has_preempted else None

        if states := self.kv_cache.states:
            # Decodes come last, so that their snapshots do not take the slots that an admission needs.
            for chunk in chunks:
                if chunk.state_target == NO_SLOT:
                    states.assign(chunk)
        step = Step.of(chunks)
        step.has_window = self.kv_cache.window is not None
        for index, chunk in enumerate(step.sampling_chunks):
            chunk.sequence.num_pending += 1
            # A negative sequence continues with the token of its positive one, which is in the row before.
            chunk.sequence.pending_index = index - chunk.sequence.is_negative
        return step

    def allocate_draft_slots(self, sequence: Sequence, wanted: int) -> int:
        """Returns how many draft tokens fit after a scheduled decode. Drafts never cause a preemption."""
        count, states = self.allocate_draft_blocks(sequence, wanted), self.kv_cache.states
        return states.reserve_drafts(sequence, count) if states else count

    def allocate_draft_blocks(self, sequence: Sequence, wanted: int) -> int:
        """Like `allocate_draft_slots`, but allocates only KV blocks, and reserves no state slots."""
        known = len(sequence.tokens)
        length = min(known + wanted, sequence.max_length - 1)
        if self._rope and self._rope.rope_type == "longrope" and not sequence.rope_length:
            # Past the original context, longrope changes frequencies, so the cached keys must be recomputed.
            length = min(length, self._rope.original_max_position_embeddings)
        return max(0, self.kv_cache.extend(sequence, length) - known)

    def add_drafts(self, step: Step, drafts: dict[int, list[int]]) -> Step:
        """Adds a decode for each draft token, which samples as if the drafts up to it were accepted."""
        chunks = []
        for chunk in step.chunks:
            sequence, tokens = chunk.sequence, tuple(drafts.get(chunk.sequence.id, ()))
            self._drafted_tokens += len(tokens)
            chunks.append(chunk)
            chunks += [
                Chunk(sequence, chunk.start + count, chunk.stop + count, True, draft_tokens=tokens[:count])
                for count in range(1, len(tokens) + 1)
            ]
        if states := self.kv_cache.states:
            for chunk in chunks:
                if chunk.draft_tokens:
                    states.assign_draft(chunk)
        sampling_chunks = [chunk for chunk in chunks if chunk.samples]
        return Step(chunks, len(chunks), sampling_chunks, has_drafts=True, has_window=step.has_window)

    def append_token(self, chunk: Chunk, token_id: int) -> bool:
        """Records a sampled token, or returns False if it is discarded. Call this in scheduling order.

        After a token was recorded, the caller must call `check_stop` or `rollback`.
        """
        sequence = chunk.sequence
        if sequence.finished or sequence.is_negative:
            return False
        if chunk.draft_tokens:
            return self._verify_draft(chunk, token_id)
        is_stale = sequence.num_stale > 0
        sequence.num_stale -= is_stale
        for branch in sequence.branches:
            branch.num_pending -= 1
            if not is_stale:
                branch.tokens.append(token_id)
        return not is_stale

    def check_stop(self, sequence: Sequence) -> FinishReason | None:
        if reason := sequence.finish_reason():
            self.finish(sequence.id)
        return reason

    def rollback(self, sequence: Sequence, kept_tokens: int) -> None:
        """Truncates the output. Its blocks may be shared by now, so it resumes from the prefix cache."""
        if sequence.id in self.running:
            self._preempt(sequence)
        sequence.num_stale = sequence.num_pending
        for branch in sequence.branches:
            self.kv_cache.truncate(branch, branch.prompt_length + kept_tokens)

    def _verify_draft(self, chunk: Chunk, token_id: int) -> bool:
        sequence, states = chunk.sequence, self.kv_cache.states
        if len(sequence.tokens) != chunk.stop or sequence.tokens[-1] != chunk.draft_tokens[-1]:
            if states:
                states.reject_drafts(sequence)
            return False  # This draft token or an earlier one was rejected.
        self._accepted_tokens += 1
        if sequence.block_table:  # A preempted sequence has no blocks.
            sequence.num_computed += 1
            if states:
                self.kv_cache.cache_full_blocks(sequence)
                states.accept_draft(chunk)
        sequence.tokens.append(token_id)
        return True

    def _select_running(self) -> None:
        """Finds the prefills under way, and gives each decode of this step a slot for its token."""
        microbatch_size = -(-len(self.running) // self._pp_size)
        masks_left_s = _SLOW_MASKS_PER_STEP_S
        for index, sequence in enumerate(list(self.running.values())):
            if sequence.id not in self.running:
                continue
            length = sequence.length
            if length - sequence.num_computed != 1 or (sequence.negative and not _is_decoding(sequence)):
                left = 0 if sequence.awaits_image else _prefill_left(sequence)
                if left and (index or self._allocate_next_token(sequence)):
                    self._prefills[sequence] = left
                continue
            if length == sequence.max_length or len(self._decodes) == microbatch_size:
                continue
            if sequence.num_pending and self._pp_size > 1:
                continue
            if sequence.constraint and sequence.has_slow_masks:
                # The batch would wait for the mask, so the sequence skips steps until that is ready.
                if sequence.num_pending and sequence.mask_s <= masks_left_s:
                    masks_left_s -= sequence.mask_s
                elif sequence.num_pending or sequence.awaits_slow_mask:
                    continue
            if self._rope and any(each.rope_length != self._rope_length(each) for each in sequence.branches):
                self._preempt(sequence)  # Its cached keys were rotated with other frequencies.
            elif self._allocate_next_token(sequence):
                self._decodes[sequence.id] = sequence

    def _continue_prefills(self, budget: int) -> int:
        """Divides the token budget among the prefills under way, and returns what is left of it.

        A waiting prompt that is much shorter than the rest of each need not wait for them. Any other does,
        since equal prompts end sooner one after the other, and may then reuse a common prefix.
        """
        prefills = self._prefills
        if sum(prefills.values()) > budget:
            half = budget // 2
            budget += self._admit(half, max_prefill=min(prefills.values()) // 2) - half
        for index, sequence in enumerate(sorted(prefills, key=prefills.__getitem__)):
            part = -(-budget // (len(prefills) - index))
            budget += self._schedule_prefill(sequence, part) - part
        return budget

    def _admit(self, budget: int, max_prefill: int | None = None) -> int:
        """Starts waiting sequences while the token budget lasts, and returns what is left of it."""
        while budget > 0 and (sequence := self._admit_one(max_prefill)):
            if _is_decoding(sequence):
                self._chunks += [self._schedule_chunk(branch, 1) for branch in sequence.branches]
                budget -= len(sequence.branches)
            else:
                budget = self._schedule_prefill(sequence, budget)
        return budget

    def _schedule_prefill(self, sequence: Sequence, budget: int) -> int:
        """Returns what is left of the token budget."""
        for branch in sequence.branches:
            start = branch.num_computed
            # With guidance, each branch leaves its last token for a decode, so that both sample in one step.
            wanted = min(budget, branch.length - start - bool(sequence.negative))
            if wanted <= 0:
                continue
            if num_tokens := self._allocate_chunk(branch, start + wanted) - start:
                self._chunks.append(self._schedule_chunk(branch, num_tokens))
                budget -= num_tokens
                if self.kv_cache.states:
                    self.kv_cache.states.assign(self._chunks[-1])
        return budget

    def _allocate_chunk(self, sequence: Sequence, stop: int) -> int:
        """Claims blocks for a prefill up to `stop`, and returns where the chunk ends.

        It goes past `stop` to finish an image that cannot be divided. `max_step_tokens` has room for one.
        """
        if images := sequence.images:
            stop = images.indivisible_at(images.ready_until(stop)).stop
        if (claimed := self.kv_cache.extend(sequence, stop)) < stop:
            self.limited_by = "cache"
        return max(sequence.num_computed, images.indivisible_at(claimed).start if images else claimed)

    def _schedule_chunk(self, sequence: Sequence, num_tokens: int) -> Chunk:
        start = sequence.num_computed
        stop = sequence.num_computed = start + num_tokens
        scored = unscored = sequence.unscored
        if unscored:
            scored = range(unscored.start, min(stop, unscored.stop))
            sequence.unscored = unscored[len(scored) :]
        if stop // self.kv_cache.block_tokens > sequence.num_cached_blocks:
            self.kv_cache.cache_full_blocks(sequence)
        prev_sample_index = sequence.pending_index if sequence.num_pending else -1
        chunk = Chunk(sequence, start, stop, stop == sequence.length, prev_sample_index, scored)
        if sequence.images:
            chunk.images = sequence.images.take(start, stop)
        return chunk

    def _has_chunk(self, sequence: Sequence) -> bool:
        return any(chunk.sequence.id == sequence.id for chunk in self._chunks)

    def _allocate_next_token(self, sequence: Sequence) -> bool:
        """Preempts sequences until the next token has a slot. Returns False if it preempted this one."""
        if sequence.num_computed % self.kv_cache.block_tokens and not (sequence.negative or sequence.images):
            return True  # Its last block has room, in every pool.
        for branch in sequence.branches:
            length = branch.num_computed + 1
            if branch.images:
                length = branch.images.indivisible_at(length).stop
            while self.kv_cache.extend(branch, length) < length:
                self._make_room(victim := self._queue.choose_victim())
                if victim is sequence:
                    return False
        return True

    def _make_room(self, victim: Sequence) -> None:
        self._preempt(victim)
        self._preemptions += 1
        self._has_preempted = True

    def _preempt(self, sequence: Sequence) -> None:
        """Frees a running sequence's blocks, and puts it back in the queue."""
        self._free(sequence)
        self._decodes.pop(sequence.id, None)
        self._prefills.pop(sequence, None)
        self._queue.requeue(sequence)

    def _free(self, sequence: Sequence) -> None:
        self.kv_cache.free(sequence)
        if sequence.images:
            sequence.images.free()

    def _admit_one(self, max_prefill: int | None) -> Sequence | None:
        """Free room is kept for the sequence whose turn it is, so that a large one is not passed for ever.

        Another may enter only as a short prompt beside long prefills, or if it has a right to preempt.
        """
        if self._awaits_transfer:
            return None
        for position, sequence in enumerate(self._queue.candidates()):
            # A sequence that took the room of a preempted one would be the next to be preempted.
            has_turn = (position == 0 or max_prefill is not None) and not self._has_preempted
            if not (has_turn or self._victim_for(sequence)) or not self._is_ready(sequence, max_prefill):
                continue
            while not self._allocate(sequence):
                if self._awaits_transfer:
                    return None
                if not (victim := self._victim_for(sequence)) or self._has_chunk(victim):
                    break
                self._make_room(victim)
            else:
                return sequence
        return None

    @property
    def _awaits_transfer(self) -> bool:
        """The room for a sequence whose blocks are being copied is kept by admitting no other."""
        return self.kv_cache.host is not None and self.kv_cache.host.delays_admission

    def _victim_for(self, sequence: Sequence) -> Sequence | None:
        return self._queue.victim_for(sequence, self.pool.num_available * self.kv_cache.block_tokens)

    def _is_ready(self, sequence: Sequence, max_prefill: int | None) -> bool:
        if sequence.num_pending or sequence.awaits_slow_mask:
            return False
        earlier = (other.images for other in self.running.values() if other.images)
        if sequence.images and any(images.precedes(sequence.request) for images in earlier):
            return False
        for branch in sequence.branches:
            if (rope_length := self._rope_length(branch)) != branch.rope_length:
                branch.rope_length = rope_length
                branch.block_keys.clear()
        if max_prefill is not None and self.kv_cache.exceeds_uncached(sequence, max_prefill):
            return False
        return not self.kv_cache.awaits_snapshot(sequence)

    def _allocate(self, sequence: Sequence) -> bool:
        """Gives a waiting sequence its place in the batch and its blocks, if both are free."""
        if self.running and self._queue.batch_size + len(sequence.branches) > self.limits.max_batch_size:
            self.limited_by = "batch"
            return False
        if not self.kv_cache.allocate(sequence, len(self.running)):
            if not self._awaits_transfer:
                self.limited_by = "cache"
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.num_computed
            self._reused_tokens += sequence.num_computed
            if sequence.device_hit is not None:
                self._host_reused_tokens += max(0, sequence.num_computed - sequence.device_hit)
        sequence.device_hit = None
        if sequence.images:
            sequence.images.start(sequence.num_computed)
        self._queue.start(sequence)
        return True

    def _rope_length(self, sequence: Sequence) -> int:
        """As in transformers, dynamic RoPE uses the prompt's length, and longrope the current length."""
        if self._rope is None:
            return 0
        original = self._rope.original_max_position_embeddings
        if self._rope.rope_type == "longrope":
            return original + 1 if sequence.length > original else 0
        return sequence.prompt_length if sequence.prompt_length > original else 0

    def _max_blocks(self, request: Request) -> tuple[int, int]:
        """Returns what a request needs at its longest, of the full pool and of the sliding-window pool."""
        prompts = [request.prompt, *([request.guidance.negative_prompt] if request.guidance else [])]
        lengths, window = [len(prompt) + request.max_tokens for prompt in prompts], self.kv_cache.window
        rolls_back, at_once = may_roll_back(request), self.limits.image_tokens if request.images else 0
        in_window = (
            [window.blocks_needed(length, rolls_back, at_once) for length in lengths] if window else []
        )
        return sum(map(self.kv_cache.blocks_needed, lengths)), sum(in_window)

    def _project(self, sequence: Sequence, sign: int) -> None:
        num_blocks, window_blocks = self._max_blocks(sequence.request)
        self._projected_blocks += sign * num_blocks
        self._projected_window_blocks += sign * window_blocks


def _prefill_left(sequence: Sequence) -> int:
    """Counts the tokens to compute before the last one, which may run as a decode."""
    return sum(max(0, branch.length - branch.num_computed - 1) for branch in sequence.branches)


def _is_decoding(sequence: Sequence) -> bool:
    if sequence.length - sequence.num_computed != 1:
        return False
    return not sequence.negative or _is_decoding(sequence.negative)
