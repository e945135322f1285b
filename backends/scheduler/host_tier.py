"""Decides what is copied to host memory before it is evicted, and what is copied back for a request.

No step waits for a copy. Blocks are saved while they are still cached, so a block that is reallocated too
early is only lost. Blocks are loaded while their sequence is still waiting, and enter the prefix cache once
they have arrived. So a transfer belongs to no sequence, and a cancellation has nothing to undo.

Host blocks have the same keys as device blocks, which keeps callers and adapters apart there too.
"""

from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from backends.protocol.transfers import PoolKind, Transfer
from backends.scheduler.block_pool import BlockKey, BlockPool, Priority

_CLEAN_FRACTION = 4  # One host block in this many may hold a block that the device has yet to evict.

Keys = Mapping[PoolKind, Collection[BlockKey]]


class TieredPool(BlockPool):
    """A device pool with a second prefix cache behind it."""

    def __init__(self, num_blocks: int, host_blocks: int) -> None:
        super().__init__(num_blocks)
        self.host = BlockPool(host_blocks)
        self.saving: dict[int, tuple[BlockKey, Transfer]] = {}  # by device block, until its transfer is done
        # These blocks are evictable, and `next_to_evict` has not yet handed them out to be saved.
        self._unsaved: OrderedDict[int, None] = OrderedDict()

    @property
    def num_clean(self) -> int:
        """How many blocks an LRU pool can allocate without a loss, once the saves under way are done."""
        return self.num_available - len(self._unsaved)

    def holds(self, key: BlockKey) -> bool:
        return self.lookup(key) is not None or self.host.lookup(key) is not None

    def can_restore(self, keys: Collection[BlockKey]) -> bool:
        """Whether the device has room for all of these at once."""
        in_use = sum((block := self.lookup(key)) is not None and self.ref_counts[block] > 0 for key in keys)
        return len(keys) - in_use <= self.num_available

    def allocate(self) -> int:
        block = self.allocate_for_load()
        if spoiled := self.saving.pop(block, None):  # A step may now overwrite it in the middle of the copy.
            self.host.uncache(spoiled[0])
        return block

    def allocate_for_load(self) -> int:
        """A load runs after the saves before it, so it spoils none of them."""
        block = super().allocate()
        self._unsaved.pop(block, None)
        return block

    def add_refs(self, blocks: Iterable[int]) -> None:
        super().add_refs(blocks := list(blocks))
        for block in blocks:
            self._unsaved.pop(block, None)

    def free(self, blocks: Sequence[int]) -> None:
        super().free(blocks)
        for block in reversed(blocks):
            if not self.ref_counts[block] and block in self._keys:
                self._unsaved[block] = None

    def cache_block(self, key: BlockKey, block: int, priority: Priority = Priority.SPARE) -> None:
        if (copy := self.lookup(key)) is not None:
            self._unsaved.pop(copy, None)  # An unused copy is freed.
        super().cache_block(key, block, priority)

    def next_to_evict(self, num_clean: int) -> list[BlockKey]:
        """Takes the keys that must be saved for `num_clean` to reach this number."""
        count = min(len(self._unsaved), num_clean - self.num_clean)
        return [self._keys[self._unsaved.popitem(last=False)[0]] for _ in range(count)]


@dataclass(slots=True)
class _Pending:
    transfer: Transfer = field(default_factory=lambda: Transfer({}, {}))
    is_for_admission: bool = False
    # The device blocks of a hit, by pool and key. They are held until it is done.
    held: dict[PoolKind, dict[BlockKey, int]] = field(default_factory=dict)


