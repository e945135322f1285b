"""The blocks of sliding-window layers, claimed chunk by chunk and freed as they leave the window."""

from backends.scheduler.block_pool import BlockKey, BlockPool, Priority
from backends.scheduler.sequence import Sequence


class WindowCache:
    """A sequence holds the window of its latest block edge, which is where it could resume, and what follows.

    Freed blocks stay in the prefix cache. They are SPARE unless a hit point needs them, so a long prefill
    recycles its own blocks and leaves those of other conversations alone.
    """

    def __init__(self, pool: BlockPool, block_tokens: int, sliding_window: int, chunk_size: int) -> None:
        assert sliding_window > 0
        self.pool = pool
        self._block_tokens = block_tokens
        self._lookback = -(-(sliding_window - 1) // block_tokens)  # blocks that a block's first token reads
        self._prefill_blocks = chunk_size // 2 // block_tokens

    def blocks_needed(self, num_tokens: int, may_roll_back: bool, image_tokens: int) -> int:
        """Returns the most blocks that a sequence holds while it advances to this length.

        It goes token by token, except that it takes `image_tokens` at once.
        """
        image_blocks = -(-image_tokens // self._block_tokens)
        return min(-(-num_tokens // self._block_tokens), self._lookback + 1 + may_roll_back + image_blocks)

    def longest_hit(self, keys: list[BlockKey], limit: int) -> int:
        while (found := len(self._lookup(keys, limit))) < len(window := self._window(limit)):
            limit = window[found]  # Every edge between the missing block and `limit` needs it too.
        return limit

    def keys_at(self, keys: list[BlockKey], edge: int) -> list[BlockKey]:
        """Returns the keys of the blocks that a hit of this length needs."""
        return keys[self._window(edge).start : edge]

    def can_admit(self, hits: dict[Sequence, int], num_running: int) -> bool:
        """Asks for room for half a chunk too, or prefills would crawl and then be preempted."""
        needed = min(num_running, self.pool.num_blocks // 100)
        for sequence, hit in hits.items():
            num_new = -(-sequence.length // self._block_tokens) - hit
            num_evictable = self.pool.count_evictable(self._lookup(sequence.block_keys, hit))
            needed += min(num_new + num_evictable, self._lookback + 2 + self._prefill_blocks)
        return needed <= self.pool.num_available or not num_running  # `Scheduler.fits` has checked that case.

    def admit(self, hits: dict[Sequence, int]) -> None:
        for sequence, hit in hits.items():
            sequence.window_start = self._window(hit).start
            sequence.window_table.extend(self._lookup(sequence.block_keys, hit))
            self.pool.add_refs(sequence.window_table)
        for sequence, hit in hits.items():
            self.extend(sequence, hit * self._block_tokens + 1)

    def extend(self, sequence: Sequence, num_tokens: int) -> int:
        """Grows the table toward `num_tokens` positions. Returns how many of those fit."""
        table, start = sequence.window_table, sequence.window_start
        while (start + len(table)) * self._block_tokens < num_tokens and self.pool.num_available:
            table.append(self.pool.allocate())
        return min(num_tokens, (start + len(table)) * self._block_tokens)

    def cache_blocks(self, sequence: Sequence, indices: range) -> None:
        """Caches those of these full blocks that the sequence holds."""
        table, start = sequence.window_table, sequence.window_start
        for index in range(max(start, indices.start), min(start + len(table), indices.stop)):
            self.pool.cache_block(sequence.block_keys[index], table[index - start])

    def begin_step(self, sequence: Sequence) -> None:
        """Frees the blocks that only earlier steps read."""
        # A banned string may straddle the latest edge, and then the sequence resumes from the one before.
        start = sequence.num_cached_blocks - sequence.may_roll_back - self._lookback
        if (count := start - sequence.window_start) > 0:
            self.pool.free(sequence.window_table[:count])
            del sequence.window_table[:count]
            sequence.window_start = start

    def promote(self, sequence: Sequence, edge: int, priority: Priority) -> None:
        window = self._window(edge)
        self.cache_blocks(sequence, window)  # Another sequence's copy may have been evicted since.
        if len(self._lookup(sequence.block_keys, edge)) == len(window):
            for index in reversed(window):
                self.pool.promote(sequence.block_keys[index], priority)

    def resume(self, sequence: Sequence, hit: int) -> None:
        """Undoes what `free` promoted, or each rollback would leave a whole window behind."""
        for index in self._window(hit):
            self.pool.demote(sequence.block_keys[index], Priority.REPLY)

    def free(self, sequence: Sequence) -> None:
        for edge in (sequence.num_cached_blocks - sequence.may_roll_back, sequence.num_cached_blocks):
            self.promote(sequence, edge, Priority.REPLY)
        self.pool.free(sequence.window_table)
        del sequence.window_table[:]
        sequence.window_start = 0

    def _window(self, edge: int) -> range:
        """Returns the indices of the blocks that are needed to resume after `edge` blocks."""
        return range(max(0, edge - self._lookback), max(0, edge))

    def _lookup(self, keys: list[BlockKey], edge: int) -> list[int]:
        return self.pool.lookup_run(keys[index] for index in self._window(edge))
