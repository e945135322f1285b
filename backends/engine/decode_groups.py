"""Finds the decodes of a step that read the same keys, for cascade attention.

Sequences hold the same block only through the prefix cache, whose keys are chained hashes. So one equal entry
of two block tables proves that all tokens up to it are equal, and no table is ever walked.
"""

from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from backends.scheduler.sequence import Chunk
from loaders.planner.plan import BLOCK_TOKENS

MIN_SHARED_BLOCKS = 16  # A shorter prefix stays in the L2 cache, and is not worth merging a partial result.
_MAX_DEPTH = 4  # of nested prefixes that are compared, which bounds the host's time


class _Group(NamedTuple):
    decodes: list[int]  # the first decode of each sequence
    num_blocks: int

    @property
    def saved_blocks(self) -> int:
        return (len(self.decodes) - 1) * self.num_blocks


def group_decodes(chunks: list[Chunk]) -> list[int]:
    """Returns the fields of a `GroupMember` for each decode, or nothing if no two share keys."""
    sizes: dict[int, int] = {}  # for each sequence's first decode, how many it has with its draft tokens
    first, previous = 0, None
    for index, chunk in enumerate(chunks):
        if chunk.sequence is not previous:
            first, previous = index, chunk.sequence
        sizes[first] = index + 1 - first
    groups = _best_groups(chunks, list(sizes), MIN_SHARED_BLOCKS - 1, _MAX_DEPTH)
    if not groups and len(sizes) == len(chunks):
        return []

    grouped = {first for group in groups for first in group.decodes}
    groups += [_Group([first for first in sizes if first not in grouped], 0)]
    fields: list[int] = []
    row = 0
    for decodes, num_blocks in groups:
        first_row, last_row = row, row + sum(sizes[first] for first in decodes) - 1
        for first in decodes:
            for draft in range(size := sizes[first]):
                prefix = num_blocks * BLOCK_TOKENS, row - first_row, last_row - row
                fields += first + draft - row, *prefix, draft, size - 1 - draft
                row += 1
    return fields


def _best_groups(chunks: list[Chunk], decodes: list[int], index: int, depth: int) -> list[_Group]:
    """Groups the decodes that have the same block at `index`.

    A decode has one shared prefix, so a group gives way to subgroups with longer prefixes if they save more.
    """
    by_block: defaultdict[int, list[int]] = defaultdict(list)
    for decode in decodes:
        if (chunk := chunks[decode]).start >= (index + 1) * BLOCK_TOKENS:
            by_block[chunk.sequence.block_table[index]].append(decode)
    groups = []
    for members in by_block.values():
        if len(members) > 1:
            group = _Group(members, _common_blocks([chunks[member] for member in members], index + 1))
            subgroups = _best_groups(chunks, members, group.num_blocks, depth - 1) if depth > 1 else []
            groups += (
                subgroups if sum(each.saved_blocks for each in subgroups) > group.saved_blocks else [group]
            )
    return groups


def _common_blocks(chunks: list[Chunk], at_least: int) -> int:
    first, *others = (chunk.sequence.block_table for chunk in chunks)
    common = min(chunk.start for chunk in chunks) // BLOCK_TOKENS
    for table in others:
        if table[common - 1] != first[common - 1]:
            common = bisect_left(range(common), True, at_least, key=lambda at: table[at] != first[at])
    return common
