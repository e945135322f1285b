"""A pool of KV blocks or state slots: reference counts, the prefix cache, and eviction.

A block is in use (some sequence refers to it), evictable (unused, but kept in the prefix cache), or free.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from enum import IntEnum

BlockKey = bytes  # a hash of all the tokens up to the block's end; see `Sequence.hash_blocks`


class Priority(IntEnum):
    """How much a cached block is worth keeping. A pool whose blocks are all SPARE is a plain LRU cache."""

    SPARE = 0  # No likely hit needs it.
    REPLY = 1  # It saves only the tokens since the end of a prompt.
    PROMPT = 2  # It saves a whole conversation, until the next turn supersedes it.
    SHARED = 3  # It serves many conversations, so no turn supersedes it.


# After the spare blocks, the block whose age times this rate is greatest is evicted; the first listed wins a
# tie. A strict order of priorities would let conversations that have ended hold the pool for ever.
_AGING_RATES = {Priority.REPLY: 32, Priority.SHARED: 1, Priority.PROMPT: 1}
_RECENT_REQUESTS = 3  # What their prompts left is not evicted for a draft token or a rolling snapshot.


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = self.num_available = num_blocks
        self.ref_counts = [0] * num_blocks
        self.draft_filled: set[int] = set()  # full blocks that are also valid in the draft model's cache
        self.clock = 0  # Ages are counted in new requests.
        self._free = list(reversed(range(num_blocks)))
        self._priorities = [Priority.SPARE] * num_blocks
        # For each priority: its evictable blocks and when they were last used, the oldest first.
        self._evictable: list[OrderedDict[int, int]] = [OrderedDict() for _ in Priority]
        self._spare = self._evictable[Priority.SPARE]
        self._prefix_cache: dict[BlockKey, int] = {}
        self._keys: dict[int, BlockKey] = {}

    @property
    def num_used(self) -> int:
        return self.num_blocks - self.num_available

    @property
    def num_spare(self) -> int:
        """How many blocks can be allocated without evicting one that has a priority."""
        return len(self._free) + len(self._spare)

    def can_allocate_cheaply(self) -> bool:
        """Whether a block is to be had without evicting what the latest prompts left."""
        if self.num_spare or not self.num_available:
            return self.num_available > 0
        return self._staleness(self._stalest()) > _RECENT_REQUESTS

    def allocate(self) -> int:
        block = self._free.pop() if self._free else self._evict()
        self.ref_counts[block] = 1
        self.num_available -= 1
        self.draft_filled.discard(block)
        return block

    def add_refs(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if self.ref_counts[block] == 0:
                del self._evictable[self._priorities[block]][block]
                self.num_available -= 1
            self.ref_counts[block] += 1

    def free(self, blocks: Sequence[int]) -> None:
        # A block is useful only while those before it are cached, so the last must be evicted first.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] == 0:
                self.num_available += 1
                if block in self._keys:
                    self._evictable[self._priorities[block]][block] = self.clock
                else:
                    self._free.append(block)

    def count_evictable(self, blocks: Iterable[int]) -> int:
        return sum(self.ref_counts[block] == 0 for block in set(blocks))

    def lookup(self, key: BlockKey) -> int | None:
        return self._prefix_cache.get(key)

    def lookup_run(self, keys: Iterable[BlockKey]) -> list[int]:
        """Returns the cached blocks with these keys, up to the first miss."""
        blocks = []
        for key in keys:
            if (block := self._prefix_cache.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def cache_block(self, key: BlockKey, block: int, priority: Priority = Priority.SPARE) -> None:
        """Caches a full block that is in use. It replaces an unused copy, which would be evicted sooner."""
        if (copy := self._prefix_cache.get(key)) is not None:
            if self.ref_counts[copy]:
                return
            priority = max(priority, self._priorities[copy])
            del self._evictable[self._priorities[copy]][copy], self._keys[copy]
            self._free.append(copy)
        self._prefix_cache[key], self._keys[block], self._priorities[block] = block, key, priority

    def uncache(self, key: BlockKey) -> None:
        if (block := self._prefix_cache.pop(key, None)) is not None:
            del self._keys[block]
            if not self.ref_counts[block]:
                del self._evictable[self._priorities[block]][block]
                self._free.append(block)

    def promote(self, key: BlockKey, priority: Priority) -> None:
        """Gives a cached block at least this priority, and counts that as a use."""
        if (block := self.lookup(key)) is not None:
            self._set_priority(block, max(priority, self._priorities[block]))

    def demote(self, key: BlockKey, priority: Priority) -> None:
        """Lowers a cached block by one level, if it has exactly this priority."""
        if (block := self.lookup(key)) is not None and self._priorities[block] == priority:
            self._set_priority(block, Priority(priority - 1))

    def _set_priority(self, block: int, priority: Priority) -> None:
        if self.ref_counts[block] == 0:
            del self._evictable[self._priorities[block]][block]
            self._evictable[priority][block] = self.clock
        self._priorities[block] = priority

    def _evict(self) -> int:
        block, _ = (self._spare or self._evictable[self._stalest()]).popitem(last=False)
        del self._prefix_cache[self._keys.pop(block)]
        return block

    def _stalest(self) -> Priority:
        return max((priority for priority in _AGING_RATES if self._evictable[priority]), key=self._staleness)

    def _staleness(self, priority: Priority) -> int:
        last_used = next(iter(self._evictable[priority].values()))
        return (self.clock - last_used + 1) * _AGING_RATES[priority]
