"""The state slots of recurrent layers: one for each running sequence and draft token, and snapshots.

A state is never copied. Each chunk reads one slot and writes another, or the same one. A snapshot is a slot
with the state at a block edge, cached under that block's key. It is only ever read.
"""

from backends.protocol.packed_step import NO_SLOT
from backends.scheduler.block_pool import BlockKey, BlockPool, Priority
from backends.scheduler.hit_points import prompt_point
from backends.scheduler.sequence import Chunk, Sequence

_ADMISSION_SLOTS = 2  # beside a sequence's own: for the snapshots that its first step reads and writes


class StateCache:
    """A sequence gets its own slot on admission. All others are optional, so none causes a preemption."""

    def __init__(self, pool: BlockPool, block_tokens: int) -> None:
        self.pool = pool
        self.unwritten: set[int] = set()  # snapshots that this step saves, and that only later steps may read
        self._block_tokens = block_tokens
        self._is_short = False  # whether a sequence could not be admitted to this step
        self._num_reserved = 0  # for this step's drafts

    def longest_hit(self, keys: list[BlockKey], limit: int, may_wait: bool = False) -> int:
        for edge in range(limit, 0, -1):
            slot = self.pool.lookup(keys[edge - 1])
            if slot is not None and (may_wait or slot not in self.unwritten):
                return edge
        return 0

    def keys_at(self, keys: list[BlockKey], edge: int) -> list[BlockKey]:
        """Returns the key of the snapshot that a hit of this length needs."""
        return keys[max(0, edge - 1) : edge]

    def can_admit(self, hits: dict[Sequence, int], num_running: int) -> bool:
        self._is_short = self.pool.num_available < len(hits) + _ADMISSION_SLOTS
        return not self._is_short

    def admit(self, hits: dict[Sequence, int]) -> None:
        for sequence, hit in hits.items():
            if hit:
                (sequence.state.current,) = self.pool.lookup_run([sequence.block_keys[hit - 1]])
                self.pool.add_refs([sequence.state.current])
        for sequence in hits:
            sequence.state.own = self.pool.allocate()

    def reset_step(self) -> None:
        self.unwritten.clear()
        self._is_short, self._num_reserved = False, 0

    def begin_step(self, sequence: Sequence) -> None:
        """Frees the slots that only earlier steps use."""
        state = sequence.state
        if state.pinned or state.reserved:
            self._free(state.pinned, state.reserved)

    def assign(self, chunk: Chunk) -> None:
        """Names a chunk's slots, and saves the snapshots that are due from its first token to its last."""
        sequence, state = chunk.sequence, chunk.sequence.state
        chunk.state_source = state.current
        if state.current not in (state.own, NO_SLOT):
            state.pinned.append(state.current)
        last_edge = (chunk.stop - 1) // self._block_tokens
        if last_edge * self._block_tokens >= chunk.start:
            for edge, priority in sequence.hit_points.items():
                if chunk.start <= edge * self._block_tokens < chunk.stop:
                    self._save_snapshot(chunk, edge, priority)
            if self._advance_rolling(sequence, last_edge) and self.pool.can_allocate_cheaply():
                self._save_snapshot(chunk, last_edge, _rolling_priority(sequence))
        chunk.state_target = state.current = state.own

    def reserve_drafts(self, sequence: Sequence, wanted: int) -> int:
        """Returns how many draft tokens got a slot. They evict only while snapshots outnumber them."""
        pool, reserved = self.pool, sequence.state.reserved
        while len(reserved) < wanted and not self._is_short and pool.can_allocate_cheaply():
            if not pool.num_spare and pool.num_available <= self._num_reserved:
                break
            reserved.append(pool.allocate())
            self._num_reserved += 1
        return len(reserved)

    def assign_draft(self, chunk: Chunk) -> None:
        state = chunk.sequence.state
        chunk.state_source = state.drafts[-1] if state.drafts else state.own
        chunk.state_target = state.reserved.pop()
        state.drafts.append(chunk.state_target)

    def accept_draft(self, chunk: Chunk) -> None:
        """The draft token's slot becomes the sequence's own. The old one is freed, or kept as a snapshot."""
        sequence, state = chunk.sequence, chunk.sequence.state
        edge, offset = divmod(chunk.start, self._block_tokens)
        if offset == 0 and self._advance_rolling(sequence, edge):
            self.pool.cache_block(sequence.block_keys[edge - 1], state.own, _rolling_priority(sequence))
        self.pool.free([state.own])
        state.own = state.current = state.drafts.pop(0)

    def reject_drafts(self, sequence: Sequence) -> None:
        self._free(sequence.state.drafts)

    def promote(self, sequence: Sequence, edge: int, priority: Priority) -> None:
        self.pool.promote(sequence.block_keys[edge - 1], priority)

    def roll_back(self, sequence: Sequence, dropped_keys: list[BlockKey]) -> None:
        for key in set(sequence.state.rolling).intersection(dropped_keys):
            self.pool.demote(key, _rolling_priority(sequence))
            sequence.state.rolling.remove(key)

    def free(self, sequence: Sequence) -> None:
        state, edge = sequence.state, sequence.num_cached_blocks
        if state.current not in (state.own, NO_SLOT):
            state.pinned.append(state.current)
        elif edge and sequence.num_computed == edge * self._block_tokens:
            self.pool.cache_block(sequence.block_keys[edge - 1], state.own, Priority.REPLY)
        self._free(state.pinned, state.reserved, state.drafts, [state.own])
        state.own = state.current = NO_SLOT
        if sequence.finished and sequence.may_roll_back:
            for key in state.rolling:
                self.pool.demote(key, Priority.PROMPT)

    def _save_snapshot(self, chunk: Chunk, edge: int, priority: Priority) -> None:
        state, key = chunk.sequence.state, chunk.sequence.block_keys[edge - 1]
        if self.pool.lookup(key) is not None or not self.pool.num_available:
            return
        slot, position = self.pool.allocate(), edge * self._block_tokens
        if position == chunk.start:
            slot, state.own = state.own, slot  # The state is there already, so the sequence moves out.
        else:
            chunk.snapshots += ((position, slot),)
            self.unwritten.add(slot)
        self.pool.cache_block(key, slot, priority)
        state.pinned.append(slot)

    def _advance_rolling(self, sequence: Sequence, edge: int) -> bool:
        """Moves the snapshot that follows a long prefill and the reply. The old one is demoted.

        Returns False if none is wanted at this edge, because the snapshot at the prompt's end is near.
        """
        if edge == 0 or 0 <= edge - prompt_point(sequence, self._block_tokens) <= 1:
            return False
        key, rolling = sequence.block_keys[edge - 1], sequence.state.rolling
        if key not in rolling:
            rolling.append(key)
        # A banned string may straddle the latest edge, and then the sequence resumes from the one before.
        while len(rolling) > 1 + sequence.may_roll_back:
            self.pool.demote(rolling.pop(0), _rolling_priority(sequence))
        self.pool.promote(key, _rolling_priority(sequence))
        return True

    def _free(self, *lists: list[int]) -> None:
        for slots in lists:
            self.pool.free(slots)
            slots.clear()


def _rolling_priority(sequence: Sequence) -> Priority:
    """With banned strings, a sequence may need its rolling snapshots many times before it ends."""
    return Priority.PROMPT if sequence.may_roll_back else Priority.REPLY