class HostTier:
    """The full pool is saved just ahead of eviction, so that the host mostly holds what the device does not.

    The other pools are small and evict by worth, so their blocks are saved as soon as a hit point needs them.
    """

    def __init__(self, pools: dict[PoolKind, TieredPool], max_background_blocks: int) -> None:
        self.pools = pools
        self._full = pools[PoolKind.FULL]
        self._clean_target = -(-self._full.host.num_blocks // _CLEAN_FRACTION)
        self._max_background_blocks = max_background_blocks  # An admission may have to wait behind these.
        self._wanted: dict[tuple[PoolKind, BlockKey], None] = {}
        self._pending: deque[_Pending] = deque()
        self._unsent: list[Transfer] = []

    @property
    def busy(self) -> bool:
        is_behind = self._full.num_clean < min(self._clean_target, self._full.num_available)
        return bool(self._pending or self._wanted or is_behind)

    @property
    def delays_admission(self) -> bool:
        return any(pending.is_for_admission for pending in self._pending)

    def save_soon(self, kind: PoolKind, keys: Iterable[BlockKey]) -> None:
        """Those that the device holds when the next background transfer starts are saved."""
        self._wanted.update(((kind, key), None) for key in keys)

    def prepare_admission(self, num_blocks: int, hit: Keys) -> bool:
        """Loads what the device lacks of a hit, and saves what a sequence of `num_blocks` would evict.

        Returns False if there is nothing to wait for.
        """
        full, pending, missing = self._full, _Pending(is_for_admission=True), {}
        for kind, keys in hit.items():  # First, keep every part of the hit from being evicted.
            pool = self.pools[kind]
            pending.held[kind] = {key: block for key in keys if (block := pool.lookup(key)) is not None}
            absent = [key for key in keys if key not in pending.held[kind]]
            missing[kind] = dict(zip(absent, pool.host.lookup_run(absent), strict=True))
            pool.add_refs(pending.held[kind].values())
            pool.host.add_refs(missing[kind].values())
        num_new = num_blocks - len(pending.held[PoolKind.FULL])
        loses_nothing = not full.host.num_blocks or num_new <= full.num_clean - len(full.saving)
        if loses_nothing and not any(missing.values()):
            self._release(pending)
            return False
        for key in full.next_to_evict(num_new):
            self._save(pending.transfer, PoolKind.FULL, key)
        for kind, host_blocks in missing.items():
            loaded = {key: self.pools[kind].allocate_for_load() for key in host_blocks}
            if loaded:
                pending.transfer.loads[kind] = {host_blocks[key]: block for key, block in loaded.items()}
            blocks = pending.held[kind] | loaded
            pending.held[kind] = {key: blocks[key] for key in hit[kind]}
        self._queue(pending)
        return True

    def take_transfers(self) -> list[Transfer]:
        """Returns the transfers to start. Every step that has been scheduled must be queued before them."""
        while self.busy and not self._pending:
            pending, full = _Pending(), self._full
            for key in full.next_to_evict(
                min(self._clean_target, full.num_clean + self._max_background_blocks)
            ):
                self._save(pending.transfer, PoolKind.FULL, key)
            for kind, key in self._wanted:
                self._save(pending.transfer, kind, key)
            self._wanted.clear()
            if pending.transfer.saves:
                self._queue(pending)
        transfers, self._unsent = self._unsent, []
        return transfers

    def finish_transfer(self) -> None:
        """The oldest transfer is done, or will be on every rank before any step that is scheduled next."""
        pending = self._pending.popleft()
        for kind, pool in self.pools.items():
            pool.saving = {
                block: save for block, save in pool.saving.items() if save[1] is not pending.transfer
            }
            loads = pending.transfer.loads.get(kind, {})
            loaded, priority = (
                set(loads.values()),
                Priority.SPARE if kind is PoolKind.FULL else Priority.PROMPT,
            )
            for key, block in pending.held.get(kind, {}).items():
                if block in loaded:
                    pool.cache_block(key, block, priority)
            pool.host.free(list(loads))
        self._release(pending)

    def _release(self, pending: _Pending) -> None:
        for kind, held in pending.held.items():
            self.pools[kind].free(list(held.values()))

    def _save(self, transfer: Transfer, kind: PoolKind, key: BlockKey) -> None:
        pool = self.pools[kind]
        if pool.host.lookup(key) is not None:
            pool.host.promote(key, Priority.SPARE)  # This counts as a use.
        elif (block := pool.lookup(key)) is not None and pool.host.num_available:
            host_block = pool.host.allocate()
            pool.host.cache_block(key, host_block)
            pool.host.free([host_block])
            transfer.saves.setdefault(kind, {})[host_block] = block
            pool.saving[block] = key, transfer

    def _queue(self, pending: _Pending) -> None:
        self._pending.append(pending)
        self._unsent.append(pending.transfer)
