"""Keeps each sequence's place in the cache groups: prefix cache hits, allocation, and freeing.

Every model has the full pool, with a block for each position, because a draft model shares its block tables.
Sliding-window layers and recurrent layers add a group each. All three use the same block keys.
"""

from collections.abc import Iterable
from itertools import product, takewhile
from typing import NamedTuple

from backends.protocol.transfers import PoolKind
from backends.scheduler.block_pool import BlockKey, BlockPool, Priority
from backends.scheduler.hit_points import MIN_SAVED_BLOCKS, find_hit_points, prompt_point
from backends.scheduler.host_tier import HostTier, Keys, TieredPool
from backends.scheduler.sequence import Sequence
from backends.scheduler.state_cache import StateCache
from backends.scheduler.window_cache import WindowCache
from loaders.planner.plan import NO_HOST_CACHE, EngineLimits, HostCache

_BACKGROUND_CHUNKS = 4  # A background transfer lasts a few steps, each of which may evict a chunk.


class _Lookup(NamedTuple):
    """What the prefix cache holds for a waiting sequence."""

    hits: dict[Sequence, int]  # by branch
    num_needed: int  # the available full blocks that its admission takes


class KVCacheManager:
    """Hits and edges are counted in blocks.

    A lookup walks the whole prefix, so a waiting sequence's is remembered. Eviction only makes that too
    hopeful, so it is enough to refuse the sequence. It is forgotten when another may have improved the hit.
    """

    def __init__(
        self,
        limits: EngineLimits,
        num_blocks: int,
        block_tokens: int,
        sliding_window: int,
        host_cache: HostCache,
    ) -> None:
        tiered: dict[PoolKind, TieredPool] = {}

        def new_pool(kind: PoolKind, size: int, host_size: int) -> BlockPool:
            if host_cache == NO_HOST_CACHE:
                return BlockPool(size)
            return tiered.setdefault(kind, TieredPool(size, host_size))

        self.pool = new_pool(PoolKind.FULL, num_blocks, host_cache.blocks)
        self.block_tokens = block_tokens
        self.window: WindowCache | None = None
        self.states: StateCache | None = None
        if limits.window_tokens:
            window_blocks = min(num_blocks, self.blocks_needed(limits.window_tokens))
            pool = new_pool(PoolKind.WINDOW, window_blocks, host_cache.window_blocks)
            self.window = WindowCache(pool, block_tokens, sliding_window, limits.chunk_size)
        if limits.state_slots:
            pool = new_pool(PoolKind.STATE, limits.state_slots, host_cache.state_slots)
            self.states = StateCache(pool, block_tokens)
        groups = {PoolKind.WINDOW: self.window, PoolKind.STATE: self.states}
        self._groups_by_kind = {kind: group for kind, group in groups.items() if group}
        self._groups = list(self._groups_by_kind.values())
        background_blocks = _BACKGROUND_CHUNKS * self.blocks_needed(limits.chunk_size)
        self.host = HostTier(tiered, background_blocks) if tiered else None
        self._turn_ends: dict[int, BlockKey] = {}  # the full blocks that end a freed prompt or reply
        self._lookups: dict[Sequence, _Lookup] = {}

    def blocks_needed(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_tokens)

    def begin_step(self, running: Iterable[Sequence]) -> None:
        """Frees what only earlier steps use. Nothing that a step uses may be reallocated within that step."""
        if not self._groups:
            return
        if self.states:
            self.states.reset_step()
        for sequence in running:
            for branch in sequence.branches:
                self.cache_full_blocks(branch)
                for group in self._groups:
                    group.begin_step(branch)

    def awaits_snapshot(self, sequence: Sequence) -> bool:
        """Whether this step saves a snapshot that would give the sequence a much longer hit in the next."""
        if not (self.states and self.states.unwritten) or sequence in self._lookups:
            return False
        for branch in sequence.branches:
            limit = len(self._cached_blocks(branch))
            gain = self._longest_hit(branch, limit, may_wait=True) - self._longest_hit(branch, limit)
            if gain >= MIN_SAVED_BLOCKS:
                return True
        return False

    def exceeds_uncached(self, sequence: Sequence, max_tokens: int) -> bool:
        """Whether a waiting sequence would have to compute more than this, if it were admitted now."""

        def exceeds(lookup: _Lookup) -> bool:
            return (
                sum(each.length - hit * self.block_tokens for each, hit in lookup.hits.items()) > max_tokens
            )

        known = self._lookups.get(sequence)
        return bool(known and exceeds(known)) or exceeds(self._look_up(sequence)[0])

    def allocate(self, sequence: Sequence, num_running: int) -> bool:
        """Admits a sequence to every group or to none. It gets full blocks for all of its known tokens.

        If there is room, it may instead start a transfer, and is admitted by a call after that is done.
        """
        if (known := self._lookups.get(sequence)) and not self._has_room(known, num_running):
            return False
        lookup, cached = self._look_up(sequence)
        if not self._has_room(lookup, num_running):
            return False
        if self.host and sequence.device_hit is None and self._prepare_admission(self.host, lookup):
            sequence.device_hit = lookup.hits[sequence] * self.block_tokens
            return False

        self._lookups.clear()  # The blocks that this sequence reuses now cost the others nothing.
        hits = lookup.hits
        if self._groups and sequence.cached_tokens is None:
            self._plan_hit_points(hits, cached)
        elif self.window:
            for branch, hit in hits.items():
                self.window.resume(branch, hit)
        self.pool.add_refs(block for branch, hit in hits.items() for block in cached[branch][:hit])
        for branch, hit in hits.items():
            branch.block_table.extend(cached[branch][:hit])
            branch.num_cached_blocks, branch.num_computed = hit, hit * self.block_tokens
            branch.block_table.extend(
                self.pool.allocate() for _ in range(hit, self.blocks_needed(branch.length))
            )
        for group in self._groups:
            group.admit(hits)
        return True

    def finish_transfer(self) -> None:
        assert self.host
        self.host.finish_transfer()
        self._lookups.clear()

    def extend(self, sequence: Sequence, num_tokens: int) -> int:
        """Grows the block tables toward `num_tokens` positions. Returns how many of those fit."""
        table = sequence.block_table
        while len(table) * self.block_tokens < num_tokens:
            if not self.pool.num_available:
                num_tokens = len(table) * self.block_tokens
                break
            table.append(self.pool.allocate())
        return self.window.extend(sequence, num_tokens) if self.window else num_tokens

    def cache_full_blocks(self, sequence: Sequence) -> None:
        start = sequence.num_cached_blocks
        stop = min(sequence.num_computed, len(sequence.tokens)) // self.block_tokens
        if stop <= start:
            return
        keys = sequence.hash_blocks(stop, self.block_tokens)
        for index in range(start, stop):
            self.pool.cache_block(keys[index], sequence.block_table[index])
        sequence.num_cached_blocks = stop
        if self._lookups:
            self._forget_lookups(sequence, start)
        if self.window:
            self.window.cache_blocks(sequence, range(start, stop))
        self._promote_hit_points(sequence, start, stop)

    def free(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        for branch in sequence.branches:
            if not branch.block_table:
                continue
            self.cache_full_blocks(branch)
            if self._groups:
                self._free_groups(branch)
                self._forget_lookups(branch)
            self.pool.free(branch.block_table)
            del branch.block_table[:]
            branch.num_computed = branch.num_draft_computed = branch.num_cached_blocks = 0

    def truncate(self, sequence: Sequence, num_tokens: int) -> None:
        """Drops the last tokens of a sequence that holds no blocks."""
        num_blocks = num_tokens // self.block_tokens
        if self.states:
            self.states.roll_back(sequence, sequence.block_keys[num_blocks:])
        del sequence.tokens[num_tokens:], sequence.block_keys[num_blocks:]

    def _look_up(self, sequence: Sequence) -> tuple[_Lookup, dict[Sequence, list[int]]]:
        """Also returns each branch's leading full blocks that are cached."""
        cached = {branch: self._cached_blocks(branch) for branch in sequence.branches}
        hits = {branch: self._longest_hit(branch, len(blocks)) for branch, blocks in cached.items()}
        reused = [block for branch, hit in hits.items() for block in cached[branch][:hit]]
        num_new = sum(self.blocks_needed(branch.length) for branch in hits) - len(reused)
        lookup = _Lookup(hits, num_new + self.pool.count_evictable(reused))
        # A snapshot that this step writes would give it a longer hit in the next.
        if all(
            self._longest_hit(each, len(cached[each]), may_wait=True) == hit for each, hit in hits.items()
        ):
            self._lookups[sequence] = lookup
        return lookup, cached

    def _prepare_admission(self, host: HostTier, lookup: _Lookup) -> bool:
        hit = self._keys_at({each: self._hit_with_host(host, each, hit) for each, hit in lookup.hits.items()})
        if not all(host.pools[kind].can_restore(keys) for kind, keys in hit.items()):
            hit = self._keys_at(lookup.hits)
        return host.prepare_admission(sum(self.blocks_needed(each.length) for each in lookup.hits), hit)

    def _hit_with_host(self, host: HostTier, sequence: Sequence, device_hit: int) -> int:
        """Returns the longest hit that both tiers give together, if its gain is worth a wait."""
        keys = list(takewhile(host.pools[PoolKind.FULL].holds, self._reusable_keys(sequence)))
        groups = self._groups_by_kind.items()
        for edge in range(len(keys), device_hit + MIN_SAVED_BLOCKS - 1, -1):
            if all(
                host.pools[kind].holds(key) for kind, group in groups for key in group.keys_at(keys, edge)
            ):
                return edge
        return device_hit

    def _keys_at(self, hits: dict[Sequence, int]) -> Keys:
        """Returns the keys that these hits need of each pool. Two branches may have some in common."""
        keys = {PoolKind.FULL: [key for each, hit in hits.items() for key in each.block_keys[:hit]]}
        for kind, group in self._groups_by_kind.items():
            keys[kind] = [key for each, hit in hits.items() for key in group.keys_at(each.block_keys, hit)]
        return {kind: dict.fromkeys(own) for kind, own in keys.items()}

    def _save_resume_point(self, sequence: Sequence, edge: int) -> None:
        if self.host:
            for kind, group in self._groups_by_kind.items():
                self.host.save_soon(kind, reversed(group.keys_at(sequence.block_keys, edge)))

    def _has_room(self, lookup: _Lookup, num_running: int) -> bool:
        watermark = min(num_running, self.pool.num_blocks // 100)  # for the running sequences to grow into
        return lookup.num_needed + watermark <= self.pool.num_available and all(
            group.can_admit(lookup.hits, num_running) for group in self._groups
        )

    def _forget_lookups(self, other: Sequence, index: int | None = None) -> None:
        """Forgets those that have the same block as `other` at this index, or else at their first miss."""
        self._lookups = {
            sequence: lookup
            for sequence, lookup in self._lookups.items()
            if not any(
                _share_block(each, other, hit if index is None else index)
                for each, hit in lookup.hits.items()
            )
        }

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        return self.pool.lookup_run(self._reusable_keys(sequence))

    def _reusable_keys(self, sequence: Sequence) -> list[BlockKey]:
        # A position whose logits or hidden state are needed must be computed even if it is cached.
        limit = (sequence.unscored.start if sequence.unscored else sequence.length - 1) // self.block_tokens
        return sequence.hash_blocks(limit, self.block_tokens)[:limit]

    def _longest_hit(self, sequence: Sequence, limit: int, may_wait: bool = False) -> int:
        """Returns the longest prefix, of at most `limit` blocks, that every group can serve."""
        while True:
            hit = self.states.longest_hit(sequence.block_keys, limit, may_wait) if self.states else limit
            limit = self.window.longest_hit(sequence.block_keys, hit) if self.window else hit
            if limit == hit:
                return hit

    def _plan_hit_points(self, hits: dict[Sequence, int], cached: dict[Sequence, list[int]]) -> None:
        for group in self._groups:
            group.pool.clock += 1
        for sequence, hit in hits.items():
            shared = len(blocks := cached[sequence])
            if shared and self._turn_ends.pop(blocks[-1], None) == sequence.block_keys[shared - 1]:
                shared = 0  # This prompt is the first to continue that text, so it is only the next turn.
            sequence.hit_points = find_hit_points(sequence, self.block_tokens, hit, shared)
            if hit < prompt_point(sequence, self.block_tokens):  # This turn supersedes the earlier ones.
                for group, key in product(self._groups, reversed(sequence.block_keys[:hit])):
                    group.pool.demote(key, Priority.PROMPT)
            self._promote_hit_points(sequence, 0, hit)

    def _promote_hit_points(self, sequence: Sequence, after: int, last: int) -> None:
        for edge, priority in sequence.hit_points.items():
            if after < edge <= last:
                for group in self._groups:
                    group.promote(sequence, edge, priority)
                self._save_resume_point(sequence, edge)

    def _free_groups(self, sequence: Sequence) -> None:
        keys = sequence.block_keys[: sequence.num_cached_blocks]
        # A hit that another group cut short makes copies of full blocks, which may outlive the originals.
        for key, block in zip(keys, sequence.block_table, strict=False):
            self.pool.cache_block(key, block)
        prompt_end = sequence.prompt_length // self.block_tokens
        for key in (*keys[max(0, prompt_end - 2) : prompt_end], *keys[-1:]):
            if (cached := self.pool.lookup(key)) is not None:
                self._turn_ends[cached] = key
        for group in self._groups:
            group.free(sequence)
        self._promote_hit_points(sequence, 0, len(keys))  # The wait for the next turn begins only now.
        if sequence.finished or not sequence.may_roll_back:  # A rollback is admitted again at once.
            self._save_resume_point(sequence, len(keys))


def _share_block(first: Sequence, second: Sequence, index: int) -> bool:
    """Keys are chained, so the two then also share every block before it."""
    keys, others = first.block_keys, second.block_keys
    return index < min(len(keys), len(others)) and keys[index] == others[index]
