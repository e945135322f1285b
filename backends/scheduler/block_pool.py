"""The KV cache's blocks: reference counts, the prefix cache, and LRU eviction.

A block is in use (some sequence refers to it), evictable (unused, but kept in the prefix cache), or free.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

EMPTY_PREFIX = 0

# A block's key is the id of the prefix before it, and its own tokens. Prefix ids are serial numbers that
# are never reused, so equal keys mean equal text: there is no hash that could collide.
BlockKey = tuple[int, bytes]


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts = [0] * num_blocks
        self.draft_filled: set[int] = set()  # full blocks that are also valid in the draft model's cache
        self._free = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._prefix_cache: dict[BlockKey, tuple[int, int]] = {}
        self._keys: dict[int, BlockKey] = {}
        self._last_prefix_id = EMPTY_PREFIX

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._evictable)

    def allocate(self) -> int:
        block = self._free.pop() if self._free else self._evict_lru_block()
        self.ref_counts[block] = 1
        self.draft_filled.discard(block)
        return block

    def _evict_lru_block(self) -> int:
        """Only this evicts a cached block, though `Scheduler.reset` discards the whole pool."""
        block, _ = self._evictable.popitem(last=False)
        del self._prefix_cache[self._keys.pop(block)]
        return block

    def add_refs(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self.ref_counts[block] += 1

    def free(self, blocks: Sequence[int]) -> None:
        # A block is useful only while those before it are cached, so the last must be evicted first.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] == 0:
                if block in self._keys:
                    self._evictable[block] = None
                else:
                    self._free.append(block)

    def lookup(self, key: BlockKey) -> tuple[int, int] | None:
        """Returns the cached block with this key, and the id of the prefix that ends with it."""
        return self._prefix_cache.get(key)

    def cache_block(self, key: BlockKey, block: int) -> int:
        """Caches a full block unless its key is known. Returns the id of the prefix that ends with it."""
        if key not in self._prefix_cache:
            self._last_prefix_id += 1
            self._prefix_cache[key] = (block, self._last_prefix_id)
            self._keys[block] = key
        return self._prefix_cache[key][1]
