"""Maintains each sequence's block table: prefix cache hits, allocation, and freeing."""

from backends.scheduler.block_pool import EMPTY_PREFIX, BlockKey, BlockPool
from backends.scheduler.sequence import Sequence


class KVCacheManager:
    def __init__(self, num_blocks: int, block_tokens: int) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_tokens = block_tokens

    def blocks_needed(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_tokens)

    def allocate(self, sequence: Sequence, watermark_blocks: int) -> bool:
        """Allocates blocks for all known tokens or for none, so that a prefill never stalls halfway."""
        hits = [self._longest_cache_hit(branch) for branch in sequence.branches]
        cached = [block for blocks, _ in hits for block in blocks]
        num_new = sum(self.blocks_needed(branch.length) for branch in sequence.branches) - len(cached)
        num_evictable = sum(self.pool.ref_counts[block] == 0 for block in set(cached))
        if num_new + num_evictable + watermark_blocks > self.pool.num_available:
            return False
        self.pool.add_refs(cached)
        for branch, (blocks, prefix_id) in zip(sequence.branches, hits, strict=True):
            branch.block_table.extend(blocks)
            branch.num_cached_blocks, branch.prefix_id = len(blocks), prefix_id
            branch.num_computed = len(blocks) * self.block_tokens
            self.extend(branch, branch.length)
        return True

    def extend(self, sequence: Sequence, num_tokens: int) -> int:
        """Grows the block table toward `num_tokens` slots. Returns how many of those tokens fit."""
        while len(sequence.block_table) * self.block_tokens < num_tokens and self.pool.num_available:
            sequence.block_table.append(self.pool.allocate())
        return min(num_tokens, len(sequence.block_table) * self.block_tokens)

    def cache_full_blocks(self, sequence: Sequence) -> None:
        num_full = min(sequence.num_computed, len(sequence.tokens)) // self.block_tokens
        while (index := sequence.num_cached_blocks) < num_full:
            key = self._block_key(sequence, index, sequence.prefix_id)
            sequence.prefix_id = self.pool.cache_block(key, sequence.block_table[index])
            sequence.num_cached_blocks += 1

    def free(self, sequence: Sequence) -> None:
        for branch in sequence.branches:
            self.pool.free(branch.block_table)
            del branch.block_table[:]
            branch.num_computed = branch.num_draft_computed = branch.num_cached_blocks = 0

    def _longest_cache_hit(self, sequence: Sequence) -> tuple[list[int], int]:
        # A position whose logits or hidden state are needed must be computed even if it is cached.
        max_hit_tokens = sequence.unscored.start if sequence.unscored else sequence.length - 1
        blocks: list[int] = []
        # Other RoPE frequencies or LoRA adapters give other keys and values, so each has its own root.
        prefix_id = EMPTY_PREFIX - sequence.rope_length - (sequence.lora_id << 32)
        for index in range(max_hit_tokens // self.block_tokens):
            if (hit := self.pool.lookup(self._block_key(sequence, index, prefix_id))) is None:
                break
            block, prefix_id = hit
            blocks.append(block)
        return blocks, prefix_id

    def _block_key(self, sequence: Sequence, index: int, prefix_id: int) -> BlockKey:
        start = index * self.block_tokens
        return prefix_id, sequence.tokens[start : start + self.block_tokens].tobytes()
